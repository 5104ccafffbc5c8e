"""Whole runs against posteriors that are known in closed form, or found by other means."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import Ridge

import bayesfed
from tests.runs.own import orthogonal
from tests.support import linear_posterior, pooled_regression, regression_sites


@pytest.mark.parametrize(
    "keys",
    [
        {"rounds": 1},
        {"rounds": 4},
        {"rounds": 1, "penalty-weights": "equal"},
        {"rounds": 1, "method": "pooled"},
        {"rounds": 1, "method": "fedivon", "family": "full"},
        {"rounds": 1, "method": "pvi", "damping": 1},
        {"rounds": 60, "method": "pvi"},
    ],
    ids=str,
)
def test_full_is_the_pooled_posterior_of_a_linear_regression(keys, tmp_path):
    data, sites = regression_sites(tmp_path / "data")
    found = linear_posterior(bayesfed.run(data | keys, tmp_path / "run"))
    for ours, truth in zip(found, pooled_regression(sites), strict=True):
        np.testing.assert_allclose(ours, truth, rtol=0, atol=1e-8)


def test_absent_sites_do_not_move_the_fixed_point(tmp_path):
    data, sites = regression_sites(tmp_path / "data")
    run = bayesfed.run(data | {"fraction-train": 0.67, "rounds": 80}, tmp_path / "run")
    np.testing.assert_allclose(linear_posterior(run)[0], pooled_regression(sites)[0], atol=1e-6)


def test_the_learned_noise_maximises_the_evidence(tmp_path):
    data, sites = regression_sites(tmp_path / "data")
    run = bayesfed.run(data | {"noise-variance": "auto"}, tmp_path / "run")
    x = np.concatenate([np.c_[x, np.ones(len(x))] for x, _ in sites.values()])
    y = np.concatenate([y for _, y in sites.values()])
    spread, axes = np.linalg.eigh(x @ x.T / 2.0)
    grid = np.linspace(0.1, 0.5, 4001)[:, None]
    cost = (np.log(spread + grid) + (axes.T @ y) ** 2 / (spread + grid)).sum(1)
    noise = run.metrics[-1]["noise_variance"]
    assert noise == pytest.approx(grid[cost.argmin(), 0], abs=2e-4)
    np.testing.assert_allclose(
        linear_posterior(run)[1], pooled_regression(sites, noise)[1], atol=1e-8
    )


def test_isotropic_is_ridge_regression(tmp_path):
    data, sites = regression_sites(tmp_path / "data")
    keys = {"family": "isotropic", "rounds": 40, "isotropic.precision": 1000}
    mean, variance = linear_posterior(bayesfed.run(data | keys, tmp_path / "run"))
    x = np.concatenate([np.c_[x, np.ones(len(x))] for x, _ in sites.values()])
    y = np.concatenate([y for _, y in sites.values()])
    np.testing.assert_allclose(mean, Ridge(0.5, fit_intercept=False).fit(x, y).coef_, atol=2e-3)
    assert not variance.any()


@pytest.mark.parametrize("solver", ["fused", "reference"])
def test_ivon_admm_approaches_the_mean_field_posterior(solver, tmp_path):
    """Its mean is the exact one, and each variance is one over the exact precision's diagonal."""
    keys = {
        "data.source": "tests/runs/own.py:orthogonal",
        "data.sites": 2,
        "model.kind": "linear",
        "family": "diagonal",
        "solver": solver,
        "rounds": 20,
        "local-epochs": 100,
        "batch-size": 120,
        "lr": 0.1,
        "beta2": 0.995,
        "hess-init": 1,
        "penalty": 1,
    }
    unscaled, _ = regression_sites(tmp_path / "data")
    del unscaled["data.path"], unscaled["data.target"]
    mean, variance = linear_posterior(bayesfed.run(unscaled | keys, tmp_path / "run"))
    sites = {k: [part.double().numpy() for part in orthogonal(f"site-{k}")] for k in range(2)}
    true_mean, covariance = pooled_regression(sites)
    true_variance = 1 / np.diag(np.linalg.inv(covariance))
    assert true_variance.max() / true_variance.min() > 10  # so no constant would pass
    assert np.abs((mean - true_mean) / np.sqrt(true_variance)).max() < 0.5
    np.testing.assert_allclose(variance, true_variance, rtol=0.25)


def test_full_reaches_the_variational_optimum_of_a_logistic_regression(tmp_path):
    """The optimum comes from autograd and L-BFGS on the pooled rows, with none of our solver."""
    table = load_breast_cancer(as_frame=True).frame.iloc[:, [0, 1, 4, 8, -1]].copy()
    inputs = table.columns[:-1]
    table[inputs] = (table[inputs] - table[inputs].mean()) / table[inputs].std()
    keys, _ = regression_sites(tmp_path / "data", sizes=())
    for name, part in (("a", table[:60]), ("b", table[60:400]), ("c", table[400:])):
        part.to_csv(tmp_path / "data" / f"{name}.csv", index=False)
    keys |= {"data.target": "target", "noise-variance": "auto", "rounds": 10}
    run = bayesfed.run(keys, tmp_path / "run")
    order = [feature.column for feature in bayesfed.load(run).card.data.table.features]

    x = torch.tensor(np.c_[table[order], np.ones(len(table))])
    sign = torch.tensor(2.0 * table["target"].to_numpy() - 1)
    nodes, shares = map(torch.tensor, np.polynomial.hermite_e.hermegauss(40))
    mean, root = torch.zeros(5).double().requires_grad_(), torch.eye(5).double().requires_grad_()
    search = torch.optim.LBFGS([mean, root], max_iter=500, line_search_fn="strong_wolfe")

    def objective():
        search.zero_grad()
        logits = (x @ mean)[:, None] + (x @ root).norm(dim=1)[:, None] * nodes
        loss = torch.nn.functional.softplus(-sign[:, None] * logits) @ shares / shares.sum()
        value = loss.sum() + mean @ mean + root.square().sum() - root.slogdet()[1]
        value.backward()
        return value

    search.step(objective)
    for ours, truth in zip(linear_posterior(run), (mean, root @ root.T), strict=True):
        truth = truth.detach().numpy()
        assert np.linalg.norm(ours - truth) < 0.01 * np.linalg.norm(truth)


def test_full_refuses_a_model_that_is_too_large_or_not_linear(tmp_path):
    with pytest.raises(bayesfed.UserError, match="needs a linear model"):
        bayesfed.run({"family": "full", "workers": 1}, tmp_path / "a")
    keys, _ = regression_sites(tmp_path / "data", sizes=(12, 12), width=2048)
    with pytest.raises(bayesfed.UserError, match="at most 2,048 weights"):
        bayesfed.run(keys | {"family": "full"}, tmp_path / "b")
