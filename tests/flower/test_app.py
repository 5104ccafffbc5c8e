"""The Flower App's keys, its bundle, and what it does with nodes that are set up wrongly."""

import io
import os
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from flwr.cli.build import build_fab_from_disk, build_fab_from_files
from flwr.common.config import get_fused_config_from_dir, parse_config_args

import bayesfed
from bayesfed import RunError, UserError
from bayesfed.cli.init import init
from bayesfed.client import site
from bayesfed.client.app import app
from bayesfed.engines import simulation
from bayesfed.server.app import hold
from bayesfed.settings import KEYS
from bayesfed.settings.flower_app import Request, declarations, read_request, redeclared
from bayesfed.settings.reading import read_config
from bayesfed.wire import flower
from tests.flower.standin import StandIn
from tests.namespaces import ROOT
from tests.support import assert_same_posterior, regression_sites


def bundled(fab):
    return set(zipfile.ZipFile(io.BytesIO(fab)).namelist()) - {".info/CONTENT"}


def request(folder, line):
    """As `flwr run FOLDER -c LINE` would make it."""
    overrides = parse_config_args([line])
    return read_request(get_fused_config_from_dir(folder, overrides), overrides, folder)


def test_the_repository_declares_every_key():
    declared = set(get_fused_config_from_dir(ROOT, {})) - {"config", "out", "resume"}
    assert declared == set(KEYS), "run: python -m bayesfed.settings.flower_app pyproject.toml"
    asked = request(ROOT, 'method="fedivon" data.sites=5 out="/a b" resume=true')
    assert asked == Request({"method": "fedivon", "data.sites": 5}, Path("/a b"), True)


def test_redeclaring_keeps_values_and_the_rest_of_the_file():
    text = redeclared(
        '[a]\nb = 1\n[tool.flwr.app.config]\nout = "/x"\ndata.sites = 3\n[c]\nd = 2\n'
    )
    table = tomllib.loads(text)
    config = table["tool"]["flwr"]["app"]["config"]
    assert (table["a"], table["c"]) == ({"b": 1}, {"d": 2})
    assert {key: value for key, value in config.items() if value} == {"out": "/x", "data.sites": 3}
    assert set(KEYS) < set(config)
    assert redeclared(text) == text
    assert (
        tomllib.loads(declarations({"x": 1, "x.y": 2}))["tool"]["flwr"]["app"]["config"]["x"] == 1
    )


def test_the_repositorys_bundle_holds_no_code_and_no_results():
    files = {name: ROOT / name for name in ("pyproject.toml", "LICENSE", "bayesfed/api.py")}
    files |= dict.fromkeys((".venv/lib/a.py", "env/a.py", "results/summary.json"), b"")
    assert bundled(build_fab_from_files(files)[0]) == {"pyproject.toml", "LICENSE"}


def test_a_new_project_runs_and_is_a_flower_app(tmp_path):
    project = tmp_path / "2 My Study_"
    init(project)
    keys = read_config(project / "config.toml")
    quick = {"rounds": 3, "workers": 1, "personalize": "none"}
    run = bayesfed.run(keys | quick, project / "runs" / "first")
    assert run.summary["global"]["accuracy"] > 0.7
    assert bundled(build_fab_from_disk(project)) == {"pyproject.toml", "config.toml", "task.py"}
    assert request(project, 'rounds=2 out="/x"').given == keys | {"rounds": 2}

    (project / "task.py").write_text("mine")
    with pytest.raises(UserError, match="already has config"):
        init(project)
    assert (project / "task.py").read_text() == "mine"
    with pytest.raises(UserError, match="cannot write a project"):
        init(project / "task.py")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("rounds=2", "absolute path"),
        ('out="runs/a"', "absolute path"),
        ('out="/x" resume="false"', "without quotes"),
        ('out="/x" config="absent.toml"', "cannot read the config file"),
    ],
)
def test_a_mistaken_run_config_is_named(line, cause):
    with pytest.raises(UserError, match=cause):
        request(ROOT, line)


@pytest.fixture
def deployment(tmp_path):
    """The server's keys, and a node config for each of three sites."""
    keys, sites = regression_sites(tmp_path / "data")
    nodes = [
        {"name": s, "state": str(tmp_path / s), "data.path": f"{keys['data.path']}/{s}.csv"}
        for s in sites
    ]
    return keys | {"data.sites": 3, "rounds": 3, "quorum-wait": 0}, nodes


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("bayesfed.server.dispatcher._SUPERLINK_TICK_SECONDS", 0)


