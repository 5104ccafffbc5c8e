"""A Gaussian over a model's parameters, flat for the maths and named for everything else."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bayesfed.posterior.gaussian import Gaussian

COVARIANCE = "covariance"


@dataclass(frozen=True)
class Layout:
    """The names and shapes of the trainable parameters, in their order in a flat vector."""

    shapes: Mapping[str, tuple[int, ...]]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of `flat` in the parameters' shapes."""
        parts = flat.split([math.prod(shape) for shape in self.shapes.values()])
        pairs = zip(self.shapes.items(), parts, strict=True)
        return {name: part.view(shape) for (name, shape), part in pairs}

    def join(self, named: Mapping[str, Tensor], suffix: str = "") -> Tensor:
        return torch.cat([named[name + suffix].detach().reshape(-1) for name in self.shapes])


@dataclass(frozen=True, eq=False)
class Weights:
    """What is known of a model: a Gaussian, and the buffers that stay out of its maths."""

    gaussian: Gaussian
    buffers: Mapping[str, Tensor] = field(default_factory=dict)

    def named(self, layout: Layout, variance: bool = True) -> dict[str, Tensor]:
        """`<parameter>.mean`, `<parameter>.variance`, `<buffer>.buffer` and `covariance`."""
        named = {f"{n}.mean": part for n, part in layout.split(self.gaussian.mean).items()}
        if variance:
            parts = layout.split(self.gaussian.marginal_variance.contiguous())
            named |= {f"{name}.variance": part for name, part in parts.items()}
            if self.gaussian.full:
                named[COVARIANCE] = self.gaussian.variance
        return named | {f"{name}.buffer": buffer for name, buffer in self.buffers.items()}

    @classmethod
    def from_named(cls, named: Mapping[str, Tensor], layout: Layout) -> Weights:
        mean = layout.join(named, ".mean")
        if COVARIANCE in named:
            gaussian = Gaussian(mean, named[COVARIANCE].clone())
        elif f"{next(iter(layout.shapes))}.variance" in named:
            gaussian = Gaussian(mean, layout.join(named, ".variance"))
        else:
            gaussian = Gaussian.point(mean)
        return cls(gaussian, buffers_in(named))

    def packed(self) -> dict[str, Tensor]:
        """The same as flat tensors, which need no layout and are read back without a copy."""
        packed = {"mean": self.gaussian.mean}
        if not self.gaussian.is_point:
            packed["variance"] = self.gaussian.variance
        return packed | {f"{name}.buffer": buffer for name, buffer in self.buffers.items()}

    @classmethod
    def from_packed(cls, packed: Mapping[str, Tensor]) -> Weights:
        mean = packed["mean"]
        spread = "variance" in packed
        gaussian = Gaussian(mean, packed["variance"]) if spread else Gaussian.point(mean)
        return cls(gaussian, buffers_in(packed))


def buffers_in(named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        key.removesuffix(".buffer"): tensor.clone()
        for key, tensor in named.items()
        if key.endswith(".buffer")
    }
