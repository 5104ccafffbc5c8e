"""The point baselines: FedAvg (McMahan et al. 2017) and FedProx (Li et al. 2020).

Sites run fused AdamW under the same cosine as every other method, and the server averages the
weights by rows. FedProx adds μ/2·‖w − global‖² to a site's loss.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from bayesfed import settings as keys
from bayesfed.settings import key
from bayesfed.strategies.method import Method
from bayesfed.wire.jobs import Job


class FedAvg(Method):
    name = "fedavg"
    bayesian = False
    needs_each_reply = False

    def configure(self, site: str, **fields: Any) -> Job:
        return super().configure(site, weight_decay=self.settings.weight_decay, **fields)

    def aggregate(self, sites: Sequence[str]) -> Tensor:
        return self.aggregator.sum("mean", self.shares(sites))


class FedProx(FedAvg):
    name = "fedprox"

    class Options(keys.Options):
        mu: float = key("fedprox.mu", 0.01, "The weight of FedProx's proximal term.", ge=0)

    def configure(self, site: str, **fields: Any) -> Job:
        return super().configure(site, proximal=self.options.mu, **fields)
