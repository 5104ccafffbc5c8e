"""Small federations, and ways to look inside a finished one."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.testing import assert_allclose
from torch import nn

from bayesfed.client.runtime import SiteRuntime
from bayesfed.inference.saved import read_posterior
from bayesfed.personalization.context import Candidate, PersonalizationContext
from bayesfed.personalization.site import personalize
from bayesfed.wire.jobs import PROTOCOL
from bayesfed.wire.plan import Plan

HERE = Path(__file__).absolute()
SMALL = {
    "data.source": f"{HERE}:blobs",
    "data.sites": 3,
    "data.rows": 240,
    "data.split": "dirichlet:0.5",
    "model.hidden": "8",
    "rounds": 2,
    "samples": 4,
    "eval-every": 0,
    "workers": 1,
    "threads": 1,
}
NOISE = 0.25
EXACT = {
    "data.test-fraction": 0,
    "data.validation-fraction": 0,
    "noise-variance": NOISE,
    "prior-precision": 2.0,
}
"""With these a linear regression's posterior has a closed form."""


def blobs():
    source = torch.Generator().manual_seed(0)
    labels = torch.arange(2400) % 4
    return 3 * torch.eye(4)[labels] + torch.randn(2400, 4, generator=source), labels


def wave():
    source = torch.Generator().manual_seed(0)
    x = torch.randn(2400, 3, generator=source)
    return x, x[:, 0].sin() + 0.3 * torch.randn(2400, generator=source)


def pure_noise():
    """Many inputs and few rows, which a network learns by heart. The noise variance is 1."""
    source = torch.Generator().manual_seed(0)
    return torch.randn(400, 40, generator=source), torch.randn(400, generator=source)


def uneven():
    """Sites that train on one row, on three, and on many."""
    x, y = blobs()
    return {"one": (x[:1], y[:1]), "few": (x[1:6], y[1:6]), "many": (x[6:126], y[6:126])}


def normed(shape, outputs):
    return nn.Sequential(nn.Linear(*shape, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, outputs))


def frozen(shape, outputs):
    model = normed(shape, outputs)
    model[:-1].requires_grad_(False)
    return model


def headless(shape, outputs):
    return nn.Sequential(nn.Linear(*shape, outputs), nn.Tanh())


def offset_tables(folder, shifts=(-2.0, 0.0, 1.5), rows=60, classes=False):
    """One CSV a site, each with its own intercept. Returns the keys and each site's (x, y)."""
    rng, sites = np.random.default_rng(0), {}
    folder.mkdir(parents=True)
    for k, shift in enumerate(shifts):
        x = rng.normal(size=(rows, 3))
        y = x @ [1.0, -0.5, 0.2] + shift
        y = (y > rng.logistic(size=rows)).astype(int) if classes else y + rng.normal(0, 0.5, rows)
        pd.DataFrame(x, columns=list("abc")).assign(y=y).to_csv(folder / f"s{k}.csv", index=False)
        sites[f"s{k}"] = x, y
    keys = {"data.source": "table", "data.path": str(folder), "data.target": "y", "workers": 1}
    return keys | {"data.standardize": False, "rounds": 4, "eval-every": 0}, sites


def saved(run, site, file="posterior"):
    """The weights and the card of one of a site's models."""
    weights, _, card = read_posterior(Path(run) / "sites" / site / f"{file}.safetensors")
    return weights, card


def context(run, site, keys):
    """What the personalisers of `site` were given."""
    weights, card = saved(run, site, "global")
    runtime = SiteRuntime(keys, simulation=True)
    known = {name: getattr(card, name) for name in ("run_id", "settings", "data", "fingerprint")}
    runtime.follow(Plan(protocol=PROTOCOL, **known))
    rows, shared = runtime.rows(site), Candidate("none", weights, card.readout)
    given = site, runtime.settings, runtime.trainer, rows.train, rows.select, runtime.first
    return PersonalizationContext(*given, shared, card.rows, len(rows.train), card.offset_variances)


def choices(run):
    return [entry["personalizer"] for entry in run.summary["sites"].values()]


def design(x):
    return np.c_[x, np.ones(len(x))]


def updated(mean, covariance, x, y, weight=1.0):
    """Bayes's rule for a linear regression whose rows each count `weight` times."""
    x, precision = design(x), np.linalg.inv(covariance)
    after = np.linalg.inv(precision + weight * x.T @ x / NOISE)
    return after @ (precision @ mean + weight * x.T @ y / NOISE), after


def assert_is(weights, truth):
    assert_allclose(weights.gaussian.mean, truth[0], atol=1e-6)
    assert_allclose(weights.gaussian.variance, truth[1], atol=1e-8)


def personal(given, keys):
    """The model that a site makes under further `keys`, and its context afterwards."""
    found, after = personalize(replace(given, settings=given.settings.resolved(keys), notes=[]))
    return found.model, after
