"""A diagonal Gaussian as the two rows (μ, ρ) with σ = softplus(ρ), in which pFedBayes works."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from bayesfed.posterior.gaussian import Gaussian


def to_coordinates(gaussian: Gaussian, first_rho: float) -> Tensor:
    """A point, such as the seeded first weights, is given `first_rho`."""
    if gaussian.is_point:
        return torch.stack([gaussian.mean, torch.full_like(gaussian.mean, first_rho)])
    deviation = gaussian.variance.sqrt()
    return torch.stack([gaussian.mean, deviation + (-torch.expm1(-deviation)).log()])


def from_coordinates(coordinates: Tensor) -> Gaussian:
    mean, rho = coordinates.detach().cpu()
    return Gaussian(mean.clone(), functional.softplus(rho).square())
