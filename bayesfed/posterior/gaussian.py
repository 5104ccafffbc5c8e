"""Gaussians over a flat vector of weights, in moment and in natural form.

A spread with one dimension is a diagonal; one with two is a full matrix.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

CHUNK = 1 << 17
"""Temporaries of this many coordinates stay in cache, however large the model is."""


def invert(spread: Tensor) -> Tensor:
    """Turn a variance into a precision, or back. A matrix must be positive definite."""
    if spread.ndim == 1:
        return spread.reciprocal()
    return torch.cholesky_inverse(torch.linalg.cholesky(spread)).contiguous()


def apply(spread: Tensor, vector: Tensor) -> Tensor:
    """Multiply `vector` by a diagonal or full `spread`."""
    return spread * vector if spread.ndim == 1 else spread @ vector


def is_positive(spread: Tensor) -> bool:
    """Whether `spread` is finite and positive definite."""
    low, high = map(float, torch.aminmax(spread))
    if not (math.isfinite(low) and math.isfinite(high)):
        return False
    if spread.ndim == 1:
        return low > 0
    return int(torch.linalg.cholesky_ex(spread).info) == 0


@dataclass(frozen=True, eq=False)
class Natural:
    """Natural parameters λ = (η, s): precision s and η = s·m. They add and scale.

    The precision may be negative, as in a dual variable or a factor.
    """

    eta: Tensor
    precision: Tensor

    @classmethod
    def isotropic(cls, mean: Tensor, precision: float) -> Natural:
        return cls(mean * precision, torch.full_like(mean, precision))

    def add_(self, other: Natural, scale: float = 1.0) -> None:
        """Add `scale` times `other` in place."""
        self.eta.add_(other.eta, alpha=scale)
        self.precision.add_(other.precision, alpha=scale)

    def __add__(self, other: Natural) -> Natural:
        return Natural(self.eta + other.eta, self.precision + other.precision)

    def __sub__(self, other: Natural) -> Natural:
        return Natural(self.eta - other.eta, self.precision - other.precision)

    def __mul__(self, scale: float) -> Natural:
        return Natural(self.eta * scale, self.precision * scale)

    __rmul__ = __mul__

    def __truediv__(self, scale: float) -> Natural:
        return self * (1 / scale)

    def gaussian(self, reuse: bool = False) -> Gaussian:
        """The same distribution by its moments. The precision must be positive.

        With `reuse` the result may take over this one's memory, which is then no longer valid.
        """
        return Gaussian(*_other_form(self.eta, self.precision, reuse))


def _other_form(location: Tensor, spread: Tensor, reuse: bool) -> tuple[Tensor, Tensor]:
    if reuse and spread.ndim == 1:
        return location.mul_(spread.reciprocal_()), spread
    spread = invert(spread)
    return apply(spread, location), spread


@dataclass(frozen=True, eq=False)
class Gaussian:
    """A mean with a diagonal variance or a full covariance. Zero variance is a point estimate."""

    mean: Tensor
    variance: Tensor

    @classmethod
    def point(cls, mean: Tensor) -> Gaussian:
        """All mass at `mean`."""
        return cls(mean, mean.new_zeros(1).expand_as(mean))

    @property
    def full(self) -> bool:
        return self.variance.ndim == 2

    @property
    def is_point(self) -> bool:
        # Any other Gaussian has positive variance throughout, so one entry tells.
        return float(self.marginal_variance[0]) == 0

    @property
    def marginal_variance(self) -> Tensor:
        return self.variance.diagonal() if self.full else self.variance

    def natural(self, reuse: bool = False) -> Natural:
        """With `reuse` the result may take over this one's memory."""
        return Natural(*_other_form(self.mean, self.variance, reuse))

    def sample(self, generator: torch.Generator) -> Tensor:
        noise = torch.randn(self.mean.shape, generator=generator, dtype=self.mean.dtype)
        root = torch.linalg.cholesky(self.variance) if self.full else self.variance.sqrt()
        return self.mean + apply(root, noise)
