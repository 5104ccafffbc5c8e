"""The check finds wild cells, codes and other units, and leaves honest columns alone."""

import shlex
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bayesfed.data import tables
from bayesfed.errors import UserError
from bayesfed.settings import gather

OPTIONS = tables.TableOptions(target="y")
COLUMNS = {
    "bmi": lambda rng, n: rng.normal(26, 4, n).round(1),
    "age": lambda rng, n: rng.integers(18, 85, n),
    "celsius": lambda rng, n: rng.normal(37, 0.6, n).round(1),
    "centred": lambda rng, n: rng.normal(size=n),
    "crp": lambda rng, n: rng.lognormal(1, 1, n).round(2),
    "income": lambda rng, n: rng.lognormal(10, 1.5, n).round(),
    "claims": lambda rng, n: (rng.random(n) < 0.3) * rng.lognormal(6, 1, n).round(),
    "visits": lambda rng, n: rng.negative_binomial(0.5, 0.1, n),
    "scale": lambda rng, n: rng.integers(1, 6, n),
    "sex": lambda rng, n: rng.integers(0, 2, n),
}


def drawn(kind, rows=100, seed=0):
    return COLUMNS[kind](np.random.default_rng(seed), rows).astype(float)


def screened(options=OPTIONS, **columns):
    frame = pd.DataFrame(columns)
    frame = frame if "y" in frame else frame.assign(y=np.resize(["no", "yes"], len(frame)))
    table = tables.screen(tables.table_from_frame(frame, options, "the frame"), options)
    return table, tables.check(table, options, range(len(table)))


def between(*sites, options=OPTIONS):
    told = {}
    for name, columns in zip("abcdef", sites, strict=False):
        table, _ = screened(options, **columns)
        told[name] = tables.describe(table, options, range(len(table)))
    tables.agree(told, options, found := [])
    return found


@pytest.mark.parametrize("rows", [40, 200, 3000])
@pytest.mark.parametrize("kind", COLUMNS)
def test_honest_columns_keep_their_values_and_raise_nothing(kind, rows):
    sites = [{"v": drawn(kind, rows, seed)} for seed in range(4)]
    for columns in sites:
        table, found = screened(**columns)
        assert np.array_equal(table.columns["v"].numbers, columns["v"])
        assert found == []
    assert between(*sites) == between(*sites[:2]) == []


@pytest.mark.parametrize(
    ("kind", "rows", "planted", "name"),
    [
        ("bmi", 100, [264], "wild-cell"),
        ("bmi", 20, [2640], "wild-cell"),
        ("bmi", 100, [-400, 500, 1234, 1e30], "wild-cell"),
        ("centred", 100, [50], "wild-cell"),
        ("income", 100, [1e11], "wild-cell"),
        ("bmi", 100, [99], "missing-code"),
        ("bmi", 100, [-999] * 30, "missing-code"),
        ("bmi", 100, [-999] * 70, "missing-code"),
        ("bmi", 100, [5000] * 30, "missing-code"),
        ("age", 100, [777, 888, 999] * 5, "missing-code"),
        ("age", 12, [999], "missing-code"),
        ("crp", 100, [-9], "missing-code"),
        ("crp", 100, [-1] * 10, "missing-code"),
        ("celsius", 100, [999.9] * 3, "missing-code"),
        ("claims", 100, [-999] * 10, "missing-code"),
        ("sex", 100, [9] * 10, "missing-code"),
    ],
)
def test_exactly_the_planted_cells_become_gaps(kind, rows, planted, name):
    values = drawn(kind, rows)
    values[: len(planted)] = planted
    table, found = screened(v=values)
    assert np.flatnonzero(~table.columns["v"].present).tolist() == [*range(len(planted))]
    assert [(d.name, d.serious) for d in found] == [(name, False)]
    assert "row" in found[0].detail
    assert "the frame" not in found[0].model_dump_json()

    table, found = screened(replace(OPTIONS, wild_cells="keep"), v=values)
    assert np.array_equal(table.columns["v"].numbers, values)
    assert [(d.name, d.serious) for d in found] == [(name, True)]


@pytest.mark.parametrize(
    ("values", "name"),
    [
        (np.r_[drawn("age"), [99] * 20], "missing-code"),
        (np.r_[drawn("scale"), [8, 9] * 10], "missing-code"),
        (np.r_[3 * drawn("bmi").round(), np.arange(60, 130), [99] * 60], "missing-code"),
        (np.r_[drawn("bmi"), 1000 * drawn("bmi", 30)], "two-scales"),
    ],
)
def test_what_may_be_real_is_reported_and_left(values, name):
    table, found = screened(v=values)
    assert np.array_equal(table.columns["v"].numbers, values)
    assert [(d.name, d.serious) for d in found] == [(name, True)]


def test_a_zero_far_below_the_rest_is_reported_and_left():
    table, (found,) = screened(chol=np.r_[9 * drawn("bmi"), [0] * 10])
    assert table.columns["chol"].present.all()
    assert found.advice.endswith("data.missing=chol=0")


