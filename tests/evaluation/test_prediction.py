import csv
import io
import os
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import accuracy_score, log_loss

import bayesfed
from bayesfed import UserError
from bayesfed.data import inputs
from bayesfed.data.public import digits
from bayesfed.data.sources import open_source
from bayesfed.inference.writing import write_predictions
from bayesfed.likelihoods import likelihood_of
from bayesfed.settings import parse
from tests.evaluation.cases import CLASSES, COLUMN, DIGITS, SITES, patients
from tests.support import QUICK, command, posterior

IMAGES = digits()[0]
OWN = "tests/runs/own.py"


def predicted(call, *words):
    code, out, err = call("predict", *words)
    assert code == 0, err
    return list(csv.reader(io.StringIO(out)))


def test_the_summary_is_what_predict_gives_on_the_held_out_rows(digits_run):
    model = bayesfed.load(digits_run)
    schema = model.card.data
    test = open_source(parse(DIGITS)).common_test(schema, likelihood_of(parse(DIGITS), schema))
    found = model.predict(test.fetch(torch.arange(len(test))) * schema.scale[0] + schema.offset[0])
    figures, truth = digits_run.summary["global"], test.targets.numpy()
    assert accuracy_score(truth, found.prediction) == pytest.approx(figures["accuracy"])
    assert log_loss(truth, found.probabilities) == pytest.approx(figures["nll"], rel=1e-4)
    assert found.sets[np.arange(len(truth)), truth].mean() == pytest.approx(figures["coverage"])
    assert (found.epistemic > 0).all() and (found.epistemic < found.entropy).all()


def test_intervals_cover_new_rows_in_the_targets_units(regression_run):
    rng = np.random.default_rng(0)
    weights, x = rng.normal(size=4), rng.normal(0.3, size=(4000, 4))
    y, model = x @ weights + 0.7 + 0.5 * rng.normal(size=4000), bayesfed.load(regression_run)
    for coverage in (0.5, 0.9):
        found = model.predict(x, coverage)
        assert list(found.columns()) == ["prediction", "std", "epistemic", "low", "high"]
        assert np.mean((found.low <= y) & (y <= found.high)) == pytest.approx(coverage, abs=0.12)
    assert found.std == pytest.approx(0.5, rel=0.1)
    assert model.predict(50 * x[0]).epistemic > 10 * found.epistemic[0]


def test_a_row_gets_the_same_text_whatever_else_is_in_the_file(digits_run, call, tmp_path):
    rows = {}
    for name, chosen in {"all": IMAGES[:700], "some": IMAGES[699::-7], "one": IMAGES[699]}.items():
        np.save(tmp_path / f"{name}.npy", chosen)
        header, *rows[name] = predicted(call, digits_run.path, tmp_path / f"{name}.npy")
    assert header == ["prediction", *(f"p_{k}" for k in range(10)), "entropy", "epistemic", "set"]
    assert rows["some"] == rows["all"][::-7]
    assert rows["one"] == rows["all"][-1:]


def test_a_gap_or_a_new_category_is_not_filled_from_the_other_rows(clinic_run, caplog):
    frame, model = patients(50, seed=3), bayesfed.load(clinic_run, SITES[0])
    frame.loc[7, ["age", "ward"]] = np.nan, "south"
    together = model.predict(frame).probabilities[7]
    for alone in (frame[7:8], frame.iloc[7], frame.iloc[7].to_dict()):
        np.testing.assert_allclose(model.predict(alone).probabilities[0], together, rtol=1e-12)
    assert caplog.text.count("such as 'south'") == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.reshape(len(x), 64),
        lambda x: x.reshape(len(x), 8, 8, 1).astype(np.uint16),
        lambda x: np.asfortranarray(x.astype(">f8")),
        lambda x: torch.tensor(x, requires_grad=True).half(),
        lambda x: x.astype(np.uint8).tolist(),
        lambda x: pd.DataFrame(x.reshape(len(x), 64)),
    ],
)
def test_arrays_in_any_layout_give_the_same(change, digits_run):
    model = bayesfed.load(digits_run)
    expected = model.predict(IMAGES[:5]).probabilities
    np.testing.assert_array_equal(model.predict(change(IMAGES[:5])).probabilities, expected)
    np.testing.assert_allclose(model.predict(IMAGES[0].ravel()).probabilities, expected[:1])


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.zeros((3, 63)), r"shaped \(3, 63\)"),
        (np.zeros((0, 64)), "no rows"),
        (np.array([[0.0] * 64, [np.nan] * 64]), "input 2 holds a NaN"),
        (np.full((1, 64), 1e300), "too large"),
        (np.full((1, 64), "a"), "not real numbers"),
        (np.zeros((1, 64), complex), "not real numbers"),
        ([[1] * 64, [1]], "not an array"),
        ({"a": np.zeros((2, 3))}, "cannot take these inputs"),
    ],
)
def test_bad_inputs_are_named(x, message, digits_run):
    with pytest.raises(UserError, match=message):
        bayesfed.load(digits_run).predict(x)


def test_columns_with_no_names_are_taken_in_the_models_order(regression_run, call, tmp_path):
    np.save(tmp_path / "x.npy", np.eye(4))
    model, named = bayesfed.load(regression_run), pd.DataFrame(np.eye(4)).add_prefix("x")
    assert (model.predict(np.eye(4)).low == model.predict(named.iloc[:, ::-1]).low).all()
    assert "taken as 'x0', 'x1'" in call("predict", regression_run.path, tmp_path / "x.npy")[2]
    with pytest.raises(UserError, match="5 columns with no names, and the model takes 4: 'x0'"):
        model.predict(np.eye(5))


