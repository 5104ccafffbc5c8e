"""Flower's own simulation, on Ray, in a namespace that has only loopback.

BAYESFED_EVERY_METHOD=1 runs each method, at about a minute apiece.
"""

import contextlib
import importlib.util
import json
import os
import signal

import pytest
import torch

import bayesfed
from bayesfed.cli.init import init
from bayesfed.settings.parts import METHODS
from bayesfed.settings.reading import read_config
from tests.namespaces import ROOT, Network
from tests.support import QUICK, arguments, posterior

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the simulation extra"),
]


def files(folder):
    return {path.name for path in folder.iterdir()}


def assert_as_local(out, local):
    assert files(out) == files(local.path)
    models = [path.parent for path in local.path.glob("**/posterior.safetensors")]
    assert len(models) >= len(local.summary["sites"])
    for folder in models:
        torch.testing.assert_close(
            posterior(out / folder.relative_to(local.path)), posterior(folder)
        )
    summary = json.loads((out / "summary.json").read_text())
    assert summary["global"] == pytest.approx(local.summary["global"])


@pytest.mark.parametrize(
    "method", METHODS.built_in if os.getenv("BAYESFED_EVERY_METHOD") else ["fedivon"]
)
def test_flwr_run_on_ten_nodes_gives_the_local_result(method, tmp_path):
    keys = {**QUICK, "method": method, "data.rows": 900, "data.split": "iid"}
    del keys["data.sites"]  # It follows the number of nodes.
    out = tmp_path / "flower"
    config = " ".join(f"{key}={json.dumps(value)}" for key, value in keys.items())
    nodes = "num-supernodes=10 client-resources-num-cpus=1 init-args-num-cpus=1"
    with Network(tmp_path) as network:
        host = network.host("host", bridged=False)
        done = host.run(
            *("flwr", "run", ".", "--stream", "-c", f'{config} out="{out}"'),
            *("--federation-config", nodes),
            cwd=ROOT,
        )
        assert "round 3/3" in done.stdout, done.stdout + done.stderr
        for pid, line in host.processes().items():
            if "flower-superlink" in line:  # `flwr run` leaves its own running.
                os.kill(pid, signal.SIGTERM)
        network.assert_tidy()
    assert_as_local(out, bayesfed.run({**keys, "data.sites": 10}, tmp_path / "local"))


def test_simulate_resumes_a_new_project_from_its_stored_keys(tmp_path):
    project, out = tmp_path / "project", tmp_path / "a run"
    init(project)
    keys = read_config(project / "config.toml") | {"rounds": 3, "workers": 1, "personalize": "none"}

    def stop(line, rounds):
        raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        bayesfed.run(keys, out, on_round=stop)
    with Network(tmp_path) as network:
        host = network.host("host", bridged=False)
        done = host.run("bayesfed", "simulate", "--out", out, "--resume")
        network.assert_tidy()
    assert "resuming after round 1 of 3" in done.stderr
    assert "Results are in" in done.stdout
    assert_as_local(out, bayesfed.run(keys, tmp_path / "local"))


def test_simulate_ends_with_the_servers_own_error_and_no_traceback(tmp_path):
    words = ("simulate", *arguments(QUICK), "--out", tmp_path / "run")
    with Network(tmp_path) as network:
        host = network.host("host", bridged=False)
        done = host.run("bayesfed", *words, "--federation-config", "num-supernodes=2", check=False)
        network.assert_tidy()
    assert done.returncode == 2
    assert "the run has 3 sites and the simulation 2 nodes" in done.stderr
    assert "Traceback" not in done.stderr
