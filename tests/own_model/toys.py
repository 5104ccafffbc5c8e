"""Small data, and short ways to a run, a network and a schema."""

import numpy as np
import torch
from torch import nn

import bayesfed
from bayesfed.data.schema import Schema, agree
from bayesfed.data.sources import open_source
from bayesfed.likelihoods import likelihood_of
from bayesfed.models.network import Network
from bayesfed.settings import parse

SHORT = {"data.sites": 2, "rounds": 2, "samples": 2, "personalize": "none", "workers": 1}
SHORT |= {"model.hidden": "8", "eval-every": 0, "local-epochs": 2}
ADAM = {"method": "fedavg", "lr": 0.05}


def blobs(classes=2, width=4, rows=160, seed=0):
    """Classes so far apart that any sound run tells them."""
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=rows)
    return (5 * np.eye(classes, width)[y] + rng.normal(size=(rows, width))).astype("float32"), y


def tokens(dtype="int64"):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=160)
    return (rng.integers(10, size=(160, 4)) + 10 * y[:, None]).astype(dtype), y


def mlp(*ending, outputs=2):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs), *ending)


class Calling(nn.Module):
    """`function(body, x)` as a module."""

    def __init__(self, function, body):
        super().__init__()
        self.function, self.body = function, body

    def forward(self, x):
        return self.function(self.body, x)


def run(folder, data, model=None, keys=ADAM, **options):
    return bayesfed.run(SHORT | keys, folder, data=data, model=model, **options)


def accuracy(finished):
    return finished.summary["global"]["accuracy"]


def findings(finished):
    return {found["name"]: found["serious"] for found in finished.summary["diagnostics"]}


def network(module, task="classification", loss=None):
    classes = ["0", "1"] if task == "classification" else []
    schema = Schema(task=task, input_shape=(4,), classes=classes)
    return Network(module, schema, likelihood_of(parse({}), schema), loss)


class Opened:
    """The opening's work on the data, with no model."""

    def __init__(self, data, keys=None):
        self.settings = parse({"data.source": lambda: data} | (keys or {}))
        self.source = open_source(self.settings)
        told = {site: self.source.describe(site) for site in self.source.site_names()}
        self.descriptions = {site: description for site, (description, _) in told.items()}
        self.found = [diagnostic for _, found in told.values() for diagnostic in found]
        self.schema = agree(self.descriptions, self.settings, self.found)
        self.names = {diagnostic.name: diagnostic.serious for diagnostic in self.found}

    def inputs(self, site):
        rows = self.source.rows(site, self.schema, likelihood_of(self.settings, self.schema)).train
        return rows.fetch(torch.arange(len(rows)))

    def raw(self, site):
        samples = self.source.samples(site)[0]
        return samples.fetch(torch.arange(len(samples))), samples.labels
