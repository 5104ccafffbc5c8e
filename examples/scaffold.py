"""SCAFFOLD (Karimireddy et al. 2020, arXiv 1910.06378), as a method from outside the package.

    bayesfed run method=examples/scaffold.py:Scaffold scaffold.lr=0.05 --out runs/scaffold

Sites that differ drift apart between rounds. Each keeps a control variate c_k, the mean of its
own gradients, and the server keeps c, the mean of those. Every step is corrected by c − c_k.
"""

import torch

from bayesfed.settings import Options, key
from bayesfed.strategies import Method


class Scaffold(Method):
    name = "scaffold"
    bayesian = False  # Sites send weights, with no variance.
    sends = ("control",)  # Beside them, each sends the change in its c_k.
    keeps_state = True
    needs_each_reply = False

    class Options(Options):
        lr: float = key("scaffold.lr", 0.05, "The rate of the sites' SGD.", gt=0)

    # The server's half. What is in the store is checkpointed.

    def broadcast(self):
        if "scaffold" not in self.store:
            self.store["scaffold"] = {"control": torch.zeros_like(self.weights.gaussian.mean)}
        return self.store["scaffold"]

    def aggregate(self, sites):
        of_all = self.shares(self.state.sites)
        change = self.aggregator.sum("control", {site: of_all[site] for site in sites})
        self.store["scaffold"] = {"control": self.store["scaffold"]["control"] + change}
        return self.aggregator.sum("mean", self.shares(sites))

    # The site's half. What is in its state outlasts a restart.

    def train(self, site):
        shared = site.received["control"]
        own = site.state.get("control", torch.zeros_like(shared))
        correction = site.trainer.network.move(shared - own)
        travelled = {}  # The sum of the rates, for each attempt: one that diverges is repeated.

        def step(weights, gradient, lr):
            travelled[lr] = travelled.get(lr, 0.0) + lr
            return weights - lr * (gradient + correction)

        fit = site.descend(step, self.options.lr)
        move = site.start.gaussian.mean - fit.weights.gaussian.mean
        site.sent["control"] = move / travelled[min(travelled)] - shared
        site.state["control"] = own + site.sent["control"]
        return fit
