"""Likelihoods from outside the package, against other libraries' fits of the same rows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from sklearn.linear_model import LogisticRegression, PoissonRegressor

import bayesfed
from bayesfed.likelihoods import Likelihood, Regression
from tests.contract.cases import AS_GIVEN, SHORT, STUDENT_T, assert_same_models
from tests.extending.likelihoods import Mislabel, Poisson, Spread
from tests.support import linear_posterior

FILE = Path(__file__).with_name("likelihoods.py")
LINEAR = SHORT | AS_GIVEN | {"model.kind": "linear", "prior-precision": 0.01, "rounds": 15}
X = np.random.default_rng(0).normal(size=(900, 2)) + np.linspace(-0.5, 0.5, 900)[:, None]
DESIGN = np.c_[X, np.ones(len(X))]
COUNTS = np.random.default_rng(1).poisson(np.exp(DESIGN @ [0.5, -0.3, 1]))


def sites(y):
    return {"a": (X[:150], y[:150]), "b": (X[150:600], y[150:600]), "c": (X[600:], y[600:])}


def test_poisson_is_scikit_learns_with_the_usual_errors(tmp_path):
    run = bayesfed.run(LINEAR | {"likelihood": Poisson}, tmp_path, data=sites(COUNTS))
    theirs = PoissonRegressor(alpha=0, tol=1e-9).fit(X, COUNTS)
    mean, covariance = linear_posterior(run)
    np.testing.assert_allclose(mean, [*theirs.coef_, theirs.intercept_], atol=2e-3)
    information = DESIGN.T * theirs.predict(X) @ DESIGN
    np.testing.assert_allclose(np.linalg.inv(covariance), information, rtol=0.01)


@pytest.mark.parametrize("way", ["file", "entry point"])
def test_counts_in_a_table_stay_counts_while_its_inputs_are_scaled(way, install, tmp_path):
    install(
        FILE.read_text(), "counts_package", "bayesfed.likelihoods", "p = counts_package:Poisson"
    )
    own = {"likelihood": f"{FILE}:Poisson" if way == "file" else "p"}
    frame = pd.DataFrame(50 + 10 * X, columns=["age", "dose"]).assign(visits=COUNTS)
    keys = LINEAR | own | {"data.standardize": True, "data.target": "visits"}
    found = bayesfed.load(bayesfed.run(keys, tmp_path / "run", data=frame), keys=own).predict(frame)
    rate = PoissonRegressor(alpha=0, tol=1e-9).fit(X, COUNTS).predict(X)
    np.testing.assert_allclose(found.prediction, rate, rtol=0.01)
    np.testing.assert_allclose(found.std**2 - found.epistemic**2, rate, rtol=0.01)


def test_student_t_is_scipys_maximum_likelihood_and_ignores_outliers(tmp_path):
    rng, truth = np.random.default_rng(2), np.array([1.0, -2.0, 0.5])
    y = DESIGN @ truth + 0.5 * rng.normal(size=len(X)) + 25 * (rng.random(len(X)) < 0.04)
    keys = LINEAR | {"likelihood": STUDENT_T, "student-t.df": 3, "rounds": 30}
    run = bayesfed.run(keys, tmp_path, data=sites(y))
    best = optimize.minimize(
        lambda p: -stats.t.logpdf(y, 3, DESIGN @ p[:3], np.exp(p[3])).sum(), [*truth, 0]
    ).x
    np.testing.assert_allclose(linear_posterior(run)[0], best[:3], atol=5e-3)
    assert run.metrics[-1]["dispersion"] == pytest.approx(np.exp(2 * best[3]), rel=0.02)
    assert np.abs(np.linalg.lstsq(DESIGN, y)[0] - best[:3]).max() > 0.5


def test_a_second_output_learns_each_rows_deviation(tmp_path):
    mean, deviation = X @ [1.0, -1.0], np.logaddexp(0, 0.7 * X[:, 0]) + 0.01
    y = 100 + 20 * (mean + deviation * np.random.default_rng(3).normal(size=len(X)))
    keys = LINEAR | {"likelihood": Spread, "rounds": 40, "data.standardize": True}
    run = bayesfed.run(keys, tmp_path, data=sites(y))
    found = bayesfed.load(run, keys={"likelihood": Spread}).predict(X)
    assert np.abs(found.prediction - 100 - 20 * mean).mean() < 2
    assert np.abs(np.log(found.std / (20 * deviation))).mean() < 0.1 < np.log(deviation).std() / 4


def test_a_model_of_label_noise_undoes_the_shrinking_of_a_logistic_regression(tmp_path):
    def chance(weights):
        return 0.7 * special.expit(DESIGN @ weights) + 0.15

    y = (np.random.default_rng(4).random(len(X)) < chance([2, -2, 0.5])).astype(int)
    keys = LINEAR | {"likelihood": Mislabel, "mislabel.rate": 0.3, "prior-precision": 1}
    mean, covariance = linear_posterior(bayesfed.run(keys, tmp_path, data=sites(y)))
    mode = optimize.minimize(
        lambda w: w @ w / 2 - stats.bernoulli.logpmf(y, chance(w)).sum(), np.zeros(3)
    ).x
    deviations = np.sqrt(np.diag(covariance))
    assert (np.abs(mean - mode) < 0.4 * deviations).all()
    assert (np.abs(LogisticRegression().fit(X, y).coef_[0] - mean[:2]) > 2 * deviations[:2]).all()


def test_naming_the_usual_likelihood_changes_nothing(tmp_path):
    keys, data = SHORT | {"model.hidden": "4"}, sites(X.sum(1))
    named = bayesfed.run(keys | {"likelihood": "gaussian"}, tmp_path / "a", data=data)
    assert_same_models(named, bayesfed.run(keys, tmp_path / "b", data=data))


class Scaled(Poisson):
    standardize = True


class Empty(Regression):
    name = "empty"


class Bare(Likelihood):
    name = "bare"


@pytest.mark.parametrize(
    ("keys", "y", "message"),
    [
        ({"likelihood": Scaled}, COUNTS, "set `standardize = False`"),
        ({"likelihood": Poisson}, COUNTS - 1, "own-poisson a target cannot be -1"),
        ({"likelihood": Empty}, COUNTS, "empty does not define distribution"),
        ({"likelihood": Bare}, COUNTS, "does not define .*nll"),
        ({"likelihood": Poisson, "data.task": "classification"}, COUNTS, "data.task=regression"),
        ({"likelihood": Spread, "family": "full"}, COUNTS, "family=full needs"),
        ({"likelihood": Mislabel, "mislabel.rate": 2}, COUNTS, "mislabel.rate=2: .* less than 1"),
        ({"likelihood": "poison"}, COUNTS, "one of categorical, gaussian"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_mistake_is_named(keys, y, message, tmp_path):
    with pytest.raises(bayesfed.UserError, match=message):
        bayesfed.run(SHORT | {"model.kind": "linear"} | keys, tmp_path, data=sites(y))
