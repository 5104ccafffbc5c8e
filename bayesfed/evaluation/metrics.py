"""Counts that add over blocks and over sites, and the figures that come from their sums."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from bayesfed.evaluation import conformal
from bayesfed.evaluation.sampler import Categorical, Normal, Predictive

Tally = dict[str, float]
"""Sums by name. A histogram is spread over keys `name.BIN`, with empty bins left out."""

ECE_BINS = 15
LEVEL_BINS = 10
UNCERTAINTY_BINS_PER_NAT = 16
UNCERTAINTY_SCORES = {"mutual_information": "information", "entropy": "entropy"}
"""The name of each score's histogram."""
_LEAST_UNCERTAINTY = 1e-12
_SCORE_BINS_PER_LOGIT = 100
_DOUBT_BINS_PER_LOGIT = 12


def add(tallies: Iterable[Mapping[str, float]]) -> Tally:
    total: Tally = {}
    for tally in tallies:
        for key, value in tally.items():
            total[key] = total.get(key, 0.0) + value
    return total


def binned(name: str, bins: Tensor, values: Tensor | None = None) -> Tally:
    """The sum of `values`, or else the count, in each bin that has a row."""
    found, codes = bins.long().unique(return_inverse=True)
    sums = torch.bincount(codes, None if values is None else values.double(), len(found))
    return {f"{name}.{b}": float(s) for b, s in zip(found.tolist(), sums.tolist(), strict=True)}


def bins_of(tally: Mapping[str, float], name: str) -> dict[int, float]:
    """One histogram of a tally, in the order of its bins."""
    prefix = f"{name}."
    found = ((key[len(prefix) :], value) for key, value in tally.items() if key.startswith(prefix))
    return dict(sorted((int(n), value) for n, value in found if n.removeprefix("-").isdecimal()))


def count(predictive: Predictive, targets: Tensor, scale: float = 1.0) -> Tally:
    """What the main figures need. `scale` takes a regression back to the target's own units."""
    nll = predictive.nll(targets)
    if isinstance(predictive, Normal):
        nll = nll + math.log(scale)
        sums = {"squared-error": ((targets - predictive.mean) * scale).square()}
        return _sums(len(targets), {"nll": nll, "nll-squared": nll.square(), **sums})
    probabilities = predictive.log_probabilities.exp()
    confidence, predicted = probabilities.max(1)
    correct = predicted == targets
    brier = probabilities.square().sum(1) - 2 * (-nll).exp() + 1
    bins = _confidence_bins(confidence, ECE_BINS)
    return (
        _sums(
            len(targets),
            {"nll": nll, "nll-squared": nll.square(), "correct": correct, "brier": brier},
        )
        | binned("bin-rows", bins)
        | binned("bin-confidence", bins, confidence)
        | binned("bin-correct", bins, correct)
    )


def count_in_detail(
    predictive: Predictive, targets: Tensor, scale: float, limit: float | None, coverage: float
) -> Tally:
    """Also what coverage, AUROC and the deferral curve need. `limit` is the conformal threshold.

    `doubt-rows` and `doubt-error` bin the rows from the surest to the least sure. For a
    regression, `level-rows` bins them by the narrowest central interval that holds the target.
    """
    tally = count(predictive, targets, scale) | count_uncertainty(predictive)
    if isinstance(predictive, Normal):
        half = conformal.half_widths(predictive, limit, coverage)
        miss = (targets - predictive.mean).abs()
        tally |= _sums(len(targets), {"covered": miss <= half, "width": 2 * half * scale})
        level = torch.erf(miss / predictive.std / math.sqrt(2))
        tally |= binned("level-rows", _confidence_bins(level, LEVEL_BINS))
        doubt, error = (predictive.std.log() * 200).floor(), (miss * scale).square()
    else:
        sets = conformal.prediction_sets(predictive, limit, coverage)
        covered = sets.gather(1, targets[:, None])
        tally |= _sums(len(targets), {"covered": covered, "set-size": sets})
        confidence, predicted = predictive.log_probabilities.exp().max(1)
        doubt = (-confidence.logit(1e-7) * _DOUBT_BINS_PER_LOGIT).floor()
        error = predicted != targets
        if sets.shape[1] == 2:
            tally |= _two_classes(predictive, targets, predicted)
    return tally | binned("doubt-rows", doubt) | binned("doubt-error", doubt, error)


