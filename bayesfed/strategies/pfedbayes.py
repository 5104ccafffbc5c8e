"""pFedBayes (Zhang, Li, Li, Guo and Shao; ICML 2022).

Each site keeps a personal posterior q, and sends back its localised copy p of the global
distribution. With σ = softplus(ρ), it runs Adam on the two in turn:

    q:       minimise N_k·E_q[mean loss] + ζ·KL(q ‖ p),  with one draw θ = μ + σ·ε, ε ~ N(0, I)
    p:       minimise KL(q ‖ p)
    server:  (μ, ρ) ← (1−β)·(μ, ρ) + β·mean_k (μ_k, ρ_k)

As in the paper, every site counts alike and the learning rate is constant.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bayesfed import settings as keys
from bayesfed.data.rows import Inputs
from bayesfed.posterior.gaussian import Gaussian
from bayesfed.posterior.weights import Weights
from bayesfed.seeds import generator
from bayesfed.settings import Settings, key
from bayesfed.strategies.method import Method
from bayesfed.strategies.site import SiteRound
from bayesfed.training.trainer import Fit, retrying
from bayesfed.wire.jobs import Job


class PersonalJob(Job):
    zeta: float = 1.0
    rho: float = 0.0


class PFedBayes(Method):
    name = "pfedbayes"
    job_type = PersonalJob
    needs_each_reply = False
    keeps_state = trains_personal = True

    # fmt: off
    class Options(keys.Options):
        zeta: float = key(
            "pfedbayes.zeta", 10.0, "ζ: how firmly a personal posterior is tied to the global.",
            gt=0)
        beta: float = key(
            "pfedbayes.beta", 1.0, "β: the server's step towards the sites' mean.", gt=0, le=2)
        rho: float = key(
            "pfedbayes.rho", -2.5, "Each weight's first deviation is softplus(ρ).", ge=-15, le=15)
    # fmt: on

    @classmethod
    def uses_ivon(cls, settings: Settings) -> bool:
        return False

    def configure(self, site: str, **fields: Any) -> Job:
        own = {"kind": "pfedbayes", "zeta": self.options.zeta, "rho": self.options.rho}
        own |= {"lr": self.settings.lr, "ess": self.state.sites[site].rows}
        return super().configure(site, **own | fields)

    def aggregate(self, sites: Sequence[str]) -> Gaussian:
        beta, rho = self.options.beta, self.options.rho
        mixed = self.aggregator.sum(
            lambda reply: _coordinates(Weights.from_packed(reply).gaussian, rho),
            dict.fromkeys(sites, beta / len(sites)),
            into=_coordinates(self.weights.gaussian, rho).mul_(1 - beta),
        )
        return _gaussian(mixed)

    def train(self, site: SiteRound) -> Fit:
        own = Weights.from_packed(site.state) if site.state else site.start

        def attempt(job: PersonalJob) -> Fit:
            fit, personal = _attempt(site, job, own)
            site.state = personal.packed()
            # A personal posterior that has diverged must be tried again too.
            total = personal.gaussian.mean.sum() + personal.gaussian.variance.log().sum()
            return fit if total.isfinite() else replace(fit, loss=float("nan"))

        return retrying(site.job, attempt)


def _attempt(site: SiteRound, job: PersonalJob, own: Weights) -> tuple[Fit, Weights]:
    """The divergence and the reparameterisation are differentiated by hand, on flat vectors."""
    trainer, rows, shared = site.trainer, site.rows, site.start
    network, source = trainer.network, generator(job.seed, "noise")
    q, p = (network.move(_coordinates(w.gaussian, job.rho)) for w in (own, shared))
    by_q, by_p = q.grad, p.grad = torch.empty_like(q), torch.empty_like(p)
    adam_q, adam_p = (torch.optim.Adam([each], job.lr, fused=True) for each in (q, p))
    network.load_buffers(own.buffers)
    q_deviation = functional.softplus(q[1])

    def step(inputs: Inputs, targets: Tensor) -> Tensor:
        nonlocal q_deviation
        noise = network.move(torch.randn(q.shape[1], generator=source))
        network.load(q[0].addcmul(q_deviation, noise))
        loss = trainer.loss(inputs, targets, job)
        gradient = network.gradient(job.ess * loss)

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
    return Fit(Weights(_gaussian(p), buffers), loss), Weights(_gaussian(q), buffers)


def _coordinates(gaussian: Gaussian, first_rho: float) -> Tensor:
    """The two rows (μ, ρ). A point, such as the seeded first weights, is given `first_rho`."""
    if gaussian.is_point:
        return torch.stack([gaussian.mean, torch.full_like(gaussian.mean, first_rho)])
    deviation = gaussian.variance.sqrt()
    return torch.stack([gaussian.mean, deviation + (-torch.expm1(-deviation)).log()])


def _gaussian(coordinates: Tensor) -> Gaussian:
    mean, rho = coordinates.detach().cpu()
    return Gaussian(mean.clone(), functional.softplus(rho).square())
