"""What a likelihood offers, so that no method, solver or report need know the kind of target."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, Protocol

import torch
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from bayesfed.errors import UserError
from bayesfed.likelihoods.predictive import Draws, Predictive
from bayesfed.optim.newton_likelihoods import Quadrature, Rule
from bayesfed.settings import Settings
from bayesfed.settings.parts import Part

LEAST_DISPERSION = 1e-10
"""The floor under a learned dispersion, which a perfect fit would otherwise drive to 0."""

Squashing = Literal["", "sigmoid", "softmax"]
"""How a model turns its logits into probabilities, if it does."""


class Target(Protocol):
    """What the sites have agreed of the target."""

    @property
    def task(self) -> str: ...
    @property
    def classes(self) -> list[str]: ...
    @property
    def class_counts(self) -> list[int]: ...
    @property
    def target_mean(self) -> float: ...
    @property
    def target_scale(self) -> float: ...


class Readout(BaseModel):
    """A likelihood's own parameters, which lie outside the posterior."""

    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, validate_by_name=True, serialize_by_alias=True
    )

    logit_scale: float = 1.0
    logit_offset: list[float] = []
    dispersion: float = Field(1.0, alias="noise_variance")

    @property
    def noise_variance(self) -> float:
        """The dispersion of a Gaussian, in the standardised target's units."""
        return self.dispersion

    def replace(self, **fields: Any) -> Readout:
        return self.model_copy(update=fields)


@dataclass(frozen=True)
class Wording:
    """How a report speaks of this kind of target."""

    headline: str
    """The figure that stands beside NLL."""
    region: str
    """What holds the truth with the stated coverage."""
    stated: str
    observed: str
    """The axes of the reliability diagram."""
    error: str
    """What deferring the least sure rows should lower."""


class Likelihood(Part, ABC):
    """Outputs are shaped [..., rows, outputs], and targets [rows]."""

    task: ClassVar[str]
    wording: ClassVar[Wording]
    tallied: ClassVar[str]
    """The count, beside the NLL, that every tally of these targets has."""
    ratio: ClassVar[str] = ""
    """What the exponential of a linear model's coefficient is called, if it means anything."""
    standardize: ClassVar[bool] = True
    """False if the targets must reach `nll` as they are, as counts must."""
    conjugate: ClassVar[bool] = False
    """Whether a linear model's posterior is Gaussian, with a precision that is ∝ 1/dispersion."""
    gradient_tells_curvature: ClassVar[bool] = False
    """Whether a squared gradient measures the curvature, as `recipe=tuned` assumes."""

    outputs: int = 1
    """How many numbers a model gives for a row."""
    has_dispersion: bool = False
    learns_dispersion: bool = False

    def __init__(self, settings: Settings, target: Target) -> None:
        super().__init__(settings)
        self.target = target

    @classmethod
    def check(cls, settings: Settings) -> None:
        if settings.data_task not in (None, cls.task):
            raise UserError(f"likelihood={cls.name} is for data.task={cls.task}")

    def encode(self, values: NDArray[Any]) -> Tensor:
        """Targets as `nll` takes them, from class numbers or from amounts in their own units."""
        return torch.tensor(values)

    @abstractmethod
    def nll(self, outputs: Tensor, targets: Tensor, dispersion: float) -> Tensor:
        """Each row's negative log likelihood."""

    def loss(self, outputs: Tensor, targets: Tensor, dispersion: float) -> Tensor:
        """The mean of `nll` over a batch, up to a constant."""
        return self.nll(outputs, targets, dispersion).mean()

    @abstractmethod
    def for_own_loss(self, outputs: Tensor) -> Tensor:
        """The outputs as a `model.loss` usually takes them."""

    def squashing(self, outputs: Tensor) -> Squashing:
        """The last step that a model seems to have, from its `outputs` under many weights."""
        return ""

    def unsquashed(self, outputs: Tensor, squashing: Squashing) -> Tensor:
        """The outputs before that step."""
        return outputs

    def out_of_reach(self, outputs: Tensor, targets: Tensor) -> bool:
        """Whether a model whose weights give only such `outputs` could not fit these targets."""
        return False

    def dispersion_step(self, outputs: Tensor, targets: Tensor, dispersion: float) -> Tensor:
        """Each row's term of an EM step: the mean over all rows is the next dispersion."""
        raise NotImplementedError

    def newton_rule(self, outputs: int, dispersion: float, seed: int) -> Rule | None:
        """The expected loss under Gaussian outputs. Without it there is no `family=full`."""
        nll = partial(self.nll, dispersion=dispersion)
        return Quadrature(nll, len(self.target.classes)) if outputs == 1 else None

    @torch.enable_grad()
    def curvature(self, outputs: Tensor, targets: Tensor, dispersion: float) -> Tensor:
        """The diagonal of each row's Fisher information in its outputs; here the empirical one."""
        outputs = outputs.detach().requires_grad_()
        return torch.autograd.grad(self.nll(outputs, targets, dispersion).sum(), outputs)[0] ** 2

    @abstractmethod
    def predictive(self, draws: Draws, readout: Readout) -> Predictive:
        """The distribution of each row's target, averaged over the draws."""

    @abstractmethod
    def first_readout(self) -> Readout:
        """Before anything is fitted."""

    @abstractmethod
    def fits_readout(self, linear: bool) -> bool:
        """Whether held-back rows should choose among the `rescaled` readouts."""

    @abstractmethod
    def rescaled(self, readout: Readout, step: int) -> Readout:
        """The readout so many steps along a fixed grid, on which all sites' curves add."""

    @abstractmethod
    def output_map(self, readout: Readout, outputs: int) -> tuple[float, Tensor]:
        """The factor and shift from outputs to calibrated logits, or to the target's units."""

    def effect(self, column: str) -> str:
        """What a linear model's coefficient is a change in. `column` names the target."""
        return "the model's output"

    @abstractmethod
    def fails(self, own: Mapping[str, float], usual: Mapping[str, float], least_nll: float) -> bool:
        """Whether a site's figures, with an NLL surely above `least_nll`, are far from usual."""

    def figures(self, dispersion: float) -> dict[str, float]:
        """Its parameters, for a round's line of metrics."""
        return {"dispersion": dispersion} if self.has_dispersion else {}
