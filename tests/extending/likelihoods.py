"""Likelihoods as users would write them, on which nothing in bayesfed was built."""

import torch
from torch.nn import functional

from bayesfed.likelihoods import Classification, Regression
from bayesfed.settings import Options, key


class Poisson(Regression):
    name = "own-poisson"
    standardize = False
    ratio = "rate ratio"

    def distribution(self, outputs, dispersion):
        return torch.distributions.Poisson(outputs[..., 0].exp())


class Spread(Regression):
    """The second output sets the row's own deviation."""

    name = "own-spread"
    outputs = 2

    def distribution(self, outputs, dispersion):
        deviation = functional.softplus(outputs[..., 1]) + 0.01
        return torch.distributions.Normal(outputs[..., 0], deviation)


class Mislabel(Classification):
    name = "own-mislabel"

    class Options(Options):
        rate: float = key("mislabel.rate", 0.2, "The share of labels drawn at random.", gt=0, lt=1)

    def log_probabilities(self, logits):
        rate = self.options.rate
        return ((1 - rate) * logits.softmax(-1) + rate / logits.shape[-1]).log()
