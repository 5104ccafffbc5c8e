"""The point baselines: FedAvg (McMahan et al. 2017) and FedProx (Li et al. 2020).

Sites run fused AdamW under the same cosine as every other method, and the server averages the
weights by rows. FedProx adds μ/2·‖w − global‖² to a site's loss.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from bayesfed.posterior.gaussian import Gaussian
from bayesfed.strategies.flower import FlowerStrategy
from bayesfed.wire.jobs import Job


class FedAvg(FlowerStrategy):
    name = "fedavg"

    @property
    def bayesian(self) -> bool:
        return False

    def job(self, site: str) -> Job:
        return self.standard_job(site, kind="point", weight_decay=self.settings.weight_decay)

    def combine(self, sites: Sequence[str]) -> Gaussian:
        mean = torch.zeros_like(self.weights.gaussian.mean)
        for site, share in self.shares(sites).items():
            mean.add_(self.reply(site).mean, alpha=share)
        return Gaussian.point(mean)


class FedProx(FedAvg):
    name = "fedprox"

    def job(self, site: str) -> Job:
        return super().job(site).model_copy(update={"proximal": self.settings.fedprox_mu})
