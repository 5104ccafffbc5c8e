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
    fitted = fitting.under(footing, footing.shared, factor)
    return site_sums(factor, fitted.weights.gaussian, _sizes(footing), trial)


def hierarchical(footing: Footing, variances: Sequence[float]) -> Candidate:
    fitted = fitting.under(footing, footing.shared, _factor(footing, variances))
    return replace(fitted, name="hierarchical")


def _sizes(footing: Footing) -> list[int]:
    return [parameter.numel() for parameter in footing.network.parameters]


def _factor(footing: Footing, variances: Sequence[float]) -> Gaussian:
    """Only a full covariance can give the site's rows back; a diagonal one counts them twice."""
    others = cavity(footing) if footing.exact else footing.shared.weights.gaussian
    return widened(others, _sizes(footing), variances)
