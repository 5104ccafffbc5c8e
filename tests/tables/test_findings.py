"""What the check finds reaches every reader once, and a prediction says when a row is strange."""

import csv
import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest

import bayesfed
from bayesfed.data import tables
from bayesfed.errors import UserError
from bayesfed.wire.plan import Hello
from tests.support import arguments, assert_same_posterior

QUICK = {"rounds": 3, "samples": 4, "personalize": "none", "workers": 1}


def hospitals(folder, change=lambda frame: frame, names=("a", "b", "St. Mary's/2")):
    """Keys for three sites in one file, of which the second has the `change`."""
    rng, frames = np.random.default_rng(0), []
    for name in names:
        frame = pd.DataFrame({"age": rng.integers(20, 80, 150), "bmi": rng.normal(26, 4, 150)})
        frame["ward"] = rng.choice(["east", "west", "north"], 150)
        frame["y"] = np.where(frame.bmi + rng.normal(0, 2, 150) > 26, "ill|frail", "well")
        frames.append((change(frame) if name == "b" else frame).assign(site=name))
    pd.concat(frames).to_csv(folder / "all.csv", index=False)
    path = str(folder / "all.csv")
    return QUICK | {
        "data.source": "table",
        "data.path": path,
        "data.target": "y",
        "data.site-column": "site",
    }


def wild(frame):
    frame.loc[:4, "bmi"] = [2640, 3100, 2950, 2210, 2480]
    return frame


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    return bayesfed.run(hospitals(folder), folder / "run")


def test_wild_cells_cost_nothing_and_are_told_once(call, clean, tmp_path):
    keys, run = hospitals(tmp_path, wild), tmp_path / "run"
    code, out, err = call("run", *arguments(keys), "--out", run)
    assert (code, (out + err).count("2640, 2950")) == (0, 1)
    assert clean.summary["diagnostics"] == []
    assert summary(run)["global"]["accuracy"] == pytest.approx(
        clean.summary["global"]["accuracy"], abs=0.02
    )
    (found,) = summary(run)["diagnostics"]
    assert found["finding"].startswith("Site 'b': Far from all other values")
    assert "all.csv" not in str(found)
    (own,) = summary(run / "sites/b")["diagnostics"]
    assert "all.csv, column 'bmi': rows 152, 153" in own["finding"]
    assert summary(run / "sites/a")["diagnostics"] == []
    for page in (run / "report.html", run / "sites/b/report.html"):
        assert page.read_text().count("2640, 2950") == 1
    code, out, _ = call("client", "--check", "--name", "b", *arguments(keys))
    assert (code, out.count("2640, 2950")) == (0, 1)


@pytest.mark.parametrize(
    ("change", "keys"),
    [(wild, {"data.wild-cells": "keep"}), (lambda frame: frame.assign(age=12 * frame.age), {})],
)
def test_no_page_gives_a_verdict_over_a_serious_finding(tmp_path, change, keys):
    run = bayesfed.run(hospitals(tmp_path, change) | keys, tmp_path / "run").path
    for folder in (run, run / "sites/a", run / "sites/b"):
        assert "<h2>Check the data first: 1 serious" in (folder / "report.html").read_text()


def test_a_peers_finding_is_plain_text():
    sent = {"name": "n", "finding": "a\x1b[2Jb", "advice": "\x07", "detail": "row 3"}
    hello = Hello.model_validate_json(json.dumps({"protocol": 1, "diagnostics": [sent]}))
    assert (str(hello.diagnostics[0]), hello.diagnostics[0].detail) == ("a [2Jb", "")


def test_a_run_begun_without_the_check_resumes_on_the_data_that_it_had(tmp_path, monkeypatch):
    keys, cut = hospitals(tmp_path, wild), tmp_path / "cut"

    def stop(line, rounds):
        raise KeyboardInterrupt

    with monkeypatch.context() as first_release:
        first_release.setattr(tables, "screen", lambda table, options: table)
        whole = bayesfed.run(keys, tmp_path / "whole")
        with pytest.raises(KeyboardInterrupt):
            bayesfed.run(keys, cut, on_round=stop)
    for file in cut.glob("sites/*/site.json"):
        owner = json.loads(file.read_text())
        del owner["wild_cells"]
        file.write_text(json.dumps(owner))
    lost = tmp_path / "lost"
    shutil.copytree(cut, lost, ignore=shutil.ignore_patterns("site.json"))
    assert_same_posterior(bayesfed.run({}, cut, resume=True), whole)
    with pytest.raises(UserError, match=r"data\.wild-cells=keep"):
        bayesfed.run({}, lost, resume=True)
    assert_same_posterior(bayesfed.run({"data.wild-cells": "keep"}, lost, resume=True), whole)


