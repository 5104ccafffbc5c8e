"""The baseline that a federation cannot have: one posterior fitted to all sites' rows at once."""

from __future__ import annotations

from collections.abc import Sequence

from bayesfed.posterior.gaussian import Gaussian
from bayesfed.strategies.flower import FlowerStrategy
from bayesfed.wire.jobs import Job


class Pooled(FlowerStrategy):
    """The first site does the work, which only a simulation can give it the rows for."""

    name = "pooled"

    def sample(self, number: int) -> list[str]:
        return [min(self.ledger.sites)]

    def job(self, site: str) -> Job:
        return self.standard_job(site, scope="pooled")

    def combine(self, sites: Sequence[str]) -> Gaussian:
        return self.reply(sites[0])
