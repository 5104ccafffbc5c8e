"""pFedBayes (Zhang, Li, Li, Guo and Shao; ICML 2022).

Each site keeps a personal posterior q_k, and sends back its localised copy p_k of the global
distribution. With σ = softplus(ρ), the server takes

    (μ, ρ) ← (1−β)·(μ, ρ) + β·mean_k (μ_k, ρ_k)

in which, as in the paper, every site counts alike and the learning rate is constant.
"""

from __future__ import annotations

from collections.abc import Sequence

from bayesfed.posterior.gaussian import Gaussian
from bayesfed.posterior.softplus import from_coordinates, to_coordinates
from bayesfed.strategies.flower import FlowerStrategy
from bayesfed.wire.jobs import Job


class PFedBayes(FlowerStrategy):
    name = "pfedbayes"
    keeps_private = True

    def job(self, site: str) -> Job:
        return self.standard_job(
            site,
            kind="pfedbayes",
            lr=self.tuning.lr,
            ess=self.ledger.sites[site].rows,
            zeta=self.settings.pfedbayes_zeta,
            rho=self.settings.pfedbayes_rho,
        )

    def combine(self, sites: Sequence[str]) -> Gaussian:
        beta, rho = self.settings.pfedbayes_beta, self.settings.pfedbayes_rho
        mixed = to_coordinates(self.weights.gaussian, rho).mul_(1 - beta)
        for site in sites:
            mixed.add_(to_coordinates(self.reply(site), rho), alpha=beta / len(sites))
        self.round.figures["lr"] = self.tuning.lr
        return from_coordinates(mixed)
