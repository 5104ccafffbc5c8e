"""Split conformal prediction (Vovk, Gammerman and Shafer 2005) from histograms that add.

Bins are equal in a score's logarithm, and a threshold is rounded up to its bin's edge, so binning
never costs coverage.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping

from torch import Tensor

_BINS_PER_NAT = 200
"""Rounding up then widens an interval by 0.5% at most."""
_LOWEST, _HIGHEST = -30, 30


def histogram(scores: Tensor) -> Counter[str]:
    """How many of the scores fall in each bin."""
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
