"""Folders in format 1, which every later release must open. Add fixtures; never change these."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import bayesfed
from bayesfed.tasks.public import digits

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(FIXTURES, tmp_path / "copy"))


@pytest.mark.parametrize("site", [None, "site-001"])
def test_a_finished_run_predicts_as_it_did(site, stored):
    found = bayesfed.load(stored / "finished", site).predict(digits()[0][:3])
    np.testing.assert_allclose(found.probabilities, EXPECTED[site or "global"], atol=1e-4)


def test_a_finished_run_gives_a_report_and_can_be_extended(stored, call):
    assert call("report", stored / "finished")[0] == 0
    assert "site-001" in (stored / "finished" / "report.html").read_text()
    assert bayesfed.run({"rounds": 5}, stored / "finished", resume=True).summary["rounds"] == 5


def test_a_checkpoint_resumes_to_where_the_finished_run_is(stored):
    run = bayesfed.run({}, stored / "mid-run", resume=True)
    assert [line["round"] for line in run.metrics] == [1, 2, 3, 4]
    found = bayesfed.load(run).predict(digits()[0][:3])
    np.testing.assert_allclose(found.probabilities, EXPECTED["global"], atol=0.01)
