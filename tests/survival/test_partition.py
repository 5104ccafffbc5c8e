"""A site whose network goes silent for some rounds, between network namespaces."""

import json

import pytest

from bayesfed.inference.saved import read_metrics
from tests.namespaces import Network, wait_until
from tests.support import QUICK, arguments

MODEL = """
import os, time, torch

class Paced(torch.nn.Linear):
    def forward(self, inputs):
        if os.path.exists("slowly"):
            time.sleep(0.1)
        return super().forward(inputs.flatten(1))

def paced(input_shape, outputs):
    return Paced(64, outputs)
"""


@pytest.mark.system
def test_a_site_that_is_cut_off_rejoins_and_the_run_finishes(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    model, out = f"model.kind={tmp_path / 'model.py'}:paced", tmp_path / "run"
    keys = QUICK | {"data.sites": 2, "rounds": 40, "family": "diagonal", "eval-every": 0}
    with Network(tmp_path) as network:
        hub, near, far = (network.host(name) for name in ("server", "site-000", "site-001"))
        (near.folder / "slowly").touch()  # The rounds must last until the site is back.
        words = ("--insecure", "--out", out, "--listen", "0.0.0.0:9092", "round-timeout=5")
        parties = [hub.start("bayesfed", "server", *arguments(keys), model, *words)]
        for host in (near, far):
            words = ("--insecure", "--server", "server:9092", "--name", host.name, "--state", "s")
            parties.append(host.start("bayesfed", "client", model, *words, "connect-timeout=300"))

        def until_a_round(condition):
            seen = len(read_metrics(out))
            wait_until(lambda: any(map(condition, read_metrics(out)[seen:])), 300, lambda: hub.log)

        until_a_round(lambda line: line["sites"] == 2)
        far.cut()
        wait_until(lambda: f"{far.name!r} disconnected" in hub.log, 300, lambda: hub.log)
        far.mend()
        until_a_round(lambda line: line["sites"] == 2)
        (near.folder / "slowly").unlink()
        assert [party.wait(300) for party in parties] == [0, 0, 0], hub.log + far.log
        assert "reconnected" in far.log
    site = json.loads((out / "summary.json").read_text())["sites"][far.name]
    print(f"it missed {site['rounds_asked'] - site['rounds_answered']} rounds")
    assert site["rounds_asked"] - site["rounds_answered"] >= 2
    assert "absent" not in site
    assert (far.folder / "s/posterior.safetensors").exists()
