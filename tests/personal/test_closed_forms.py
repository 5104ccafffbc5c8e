"""Linear models, where the right answer can be worked out by other means."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import bayesfed
from bayesfed.personalization import fitting
from bayesfed.personalization.cavity import Terms, cavity
from bayesfed.personalization.spread import offset_variances, site_sums, widened
from bayesfed.posterior.gaussian import Gaussian, Natural
from tests.personal.cases import EXACT, SMALL, assert_is, context, offset_tables, saved, updated
from tests.support import pooled_regression


@pytest.mark.parametrize("beta", [0, 0.25])
def test_prior_and_the_model_from_own_rows(beta, tmp_path):
    keys, sites = offset_tables(tmp_path / "data")
    run = bayesfed.run(keys | EXACT | {"personalize": "prior", "prior.beta": beta}, tmp_path / "a")
    local = pooled_regression({"s0": sites["s0"]})
    assert_is(saved(run, "s0", "local")[0], local)
    truth = updated(*pooled_regression(sites), *sites["s0"], 1 / beta) if beta else local
    assert_is(saved(run, "s0")[0], truth)


def test_hierarchical_widens_what_the_other_sites_know(tmp_path):
    keys, sites = offset_tables(tmp_path / "data")
    run = bayesfed.run(keys | EXACT | {"personalize": "hierarchical"}, tmp_path / "a")
    weights, card = saved(run, "s0")
    slopes, intercept = card.offset_variances
    assert intercept > 1 > 20 * slopes
    mean, covariance = pooled_regression({site: sites[site] for site in ("s1", "s2")})
    covariance += np.diag([slopes] * 3 + [intercept])
    assert_is(weights, updated(mean, covariance, *sites["s0"]))


def test_the_spread_between_many_sites_is_recovered_despite_their_noise():
    torch.manual_seed(0)
    sizes, truth, trial = [3, 1], torch.tensor([0.04, 2.0]).double(), [0.1, 1.0]
    known = Gaussian(torch.zeros(4).double(), 1e-9 * torch.eye(4).double())
    factor, sums = widened(known, sizes, trial), []
    for _ in range(600):
        x = torch.cat([torch.randn(12, 3) + 1, torch.ones(12, 1)], 1).double()
        y = x @ (truth[[0, 0, 0, 1]].sqrt() * torch.randn(4)) + torch.randn(12)
        fitted = (factor.natural() + Natural(x.T @ y, x.T @ x)).gaussian()
        sums.append(site_sums(factor, fitted, sizes, trial))
    found = offset_variances(*(sum(part) for part in zip(*sums, strict=True)))
    assert_allclose(found, truth, rtol=0.25)  # Sampling noise alone would add 0.13 to the first.


@pytest.mark.parametrize("kind", ["regression", "logistic", "softmax"])
def test_taking_rows_out_agrees_with_fitting_without_them(kind, tmp_path):
    keys = offset_tables(tmp_path / "data", classes=kind == "logistic")[0] | {"rounds": 8}
    keys |= {"noise-variance": 0.25} if kind == "regression" else {}
    keys, site = (
        (SMALL | {"model.kind": "linear"}, "site-000") if kind == "softmax" else (keys, "s1")
    )
    run = bayesfed.run(keys | {"personalize": "none"}, tmp_path / "a")
    given = context(run, site, keys)
    rows, whole = len(given.train), fitting.alone(given)
    terms = Terms(given, whole.weights.gaussian, whole.readout.dispersion)
    draws = terms.left_out(torch.ones(rows).double(), 12)
    quick = given.likelihood.predictive(draws, whole.readout).nll(given.train.targets[:12])

    def nll(model, row):
        """With nothing taken out, and the same draws."""
        terms = Terms(given, model.weights.gaussian, model.readout.dispersion)
        draws = terms.left_out(torch.zeros(rows).double(), 12)
        return given.likelihood.predictive(draws, model.readout).nll(given.train.targets[:12])[row]

    slow, seen = [], []
    for row in torch.arange(12):
        rest = given.train.take(torch.arange(rows)[torch.arange(rows) != row])
        slow.append(nll(fitting.alone(replace(given, train=rest)), row[None]))
        seen.append(nll(whole, row[None]))
    error, optimism = ((torch.cat(slow) - other).abs().mean() for other in (quick, torch.cat(seen)))
    assert error < (1e-8 if kind == "regression" else optimism / 3)


def test_a_logistic_cavity_is_the_other_sites_posterior(tmp_path):
    keys = offset_tables(tmp_path / "data", (-0.5, 0, 0.5), 100, classes=True)[0]
    keys |= {"personalize": "none", "rounds": 8}
    found = cavity(context(bayesfed.run(keys, tmp_path / "all"), "s0", keys))
    (tmp_path / "data" / "s0.csv").unlink()
    truth = saved(bayesfed.run(keys, tmp_path / "rest"), "s1", "global")[0].gaussian
    assert ((found.mean - truth.mean).abs() < 0.2 * truth.marginal_variance.sqrt()).all()
    assert_allclose(found.marginal_variance, truth.marginal_variance, rtol=0.25)
