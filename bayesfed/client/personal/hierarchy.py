"""`hierarchical`: a site's weights are the shared ones plus a Gaussian offset.

The offset has one variance for each parameter tensor, learned from the spread between sites.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from bayesfed.client.personal import fitting
from bayesfed.client.personal.cavity import cavity
from bayesfed.client.personal.footing import Candidate, Footing
from bayesfed.client.personal.head import fit_head, head_positions, with_head
from bayesfed.posterior.gaussian import Gaussian
from bayesfed.posterior.spread import site_sums, widened

_TRIAL_INTERCEPT = 1.0
_TRIAL_SHARE = 0.1
"""The trial variance of any other weight's offset, as a share of the prior's variance."""


def spread(footing: Footing) -> tuple[Tensor, Tensor]:
    """This site's part in the equations for the offsets' variances."""
    network = footing.network
    bias = network.head.bias if network.head is not None else None
    other = _TRIAL_SHARE / footing.tuning.prior_precision
    trial = [_TRIAL_INTERCEPT if p is bias else other for p in network.parameters]
    factor = _factor(footing, trial)
    return site_sums(factor, _fit(footing, factor).weights.gaussian, _sizes(footing), trial)


def hierarchical(footing: Footing, variances: Sequence[float]) -> Candidate:
    return replace(_fit(footing, _factor(footing, variances)), name="hierarchical")


def _sizes(footing: Footing) -> list[int]:
    return [parameter.numel() for parameter in footing.network.parameters]


def _factor(footing: Footing, variances: Sequence[float]) -> Gaussian:
    """Only a full covariance can give the site's rows back; a diagonal one counts them twice."""
    others = cavity(footing) if footing.exact else footing.shared.weights.gaussian
    return widened(others, _sizes(footing), variances)


def _fit(footing: Footing, factor: Gaussian) -> Candidate:
    start = footing.shared
    if not footing.exact and footing.network.head is not None:
        # An intercept may have far to go, and IVON's steps are short.
        variance = factor.variance[head_positions(footing.network)]
        head = fit_head(footing, footing.tuning.temperature / variance)
        start = with_head(footing, start.name, Gaussian.point(head.mean))
    return fitting.under(footing, start, factor)
