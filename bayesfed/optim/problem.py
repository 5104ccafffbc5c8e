"""The local problem, and what a solver of it offers."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class LocalProblem:
    """Minimise ess·E_q[mean loss] + KL(q ‖ factor) over a diagonal Gaussian q = (m, s).

    The tensors are flat, over the optimiser's distinct parameters that require a gradient, in
    order. They may be on any device, and are never written to. With the factor (η_p, s_p), a step:

        θ = m + ε/√s,  ε ~ N(0, I);   g = ess·∇ mean loss(θ);   ḡ ← β1·ḡ + (1−β1)·g
        d = (1−β2)·(g·(θ−m)·s + s_p − s);   s ← max(s + d + d²/(2s), floor)
        m ← m − lr·clip((ḡ/(1−β1^t) + s_p·m − η_p)/s, ±clip)

    which is IVON (Shen et al. 2024, arXiv 2402.17641) with the factor in place of weight decay.

    Attributes:
        mean, precision: where q starts.
        factor_eta, factor_precision: η_p and s_p. The factor's precision may be negative.
        clip: 0 for none.
        floor: the lower bound kept on s, which a negative s_p would otherwise drive to 0.
        seed: fixes the noise.
        fisher_scale: above 0, fisher_scale·g² replaces Price's curvature sample g·(θ−m)·s.
    """

    mean: Tensor
    precision: Tensor
    factor_eta: Tensor
    factor_precision: Tensor
    ess: float
    lr: float
    beta2: float
    clip: float
    floor: float
    seed: int
    beta1: float = 0.9
    fisher_scale: float = 0.0

    def __post_init__(self) -> None:
        for name in ("mean", "precision", "factor_eta", "factor_precision"):
            values = getattr(self, name)
            if values.shape != (self.mean.numel(),) or not values.numel():
                raise ValueError(
                    f"{name} must be flat, not empty and as long as mean ({self.mean.numel()}), "
                    f"got shape {tuple(values.shape)}"
                )
            low, high = map(float, torch.aminmax(values.detach()))
            if not (math.isfinite(low) and math.isfinite(high)):
                raise ValueError(f"{name} must be finite")
            if name == "precision" and low <= 0:
                raise ValueError(f"precision must be positive, but goes down to {low}")
        for name in ("ess", "lr", "beta1", "beta2", "clip", "floor", "fisher_scale"):
            check_setting(name, getattr(self, name))

    def check_size(self, size: int) -> None:
        """Refuse to be posed on a model with another number of weights."""
        if self.mean.numel() != size:
            raise ValueError(
                f"the problem has {self.mean.numel()} weights, "
                f"but the optimiser has {size} that require a gradient"
            )


class Solver(Protocol):
    """An optimiser that can be handed one `LocalProblem` after another."""

    def restart(self, problem: LocalProblem) -> None:
        """Move to the problem's start and forget all earlier steps."""

    def sampled_params(self, train: bool = False) -> AbstractContextManager[None]:
        """Hold a draw from q in the parameters; with `train`, keep its gradient for `step`."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the parameters' gradients."""

    def step(self) -> object:
        """Update q from the gradients kept since the last step."""

    def posterior(self) -> tuple[Tensor, Tensor]:
        """Return flat copies of q's mean and precision."""

    def diagnostics(self) -> dict[str, float]:
        """Return the shares of coordinate-steps `clipped` and `floored` since the restart."""


def check_setting(name: str, value: float) -> None:
    """Refuse a value of a `LocalProblem` or `FusedIVON` setting that is out of range, or NaN."""
    if name in ("ess", "hess_init"):
        valid, wanted = 0 < value < math.inf, "positive and finite"
    elif name == "clip_radius":
        valid, wanted = value > 0, "positive"
    elif name == "clip":
        valid, wanted = value >= 0, "0 or more"
    elif name == "beta1":
        valid, wanted = 0 <= value < 1, "at least 0 and below 1"
    elif name == "beta2":
        valid, wanted = 0 <= value <= 1, "between 0 and 1"
    else:
        valid, wanted = 0 <= value < math.inf, "finite and 0 or more"
    if not valid:
        raise ValueError(f"{name} must be {wanted}, got {value}")


def trainable(params: Iterable[Tensor]) -> list[Tensor]:
    """Return the parameters that a posterior covers, in its order."""
    return [p for p in dict.fromkeys(params) if p.requires_grad]
