"""The agreed schema matches preprocessing of the pooled rows, and reveals no individual."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError
from sklearn.preprocessing import StandardScaler

from bayesfed.data.tables import (
    TableDescription,
    TableOptions,
    TableSchema,
    agree,
    check,
    conceal,
    describe,
    disclosure,
    read_table,
)
from bayesfed.errors import UserError
from bayesfed.likelihoods.gaussian import GaussianLikelihood
from bayesfed.settings import parse

OPTIONS = TableOptions(target="y")
Y = ["no", "yes"] * 15
X = np.linspace(0.5, 3, 30)


@pytest.fixture
def site(tmp_path):
    def make(options=OPTIONS, rows=None, **columns):
        pd.DataFrame({"y": Y} | columns).to_csv(tmp_path / "site.csv", index=False)
        table = read_table(tmp_path / "site.csv", options)
        sent = describe(table, options, range(len(table)) if rows is None else rows)
        return table, TableDescription.model_validate_json(sent.model_dump_json())

    return make


@pytest.mark.parametrize("offset", [0, 1e9])
def test_scaling_is_that_of_the_pooled_training_rows(site, offset):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(30, 3)) + offset, rng.normal(2, 3, size=(30, 3)) + offset
    a[20:] += 1000  # Test rows, which must not count.
    table_a, sent_a = site(rows=range(20), u=a[:, 0], v=a[:, 1], y=a[:, 2], k=0.1)
    table_b, sent_b = site(K=0.1, V=b[:, 1], U=b[:, 0], y=b[:, 2])
    schema = agree({"b": sent_b, "a": sent_a}, OPTIONS)
    assert schema == agree({"a": sent_a, "b": sent_b}, OPTIONS)
    assert "Column 'k' is left out: it is constant." in schema.notes
    schema = TableSchema.model_validate_json(schema.model_dump_json())
    scaler = StandardScaler().fit(np.vstack([a[:20], b]) - offset)
    for table, raw in ((table_a, a), (table_b, b)):
        targets = GaussianLikelihood(parse({}), schema).encode(schema.encode_target(table))
        got = np.column_stack([schema.encode(table), targets])
        np.testing.assert_allclose(got, scaler.transform(raw - offset), atol=1e-6)


def test_classes_and_categories_that_a_site_lacks(site):
    _, a = site(y=[10, 2] * 15, ward=["a", "b", "c"] * 10)
    table, b = site(y=[2.0, 3.0] * 15, ward=["C"] * 20 + [None] * 10)
    schema = agree({"a": a, "b": b}, OPTIONS)
    assert (schema.classes, schema.class_counts) == (["2", "3", "10"], [30, 15, 15])
    assert [f.name for f in schema.features] == ["ward = a", "ward = b", "ward = C", "ward missing"]
    expected = [[-0.2, -0.2, 0.4, -1 / 6], [0, 0, 0, 5 / 6]]
    np.testing.assert_allclose(schema.encode(table)[[0, -1]], expected)
    assert schema.encode_target(table)[:2].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("y", "positive", "classes", "first"),
    [
        (["ill", "well"] * 15, "ILL", ["well", "ill"], [1, 0]),
        ([0, 1, 2] * 10, "1,2", ["negative", "positive"], [0, 1]),
        (X, "<=0.5", ["negative", "positive"], [1, 0]),
        ([">50K", "<=50K"] * 15, ">50K", ["<=50K", ">50K"], [1, 0]),
    ],
)
def test_the_positive_class_is_last(site, y, positive, classes, first):
    options = replace(OPTIONS, positive=positive)
    table, sent = site(options, y=y, x=X)
    schema = agree({"a": sent}, options)
    assert schema.classes == classes
    assert schema.encode_target(table)[:2].tolist() == first
    assert schema.class_counts == np.bincount(schema.encode_target(table)).tolist()


def test_nothing_rare_or_identifying_is_sent(site):
    table, sent = site(
        y=["no"] * 15 + ["yes"] * 14 + ["secret outcome"],
        ward=["main"] * 24 + ["secret 1"] * 3 + ["secret 2"] * 3,
        remark=[f"secret {i}" for i in range(30)],
        patient=[f"secret {i % 5}" for i in range(30)],
        seen="2031-01-02",
        lab=[77777] * 2 + [None] * 28,
    )
    for text in (sent.model_dump_json(), disclosure(sent)):
        assert not any(secret in text for secret in ("secret", "2031", "77777"))
    assert "ward: '(other)' 6, 'main' 24" in disclosure(sent)
    found = check(table, OPTIONS, range(30))
    assert [d.name for d in found] == ["identifier", "date", "concealed"]
    assert not any(secret in d.model_dump_json() for d in found for secret in ("secret", "77777"))


@pytest.mark.parametrize(
    ("lone", "common"),
    [
        (["c"] + ["a"] * 15 + ["b"] * 14, ["a", "b", "c"] * 10),
        ([None] + ["a"] * 15 + ["b"] * 14, ["a", "b", None] * 10),
        ([None, *X[1:]], [None] * 10 + [*X[10:]]),
        ([5.0] + [None] * 29, X),
        ([1] + [0] * 29, [0, 1] * 15),
    ],
)
def test_no_combination_of_features_isolates_a_row(site, lone, common):
    """A row can be solved for in X'X and X'y exactly when its leverage is one."""
    table, sent = site(v=lone)
    schema = agree({"a": sent, "b": site(v=common)[1]}, OPTIONS)

    def leverage(table):
        x = np.column_stack([np.ones(30), schema.encode(table)])
        return np.diag(x @ np.linalg.pinv(x, rcond=1e-10)).max()

    assert leverage(table) == pytest.approx(1)
    concealed = conceal(table, OPTIONS, range(30))
    assert leverage(concealed) < 0.25
    assert "1 cell of 'v'" in check(table, OPTIONS, range(30))[-1].detail
    untouched = conceal(table, OPTIONS, range(1, 30))
    assert np.array_equal(schema.encode(untouched)[0], schema.encode(table)[0])


def test_limits_count_patients_where_rows_are_grouped(site):
    options = replace(OPTIONS, group="who")
    _, sent = site(options, who=[0] * 10 + [*range(1, 21)], ward=["secret"] * 10 + ["main"] * 20)
    assert sent.columns[0].counts == {"main": 30}
    with pytest.raises(UserError, match=r"3 training groups.*data.min-rows=10"):
        site(options, who=[1, 2, 3] * 10, x=X)
    with pytest.raises(UserError, match="9 training rows"):
        site(rows=range(9), x=X)


def test_a_rare_class_trains_only_if_some_site_can_name_it(site):
    table, sent = site(y=["rare", *Y[1:]], x=X)
    _, other = site(y=["rare", "no"] * 15, x=X)
    schema = agree({"a": sent, "b": other}, OPTIONS)
    assert schema.classes[schema.encode_target(table)[0]] == "rare"
    with pytest.raises(UserError, match="row 2, column 'y': this class is too rare"):
        agree({"a": sent}, OPTIONS).encode_target(table)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"z": X}, "Column 'x' is at 'a' but not at 'b'"),
        ({"x": Y}, "Column 'x' holds numbers at 'a' but categories at 'b'"),
        ({"x": X, "y": X}, "regression at 'b' but for classification at 'a'"),
        ({"x": X, "y": [*range(15)] * 2}, "could be classes or amounts. Set data.task"),
    ],
)
def test_disagreements_name_the_site_and_the_column(site, columns, message):
    with pytest.raises(UserError, match=message):
        agree({"a": site(x=X)[1], "b": site(**columns)[1]}, OPTIONS)


def test_other_units_or_codes_get_a_warning(site):
    a, b = site(height=X + 170, sex=["f", "m"] * 15), site(height=X, sex=["w", "h"] * 15)
    agree({"a": a[1], "b": b[1]}, OPTIONS, found := [])
    assert [d.name for d in found] == ["range-differs", "coding-differs"]


def test_a_finding_does_not_tell_that_someone_has_a_rare_flag(site):
    table, _ = site(hiv=[1] + [0] * 29, x=[None, *X[1:]])
    (found,) = check(table, OPTIONS, range(30))
    assert "in 'x' and 1 unnamed column" in found.finding
    assert "hiv" not in found.model_dump_json()
    assert "1 cell of 'hiv'" in found.detail


@pytest.mark.parametrize(
    "change",
    [
        {"moments": {"count": 30, "mean": float("nan"), "variance": 1}},
        {"moments": {"count": 30, "mean": 1e300, "variance": 1}},
        {"moments": {"count": 30, "mean": 0, "variance": -1}},
        {"moments": {"count": 31, "mean": 0, "variance": 1}},
        {"counts": {"a": 5}},
        {"kind": "category", "moments": None, "counts": {"a": 5, "A": 5}},
        {"name": "Y"},
        {"name": "\x1b[2J"},
    ],
)
def test_an_impossible_description_is_refused(site, change):
    sent = site(x=X)[1].model_dump()
    sent["columns"][0] |= change
    with pytest.raises(ValidationError):
        TableDescription.model_validate_json(json.dumps(sent))
