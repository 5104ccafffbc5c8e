"""pFedBayes at a site: Adam on the personal q and on the site's copy p of the global, in turn.

    q:  minimise N_k·E_q[mean loss] + ζ·KL(q ‖ p),  with one draw θ = μ + σ·ε, ε ~ N(0, I)
    p:  minimise KL(q ‖ p)

The divergence and the reparameterisation are differentiated by hand, on flat vectors.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from bayesfed.data.rows import Inputs, Rows
from bayesfed.posterior.softplus import from_coordinates, to_coordinates
from bayesfed.posterior.weights import Weights
from bayesfed.seeds import generator
from bayesfed.training.trainer import Fit, Trainer, retrying
from bayesfed.wire.jobs import Job


def solve(
    trainer: Trainer, rows: Rows, job: Job, shared: Weights, own: Weights
) -> tuple[Fit, Weights]:
    """The localised global, and the personal posterior that began at `own`."""
    personal = own

    def attempt(job: Job) -> Fit:
        nonlocal personal
        fit, personal = _attempt(trainer, rows, job, shared, own)
        # A personal posterior that has diverged must be tried again too.
        total = personal.gaussian.mean.sum() + personal.gaussian.variance.log().sum()
        return fit if total.isfinite() else replace(fit, loss=float("nan"))

    return retrying(job, attempt), personal


def _attempt(
    trainer: Trainer, rows: Rows, job: Job, shared: Weights, own: Weights
) -> tuple[Fit, Weights]:
    network, source = trainer.network, generator(job.seed, "noise")
    q, p = (network.move(to_coordinates(w.gaussian, job.rho)) for w in (own, shared))
    by_q, by_p = q.grad, p.grad = torch.empty_like(q), torch.empty_like(p)
    adam_q, adam_p = (torch.optim.Adam([each], job.lr, fused=True) for each in (q, p))
    network.load_buffers(own.buffers)
    q_deviation = functional.softplus(q[1])

    def step(inputs: Inputs, targets: Tensor) -> Tensor:
        nonlocal q_deviation
        noise = network.move(torch.randn(q.shape[1], generator=source))
        network.load(q[0].addcmul(q_deviation, noise))
        loss = trainer.loss(inputs, targets, job)
        parts = torch.autograd.grad(job.ess * loss, network.parameters, materialize_grads=True)
        gradient = torch.cat([part.reshape(-1) for part in parts])

        p_deviation = functional.softplus(p[1])
        precision = p_deviation.square().reciprocal_()
        torch.addcmul(gradient, q[0] - p[0], precision, value=job.zeta, out=by_q[0])
        by_deviation = (q_deviation * precision).sub_(q_deviation.reciprocal()).mul_(job.zeta)
        torch.mul(by_deviation.addcmul_(gradient, noise), q[1].sigmoid(), out=by_q[1])
        adam_q.step()

        q_deviation, gap = functional.softplus(q[1]), p[0] - q[0]
        torch.mul(gap, precision, out=by_p[0])
        excess = q_deviation.square().addcmul_(gap, gap).mul_(precision).sub_(1)
        torch.mul(excess.div_(p_deviation), p[1].sigmoid().neg_(), out=by_p[1])
        adam_p.step()
        return loss

    loss, buffers = trainer.epochs(rows, job, step), network.buffers()
    return Fit(Weights(from_coordinates(p), buffers), loss), Weights(from_coordinates(q), buffers)