def count_uncertainty(predictive: Predictive) -> Tally:
    """Scores crowd at zero, and among classes also at their ceiling of log(classes). So bins are
    equal in a score's logarithm, or in the logit of its share of the ceiling.

    A Gaussian's entropy exceeds its noise's by the mutual information, so the two rank alike.
    """
    if isinstance(predictive, Normal):
        places = 2 * [predictive.information.clamp(min=_LEAST_UNCERTAINTY).log()]
    else:
        ceiling = math.log(predictive.log_probabilities.shape[1])
        scores = predictive.epistemic, predictive.entropy
        places = [(score / ceiling).logit(_LEAST_UNCERTAINTY) for score in scores]
    named = zip(UNCERTAINTY_SCORES.values(), places, strict=True)
    return add(binned(name, (place * UNCERTAINTY_BINS_PER_NAT).floor()) for name, place in named)


def uncertainty_at(number: int, classes: int) -> float:
    """The score, in nats, in the middle of a bin. A regression has no `classes`."""
    odds = math.exp((number + 0.5) / UNCERTAINTY_BINS_PER_NAT)
    return math.log(classes) * odds / (1 + odds) if classes else odds


def _sums(rows: int, values: Mapping[str, Tensor]) -> Tally:
    return {"rows": float(rows)} | {name: float(v.double().sum()) for name, v in values.items()}


def _confidence_bins(confidence: Tensor, bins: int) -> Tensor:
    return ((confidence * bins).ceil() - 1).clamp(0, bins - 1)


def _two_classes(predictive: Categorical, targets: Tensor, predicted: Tensor) -> Tally:
    logit = predictive.log_probabilities.diff()[:, 0].clamp(-20, 20)
    bins = (logit * _SCORE_BINS_PER_LOGIT).floor()
    positive = targets == 1
    hits = {
        "true-positive": positive & (predicted == 1),
        "true-negative": ~positive & (predicted == 0),
    }
    return (
        _sums(len(targets), hits)
        | binned("positive", bins[positive])
        | binned("negative", bins[~positive])
    )


def auroc(positive: Mapping[int, float], negative: Mapping[int, float]) -> float | None:
    """The chance that a positive lies in a higher bin than a negative; a tie counts a half."""
    pairs = sum(positive.values()) * sum(negative.values())
    below = wins = 0.0
    for edge in sorted({*positive, *negative}):
        wins += positive.get(edge, 0.0) * (below + negative.get(edge, 0.0) / 2)
        below += negative.get(edge, 0.0)
    return wins / pairs if pairs else None


def figures(tally: Mapping[str, float]) -> dict[str, float]:
    """Every figure that the tally's rows can give; none if it has no rows."""
    rows = tally.get("rows", 0.0)
    if rows <= 0:
        return {}
    means = {
        "accuracy": "correct",
        "nll": "nll",
        "brier": "brier",
        "coverage": "covered",
        "set_size": "set-size",
        "width": "width",
    }
    result = {name: tally[key] / rows for name, key in means.items() if key in tally}
    if "squared-error" in tally:
        result = {"rmse": math.sqrt(max(tally["squared-error"], 0) / rows)} | result
    if confidence := bins_of(tally, "bin-confidence"):
        correct = bins_of(tally, "bin-correct")
        result["ece"] = sum(abs(c - correct.get(b, 0.0)) for b, c in confidence.items()) / rows
    positive, negative = bins_of(tally, "positive"), bins_of(tally, "negative")
    if (area := auroc(positive, negative)) is not None:
        result["auroc"] = area
    if positives := sum(positive.values()):
        result["sensitivity"] = tally.get("true-positive", 0.0) / positives
    if negatives := sum(negative.values()):
        result["specificity"] = tally.get("true-negative", 0.0) / negatives
    return result | {"rows": int(rows)}