ROWS = pd.DataFrame(
    {
        "ward": ["east", "east", "east", None, "attic", "west"],
        "bmi": [30, 826, -999, None, 25, None],
        "age": [50, 50, 50, 50, 50, 79],
    }
)


def assert_reasons(strange):
    kinds = [reason.partition(":")[0] for reason in strange]
    far = "far outside the training range"
    assert kinds == ["", far, far, "mostly missing", "unseen category", ""]
    assert "'bmi' at +" in strange[1]


def test_ordinary_rows_get_the_released_columns_alone(call, clean, tmp_path):
    ROWS[:1].to_csv(tmp_path / "new.csv", index=False)
    header = call("predict", clean.path, tmp_path / "new.csv")[1].splitlines()[0]
    prediction = bayesfed.load(clean).predict(ROWS[:1])
    assert header.endswith(",set") and header.split(",") == list(prediction.to_frame())
    assert prediction["strange"].tolist() == [""]
    assert list(bayesfed.load(clean).predict(ROWS).to_frame())[-1] == "strange"


def test_strange_rows_of_a_table_are_flagged(call, clean, tmp_path):
    assert_reasons(bayesfed.load(clean).predict(ROWS).strange)
    ROWS.to_csv(tmp_path / "new.csv", index=False)
    _, out, err = call("predict", clean.path, tmp_path / "new.csv")
    assert_reasons([row["strange"] for row in csv.DictReader(io.StringIO(out))])
    assert "4 of 6 rows are unlike the training rows" in err
    trained = pd.read_csv(clean.path.parent / "all.csv")
    many = pd.concat([trained] * 20 + [ROWS])  # more than one batch
    strange = bayesfed.load(clean).predict(many).strange
    assert not any(strange[:-6])
    assert_reasons(strange[-6:])


def test_the_range_is_known_without_standardising(tmp_path):
    run = bayesfed.run(hospitals(tmp_path) | {"data.standardize": False}, tmp_path / "run")
    for site in (None, "a"):
        assert_reasons(bayesfed.load(run, site).predict(ROWS).strange)


@pytest.mark.parametrize("standardize", [True, False])
def test_strange_rows_of_arrays_are_flagged(tmp_path, standardize):
    x = np.random.default_rng(0).normal(10, 2, size=(300, 5))
    keys = QUICK | {"data.sites": 2, "model.kind": "linear", "data.standardize": standardize}
    model = bayesfed.load(bayesfed.run(keys, tmp_path / "run", data=(x, (x[:, 0] > 10) * 1)))
    x[7, 3] = 60
    strange = model.predict(x).strange
    assert np.flatnonzero(strange != "").tolist() == [7]
    assert "input 3 at +2" in strange[7]


def test_numbered_columns_match_by_name(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)))
    keys = QUICK | {"data.sites": 2, "data.target": "0"}
    model = bayesfed.load(bayesfed.run(keys, tmp_path / "run", data=frame))
    assert np.array_equal(model.predict(frame).prediction, model.predict(frame[[2, 1]]).prediction)


def test_a_bar_in_a_label_is_escaped_in_a_set(clean):
    sets = bayesfed.load(clean).predict(ROWS.iloc[[0] * 41].assign(bmi=np.linspace(16, 36, 41)))
    assert (
        {"well", r"ill\|frail"}
        <= set(sets["set"])
        <= {"", "well", r"ill\|frail", r"ill\|frail|well"}
    )


def test_an_unknown_site_lists_the_sites_names(clean):
    with pytest.raises(UserError, match=r"St\. Mary's/2"):
        bayesfed.load(clean, "c")