def test_memory_does_not_grow_with_the_file(regression_run, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "_BATCH_ROWS", 500)
    model, peaks = bayesfed.load(regression_run), []
    for rows in (1000, 1000, 10_000):  # The first loads the libraries.
        np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(rows, 4)))
        with (tmp_path / "out.csv").open("w") as stream:
            tracemalloc.start()
            write_predictions(model, tmp_path / "x.npy", parse({}), None, stream)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[2] < 2 * peaks[1]
    written = pd.read_csv(tmp_path / "out.csv")
    np.testing.assert_allclose(written, model.predict(np.load(tmp_path / "x.npy")).to_frame(), 1e-8)


def test_users_text_cannot_run_in_a_spreadsheet(clinic_run, tmp_path):
    frame = patients(40, seed=1)
    frame.loc[0, "record"] = 'Zoë, "the second"'
    frame.to_csv(tmp_path / "new.csv", index=False)
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = command("predict", clinic_run.path, tmp_path / "new.csv", env=ascii_only)
    header, *rows = csv.reader(io.StringIO(done.stdout))
    assert header == ["record", "prediction", "p_=ill()", "p_well", "entropy", "epistemic", "set"]
    assert [row[0] for row in rows[:2]] == ['Zoë, "the second"', "'@p1"]
    assert {row[1] for row in rows} == {"'=ill()", "well"}
    assert {row[-1] for row in rows} == {"'=ill()", "well", "'=ill()|well"}
    assert set(bayesfed.load(clinic_run).predict(frame).prediction) == set(CLASSES)


def test_a_late_mistake_leaves_the_earlier_output_file(clinic_run, call, tmp_path):
    frame, out = patients(30).astype({COLUMN: object}), tmp_path / "out.csv"
    frame.loc[29, COLUMN] = "high"
    frame.to_csv(tmp_path / "new.csv", index=False)
    out.write_text("earlier")
    for target, message in ((out, "'high'"), (tmp_path, "folder"), (tmp_path / "new.csv", "input")):
        code, _, err = call("predict", clinic_run.path, tmp_path / "new.csv", "--out", target)
        assert code == 2 and message in err
    assert out.read_text() == "earlier"


def test_a_table_of_pixels_follows_the_files_conventions(digits_run, call, tmp_path):
    pixels = IMAGES[:4].reshape(4, 64) + 0.125
    np.save(tmp_path / "x.npy", pixels)
    pd.DataFrame(pixels).add_prefix("p").to_csv(
        tmp_path / "x.csv", sep=";", decimal=",", index=False
    )
    from_table = predicted(call, digits_run.path, tmp_path / "x.csv", "data.decimal=comma")
    assert from_table == predicted(call, digits_run.path, tmp_path / "x.npy")


def test_a_coverage_that_the_rows_cannot_promise_is_said_so(clinic_run, call, tmp_path):
    patients(3).to_csv(tmp_path / "new.csv", index=False)
    words = ("predict", clinic_run.path, tmp_path / "new.csv", f"--site={SITES[1]}")
    assert "guarantee" not in call(*words)[2]
    assert "needs 99 calibration rows" in call(*words, "--coverage=0.99")[2]
    assert call(*words, "--coverage=1")[0] == 2


def test_the_module_is_plain_torch_at_the_mean_or_at_a_draw(digits_run):
    model, saved = bayesfed.load(digits_run), posterior(digits_run)
    before = model.predict(IMAGES[:5]).probabilities
    assert b"bayesfed" not in pickle.dumps(model.module())
    for name, values in model.state_dict().items():
        assert torch.equal(values, saved[f"{name}.mean"])
    draws = torch.stack([model.state_dict(sample)["1.weight"] for sample in range(50)])
    scores = (draws - saved["1.weight.mean"]) / saved["1.weight.variance"].sqrt()
    assert abs(scores.mean()) < 0.02 and abs(scores.std(0).mean() - 1) < 0.02
    assert torch.equal(model.state_dict(3)["1.weight"], draws[3])
    assert model.module()(model.encode(IMAGES[:5])).shape == (5, 10)
    np.testing.assert_array_equal(model.predict(IMAGES[:5]).probabilities, before)


def test_a_calibrated_module_gives_what_predict_does(regression_run, tmp_path):
    keys = QUICK | {"method": "fedavg", "personalize": "label-prior", "logit-scale": 1.7}
    model = bayesfed.load(bayesfed.run(keys, tmp_path), "site-001")
    served = model.module(calibrated=True)(model.encode(IMAGES[:9])).softmax(1).detach()
    np.testing.assert_allclose(served, model.predict(IMAGES[:9]).probabilities, atol=1e-6)
    model, x = bayesfed.load(regression_run), np.eye(4)
    served = model.module(calibrated=True)(model.encode(x)).detach()[:, 0]
    np.testing.assert_allclose(served, model.predict(x).prediction, atol=1e-5)


def test_dropout_and_batch_norm_do_not_tie_rows_together(tmp_path):
    run = bayesfed.run(QUICK | {"model.kind": f"{OWN}:awkward", "rounds": 1}, tmp_path)
    model = bayesfed.load(run, factory=f"{OWN}:awkward")
    alone, together = (model.predict(IMAGES[:rows]).probabilities[0] for rows in (1, 300))
    np.testing.assert_allclose(alone, together, atol=1e-6)
    assert torch.equal(
        model.state_dict()["norm.running_var"], posterior(run)["norm.running_var.buffer"]
    )
