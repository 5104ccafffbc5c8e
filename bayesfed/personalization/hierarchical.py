"""`hierarchical`: a site's weights are the shared ones plus a Gaussian offset.

The offset has one variance for each parameter tensor, learned from the spread between sites.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from bayesfed.personalization import fitting
from bayesfed.personalization.cavity import cavity
from bayesfed.personalization.context import Candidate, PersonalizationContext
from bayesfed.posterior.gaussian import Gaussian
from bayesfed.posterior.spread import site_sums, widened

_TRIAL_INTERCEPT = 1.0
_TRIAL_SHARE = 0.1
"""The trial variance of any other weight's offset, as a share of the prior's variance."""


def spread(context: PersonalizationContext) -> tuple[Tensor, Tensor]:
    """This site's part in the equations for the offsets' variances."""
    network = context.network
    bias = network.head.bias if network.head is not None else None
    other = _TRIAL_SHARE / context.tuning.prior_precision
    trial = [_TRIAL_INTERCEPT if p is bias else other for p in network.parameters]
    factor = _factor(context, trial)
    fitted = fitting.under(context, context.shared, factor)
    return site_sums(factor, fitted.weights.gaussian, _sizes(context), trial)


def hierarchical(context: PersonalizationContext, variances: Sequence[float]) -> Candidate:
    fitted = fitting.under(context, context.shared, _factor(context, variances))
    return replace(fitted, name="hierarchical")


def _sizes(context: PersonalizationContext) -> list[int]:
    return [parameter.numel() for parameter in context.network.parameters]


def _factor(context: PersonalizationContext, variances: Sequence[float]) -> Gaussian:
    """Only a full covariance can give the site's rows back; a diagonal one counts them twice."""
    others = cavity(context) if context.exact else context.shared.weights.gaussian
    return widened(others, _sizes(context), variances)
