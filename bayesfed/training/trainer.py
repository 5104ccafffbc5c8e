"""Solving the local problem on a site's rows. Nothing here knows of methods."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from bayesfed.data.rows import Inputs, Rows, each
from bayesfed.errors import BayesfedError
from bayesfed.models.network import Network
from bayesfed.optim import FusedIVON, LocalProblem, newton
from bayesfed.optim.problem import Solver
from bayesfed.optim.reference import ReferenceIVON
from bayesfed.posterior.gaussian import Gaussian, Natural, is_positive
from bayesfed.posterior.weights import Weights
from bayesfed.seeds import derive, generator, seeded
from bayesfed.settings import Settings
from bayesfed.training.graphs import Captured, Step, can_capture
from bayesfed.wire.jobs import Job

FLOOR = 0.1
"""The least precision of a local posterior, as a share of the prior's."""
_RETRIES = 4
_BLOW_UP = 30
"""How many times its first loss a job must reach to count as diverged."""
_RETRY_CLIP = 0.1
_LBFGS_STEPS = 200


class DivergedError(BayesfedError):
    """Its message says nothing of the site's rows, so the server may be told."""


@dataclass(frozen=True, eq=False)
class Fit:
    weights: Weights
    loss: float
    clipped: float = 0.0
    floored: float = 0.0
    retries: int = 0


def first_posterior(start: Weights, job: Job) -> Weights:
    """Give the seeded first weights the precision δ + ess·hess_init."""
    assert job.hess_init is not None
    mean = start.gaussian.mean
    variance = torch.full_like(mean, 1 / (job.prior_precision + job.ess * job.hess_init))
    return Weights(Gaussian(mean, variance), start.buffers)


def local_problem(job: Job, start: Gaussian, factor: Natural) -> LocalProblem:
    return LocalProblem(
        start.mean,
        start.variance.reciprocal(),
        factor.eta,
        factor.precision,
        ess=job.ess,
        lr=job.lr,
        beta2=job.beta2,
        clip=job.clip,
        floor=FLOOR * job.prior_precision,
        seed=derive(job.seed, "noise"),
        beta1=job.beta1,
        fisher_scale=job.fisher / job.ess,
    )


