"""Who gets in, what a refused site hears and what the server does not, through the commands."""

import shutil

import pandas as pd
import pytest

from tests.support import arguments, free_address, regression_sites
from tests.survival.processes import Commands
from tests.wire.rig import until


class Parties:
    def __init__(self, commands, folder):
        self.keys, _ = regression_sites(folder / "data")
        del self.keys["data.path"]
        self.commands, self.folder, self.address = commands, folder, free_address()

    def server(self, *words):
        keys = arguments(self.keys | {"rounds": 2})
        where = ("--out", self.folder / "run", "--listen", self.address)
        return self.commands.start("server", *keys, *words, *where)

    def site(self, name, *words, file=None):
        path = f"data.path={self.folder / 'data' / (file or name)}.csv"
        where = ("--server", self.address, "--name", name, "--state", self.folder / name)
        return self.commands.start("client", path, *words, *where)


@pytest.fixture
def parties(tmp_path):
    with Commands(tmp_path) as commands:
        yield Parties(commands, tmp_path)


def assert_refused(site, why):
    assert site.wait() == 2, site.output
    assert why in site.output
    assert "Traceback" not in site.output


def test_mutual_tls_admits_the_sites_and_nobody_else(parties, tmp_path):
    def certs(*words):
        assert parties.commands.start("certs", *words).wait() == 0

    def tls(folder, role="site", ca=None):
        files = (ca or folder) / "ca.crt", folder / f"{role}.crt", folder / f"{role}.key"
        return [f"tls.{key}={file}" for key, file in zip(("ca", "cert", "key"), files, strict=True)]

    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    certs("init", ours, "--host", "127.0.0.1", *(f"--site=s{k}" for k in range(4)))
    certs("init", theirs, "--host", "127.0.0.1", "--site", "s0")
    certs("revoke", ours, "s2")
    server = parties.server("roster=s0,s1,s2", "data.sites=2", *tls(ours / "server", "server"))
    until(lambda: "with mutual TLS" in server.output)

    both = [(folder / "server/ca.crt").read_text() for folder in (ours, theirs)]
    (tmp_path / "ca.crt").write_text("".join(both))
    stranger = tls(theirs / "sites/s0", ca=tmp_path)
    assert_refused(parties.site("s0", *stranger, "connect-timeout=1"), "tls.cert")
    assert_refused(parties.site("s0", "connect-timeout=1"), "TLS")
    assert_refused(parties.site("s0", *tls(ours / "sites/s1")), "'s1'")
    assert_refused(parties.site("s2", *tls(ours / "sites/s2")), "revoked")
    assert_refused(parties.site("s3", *tls(ours / "sites/s3"), file="s2"), "not on the roster")
    sites = [parties.site(name, *tls(ours / "sites" / name)) for name in ("s0", "s1")]
    assert [party.wait() for party in (server, *sites)] == [0, 0, 0]


def test_a_site_with_a_wrong_file_keeps_it_private_puts_it_right_and_comes_back(parties, tmp_path):
    path = tmp_path / "data/s1.csv"
    shutil.copy(path, tmp_path / "right.csv")
    pd.read_csv(path).rename(columns={"y": "Jane Doe"}).to_csv(path, index=False)
    server, first = parties.server("data.sites=2"), parties.site("s0")
    assert_refused(parties.site("s1"), "Jane Doe")
    shutil.copy(tmp_path / "right.csv", path)
    assert [party.wait() for party in (parties.site("s1"), first, server)] == [0, 0, 0]
    assert "site 's1' cannot take part" in server.output
    assert "Jane Doe" not in server.output


MODELS = """
from pathlib import Path

import torch

def narrow(input_shape, outputs):
    return torch.nn.Linear(input_shape[0], outputs)

def wide(input_shape, outputs):
    return torch.nn.Sequential(torch.nn.Linear(input_shape[0], 3), torch.nn.Linear(3, outputs))

def leaking(input_shape, outputs):
    def fail(module, inputs):
        opened = any(Path(__file__).parent.rglob("site.json"))  # so that it passes the trial
        if opened and inputs[0].any() and len(inputs[0]) > 8:
            raise KeyError("the row of Jane Doe")

    model = narrow(input_shape, outputs)
    model.register_forward_pre_hook(fail)
    return model
"""


def test_a_site_that_cannot_train_never_ends_as_if_it_had(parties, tmp_path):
    (tmp_path / "models.py").write_text(MODELS)
    kinds = {n: f"model.kind={tmp_path / 'models.py'}:{n}" for n in ("narrow", "wide", "leaking")}
    keys = ("data.sites=3", "min-sites=1", "family=diagonal", "data.validation-fraction=0.4")
    server = parties.server(kinds["narrow"], *keys)
    good, wrong, failing = (parties.site(f"s{k}", kind) for k, kind in enumerate(kinds.values()))
    assert_refused(wrong, "its model differs from the server's")
    assert [party.wait() for party in (server, good, failing)] == [0, 0, 1]
    assert "Jane Doe" in failing.output
    assert "before this site had its model" in failing.output
    results = [path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert not any(b"Jane Doe" in text for text in (*results, server.output.encode()))


def test_a_sites_name_is_never_a_path(parties, tmp_path):
    others = set(tmp_path.parent.rglob("x*"))  # Earlier tests' folders lie there too.
    server = parties.server("data.sites=1")
    where = ("--server", parties.address, "--state", tmp_path / "state", "--name", "../../x")
    site = parties.commands.start("client", f"data.path={tmp_path / 'data/s0.csv'}", *where)
    assert [server.wait(), site.wait()] == [0, 0]
    assert set(tmp_path.parent.rglob("x*")) == others
