"""Telling a well-formed reply that would take over the model from an honest one.

Sites differ in size by orders of magnitude, so a reply is judged against the median of its peers.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from bayesfed.posterior.gaussian import Gaussian

_FEWEST_PEERS = 3
_MOST_PRECISION = 1e20
_FAR = 5


@dataclass(frozen=True)
class Bearing:
    """How hard a reply pulls: its mean and largest precision, and how far its mean has moved."""

    precision: float
    peak: float
    distance: float
    ess: float

    @classmethod
    def of(cls, local: Gaussian, start: Tensor, ess: float) -> Bearing:
        distance = float(torch.dist(local.mean, start)) / math.sqrt(len(start))
        if local.is_point:
            return cls(0.0, 0.0, distance, ess)
        precision = local.marginal_variance.reciprocal()
        return cls(float(precision.mean()), float(precision.max()), distance, ess)


def screen(
    bearings: Mapping[str, Bearing], limit: float, start: Gaussian, full: bool
) -> dict[str, str]:
    """The sites to leave out of a round, each with the reason. A `limit` of 0 leaves out none."""
    if not limit or not bearings:
        return {}
    peers = list(bearings.values())
    compare = len(peers) >= _FEWEST_PEERS
    precision = statistics.median(b.precision for b in peers)
    per_row = statistics.median(b.precision / b.ess for b in peers)
    peak = statistics.median(b.peak for b in peers)
    distance = statistics.median(b.distance for b in peers)
    size = float(start.mean.norm()) / math.sqrt(len(start.mean))
    # An exact solver reports a site's true curvature, which differs more than a running estimate.
    surer = limit**2 if full else limit

    def reason(b: Bearing) -> str | None:
        if not (b.peak < _MOST_PRECISION and math.isfinite(b.distance)):
            return "its variance or its mean is beyond what any data could give"
        if not compare:
            return None
        if b.precision > surer * precision and b.precision / b.ess > surer * per_row:
            return f"it is {b.precision / precision:.3g} times as sure as the median site"
        if b.peak > surer * limit**2 * peak and b.peak / b.ess > surer * per_row:
            return f"of some weight it is {b.peak / peak:.3g} times as sure as the median site"
        if b.distance > max(_FAR * limit * distance, size):
            return f"its mean moved by {b.distance:.3g}, and the median site's by {distance:.3g}"
        return None

    return {site: why for site, bearing in bearings.items() if (why := reason(bearing))}