class Trainer:
    """One network with its optimiser, which serve every site of a process in turn."""

    def __init__(self, network: Network, settings: Settings) -> None:
        self.network, self.settings = network, settings
        self._graphs: dict[int, Captured] = {}

    @cached_property
    def _solver(self) -> Solver:
        if self.settings.solver == "reference":
            return ReferenceIVON(self.network.parameters)
        return FusedIVON(self.network.parameters, lr=1.0, ess=1.0, seed=0)

    def variational(self, rows: Rows, job: Job, start: Weights, factor: Natural) -> Fit:
        """Minimise ess·E_q[mean loss] + KL(q ‖ factor), by Newton if the factor is a matrix."""
        if factor.precision.ndim == 2:
            return self._newton(rows, job, start, factor)
        return retrying(job, lambda job: self._ivon(rows, job, start, factor))

    def point(
        self, rows: Rows, job: Job, start: Weights, centre: Tensor, strength: float = 0.0
    ) -> Fit:
        """Minimise the mean loss + strength/2·‖w − centre‖²."""
        if job.kind == "isotropic" and self.network.linear:
            return self._lbfgs(rows, job, start, centre, strength)
        return retrying(job, lambda job: self._adam(rows, job, start, centre, strength))

    def epochs(self, rows: Rows, job: Job, step: Step) -> float:
        """Call `step` on every batch of the job, and return the mean of its losses."""
        network = self.network
        network.train()
        order = generator(job.seed, "batches")
        with seeded(derive(job.seed, "modules"), network.device), torch.enable_grad():
            batches = rows.shuffled_batches(job.batch_size, job.epochs, order, network.move)
            losses = [step(inputs, targets).detach() for inputs, targets in batches]
            mean, wild = float(torch.stack(losses).mean()), _BLOW_UP * (abs(float(losses[0])) + 1)
            if mean > wild:  # Divergence can stay finite. Hard rows would leave the first batch be.
                again = generator(job.seed, "batches")
                first = next(iter(rows.shuffled_batches(job.batch_size, 1, again, network.move)))
                if not self.loss(*first, job) < wild:
                    return math.inf
        return mean

    def loss(self, inputs: Inputs, targets: Tensor, job: Job) -> Tensor:
        with self._autocast():
            return self.network.loss(inputs, targets, job.noise_variance)

    def _autocast(self) -> AbstractContextManager[object]:
        if not self.settings.autocast:
            return nullcontext()
        return torch.autocast(self.network.device.type, torch.bfloat16)

    def _ivon_step(self, rows: Rows, job: Job) -> Step:
        solver, network = self._solver, self.network

        def step(inputs: Inputs, targets: Tensor) -> Tensor:
            with solver.sampled_params(train=True):
                solver.zero_grad()
                loss = self.loss(inputs, targets, job)
                loss.backward()
            solver.step()
            return loss

        if not can_capture(network, self.settings):
            return step
        size = min(job.batch_size, len(rows))
        if size not in self._graphs:
            network.train()
            inputs, targets = rows.fetch(torch.arange(size)), rows.targets[:size]
            self._graphs[size] = Captured(step, each(inputs, network.move), network.move(targets))
        return self._graphs[size]

    def _ivon(self, rows: Rows, job: Job, start: Weights, factor: Natural) -> Fit:
        solver, step = self._solver, self._ivon_step(rows, job)
        solver.restart(local_problem(job, start.gaussian, factor))
        self.network.load_buffers(start.buffers)
        loss = self.epochs(rows, job, step)
        mean, precision = solver.posterior()
        fitted = Weights(
            Gaussian(mean.cpu(), precision.reciprocal_().cpu()), self.network.buffers()
        )
        shares = solver.diagnostics()
        return Fit(fitted, loss, shares["clipped"], shares["floored"])

    def _adam(self, rows: Rows, job: Job, start: Weights, centre: Tensor, strength: float) -> Fit:
        network = self.network
        network.load(start.gaussian.mean, start.buffers)
        optimizer = torch.optim.AdamW(
            network.parameters, job.lr, weight_decay=job.weight_decay, fused=True
        )
        centres = network.layout.split(network.move(centre)).values() if strength else ()

        def step(inputs: Inputs, targets: Tensor) -> Tensor:
            optimizer.zero_grad()
            loss = self.loss(inputs, targets, job)
            loss.backward()
            for parameter, to in zip(network.parameters, centres, strict=False):
                pull = (parameter.detach() - to).mul_(strength)
                parameter.grad = pull if parameter.grad is None else pull.add_(parameter.grad)
            optimizer.step()
            return loss

        loss = self.epochs(rows, job, step)
        return Fit(network.weights(), loss)

    def _lbfgs(self, rows: Rows, job: Job, start: Weights, centre: Tensor, strength: float) -> Fit:
        """A linear model's problem is convex, and classical ADMM assumes that it is solved."""
        network = self.network
        network.load(start.gaussian.mean)
        network.module.eval()
        optimizer = torch.optim.LBFGS(
            network.parameters, max_iter=_LBFGS_STEPS, line_search_fn="strong_wolfe"
        )
        losses = []

        def objective() -> Tensor:
            optimizer.zero_grad()
            flat = torch.cat([parameter.reshape(-1) for parameter in network.parameters])
            held = strength / 2 * (flat - network.move(centre)).square().sum()
            held.backward()
            losses.append(0.0)
            for inputs, targets in rows.blocks(most=network.block_rows):
                loss = self.loss(each(inputs, network.move), network.move(targets), job)
                (loss * len(targets) / len(rows)).backward()
                losses[-1] += loss.item() * len(targets) / len(rows)
            return held.detach() + losses[-1]

        optimizer.step(objective)
        return Fit(network.weights(), losses[-1])

    def _newton(self, rows: Rows, job: Job, start: Weights, factor: Natural) -> Fit:
        """A factor too negative to solve for is met half way, which is a shorter ADMM step."""
        network, head = self.network, self.network.head
        assert head is not None
        features, targets = network.head_rows(rows)
        likelihood: newton.Likelihood = "logistic" if head.out_features == 1 else "softmax"
        for retries in range(2 * _RETRIES):
            try:
                solved = newton.solve(
                    features,
                    targets,
                    "gaussian" if network.schema.task == "regression" else likelihood,
                    outputs=head.out_features,
                    bias=head.bias is not None,
                    ess=job.ess / 2**retries,
                    factor=factor,
                    start=start.gaussian,
                    noise_variance=job.noise_variance,
                    seed=derive(self.settings.seed, "newton"),
                )
            except FloatingPointError:
                factor = (factor + start.gaussian.natural()) / 2
                continue
            outputs, _ = newton.logit_moments(
                features, solved, head.out_features, head.bias is not None
            )
            loss = float(network.criterion(outputs, targets, job.noise_variance))
            return Fit(Weights(solved, start.buffers), loss, retries=retries)
        raise DivergedError("no Gaussian solves its local problem: raise `penalty`")


def retrying(job: Job, attempt: Callable[[Job], Fit]) -> Fit:
    """Train again from the same start, with a quarter of the step, for as long as it diverges."""
    for retries in range(_RETRIES + 1):
        fit = attempt(job)
        gaussian = fit.weights.gaussian
        finite = math.isfinite(fit.loss) and bool(gaussian.mean.sum().isfinite())
        if finite and (gaussian.is_point or is_positive(gaussian.variance)):
            return replace(fit, retries=retries)
        job = job.model_copy(update={"lr": job.lr / 4, "clip": job.clip or _RETRY_CLIP})
    raise DivergedError(
        f"its training diverged, even with {4**_RETRIES} times smaller steps: check the data's"
        " scale and the loss, or lower `lr`"
    )
