"""Arrays in ordinary containers are read rightly, and what is wrong in them is said."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from sklearn import datasets
from torch.utils.data import DataLoader, TensorDataset, random_split

import bayesfed
from bayesfed import UserError
from bayesfed.data.schema import agree
from bayesfed.inference.coefficients import _terms
from tests.own_model.toys import Opened, blobs, run

X, Y = blobs()


def patients(rows=200, seed=0):
    rng = np.random.default_rng(seed)
    columns = {
        "age": rng.integers(18, 90, rows),
        "weight": rng.normal(75, 12, rows),
        "crp": rng.lognormal(1, 1, rows),
        "smokes": rng.integers(2, size=rows),
        "change": rng.normal(size=rows),
    }
    return pd.DataFrame(columns).astype("float32"), rng.integers(2, size=rows)


def series(seed=0):
    x, y = blobs(width=18, seed=seed)
    return x.reshape(-1, 6, 3) * [1, 1, 5e4] + [0, 37, 2.5e5], y


@pytest.mark.parametrize(
    "data",
    [
        [X, Y],
        (X.tolist(), Y.tolist()),
        (scipy.sparse.csr_matrix(X), pd.Series(Y)),
        (torch.tensor(X).to_sparse(), Y[:, None]),
        (pd.DataFrame(X).astype("Float64"), pd.Series(Y, dtype="Int64")),
        DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y))),
    ],
)
def test_a_container_gives_its_rows(data):
    x, y = Opened({"a": data}).raw("a")
    np.testing.assert_array_equal(x, X)
    np.testing.assert_array_equal(y, Y)


def test_a_list_of_two_data_sets_is_train_and_test():
    whole = TensorDataset(torch.tensor(X), torch.tensor(Y))
    for pair in (random_split(whole, [120, 40]), [(X[:120], Y[:120]), (X[120:], Y[120:])]):
        assert list(map(len, Opened({"a": pair}).source.samples("a"))) == [120, 40]
    for wrong in (random_split(whole, [100, 30, 30]), [X[:120], X[120:], Y[:120], Y[120:]]):
        with pytest.raises(UserError, match=r"or a \(train, test\) pair"):
            Opened(wrong)


def test_dummies_are_numbers_and_text_is_named():
    frame = pd.DataFrame({"a": X[:, 0], "ward": np.where(Y, "e", "w")})
    np.testing.assert_array_equal(Opened({"a": (pd.get_dummies(frame), Y)}).raw("a")[0][:, 1], Y)
    with pytest.raises(UserError, match="'ward'"):
        Opened((frame, Y))


def test_columns_are_matched_by_name_between_sites():
    (a, y), (b, _) = patients(), patients(seed=1)
    same, turned = (Opened({"a": (a, y), "b": (own, y)}) for own in (b, b.iloc[:, ::-1]))
    torch.testing.assert_close(turned.inputs("b"), same.inputs("b"))
    assert not turned.found
    renamed = Opened({"a": (a, y), "b": (b.rename(columns={"crp": "esr"}), y)})
    assert renamed.names == {"column-names": True} and not renamed.schema.columns


def test_columns_are_matched_by_name_in_a_prediction(tmp_path, call, caplog):
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = bayesfed.load(run(tmp_path / "run", (frame, Y)))
    turned, right = frame.iloc[:, ::-1].assign(id="x"), model.predict(frame).probabilities
    np.testing.assert_array_equal(model.predict(turned).probabilities, right)
    np.testing.assert_allclose(model.predict(turned.iloc[0]).probabilities, right[:1])
    np.testing.assert_array_equal(model.predict(X).probabilities, right)
    with pytest.raises(UserError, match="lack the model's columns 'c'"):
        model.predict(turned.drop(columns="c"))
    outputs = set()
    for own, header in ((frame, True), (turned, True), (frame, False)):
        own.to_csv(tmp_path / "new.csv", index=False, header=header)
        outputs.add(call("predict", tmp_path / "run", tmp_path / "new.csv")[:2])
    assert [code for code, _ in outputs] == [0]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_series_is_scaled_by_feature(axis):
    x, y = series()
    opened = Opened((np.moveaxis(x, 2, axis + 1), y), {"data.sites": 1})
    scaled = opened.inputs("site-000").movedim(axis + 1, 0).flatten(1)
    np.testing.assert_allclose(scaled.mean(1), 0, atol=1e-9)
    np.testing.assert_allclose(scaled.std(1, correction=0), 1)
    assert not opened.found and bool(opened.schema.features) == bool(axis)


def test_a_series_keeps_one_scale_unless_every_site_describes_its_features():
    opened, found = Opened({"a": series(), "b": series(1)}), []
    own = opened.descriptions["b"]
    released = type(own).model_validate_json(own.identity())
    assert set(json.loads(own.identity())["array"]) == {"input_shape", "inputs", "labels"}
    schema = agree(opened.descriptions | {"b": released}, opened.settings, found)
    assert len(schema.scale) == 1 and [(d.name, d.serious) for d in found] == [("one-scale", True)]


def test_coefficients_of_a_series_are_in_each_features_units(tmp_path):
    x, _ = series()
    keys = {"model.kind": "linear", "rounds": 8}
    finished = run(tmp_path, (x, 2 * x[:, 0, 1] + 1e-4 * x[:, 1, 2]), keys=keys)
    _, _, units = _terms(bayesfed.load(finished).card.data)
    np.testing.assert_allclose(np.log10(units[:6]), [0, 0, 4.7] * 2, atol=0.3)


@pytest.mark.parametrize(
    ("labels", "mark", "classes"),
    [
        (Y, -100, ["0", "1"]),
        (Y + 1.0, np.nan, ["0", "1", "2"]),
        (Y.astype(object), None, ["0", "1"]),
        (np.array(["no", "yes"], object)[Y], "", ["no", "yes"]),
        (np.array(["no", "yes"], object)[Y], np.nan, ["no", "yes"]),
    ],
)
@pytest.mark.parametrize("as_items", [False, True])
def test_rows_with_no_label_are_left_out(labels, mark, classes, as_items):
    labels = labels.copy()
    labels[::10] = mark
    opened = Opened({"a": list(zip(X, labels, strict=True)) if as_items else (X, labels)})
    assert opened.schema.classes == classes and " 16 " in opened.found[0].finding
    np.testing.assert_array_equal(opened.raw("a")[0], np.delete(X, slice(None, None, 10), 0))


@pytest.mark.parametrize("mark", [-1, 99, -999])
def test_a_label_that_may_be_a_code_is_doubted_with_advice_that_works(mark):
    x, y = blobs(3)
    y[::10] = mark
    opened = Opened((x, y))
    assert opened.names == {"missing-as-class": True}
    assert f"data.missing=target={mark}" in opened.found[0].advice
    assert Opened((x, y), {"data.missing": f"target={mark}"}).schema.classes == ["0", "1", "2"]
    assert not Opened((x, y), {"data.categorical": "target"}).found


def test_whole_amounts_are_not_taken_for_classes_in_silence():
    rng, x = np.random.default_rng(0), blobs(rows=3000)[0]
    prices = rng.normal(300, 40, 160).astype(int)
    with pytest.raises(UserError, match=r"data\.task=regression"):
        Opened((X, prices))
    assert Opened((X, prices), {"data.task": "regression"}).schema.task == "regression"
    for amounts in (rng.integers(18, 90, 3000), rng.poisson(9, 3000), rng.geometric(0.25, 3000)):
        assert Opened((x, amounts)).names == {"amounts-as-classes": True}
    for classes in (rng.integers(100, size=3000), 37 * rng.integers(50, size=3000), x[:, 0] > 0):
        assert not Opened((x, classes)).found
    assert Opened((X, Y + 1.0)).names == {"classes-as-amounts": False}


@pytest.mark.parametrize(
    ("here", "there"),
    [([0, 1], [1, 2]), ([0, 1], [-1, 1]), ([0, 1], ["no", "yes"]), (["A", "B"], ["a", "b"])],
)
def test_two_codings_of_the_labels_are_an_error(here, there):
    sites = {
        name: (X, np.array(own)[Y]) for name, own in zip("abc", (here, there, here), strict=True)
    }
    with pytest.raises(UserError, match=r"'a' has the labels .* 'b' has"):
        Opened(sites)


def test_label_skew_is_no_fault():
    x, y = blobs(4, rows=800)
    assert not Opened(blobs(3), {"data.split": "classes:2", "data.sites": 2}).found
    for shares in ([[0, 1], [2, 3]], [[0, 1], [1, 2], [2, 3]], [[0, 1, 2], [1, 2]]):
        held = [np.isin(y, own) for own in shares]
        assert not Opened({f"s{k}": (x[own], y[own]) for k, own in enumerate(held)}).found


@pytest.mark.parametrize(
    ("column", "value", "cells"),
    [
        ("weight", 7500, 1),
        ("weight", -999, 60),
        ("weight", 999.9, 5),
        ("age", 777, 3),
        ("age", -9, 8),
        ("crp", 1e7, 2),
        ("smokes", 999, 4),
        ("change", -1e4, 1),
    ],
)
def test_wild_cells_get_the_median(column, value, cells):
    frame, y = patients()
    frame.loc[: cells - 1, column] = value
    opened, right = Opened({"a": (frame, y)}), frame.copy()
    right.loc[: cells - 1, column] = np.sort(frame[column][cells:])[(200 - cells) // 2]
    np.testing.assert_array_equal(opened.raw("a")[0], right)
    (found,) = opened.found
    assert f" {cells} cell" in found.finding and repr(column) in found.finding
    kept = Opened({"a": (frame, y)}, {"data.wild-cells": "keep"})
    np.testing.assert_array_equal(kept.raw("a")[0], frame)
    assert "wild-cells" in kept.names


def test_a_declared_code_is_matched_in_the_arrays_own_precision():
    x = X.copy()
    x[:3, 1] = 1.1
    opened = Opened({"a": list(zip(x, Y, strict=True))}, {"data.missing": "1=1.1"})
    assert opened.names == {"missing-cells": False}
    assert (opened.raw("a")[0][:3, 1] == np.median(x[3:, 1])).all()


def test_a_wild_target_is_left_out():
    y = X[:, 2] + 20
    y[[5, 9]] = 9999, -999
    opened = Opened({"a": (X, y)})
    assert opened.names == {"wild-targets": False}
    assert opened.schema.target_scale == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("column", "change"),
    [
        ("weight", lambda kg: 2.2 * kg),
        ("weight", lambda kg: kg + 273),
        ("crp", lambda mg: mg / 10),
        ("smokes", lambda flag: flag + 1),
        ("change", lambda z: 100 * z),
    ],
)
def test_a_site_with_another_unit_is_named(column, change):
    sites = {name: patients(seed=seed) for seed, name in enumerate("abcd")}
    assert not Opened(sites).found
    sites["c"][0][column] = change(sites["c"][0][column])
    (found,) = Opened(sites).found
    assert found.serious and found.finding.startswith("Site 'c'") and repr(column) in found.finding


def test_a_target_or_an_image_in_another_unit_is_named():
    y, images = X[:, 2] + 20, np.abs(blobs(width=16)[0]).reshape(-1, 1, 4, 4)
    assert Opened({"a": (X, y), "b": (X, 1000 * y)}).names == {"site-scale": True}
    assert Opened({"a": (images, Y), "b": (255 * images, Y)}).names == {"site-scale": True}


@pytest.mark.parametrize("name", ["digits", "wine", "iris", "breast_cancer", "diabetes"])
def test_clean_data_raises_nothing_however_it_is_shared(name):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    by_target = np.array_split(np.argsort(y, kind="stable"), 3)
    for data in ((x, y), {f"s{k}": (x[rows], y[rows]) for k, rows in enumerate(by_target)}):
        assert not Opened(data).found


def test_a_plain_image_keeps_one_scale():
    digits = datasets.load_digits()
    opened = Opened((digits.images, digits.target))
    assert not any(own.array.by_feature for own in opened.descriptions.values())