def test_resume_continues_on_new_nodes_with_no_other_key(deployment, tmp_path, monkeypatch):
    keys, nodes = deployment
    keys, out = keys | {"method": "pfedbayes"}, tmp_path / "out"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("bayesfed.server.app._show_round", lambda line, rounds: 1 / 0)
        hold(StandIn(app, nodes), Request(keys, out, resume=False))
    with pytest.raises(UserError, match="already holds a run"):
        hold(StandIn(app, nodes), Request(keys, out, resume=False))
    grid = StandIn(app, nodes[::-1])
    hold(grid, request(ROOT, f'out="{out}" resume=true'))
    assert sum(message.metadata.message_type == "train" for message in grid.sent) == 2 * 3
    assert_same_posterior(out, bayesfed.run(keys, tmp_path / "local"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"name": ""}, "node 101.*it has no name"),
        ({"state": ""}, "site 's1': it has no state"),
        ({"data.path": "/absent.csv"}, "site 's1': its data.path does not exist"),
        ({"data.path": ""}, "site 's1' cannot take part: it cannot use its data"),
        ({"data.pth": "x"}, "site 's1': unknown key 'data.pth'"),
        ({"name": "s0"}, "site 's0' cannot take part: nodes 100 and 101 both have that name"),
    ],
)
def test_a_node_that_is_set_up_wrongly_is_named(change, cause, deployment, tmp_path):
    keys, nodes = deployment
    nodes[1] |= change
    with pytest.raises(UserError, match=cause):
        hold(StandIn(app, nodes), Request(keys, tmp_path / "out", False))


def test_too_few_nodes_and_another_release_are_named(deployment, tmp_path, monkeypatch):
    keys, nodes = deployment
    asked = Request(keys | {"roster": "s0,s1,s2"}, tmp_path / "out", False)
    with pytest.raises(RunError, match=r"only 2 of 3 sites.*missing are \['s2'\]"):
        hold(StandIn(app, nodes[:2]), asked)
    monkeypatch.setattr(site, "PROTOCOL", 99)
    with pytest.raises(UserError, match="site 's0' cannot take part: it speaks protocol 99"):
        hold(StandIn(app, nodes), asked)


def test_a_real_node_takes_no_path_from_the_run_config(deployment, tmp_path, caplog):
    """Not even if its node config looks like a simulation's."""
    keys, nodes = deployment
    for number, node in enumerate(nodes):
        node |= {"partition-id": number, "num-partitions": 3}
        del node["data.path"]
    out = tmp_path / "out"
    with pytest.raises(UserError, match="site 's0' cannot take part"):
        hold(StandIn(app, nodes, keys | {"out": str(out)}), Request(keys, out, False))
    assert "site 's0': data.source=table needs data.path" in caplog.text  # in its own log


def test_a_simulation_with_too_few_nodes_says_how_many(deployment, tmp_path, monkeypatch):
    monkeypatch.setattr(flower, "is_simulated", lambda grid: True)
    with pytest.raises(UserError, match=r"'s2' has none: add .* num-supernodes=3"):
        hold(StandIn(app, [{}, {}]), Request(deployment[0], tmp_path / "out", False))


def test_simulate_turns_flowers_traceback_back_into_our_error():
    said = (
        "Successfully started run 1\nSuccessfully installed simulation\nINFO: round 1/2\n"
        "ERROR: Simulation raised an exception\nTraceback (most recent call last):\n"
        "bayesfed.errors.RunError: round 2 needs 2 sites: continue with resume=true\n"
    )
    shown = []
    with pytest.raises(RunError, match=r"^round 2 needs 2 sites: continue with --resume$"):
        simulation._follow([sys.executable, "-c", f"print({said!r})"], os.environ, shown.append)
    assert shown == ["INFO: round 1/2\n"]


def test_simulate_gives_ray_the_file_that_keeps_it_from_calling_out(tmp_path, monkeypatch):
    (tmp_path / "real" / ".cache").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "real"))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    environment = simulation._environment(tmp_path / "made")
    home = Path(environment["HOME"])
    assert (home / "ray_bootstrap_config.yaml").read_text() == "{}\n"
    assert (home / ".cache").resolve() == tmp_path / "real" / ".cache"
    assert [path.name for path in (tmp_path / "real").iterdir()] == [".cache"]
    switches = ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    assert [environment[name] for name in switches] == ["0", "0"]
