"""Split conformal prediction (Vovk, Gammerman and Shafer 2005) from histograms that add.

A score is −log p(label) for classes and |residual|/std for numbers. Bins are equal in the score's
logarithm and a threshold is rounded up to its bin's edge, so binning never costs coverage.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from statistics import NormalDist

import torch
from torch import Tensor

from bayesfed.evaluation.sampler import Categorical, Normal, Predictive

_BINS_PER_NAT = 200
_LOWEST, _HIGHEST = -30, 30


def histogram(predictive: Predictive, targets: Tensor) -> Counter[str]:
    """How many rows' scores fall in each bin."""
    if isinstance(predictive, Normal):
        scores = (targets - predictive.mean).abs() / predictive.std
    else:
        scores = predictive.nll(targets)
    logs = scores.clamp(min=0).log().clamp(_LOWEST, _HIGHEST)
    return Counter(map(str, (logs * _BINS_PER_NAT).ceil().long().tolist()))


def rows_needed(coverage: float) -> int:
    """The fewest calibration rows with which `coverage` can be promised."""
    return math.ceil(coverage / (1 - coverage) - 1e-9)


def threshold(counts: Mapping[str, float], coverage: float) -> float | None:
    """The score that a new row stays under with probability `coverage`; None if rows are few."""
    rank = math.ceil((sum(counts.values()) + 1) * coverage - 1e-9)
    for edge in sorted(counts, key=int):
        rank -= int(counts[edge])
        if rank <= 0:
            return math.exp(int(edge) / _BINS_PER_NAT)
    return None


def prediction_sets(predictive: Categorical, limit: float | None, coverage: float) -> Tensor:
    """Membership as [rows, classes]. With no `limit`, the likeliest classes up to `coverage`."""
    if limit is not None:
        return -predictive.log_probabilities <= limit
    ranked, order = predictive.log_probabilities.exp().sort(dim=1, descending=True, stable=True)
    needed = ranked.cumsum(1) - ranked < coverage
    return torch.zeros_like(needed).scatter(1, order, needed)


def half_widths(predictive: Normal, limit: float | None, coverage: float) -> Tensor:
    """Half of each interval's width. With no `limit`, the Gaussian's own central interval."""
    return predictive.std * (NormalDist().inv_cdf((1 + coverage) / 2) if limit is None else limit)