@pytest.mark.parametrize(
    ("y", "left"),
    [
        (np.r_[2640, drawn("bmi", 99)], 99),
        (np.r_[[-999] * 30, drawn("bmi", 70)], 70),
        (np.r_[[-9] * 10, drawn("sex", 90)], 90),
        (np.r_[[9] * 10, drawn("sex", 90)], 100),
        (np.r_[[500] * 2, drawn("sex", 98)], 100),
    ],
)
def test_a_row_with_a_wild_target_is_left_out_but_a_class_stays(y, left):
    table, found = screened(x=drawn("centred"), y=y)
    assert np.array_equal(table.target.numbers, y[-left:])
    assert np.array_equal(table.columns["x"].numbers, drawn("centred")[-left:])
    assert ["target are left out" in d.finding for d in found] == [True] * (left < 100)


def test_pasted_advice_keeps_earlier_marks_and_ends_the_finding():
    name = "On how many days, in the past month, didn't you walk for at least half an hour?"
    columns = {name: np.r_[[777] * 9, drawn("age")], "v": np.r_[[-999] * 9, drawn("bmi")]}
    _, (found,) = screened(replace(OPTIONS, missing="v=0"), **columns)
    keys = gather(shlex.split(found.advice[found.advice.index("data.missing=") :]))
    assert keys == {"data.missing": f'-999,v=0,"{name}=777"'}
    table, found = screened(replace(OPTIONS, missing=keys["data.missing"]), **columns)
    assert found == []
    assert [int(column.present.sum()) for column in table.columns.values()] == [100, 100]


def test_every_column_is_named_however_many_there_are():
    names = [f"{'a long question ' * 20}{k}" for k in range(30)]
    _, found = screened(**{name: np.r_[[777] * 9, drawn("age")] for name in names})
    assert sum(d.finding.count("777 in") for d in found) == 30


@pytest.mark.parametrize("others", [1, 3])
@pytest.mark.parametrize(
    ("kind", "change", "name"),
    [
        ("crp", lambda v: 1000 * v, "units-differ"),
        ("crp", lambda v: v / 10, "units-differ"),
        ("claims", lambda v: v / 1000, "units-differ"),
        ("centred", lambda v: 100 * v, "units-differ"),
        ("bmi", lambda v: 2.2 * v, "units-differ"),
        ("celsius", lambda v: 1.8 * v + 32, "units-differ"),
        ("celsius", lambda v: v + 273, "range-differs"),
        ("sex", lambda v: v + 1, "coding-differs"),
        ("sex", lambda v: np.r_[np.nan, 2 * v[1:] - 1], "coding-differs"),
        ("bmi", lambda v: 0 * v, "constant-at-site"),
    ],
)
def test_a_site_with_another_unit_or_coding_is_named(kind, change, name, others):
    sites = [{"v": drawn(kind, seed=seed)} for seed in range(others + 1)]
    sites[0]["v"] = change(sites[0]["v"])
    (found,) = between(*sites)
    assert (found.name, found.serious) == (name, name != "range-differs")
    assert "at 'a'" in found.finding


def test_sites_that_differ_for_real_raise_nothing():
    ages = [
        {"v": drawn("bmi", seed=k) * s + m} for k, (m, s) in enumerate([(0, 1), (12, 1), (-25, 2)])
    ]
    assert between(*ages) == []
    assert between(*({"v": drawn("crp", seed=k) * 3**k} for k in range(4))) == []


def outcomes(*codings):
    return [{"x": drawn("centred", 60), "y": np.resize(coding, 60)} for coding in codings]


@pytest.mark.parametrize("positive", ["", "1"])
@pytest.mark.parametrize("other", [(1, 2), (-1, 1)])
def test_an_outcome_in_two_codings_is_an_error(other, positive):
    options = replace(OPTIONS, positive=positive)
    with pytest.raises(UserError, match=r"'0', '1' at 'a', 'c'.*data.categorical=y"):
        between(*outcomes((0, 1), other, (0, 1)), options=options)
    assert between(*outcomes((0, 1), other), options=replace(options, categorical="y")) == []


def test_other_outcomes_that_differ():
    with pytest.raises(UserError, match="'no', 'yes' at 'b'"):
        between(*outcomes((0, 1), ("no", "yes")))
    assert (
        between(*outcomes((0, 1), ("no", "yes")), options=replace(OPTIONS, positive="1,yes")) == []
    )
    assert between(*outcomes((0, 1), (1, 2), (0, 1, 2))) == []
    assert between(*outcomes((0, 1), (1, 2), (0, 2))) == []
    assert [d.name for d in between(*outcomes((0, 1, 2), (1, 2, 3)))] == ["target-coding"]
    assert [d.name for d in between(*outcomes((0, 1), (0, 1, 9)))] == ["missing-code"]
