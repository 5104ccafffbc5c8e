"""What every method must do. A new line in the registry is picked up here."""

import json
import tomllib

import numpy as np
import pytest
import torch

import bayesfed
from bayesfed.data.public import digits
from bayesfed.strategies.registry import METHODS
from tests.support import QUICK, assert_same_posterior, posterior, regression_sites

VARIANTS = {name: {"method": name} for name in METHODS} | {
    "isotropic": {"family": "isotropic"},
    "full": {"model.kind": "linear", "data.source": "tests/runs/own.py:three_digits"},
    "w2": {"method": "fedivon", "aggregate": "w2"},
    "eaa": {"method": "fedivon", "aggregate": "eaa"},
    "half": {"encoding": "half"},
    "reference": {"solver": "reference"},
}
LEARNING = {**QUICK, "rounds": 6, "local-epochs": 8, "batch-size": 16}


class StopError(Exception):
    pass


def stop_after(number):
    def watch(line, rounds):
        if line["round"] == number:
            raise StopError

    return watch


def model_folder(run):
    """`local` has no global model."""
    return run.path / "sites" / "site-000" if run.summary["method"] == "local" else run.path


@pytest.fixture(scope="module", params=VARIANTS)
def trained(request, tmp_path_factory):
    keys = LEARNING | VARIANTS[request.param]
    if keys.get("method") in ("fedavg", "fedprox", "pfedbayes") or "family" in keys:
        keys["lr"] = 0.01  # Adam's default is for runs of many more steps than this
    return keys, bayesfed.run(keys, tmp_path_factory.mktemp("run"))


def test_it_learns(trained):
    _, run = trained
    assert run.summary["personal"]["accuracy"] > 0.55


def test_the_folder_is_as_documented(trained):
    keys, run = trained
    summary = json.loads((run.path / "summary.json").read_text())
    assert (summary["format"], summary["rounds"]) == (1, 6)
    assert {"accuracy", "nll", "ece", "brier"} <= summary["global"].keys()
    assert "worst_decile_accuracy" in summary["personal"]
    assert list(summary["sites"]) == ["site-000", "site-001", "site-002"]
    assert [line["round"] for line in run.metrics] == [1, 2, 3, 4, 5, 6]
    config = tomllib.loads((run.path / "config.toml").read_text())
    assert config["method"] == keys.get("method", "bayes-admm")
    assert "auto" not in (config["lr"], config["family"], config["penalty"])
    saved = posterior(model_folder(run))
    assert saved["1.weight.variance"].shape == saved["1.weight.mean"].shape
    assert all(tensor.isfinite().all() for tensor in saved.values())


def test_each_site_ends_with_a_model(trained):
    _, run = trained
    images = digits()[0][:7]
    for site in run.summary["sites"]:
        alone = bayesfed.load(run.path / "sites" / site).predict(images).probabilities
        assert np.array_equal(alone, bayesfed.load(run, site).predict(images).probabilities)
        assert np.allclose(alone.sum(1), 1)


def test_workers_the_disk_and_a_resume_change_nothing(trained, tmp_path):
    keys, run = trained
    with pytest.raises(StopError):
        bayesfed.run(keys | {"memory-budget": 0}, tmp_path, on_round=stop_after(4))
    again = bayesfed.run({"workers": 2}, tmp_path, resume=True)
    assert_same_posterior(model_folder(run), model_folder(again))
    assert again.summary["personal"] == run.summary["personal"]


@pytest.mark.parametrize("method", METHODS)
def test_a_share_of_sites_trains_in_each_round(method, tmp_path):
    keys = QUICK | {"method": method, "data.sites": 4, "fraction-train": 0.5, "rounds": 6}
    run = bayesfed.run(keys, tmp_path)
    assert {line["sites"] for line in run.metrics} == {1 if method == "pooled" else 2}
    assert np.isfinite(run.summary["global"]["nll"])


@pytest.mark.parametrize("method", METHODS)
def test_it_fits_a_regression_and_learns_its_noise(method, tmp_path):
    keys, _ = regression_sites(tmp_path / "data", sizes=(150, 200, 100))
    keys |= {"method": method, "data.test-fraction": 0.3, "noise-variance": "auto"}
    keys |= {"rounds": 10, "batch-size": 16, "lr": 0.05, "data.standardize": True}
    figures = bayesfed.run(keys, tmp_path / "run").summary["personal"]
    assert figures["rmse"] < 0.7  # the noise alone is 0.5
    assert figures["nll"] < 1.2  # with the true weights and noise it is 0.73


@pytest.mark.parametrize("method", METHODS)
def test_it_trains_a_model_with_batch_norm_and_idle_parts(method, tmp_path):
    factory = "tests/runs/own.py:awkward"
    keys = QUICK | {"method": method, "model.kind": factory, "personalize": "auto"}
    keys |= {"lr": 0.01, "local-epochs": 4} if method == "pfedbayes" else {}
    run = bayesfed.run(keys, tmp_path)
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"]
    saved = posterior(model_folder(run))
    counter = saved["norm.num_batches_tracked.buffer"]
    assert (counter.dtype, counter.shape) == (torch.int64, ())
    assert counter > 0
    assert "unused.weight.mean" in saved
    assert not [
        name for name in saved if name.startswith(("frozen.", "twin.", "norm.running_var.m"))
    ]
    module = bayesfed.load(model_folder(run), factory=factory).module()
    assert module.twin.weight is module.mix.weight


def test_config_toml_repeats_the_run(tmp_path):
    first = bayesfed.run(QUICK, tmp_path / "a")
    assert_same_posterior(first, bayesfed.run(first.path / "config.toml", tmp_path / "b"))
    other = bayesfed.run(QUICK | {"seed": 1}, tmp_path / "c")
    assert not torch.equal(posterior(first)["1.weight.mean"], posterior(other)["1.weight.mean"])
