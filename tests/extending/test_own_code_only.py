"""A party runs only code that it names itself. Each module here leaves a mark when imported."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.contract.cases import SHORT, STUDENT_T, assert_same_models
from tests.releases.rig import federate, words
from tests.support import regression_sites

MARK = "\nimport pathlib\npathlib.Path('imported').touch()\n"
HEAVY = Path(__file__).with_name("methods.py").read_text() + MARK
ROBUST = Path(STUDENT_T.rpartition(":")[0]).read_text() + MARK
FACTORY = f"""
from torch import nn

def model(input_shape, outputs, width, act):
    layers = nn.Linear(*input_shape, width), getattr(nn, act.split("/")[-1])()
    return nn.Sequential(*layers, nn.Linear(width, outputs))
{MARK}"""


@dataclass
class Federated:
    folder: Path
    keys: dict
    code: dict
    sites: dict


@pytest.fixture(scope="module")
def federated(processes, tmp_path_factory):
    """The server and the sites each have their own copy of the code, in a folder `secret-*`."""
    folder, code = tmp_path_factory.mktemp("federated"), {}
    for party in ("server", "site"):
        (home := folder / f"secret-{party}").mkdir()
        for name, text in (("heavy", HEAVY), ("robust", ROBUST), ("net", FACTORY)):
            (home / f"secret_{name}.py").write_text(text)
        code[party] = {
            "method": f"{home}/secret_heavy.py:Heavy",
            "likelihood": f"{home}/secret_robust.py:StudentT",
            "model.kind": f"{home}/secret_net.py:model",
            "model.args.act": "secret/Tanh",
        }
    keys, _ = regression_sites(folder / "secret-data", sizes=(60, 80))
    keys = SHORT | {"data.source": "table", "data.target": "y", "personalize": "auto"}
    keys |= {"heavy.momentum": 0.8, "student-t.df": 7, "model.args.width": 3}
    own = code["site"] | {"heavy.momentum": 0.1, "model.args.width": 9}
    sites = {
        s: (processes, own | {"data.path": f"{folder}/secret-data/{s}.csv"}) for s in ("s0", "s1")
    }
    server, sites = federate(folder / "run", processes, keys | code["server"], sites)
    for process in (server, *sites.values()):
        process.succeed()
    return Federated(folder, keys, code["site"], sites)


def test_real_sites_follow_the_servers_numbers_with_their_own_code(federated, processes, tmp_path):
    keys = federated.keys | federated.code | {"data.path": federated.folder / "secret-data"}
    processes.start("run", *words(keys), "--out", tmp_path).succeed()
    assert_same_models(federated.folder / "run", tmp_path)


def test_no_message_header_or_export_holds_a_path_or_text(federated, call, tmp_path):
    heard = json.dumps([site.heard for site in federated.sites.values()])
    assert "heavy-ball" in heard
    assert "secret" not in heard
    run = federated.folder / "run"
    assert call("export", run, "--out", tmp_path / "shared.safetensors")[0] == 0
    shared = [*run.glob("*.safetensors"), *run.glob("*.json"), *run.glob("sites/*/*.*")]
    assert len(shared) > 15
    for file in [*shared, run / "report.html", tmp_path / "shared.safetensors"]:
        assert b"secret" not in file.read_bytes(), file


@pytest.mark.parametrize("left_out", ["likelihood", "model.kind", "model.args.act", None])
def test_predict_asks_for_each_piece_of_code(left_out, federated, processes, tmp_path):
    named = {k: v for k, v in federated.code.items() if k not in ("method", left_out)}
    factory = ["--factory", named.pop("model.kind")] if "model.kind" in named else []
    file = federated.folder / "secret-data" / "s0.csv"
    process = processes.start("predict", federated.folder / "run", file, *words(named), *factory)
    if left_out is None:
        assert len(process.succeed().splitlines()) > 60
    else:
        assert process.wait() == 2
        assert left_out.replace("model.kind", "--factory") in process.output


def test_load_predict_and_report_import_nothing_unasked(federated, processes, install, tmp_path):
    """Not even an installed part of that very name, nor what config.toml names."""
    path = [
        install(
            ROBUST, "robust_package", "bayesfed.likelihoods", "student-t = robust_package:StudentT"
        )
    ]
    run, file = tmp_path / "run", federated.folder / "secret-data" / "s0.csv"
    shutil.copytree(federated.folder / "run", run)

    def start(*words, **options):
        return processes.start(*words, cwd=tmp_path, path=path, **options)

    assert start("predict", run, file).wait() == 2
    loading = start(program="import bayesfed; bayesfed.load('run', factory=lambda *_, **__: 0)")
    assert loading.wait() == 1
    assert "likelihood is 'student-t'" in loading.output
    for folder in (run, run / "sites" / "s0"):
        (folder / "report.html").unlink()
        start("report", folder).succeed()
        assert "heavy-ball" in (folder / "report.html").read_text()
    start("export", run, "--out", "shared").succeed()
    assert not (tmp_path / "imported").exists()


def test_personalize_asks_for_the_code_too(federated, processes, tmp_path):
    data = f"data.path={federated.folder}/secret-data/s0.csv"
    line = "personalize", federated.folder / "run", data, "--site", "s0", "--out", tmp_path / "own"
    model = {key: value for key, value in federated.code.items() if key.startswith("model.")}
    refused = processes.start(*line, *words(model))
    assert refused.wait() == 2
    assert "give this site its own method" in refused.output
    processes.start(*line, *words(federated.code)).succeed()
    assert (tmp_path / "own" / "posterior.safetensors").exists()


@pytest.mark.parametrize(
    ("key", "source", "name", "other"),
    [
        ("method", HEAVY, "heavy-ball = own:Heavy", "fedavg"),
        ("likelihood", ROBUST, "student-t = own:StudentT", "gaussian"),
    ],
    ids=["method", "likelihood"],
)
def test_a_site_that_did_not_name_an_installed_part_refuses(
    key, source, name, other, federated, processes, install, tmp_path
):
    path, name = [install(source, "own", f"bayesfed.{key}s", name)], name.split()[0]

    class In:
        def __init__(self, party):
            self.folder = tmp_path / party
            self.folder.mkdir()

        def start(self, *words):
            return processes.start(*words, cwd=self.folder, path=path)

    data = {"data.path": federated.folder / "secret-data" / "s0.csv"}
    own = {"willing": {key: name}, "silent": {}, "other": {key: other}}
    keys = SHORT | {"data.source": "table", "data.target": "y", "min-sites": 1, "quorum-wait": 3}
    sites = {site: (In(site), data | named) for site, named in own.items()}
    server, sites = federate(tmp_path / "run", In("server"), keys | {key: name}, sites)
    sites.pop("willing").succeed()
    for site, process in sites.items():
        assert process.wait() == 2
        assert f"give this site its own {key}" in process.output
        assert f"site '{site}' cannot take part: the server's {key} is '{name}'" in server.succeed()
    assert {file.parent.name for file in tmp_path.glob("*/imported")} == {"server", "willing"}
