"""The baseline of going alone: each site fits a posterior to its own rows, and sends no weights."""

from __future__ import annotations

from collections.abc import Sequence

from flwr.app import RecordDict

from bayesfed.posterior.gaussian import Gaussian
from bayesfed.strategies.flower import FlowerStrategy
from bayesfed.wire.jobs import Job


class Local(FlowerStrategy):
    name = "local"
    shares_weights = False
    keeps_private = True

    def job(self, site: str) -> Job:
        ess = self.ledger.sites[site].rows / self.tuning.temperature
        return self.standard_job(site, scope="private", ess=ess)

    def instruction(self, site: str) -> RecordDict:
        content = super().instruction(site)
        if self.ledger.sites[site].committed:
            del content["arrays"]
        return content

    def combine(self, sites: Sequence[str]) -> Gaussian:
        return self.weights.gaussian
