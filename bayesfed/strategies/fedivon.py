"""FedIvon (Pal, Gupta, Sarwar and Rai; arXiv 2411.18385).

Each site minimises N/τ·E_q[its mean loss] + KL(q ‖ prior), as if it held all N rows, starting
from the global posterior. The server takes the barycentre of the replies, weighted by rows.
"""

from collections.abc import Sequence

from bayesfed import settings as keys
from bayesfed.errors import UserError
from bayesfed.posterior.barycentre import Kind
from bayesfed.posterior.gaussian import Gaussian
from bayesfed.settings import Settings, key
from bayesfed.strategies.method import Method


class FedIvon(Method):
    """`FedIvon(aggregate="w2", fraction_train=0.3)`; every key has a default."""

    name = "fedivon"
    families = ("diagonal", "full")
    needs_each_reply = False

    class Options(keys.Options):
        aggregate: Kind = key("aggregate", "rkl", "The barycentre that `fedivon` takes.")

    @classmethod
    def check(cls, settings: Settings) -> None:
        super().check(settings)
        if settings.family == "full" and settings.further["aggregate"] == "w2":
            raise UserError("aggregate=w2 needs family=diagonal")

    def aggregate(self, sites: Sequence[str]) -> Gaussian:
        return self.aggregator.barycentre(self.options.aggregate, self.shares(sites))
