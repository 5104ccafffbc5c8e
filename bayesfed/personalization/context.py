"""What a personaliser is given, and what it gives back."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from bayesfed.data.rows import Rows
from bayesfed.evaluation.sampler import Readout, Sampler
from bayesfed.evaluation.scoring import best_readout, fits_scale, scale_curve, squared_residual
from bayesfed.models.network import Network
from bayesfed.posterior.gaussian import Gaussian
from bayesfed.posterior.weights import Weights
from bayesfed.settings import Settings
from bayesfed.training.recipes import Tuning
from bayesfed.training.trainer import Trainer

QUICK_SAMPLES = 8
"""Draws behind a comparison of candidates, which all meet the same draws."""
_NOISE_PRIOR_ROWS = 10


@dataclass(frozen=True, eq=False)
class Candidate:
    """A model that a site might keep. `strength` is its personaliser's λ or β."""

    name: str
    weights: Weights
    readout: Readout
    strength: float | None = None


@dataclass(frozen=True, eq=False)
class Personal:
    """`alone` is what the site's own rows give, and `local` is the far end of its projection."""

    model: Candidate
    alone: Candidate | None = None
    local: Candidate | None = None
    margin: float | None = None
    margin_error: float | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class PersonalizationContext:
    """All that a personaliser may use. The calibration and test rows are not among it."""

    site: str
    settings: Settings
    trainer: Trainer
    train: Rows
    select: Rows
    first: Weights
    """The seeded weights from which the federation started."""
    shared: Candidate
    total_rows: int
    contributed: int
    """How many rows, from the start of `train`, the global posterior has learned from."""
    offset_variances: list[float] = field(default_factory=list)
    pooled_head: Gaussian | None = None
    """The server's VANEB estimate of this site's last layer."""

    @property
    def network(self) -> Network:
        return self.trainer.network

    @cached_property
    def tuning(self) -> Tuning:
        return Tuning(**{name: getattr(self.settings, name) for name in Tuning.model_fields})

    @property
    def exact(self) -> bool:
        return self.settings.family == "full"

    @property
    def point(self) -> bool:
        return self.shared.weights.gaussian.is_point

    @property
    def regression(self) -> bool:
        return self.network.schema.task == "regression"

    @property
    def learns_noise(self) -> bool:
        return self.regression and self.settings.noise_variance is None

    @cached_property
    def features(self) -> Tensor:
        """What the last layer is given for the training rows, under the global mean."""
        weights = self.shared.weights
        self.network.load(weights.gaussian.mean, weights.buffers)
        return self.network.head_rows(self.train)[0]

    def with_select_rows(self) -> PersonalizationContext:
        """The footing of a fit that needs no rows held back."""
        if not len(self.select):
            return self
        none = self.select.take(torch.arange(0))
        return replace(self, train=Rows.join([self.train, self.select]), select=none)

    def sampler(self, weights: Weights) -> Sampler:
        samples = min(QUICK_SAMPLES, self.settings.samples)
        return Sampler(self.network, weights, samples, self.settings.seed)

    def rescaled(self, model: Candidate) -> Candidate:
        """With the logit scale or the noise variance that suits its weights at this site."""
        readout, sampler = model.readout, self.sampler(model.weights)
        if fits_scale(self.settings, self.network):
            curve = scale_curve(sampler, readout, self.select)
            readout = best_readout(curve, readout, self.regression)
        elif self.learns_noise:
            noise = self.noise_after(model.weights, readout.noise_variance)
            readout = readout.model_copy(update={"noise_variance": noise})
        return replace(model, readout=readout)

    def noise_after(self, weights: Weights, before: float) -> float:
        """One step of EM on the training rows. A site with few stays near `before`."""
        share = len(self.train) / (len(self.train) + _NOISE_PRIOR_ROWS)
        return share * squared_residual(self.sampler(weights), self.train) + (1 - share) * before
