"""Weighted averages of Gaussians, each the minimiser of a weighted sum of divergences."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Literal, get_args

import torch
from torch import Tensor

from bayesfed.errors import UserError
from bayesfed.posterior.gaussian import CHUNK, Gaussian, Natural, invert, is_positive

Kind = Literal["rkl", "w2", "eaa"]


def barycentre(kind: Kind, members: Iterable[tuple[float, Gaussian]]) -> Gaussian:
    """The Gaussian q nearest to `members`, pairs (w_k, q_k) whose weights need not sum to 1.

    - `rkl` minimises Σ w_k·KL(q ‖ q_k): it averages natural parameters.
    - `w2` minimises Σ w_k·W₂²(q, q_k): it averages means and standard deviations.
    - `eaa` minimises the squared distance in moments: it averages means and variances.

    Members are read once, in order, and never written to, so they may come lazily from disk.
    `w2` and `eaa` take point estimates too. `w2` has no closed form for full covariances.
    """
    if kind not in get_args(Kind):
        raise UserError(f"Unknown barycentre {kind!r}: choose rkl, w2 or eaa.")
    total = 0.0
    location = spread = torch.empty(0)
    for weight, member in members:
        if not 0 <= weight < math.inf:
            raise UserError(f"A barycentre's weights must be finite and at least 0, not {weight}.")
        if weight == 0:
            continue
        if kind == "w2" and member.full:
            raise UserError("The w2 barycentre needs diagonal Gaussians: choose rkl or eaa.")
        if kind == "rkl" and not is_positive(member.variance):
            raise UserError("The rkl barycentre needs positive variances: choose w2 or eaa.")
        if total == 0:
            location = member.mean.new_zeros(member.mean.shape)
            spread = member.variance.new_zeros(member.variance.shape)
        if member.mean.shape != location.shape or member.variance.shape != spread.shape:
            raise UserError(
                f"A barycentre's members differ in shape: variances {tuple(spread.shape)} "
                f"and {tuple(member.variance.shape)}."
            )
        total += weight
        # A running average cannot overflow, whatever the scale of the weights.
        _blend(kind, location, spread, member, weight / total)
    if total == 0:
        raise UserError("A barycentre needs at least one member with a positive weight.")

    if kind != "rkl":
        return Gaussian(location, spread.square_() if kind == "w2" else spread)
    if spread.ndim == 2:
        return Natural(location, spread).gaussian()
    return Gaussian(location.div_(spread), spread.reciprocal_())


def _blend(kind: Kind, location: Tensor, spread: Tensor, member: Gaussian, share: float) -> None:
    """Move the running averages towards `member`, in the coordinates that `kind` averages."""
    step = len(location) if member.full else CHUNK
    for start in range(0, len(location), step):
        part = slice(start, start + step)
        mean, width = member.mean[part], member.variance[part]
        if kind == "rkl":
            width = invert(width)
            mean = width @ mean if member.full else width * mean
        elif kind == "w2":
            width = width.sqrt()
        location[part].lerp_(mean.to(location.dtype), share)
        spread[part].lerp_(width.to(spread.dtype), share)
