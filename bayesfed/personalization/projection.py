"""`projection`: the way from the global model to the site's own, which needs no rows."""

from __future__ import annotations

import math
from itertools import zip_longest

from torch import Tensor

from bayesfed.evaluation.sampler import Readout
from bayesfed.personalization.context import Candidate
from bayesfed.posterior.projection import project, strength_for
from bayesfed.posterior.weights import Weights
from bayesfed.settings import Settings

STEPS = (0.0, 1 / 3, 1.0, 3.0, math.inf)
"""The λ of each step of a sweep, whose local weights are 0, ¼, ½, ¾ and 1."""


def projection(shared: Candidate, local: Candidate, settings: Settings) -> Candidate:
    """At the λ or the radius that `settings` give."""
    strength = 1.0 if settings.projection_lambda is None else settings.projection_lambda
    if settings.projection_radius is not None:
        ends = shared.weights.gaussian, local.weights.gaussian
        strength = strength_for(*ends, settings.projection_metric, settings.projection_radius)
    return blend(shared, local, settings, strength)


def blend(shared: Candidate, local: Candidate, settings: Settings, strength: float) -> Candidate:
    """Buffers and readouts move in step with the posterior, so the ends are the two models."""
    share = 1 - 1 / (1 + strength)
    name = "projection" if shared.name == "none" else f"{shared.name}+projection"
    if share in (0, 1):
        end = local if share else shared
        return Candidate(name, end.weights, end.readout, None if share else 0.0)
    first, second = shared.weights, local.weights
    metric = settings.projection_metric
    gaussian = project(first.gaussian, second.gaussian, metric, strength=strength)
    buffers = {key: _between(b, second.buffers[key], share) for key, b in first.buffers.items()}
    readout = readout_between(shared.readout, local.readout, share)
    return Candidate(name, Weights(gaussian, buffers), readout, strength)


def readout_between(near: Readout, far: Readout, share: float) -> Readout:
    offsets = zip_longest(near.logit_offset, far.logit_offset, fillvalue=0.0)
    return Readout(
        logit_scale=near.logit_scale * (far.logit_scale / near.logit_scale) ** share,
        logit_offset=[(1 - share) * one + share * other for one, other in offsets],
        noise_variance=near.noise_variance * (far.noise_variance / near.noise_variance) ** share,
    )


def _between(first: Tensor, second: Tensor, share: float) -> Tensor:
    """Counters stay the global model's, and so do the infinities of a mask."""
    if not first.is_floating_point():
        return first
    return first.where(first == second, first.lerp(second, share))
