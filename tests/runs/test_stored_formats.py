"""Stored folders, which every later release must open. Add fixtures; never change these."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import bayesfed
from bayesfed.data.public import digits

FIXTURES = sorted((Path(__file__).parents[1] / "fixtures").iterdir())


@pytest.fixture(params=FIXTURES, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    return Path(shutil.copytree(request.param, tmp_path / "copy"))


def expected(stored, site=None):
    return json.loads((stored / "expected.json").read_text())[site or "global"]


@pytest.mark.parametrize("site", [None, "site-001"])
def test_a_finished_run_predicts_as_it_did(site, stored):
    found = bayesfed.load(stored / "finished", site).predict(digits()[0][:3])
    np.testing.assert_allclose(found.probabilities, expected(stored, site), atol=1e-4)


def test_a_finished_run_gives_a_report_and_can_be_extended(stored, call):
    assert call("report", stored / "finished")[0] == 0
    assert "site-001" in (stored / "finished" / "report.html").read_text()
    assert bayesfed.run({"rounds": 5}, stored / "finished", resume=True).summary["rounds"] == 5


def test_a_checkpoint_resumes_to_where_the_finished_run_is(stored):
    run = bayesfed.run({}, stored / "mid-run", resume=True)
    assert [line["round"] for line in run.metrics] == [1, 2, 3, 4]
    found = bayesfed.load(run).predict(digits()[0][:3])
    np.testing.assert_allclose(found.probabilities, expected(stored), atol=0.01)
