"""Scoring one posterior on rows: a quick look, a calibration, or the full count."""

from __future__ import annotations

import math
from collections.abc import Mapping

from bayesfed.data.rows import Rows
from bayesfed.evaluation import conformal, metrics
from bayesfed.evaluation.metrics import Tally
from bayesfed.evaluation.sampler import Readout, Sampler
from bayesfed.models.network import Network
from bayesfed.settings import Settings

CURVE_SAMPLES = 4
"""Draws behind a point of a learning curve."""

_SCALE_STEPS = range(-20, 21)
_SCALE_PRIOR_STEPS = 5
_SCALE_STEP, _NOISE_STEP = 0.05, 0.25


def score(sampler: Sampler, readout: Readout, rows: Rows) -> Tally:
    """The counts behind accuracy, NLL, ECE and Brier score, or RMSE and NLL."""
    scale = sampler.network.schema.target_scale
    return metrics.add(
        metrics.count(draws.predictive(readout), targets, scale)
        for draws, targets in sampler.over(rows)
    )


def squared_residual(sampler: Sampler, rows: Rows) -> float:
    """The mean of E_q[residual²], which is EM's estimate of a regression's noise variance."""
    total = 0.0
    for draws, targets in sampler.over(rows):
        total += float((draws.shares @ (draws.outputs[..., 0].double() - targets).square()).sum())
    return total / len(rows)


def calibrate(sampler: Sampler, readout: Readout, rows: Rows) -> Tally:
    """The histogram of conformal scores. Neither fit nor choice may have seen `rows`."""
    return metrics.add(
        conformal.histogram(draws.predictive(readout), targets)
        for draws, targets in sampler.over(rows)
    )


def examine(
    sampler: Sampler,
    readout: Readout,
    rows: Rows,
    calibration: Mapping[str, float],
    coverage: float,
) -> Tally:
    """Every count, with sets or intervals from `calibration`."""
    scale, limit = sampler.network.schema.target_scale, conformal.threshold(calibration, coverage)
    return metrics.add(
        metrics.count_in_detail(draws.predictive(readout), targets, scale, limit, coverage)
        for draws, targets in sampler.over(rows)
    )


def _rescaled(readout: Readout, step: int, regression: bool) -> Readout:
    if regression:
        update = {"noise_variance": readout.noise_variance * math.exp(step * _NOISE_STEP)}
    else:
        update = {"logit_scale": readout.logit_scale * math.exp(step * _SCALE_STEP)}
    return readout.model_copy(update=update)


def scale_curve(sampler: Sampler, readout: Readout, rows: Rows) -> Tally:
    """The summed NLL on a fixed grid of logit scales or noise variances, so that curves add."""
    return metrics.add(
        {
            str(step): float(
                draws.predictive(_rescaled(readout, step, draws.regression)).nll(targets).sum()
            )
            for step in _SCALE_STEPS
        }
        for draws, targets in sampler.over(rows)
    )


def best_readout(curve: Mapping[str, float], readout: Readout, regression: bool) -> Readout:
    """The likeliest point of a curve under a log-normal prior, so few rows leave `readout` be."""

    def cost(step: int) -> float:
        return curve.get(str(step), 0.0) + (step / _SCALE_PRIOR_STEPS) ** 2 / 2

    return _rescaled(readout, min(_SCALE_STEPS, key=cost), regression)


def fits_scale(settings: Settings, network: Network) -> bool:
    """Whether held-back rows should set the logit scale or the noise variance.

    An exact posterior is calibrated already, and a linear model's training residuals are honest.
    """
    if network.schema.task == "regression":
        return settings.noise_variance is None and not network.linear
    return settings.logit_scale is None and settings.family != "full"
