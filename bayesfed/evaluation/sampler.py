"""The posterior predictive: a model's outputs under many draws of its weights, then averaged."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from bayesfed.data.rows import Inputs, Rows, each, parts, select
from bayesfed.errors import BayesfedError, UserError
from bayesfed.models.network import Network, two_sided
from bayesfed.optim.newton import logit_moments
from bayesfed.posterior.gaussian import Gaussian, apply
from bayesfed.posterior.weights import Weights
from bayesfed.seeds import generator

_HEAD_SAMPLES = 256
_QUADRATURE = 32
_BLOCK_VALUES = 2**23


class Readout(BaseModel):
    """From outputs to a distribution: softmax(logit_scale·z + logit_offset), or Gaussian noise."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    logit_scale: float = 1.0
    logit_offset: list[float] = []
    noise_variance: float = 1.0


@dataclass(frozen=True, eq=False)
class Categorical:
    """`epistemic` is the mutual information between the label and the weights, in nats."""

    log_probabilities: Tensor
    epistemic: Tensor

    @property
    def entropy(self) -> Tensor:
        return _entropy(self.log_probabilities)

    def nll(self, targets: Tensor) -> Tensor:
        return -self.log_probabilities.gather(1, targets[:, None])[:, 0]


@dataclass(frozen=True, eq=False)
class Normal:
    """`epistemic` is the deviation of the model's output; `std` adds the noise to it."""

    mean: Tensor
    std: Tensor
    epistemic: Tensor

    @property
    def information(self) -> Tensor:
        """The mutual information between the target and the weights, in nats."""
        return -(1 - (self.epistemic / self.std).square()).clamp(min=1e-30).log() / 2

    def nll(self, targets: Tensor) -> Tensor:
        return ((targets - self.mean) / self.std).square() / 2 + (
            self.std * math.sqrt(math.tau)
        ).log()


Predictive = Categorical | Normal


@dataclass(frozen=True, eq=False)
class Draws:
    """`outputs` [draws, rows, outputs] with weights `shares` that sum to 1."""

    outputs: Tensor
    shares: Tensor
    regression: bool

    def predictive(self, readout: Readout) -> Predictive:
        if self.regression:
            values = self.outputs[..., 0].double()
            mean = self.shares @ values
            variance = self.shares @ (values - mean).square()
            return Normal(mean, (variance + readout.noise_variance).sqrt(), variance.sqrt())
        logits = two_sided(self.outputs).double() * readout.logit_scale
        if readout.logit_offset:
            logits += torch.tensor(readout.logit_offset, dtype=torch.float64)
        each_draw = logits.log_softmax(-1)
        mixed = (each_draw + self.shares.log()[:, None, None]).logsumexp(0)
        information = _entropy(mixed) - self.shares @ _entropy(each_draw)
        return Categorical(mixed, information.clamp(min=0))


def _entropy(log_probabilities: Tensor) -> Tensor:
    return (log_probabilities.exp() * log_probabilities).sum(-1).neg().clamp(min=0)


@dataclass(frozen=True, eq=False)
class Sampler:
    """Every row meets the same seeded draws, so no prediction depends on the other rows."""

    network: Network
    weights: Weights
    samples: int
    seed: int

    @property
    def block_rows(self) -> int:
        count = _HEAD_SAMPLES if self.network.linear else self.samples
        return max(1, min(2**14, _BLOCK_VALUES // (count * self.network.schema.outputs)))

    def over(self, rows: Rows) -> Iterator[tuple[Draws, Tensor]]:
        """Draws and targets, a bounded block of rows at a time."""
        for inputs, targets in rows.blocks(most=self.block_rows):
            yield self.draws(inputs), targets

    def blocks(self, inputs: Inputs) -> Iterator[Inputs]:
        """`inputs` in pieces whose draws fit in memory."""
        return _pieces(inputs, self.block_rows)

    @torch.no_grad()
    def draws(self, inputs: Inputs) -> Draws:
        network, gaussian = self.network, self.weights.gaussian
        chunks = list(_pieces(inputs, network.block_rows))
        network.load(gaussian.mean, self.weights.buffers)
        network.module.eval()
        regression = network.schema.task == "regression"
        if network.linear and not gaussian.is_point:
            return Draws(*self._linear(torch.cat(list(map(network.features, chunks)))), regression)
        chunks = [each(chunk, network.move) for chunk in chunks]
        outputs = []
        for draw in weight_draws(gaussian, self.samples, self.seed):
            network.load(draw)
            outputs.append(torch.cat([network(chunk) for chunk in chunks]))
        return Draws(torch.stack(outputs).cpu(), _equal(len(outputs)), regression)

    def _linear(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """A linear model's outputs are Gaussian: one is integrated, and several drawn cheaply."""
        head, gaussian = self.network.head, self.weights.gaussian
        assert head is not None
        outputs, bias = head.out_features, head.bias is not None
        if outputs == 1:
            mean, variance = logit_moments(features, gaussian, 1, bias)
            nodes, shares = quadrature()
            deviation = variance[:, 0].clamp(min=0).sqrt()
            return mean + nodes[:, None, None] * deviation, shares / shares.sum()
        drawn = torch.stack(list(weight_draws(gaussian, _HEAD_SAMPLES, self.seed))).double()
        matrices = drawn[:, : head.weight.numel()].view(len(drawn), outputs, -1)
        logits = torch.einsum("rf,dof->dro", features, matrices)
        return logits + drawn[:, None, -outputs:] if bias else logits, _equal(len(drawn))


@cache
def quadrature() -> tuple[Tensor, ...]:
    return tuple(map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(_QUADRATURE)))


def _pieces(inputs: Inputs, size: int) -> Iterator[Inputs]:
    for start in range(0, len(parts(inputs)[0]), size):
        yield select(inputs, slice(start, start + size))


@contextmanager
def naming_failures() -> Iterator[None]:
    """Turn a model's failure on inputs that it was not trained on into the user's mistake."""
    try:
        yield
    except BayesfedError:
        raise
    except Exception as error:
        raise UserError(
            f"the model cannot take these inputs: {type(error).__name__}: {error}"
        ) from error


def _equal(count: int) -> Tensor:
    return torch.full((count,), 1 / count, dtype=torch.float64)


def weight_draws(gaussian: Gaussian, count: int, seed: int) -> Iterable[Tensor]:
    """Draws in mirrored pairs, which cancels the error that is linear in the noise."""
    if gaussian.is_point:
        yield gaussian.mean
        return
    source = generator(seed, "predict")
    root = torch.linalg.cholesky(gaussian.variance) if gaussian.full else gaussian.variance.sqrt()
    for index in range(0, count, 2):
        step = apply(root, torch.randn(len(root), generator=source).to(root.dtype))
        yield gaussian.mean + step
        if index + 1 < count:
            yield gaussian.mean - step
