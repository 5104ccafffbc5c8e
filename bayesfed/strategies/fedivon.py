"""FedIvon (Pal, Gupta, Sarwar and Rai; arXiv 2411.18385).

Each site minimises N/τ·E_q[its mean loss] + KL(q ‖ prior), as if it held all N rows, starting
from the global posterior. The server takes the barycentre of the replies, weighted by rows.
"""

from __future__ import annotations

from collections.abc import Sequence

from bayesfed.posterior.barycentre import barycentre
from bayesfed.posterior.gaussian import Gaussian
from bayesfed.strategies.flower import FlowerStrategy
from bayesfed.wire.jobs import Job


class FedIvon(FlowerStrategy):
    """`FedIvon(aggregate="w2", fraction_train=0.3)`; every key has a default."""

    name = "fedivon"

    def job(self, site: str) -> Job:
        return self.standard_job(site)

    def combine(self, sites: Sequence[str]) -> Gaussian:
        members = ((share, self.reply(site)) for site, share in self.shares(sites).items())
        return barycentre(self.settings.aggregate, members)
