"""The local problem on the ivon-opt package: the reference for `FusedIVON`, and the way in for a
training loop that already has an `ivon.IVON`.

ivon-opt has no prior mean, but its step is the general one if `weight_decay` is the tensor s_p/ess,
`hess` is (s − s_p)/ess, and η_p/ess is taken off the averaged gradient. Adding that term to the
loss instead would disturb the curvature estimate.
"""

import math
import random
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from bayesfed.optim.problem import LocalProblem, trainable

if TYPE_CHECKING:
    from ivon import IVON


def pose(optimizer: "IVON", problem: LocalProblem) -> "Posed":
    """Make an existing `ivon.IVON` solve `problem`, from its next step until the next `pose`.

    The loop around it stays as it is. The problem's settings replace the optimiser's, and frozen
    and repeated parameters leave its groups, since ivon-opt would perturb them.
    """
    return Posed(optimizer, problem)


def read_posterior(optimizer: "IVON") -> tuple[Tensor, Tensor]:
    """Return flat copies of the mean and precision of any `ivon.IVON`, outside a draw."""
    means, precisions = {}, {}
    for group in optimizer.param_groups:
        precision = group["ess"] * (group["hess"] + group["weight_decay"])
        parts = precision.split([p.numel() for p in group["params"]])
        for p, part in zip(group["params"], parts, strict=True):
            if p.requires_grad:
                means[p], precisions[p] = p.detach().flatten(), part
    return torch.cat(list(means.values())), torch.cat(list(precisions.values()))


class Posed:
    """A problem posed on an `ivon.IVON`, whose sampling and update it wraps.

    Step hooks would not do: they run before a closure has produced the gradient.
    """

    def __init__(self, optimizer: "IVON", problem: LocalProblem) -> None:
        groups = optimizer.param_groups
        self._params = trainable(p for group in groups for p in group["params"])
        problem.check_size(sum(p.numel() for p in self._params))
        like = self._params[0]
        for group in groups:  # ivon-opt cannot step an empty group.
            group["params"] = trainable(group["params"]) or [like.new_empty(0)]
        optimizer._numel, optimizer._device, optimizer._dtype = optimizer._get_param_configs()

        mean, precision, eta, factor = (
            values.detach().to(like, copy=True)
            for values in (
                problem.mean,
                problem.precision,
                problem.factor_eta,
                problem.factor_precision,
            )
        )
        parts = mean.split([p.numel() for p in self._params])
        for p, part in zip(self._params, parts, strict=True):
            p.data = part.view(p.shape)
        sizes = [group["numel"] for group in groups]
        self._lowest = []
        for group, s, s_p in zip(groups, precision.split(sizes), factor.split(sizes), strict=True):
            decay = s_p / problem.ess
            # The precision is held as hess + decay, which rounding must not bring to 0.
            positive = torch.nextafter(-decay, torch.full_like(decay, math.inf))
            self._lowest.append(torch.maximum(problem.floor / problem.ess - decay, positive))
            group.update(lr=problem.lr, ess=problem.ess, beta1=problem.beta1, beta2=problem.beta2)
            group.update(weight_decay=decay, clip_radius=problem.clip or math.inf)
            group.update(hess=torch.maximum((s - s_p) / problem.ess, positive))
            group.update(momentum=torch.zeros_like(s))

        self._optimizer = optimizer
        self._pull = eta / problem.ess
        self._fisher_scale = problem.fisher_scale
        self._seeds = random.Random(int(problem.seed))
        self._group = 0
        self._tally = like.new_zeros(2, dtype=torch.int64)
        optimizer.hess_approx = "gradsq" if problem.fisher_scale else "price"
        optimizer.debias, optimizer.rescale_lr, optimizer.current_step = True, False, 0
        optimizer._reset_samples()
        optimizer.sampled_params = self._sampled_params
        optimizer._update = self._update
        optimizer._new_hess = self._new_hess

    def diagnostics(self) -> dict[str, float]:
        """Return the shares of coordinate-steps `clipped` and `floored` since it was posed."""
        total = max(1, self._optimizer.current_step * self._pull.numel())
        clipped, floored = self._tally.tolist()
        return {"clipped": clipped / total, "floored": floored / total}

    @contextmanager
    def _sampled_params(self, train: bool = False) -> Iterator[None]:
        optimizer, means = self._optimizer, [p.data for p in self._params]
        try:
            with ExitStack() as stack:
                with _seeded(self._pull.device, self._seeds.getrandbits(63)):
                    stack.enter_context(type(optimizer).sampled_params(optimizer, train))
                torch.clear_autocast_cache()
                yield
                for p in self._params if train else ():
                    p.grad = torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
        finally:
            for p, mean in zip(self._params, means, strict=True):
                p.data = mean
            torch.clear_autocast_cache()

    def _update(self) -> None:
        optimizer, state = self._optimizer, self._optimizer.state
        if not state["count"]:
            raise RuntimeError("step() needs a gradient from inside sampled_params(train=True)")
        state["avg_grad"] = state["avg_grad"] - self._pull
        if self._fisher_scale:
            state["avg_gsq"] = state["avg_gsq"] * self._fisher_scale
        groups = optimizer.param_groups
        means = [torch.cat([p.flatten() for p in group["params"]]) for group in groups]
        self._group = 0
        type(optimizer)._update(optimizer)
        for group, mean in zip(groups, means, strict=True):
            average = group["momentum"] / (1 - group["beta1"] ** optimizer.current_step)
            decay = group["weight_decay"]
            move = (average + decay * mean) / (group["hess"] + decay)
            self._tally[0] += (move.abs() > group["clip_radius"]).sum()

    def _new_hess(self, *arguments: object) -> Tensor:
        """Floor each group's new curvature, in turn, before the mean's step divides by it."""
        hess, lowest = type(self._optimizer)._new_hess(*arguments), self._lowest[self._group]
        self._group += 1
        self._tally[1] += (hess < lowest).sum()
        return torch.maximum(hess, lowest)


@contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed torch's generator for a moment, leaving the stream that dropout uses as it was."""
    if device.type == "cpu":
        generator = torch.default_generator
        before = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield
        finally:
            generator.set_state(before)
    else:
        module = getattr(torch, device.type)
        before = module.get_rng_state(device)
        module.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        try:
            yield
        finally:
            module.set_rng_state(before, device)


class ReferenceIVON:
    """A `Solver` that runs on ivon-opt. Its noise is torch's, so not that of `FusedIVON`."""

    def __init__(self, params: "Iterable[Tensor] | IVON") -> None:
        """On these parameters, or on an `ivon.IVON` that a training loop has already."""
        from ivon import IVON

        own = isinstance(params, Optimizer)
        self._optimizer: Any = params if own else IVON(trainable(params), lr=1.0, ess=1.0)
        self._posed: Posed | None = None

    def restart(self, problem: LocalProblem) -> None:
        """Move to the problem's start and forget all earlier steps."""
        self._posed = pose(self._optimizer, problem)

    def sampled_params(self, train: bool = False) -> AbstractContextManager[None]:
        """Hold a draw from q in the parameters; with `train`, keep its gradient for `step`."""
        return self._started()._sampled_params(train)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the parameters' gradients."""
        self._optimizer.zero_grad(set_to_none)

    def step(self) -> None:
        """Update q from the gradients kept since the last step."""
        self._started()
        self._optimizer.step()

    def posterior(self) -> tuple[Tensor, Tensor]:
        """Return flat copies of q's mean and precision."""
        return read_posterior(self._optimizer)

    def diagnostics(self) -> dict[str, float]:
        """Return the shares of coordinate-steps `clipped` and `floored` since the restart."""
        return self._started().diagnostics()

    def _started(self) -> Posed:
        if self._posed is None:
            raise RuntimeError("call restart(problem) first")
        return self._posed
