"""Scoring one posterior on rows: a quick look, a calibration, or the full count."""

from __future__ import annotations

import math
from collections.abc import Mapping

from bayesfed.evaluation import conformal, metrics
from bayesfed.evaluation.metrics import Tally
from bayesfed.evaluation.predictive import Readout, Sampler
from bayesfed.tasks.rows import Rows

CURVE_SAMPLES = 4
"""Draws behind a point of a learning curve."""

_SCALE_STEPS = range(-20, 21)
_SCALE_STEP = 0.05
_SCALE_PRIOR_DEVIATION = 0.25


def glance(sampler: Sampler, readout: Readout, rows: Rows) -> Tally:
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


def scale_curve(sampler: Sampler, readout: Readout, rows: Rows) -> Tally:
    """The summed NLL at each logit scale of a fixed grid, so that sites' curves add."""
    readouts = {
        str(step): readout.model_copy(update={"logit_scale": math.exp(step * _SCALE_STEP)})
        for step in _SCALE_STEPS
    }
    return metrics.add(
        {step: float(draws.predictive(r).nll(targets).sum()) for step, r in readouts.items()}
        for draws, targets in sampler.over(rows)
    )


def best_scale(curve: Mapping[str, float]) -> float:
    """The likeliest scale under a log-normal prior about 1, where few rows leave it."""

    def cost(step: int) -> float:
        return curve.get(str(step), 0.0) + (step * _SCALE_STEP / _SCALE_PRIOR_DEVIATION) ** 2 / 2

    return math.exp(min(_SCALE_STEPS, key=cost) * _SCALE_STEP)
