"""Personalisation by projection (Jamoussi, Serra, Stavrou and Kountouris, arXiv 2509.10132)."""

from __future__ import annotations

import math
from typing import Literal

import torch

from bayesfed.errors import UserError
from bayesfed.posterior.barycentre import barycentre
from bayesfed.posterior.divergence import aligned_roots, alike, kl, wasserstein2
from bayesfed.posterior.gaussian import Gaussian, is_positive


def project(
    shared: Gaussian,
    local: Gaussian,
    metric: Literal["w2", "rkl"],
    *,
    strength: float | None = None,
    radius: float | None = None,
) -> Gaussian:
    """The Gaussian q nearest to `shared` within a ball round `local`.

    Give the ball's `radius`, which bounds W₂(q, local) or KL(q ‖ local), or else its multiplier
    `strength`, the paper's λ: q is the barycentre of the two with weight λ/(1+λ) on `local`.
    Strength 0 or an infinite radius gives `shared`; radius 0 or an infinite strength, `local`.
    """
    shared, local = _comparable(shared, local, metric)
    # `share` is the weight on the shared posterior.
    if strength is not None and radius is None:
        share = 1 / (1 + _checked("strength", strength))
    elif radius is not None and strength is None:
        share = _share_within(shared, local, metric, _checked("radius", radius))
    else:
        raise UserError("Projection takes either a strength (lambda) or a radius.")

    if share in (0, 1):
        return shared if share else local
    if metric == "rkl" or not shared.full:
        return barycentre(metric, [(share, shared), (1 - share, local)])
    root = torch.lerp(*aligned_roots(local, shared), share)
    mean = local.mean.to(shared.mean.dtype).lerp(shared.mean, share)
    return Gaussian(mean, (root @ root.T).to(mean.dtype))


def strength_for(
    shared: Gaussian, local: Gaussian, metric: Literal["w2", "rkl"], radius: float
) -> float:
    """The `strength` with which `project` gives the same as with `radius`."""
    share = _share_within(*_comparable(shared, local, metric), metric, _checked("radius", radius))
    return (1 - share) / share if share else math.inf


def _comparable(shared: Gaussian, local: Gaussian, metric: str) -> tuple[Gaussian, Gaussian]:
    if metric not in ("w2", "rkl"):
        raise UserError(f"Unknown projection metric {metric!r}: choose w2 or rkl.")
    shared, local = alike(shared, local)
    if metric == "rkl" and not (is_positive(shared.variance) and is_positive(local.variance)):
        raise UserError("Projection under rkl needs positive variances: choose w2.")
    return shared, local


def _checked(name: str, value: float) -> float:
    if not value >= 0:
        raise UserError(f"The projection's {name} must be at least 0, not {value}.")
    return value


def _share_within(shared: Gaussian, local: Gaussian, metric: str, radius: float) -> float:
    """The greatest weight on `shared` that keeps the barycentre inside the ball."""
    if radius == 0:
        return 0.0
    distance = wasserstein2(shared, local) if metric == "w2" else kl(shared, local)
    if distance <= radius:
        return 1.0
    if metric == "w2":
        return radius / distance

    # Where `local` is standard normal and `shared` diagonal, KL along the path is a plain sum,
    # so the bisection factors no matrix.
    gap = shared.mean.double() - local.mean
    if shared.full:
        root = torch.linalg.cholesky(local.variance.double())
        both = torch.cat([gap[:, None], torch.linalg.cholesky(shared.variance.double())], dim=1)
        whitened = torch.linalg.solve_triangular(root, both, upper=False)
        axes, deviation, _ = torch.linalg.svd(whitened[:, 1:])
        variance, square = deviation.square(), (axes.T @ whitened[:, 0]).square()
    else:
        variance, square = shared.variance.double() / local.variance, gap.square() / local.variance

    # Bisect the log odds, since very unequal precisions put the answer close to an end.
    low, high = -36.0, 36.0
    while high - low > 1e-10:
        middle = (low + high) / 2
        share = 1 / (1 + math.exp(-middle))
        ratio = variance / (share + (1 - share) * variance)
        terms = square * (share * ratio / variance).square() + (ratio - 1 - ratio.log())
        low, high = (middle, high) if terms.sum() / 2 <= radius else (low, middle)
    return 1 / (1 + math.exp(-low))
