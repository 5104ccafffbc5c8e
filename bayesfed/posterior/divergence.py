"""How far apart two Gaussians are. Either may be diagonal or full; sums are in float64."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from bayesfed.errors import UserError
from bayesfed.posterior.gaussian import Gaussian, is_positive


def kl(q: Gaussian, p: Gaussian) -> float:
    """KL(q ‖ p) in nats; infinite if q is a point estimate."""
    q, p = alike(q, p)
    if not is_positive(p.variance):
        raise UserError("KL(q ‖ p) needs p to have a positive variance.")
    if not is_positive(q.variance):
        return math.inf
    gap = q.mean.double() - p.mean
    if q.full:
        root = torch.linalg.cholesky(p.variance.double())
        both = torch.cat([gap[:, None], torch.linalg.cholesky(q.variance.double())], dim=1)
        whitened = torch.linalg.solve_triangular(root, both, upper=False)
        ratio = whitened.diagonal(1).square()
        rest = whitened.tril().square().sum()
    else:
        ratio = q.variance.double() / p.variance
        rest = (gap.square() / p.variance).sum()
    return float(rest + (ratio - 1 - ratio.log()).sum()) / 2


def wasserstein2(a: Gaussian, b: Gaussian) -> float:
    """The Wasserstein-2 distance, not its square. Point estimates are allowed."""
    first, second = aligned_roots(*alike(a, b))
    return math.sqrt((a.mean.double() - b.mean).square().sum() + (first - second).square().sum())


def alike(a: Gaussian, b: Gaussian) -> tuple[Gaussian, Gaussian]:
    """The two in one family: full if either is."""
    if a.mean.shape != b.mean.shape:
        raise UserError(f"The Gaussians differ in size: {len(a.mean)} and {len(b.mean)} weights.")
    if a.full == b.full:
        return a, b
    if a.full:
        return a, Gaussian(b.mean, b.variance.diag())
    return Gaussian(a.mean, a.variance.diag()), b


def aligned_roots(a: Gaussian, b: Gaussian) -> tuple[Tensor, Tensor]:
    """Square roots of two like spreads, rotated to lie as close together as they can.

    Their distance is the Bures distance and the line between them its geodesic. Unlike the
    textbook formula this inverts nothing, so singular covariances need no special case.
    """
    if not a.full:
        return a.variance.double().sqrt(), b.variance.double().sqrt()
    first, second = _root(a.variance), _root(b.variance)
    left, _, right = torch.linalg.svd(second.T @ first)
    return first, second @ left @ right


def _root(covariance: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(covariance.double())
    root: Tensor = vectors * values.clamp_min(0).sqrt()
    return root
