"""Scales that differ: between the features of a series, and between the sites' arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesfed.data.tables.text import listed
from bayesfed.diagnostic import Diagnostic

Floats = NDArray[np.float64]

FLATTENED = 10.0
"""A feature that one scale for all leaves so many times too small is barely learned from."""
NEARLY_FLATTENED = 5.0
"""From here a site describes each feature, so that all sites do if one of them needs it."""
_JUMP = 3.0
"""How much a feature differs from its neighbour, as an image's column does not."""

_OTHER_UNIT, _OTHER_UNIT_IF_SKEWED = 5.0, 15.0
"""The ratio of two sites' scales that their rows do not explain, and that their labels do not."""
_ANY_UNIT, _SAME_RATIO, _TIGHT = 2.0, 1.25, 0.35
"""Pounds for kilograms: mean and deviation both twice as large, in a column of little spread."""
_APART = 10.0
"""Deviations between two sites' means. Those of different species of iris are 7 apart."""
_SPARSE = 3.0
"""A column whose deviation is so many times its mean may be mostly 0, and varies by chance."""
_FEWEST_ROWS = 20
"""The deviation of fewer rows says little."""


def feature_axis(sample: NDArray[Any]) -> tuple[int, float]:
    """The axis of a row along which scales differ most, and how far one scale flattens a feature.

    An image's margin is small too, but it is mostly one value, and much like the column beside it.
    """
    found = (0, 0.0)
    for axis in (0, 1) if sample.ndim == 3 else (sample.ndim - 2,):
        values = np.moveaxis(sample, axis + 1, 0).reshape(sample.shape[axis + 1], -1)
        mean, deviation = values.mean(1), values.std(1)
        low, high = np.quantile(values, (0.25, 0.75), axis=1)
        step = np.abs(np.diff(mean))
        before, after = np.hypot(step, deviation[:-1]), np.hypot(step, deviation[1:])
        neighbour = np.maximum(np.append(0, before), np.append(after, 0))
        apart = deviation[(high > low) & (neighbour > _JUMP * deviation)]
        if len(apart) and (ratio := float(values.std() / apart.min())) > found[1]:
            found = axis, ratio
    return found


@dataclass(frozen=True, eq=False)
class SiteScale:
    """A site's columns. `mix` may explain a difference: its classes' shares, or its mean target."""

    rows: int
    mean: Floats
    deviation: Floats
    mix: Floats


def compare_sites(
    sites: Mapping[str, SiteScale], names: Sequence[str], what: str
) -> list[Diagnostic]:
    """A site is at odds in a column if it differs from most others, or from the only other."""
    sites = {site: own for site, own in sites.items() if own.rows >= _FEWEST_ROWS}
    # The largest sites serve as the measure, which bounds the work for thousands.
    peers = sorted(sites, key=lambda site: -sites[site].rows)[:9]
    found = []
    for site, own in sites.items() if len(sites) > 2 else [(s, sites[s]) for s in peers[1:]]:
        others = [peer for peer in peers if peer != site]
        votes = np.array([_differ(own, sites[peer]) for peer in others])
        odd = np.flatnonzero(votes.mean(0) > 0.5)
        if len(odd):
            at, peer = odd[0], others[votes[:, odd[0]].argmax()]
            here, there = (f"{s.mean[at]:.3g} ± {s.deviation[at]:.3g}" for s in (own, sites[peer]))
            which = f" {listed(names[k] for k in odd.tolist())}" if names else ""
            finding = (
                f"Site {site!r} seems to have another unit or coding than the others in {what}"
                f"{which}: {here} there, and {there} at {peer!r}."
            )
            advice = "Convert the values in that site's data.source, so that all sites agree."
            found.append(
                Diagnostic(name="site-scale", finding=finding, advice=advice, serious=True)
            )
    return found[: len(peers)]


@np.errstate(all="ignore")
def _differ(one: SiteScale, other: SiteScale) -> NDArray[np.bool_]:
    skewed = np.abs(one.mix - other.mix).sum() > 0.5  # A quarter of the rows have other classes.
    means = np.array([one.mean, other.mean])
    deviations = np.array([one.deviation, other.deviation])
    spreads, sizes = np.log(one.deviation / other.deviation), np.log(one.mean / other.mean)
    ratio, mismatch = np.exp(np.abs(spreads)), np.exp(np.abs(spreads - sizes))
    variation = (deviations / np.abs(means)).max(0)
    least = _OTHER_UNIT_IF_SKEWED if skewed else _OTHER_UNIT
    # Under another unit the mean moves with the deviation, however skewed the column is.
    scaled = (ratio > least) & (variation < _SPARSE) & (mismatch < _SPARSE)
    centred = (means < 0).any(0) & (np.abs(means) < deviations / _SPARSE).all(0)
    scaled |= (ratio > least) & centred
    scaled |= (ratio > least) & (np.median(np.nan_to_num(ratio, nan=1, posinf=1)) > least)
    if not skewed:
        scaled |= (ratio > _ANY_UNIT) & (mismatch < _SAME_RATIO) & (variation < _TIGHT)
    shifted = np.abs(one.mean - other.mean) > _APART * deviations.max(0)
    # Two values a step apart have the variance p(1 − p), which tells 0/1 from 1/2.
    share = means % 1
    two_valued = np.isclose(deviations**2, share * (1 - share), rtol=1e-4).all(0)
    recoded = two_valued & (np.floor(means).min(0) == 0) & (np.floor(means).max(0) == 1)
    return np.asarray((scaled | shifted | recoded) & (deviations > 0).all(0))
