"""A method as a user would write it, with a key, a site half and state at both ends."""

import torch

from bayesfed.settings import Options, key
from bayesfed.strategies import Method


class Heavy(Method):
    """Gradient descent with a velocity at each site, and a server that averages two rounds."""

    name = "heavy-ball"
    bayesian = False
    keeps_state = True

    class Options(Options):
        momentum: float = key("heavy.momentum", 0.5, "The share of its velocity kept.", ge=0, lt=1)

    def train(self, site):
        def step(weights, gradient, lr):
            before = site.state.get("velocity", torch.zeros_like(gradient))
            site.state["velocity"] = self.options.momentum * before + gradient
            return weights - lr * site.state["velocity"]

        return site.descend(step, 0.1)

    def aggregate(self, sites):
        mean = self.aggregator.sum("mean", self.shares(sites))
        before = self.store["heavy"]["mean"] if "heavy" in self.store else mean
        self.store["heavy"] = {"mean": mean}
        return (mean + before) / 2
