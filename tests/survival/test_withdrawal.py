"""A site leaves, and its contribution goes with it."""

import numpy as np
import pytest

import bayesfed
from bayesfed.errors import UserError
from bayesfed.server.checkpoint import Checkpoint
from bayesfed.server.withdrawal import withdraw
from bayesfed.storage.tensors import read_tensors
from tests.support import QUICK, linear_posterior, pooled_regression, regression_sites
from tests.survival.processes import Commands
from tests.survival.rig import Deployment
from tests.wire.rig import PATIENCE


def assert_pooled(folder, sites):
    for found, truth in zip(linear_posterior(folder), pooled_regression(sites), strict=True):
        np.testing.assert_allclose(found, truth, rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    "method",
    [
        {"rounds": 1},
        {"rounds": 3, "penalty-weights": "equal"},
        {"rounds": 2, "method": "pvi", "damping": 1},
    ],
)
def test_a_linear_regression_forgets_the_site_exactly(method, tmp_path):
    keys, sites = regression_sites(tmp_path / "data")
    old = bayesfed.run(keys | method, tmp_path / "old")
    with Commands(tmp_path) as commands:
        command = commands.start("withdraw", old.path, "--site", "s1", "--out", tmp_path / "new")
        assert command.wait() == 0
    assert "The removal is exact" in command.output
    assert_pooled(old, sites)
    del sites["s1"]
    assert_pooled(tmp_path / "new", sites)
    stored = Checkpoint(tmp_path / "new").latest().files
    assert not any(key.endswith("s1") for key in stored)
    files = (tmp_path / "new/checkpoint/data").iterdir()
    assert sum(len(read_tensors(file)[0]) for file in files) == 2 * len(stored)

    (tmp_path / "data/s1.csv").unlink()
    new = bayesfed.run({"rounds": method["rounds"] + 5}, tmp_path / "new", resume=True)
    assert list(new.summary["sites"]) == ["s0", "s2"]
    assert_pooled(new, sites)


def test_the_others_go_on_and_the_site_cannot_come_back(tmp_path):
    keys, sites = regression_sites(tmp_path / "data")
    own = {"data.path": keys.pop("data.path")}
    with Deployment(tmp_path, own) as deployment:
        for name in sites:
            deployment.site(name)
        old = deployment.serve(keys | {"data.sites": 3, "rounds": 2})
    heard = []

    def until_refused(message, honest):
        gone.exception(PATIENCE)
        return honest(message)

    with Deployment(tmp_path, own) as deployment:
        deployment.out = tmp_path / "new"
        withdraw(old.path, "s1", deployment.out)
        gone = deployment.site("s1", lambda message, honest: heard.append(message))
        deployment.site("s0", until_refused)
        deployment.site("s2")
        new = deployment.serve({"rounds": 4}, resume=True)
    assert "it has been withdrawn" in str(gone.exception())
    assert not heard
    del sites["s1"]
    assert_pooled(new, sites)


def test_an_approximate_removal_says_so_and_what_remains(tmp_path):
    account = withdraw(bayesfed.run(QUICK, tmp_path / "old").path, "site-001", tmp_path / "new")
    assert "approximate" in account
    assert "can overshoot" in account
    assert "the shared scaling" in account
    assert bayesfed.load(tmp_path / "new").predict(np.zeros((2, 64))).probabilities.shape == (2, 10)


def test_the_jump_at_a_withdrawal_is_not_called_overfitting(tmp_path):
    old = bayesfed.run(QUICK | {"rounds": 20, "data.rows": 1200}, tmp_path / "old")
    withdraw(old.path, "site-001", tmp_path / "new")
    new = bayesfed.run({"rounds": 23}, tmp_path / "new", resume=True)
    before, after = new.metrics[19:21]
    assert before["withdrawn"] == ["site-001"]
    assert after["validation"]["nll"] > before["validation"]["nll"] + 0.5
    assert new.summary["diagnostics"] == []


@pytest.mark.parametrize(
    ("keys", "site", "out", "message"),
    [
        ({"method": "fedivon"}, "site-000", "new", "method=fedivon keeps no record"),
        ({}, "nobody", "new", "has no site 'nobody'"),
        ({"data.sites": 1}, "site-000", "new", "nothing would remain"),
        ({}, "site-000", "old", "already holds a run"),
    ],
)
def test_what_cannot_be_withdrawn_is_refused(keys, site, out, message, tmp_path):
    bayesfed.run(QUICK | keys | {"rounds": 1}, tmp_path / "old")
    with pytest.raises(UserError, match=message):
        withdraw(tmp_path / "old", site, tmp_path / out)
    assert not (tmp_path / "new").exists()
