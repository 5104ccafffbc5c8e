"""A DataFrame reads as the file that it would make."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bayesfed.data.tables import (
    agree,
    describe,
    read_sites,
    read_table,
    sites_from_frame,
    strata,
    table_from_frame,
)
from bayesfed.errors import UserError
from tests.tables.test_reading import OPTIONS

ROWS = 24
NUMBERS = pd.Series(np.random.default_rng(0).normal(size=ROWS))
WORDS = pd.Series(["b", "a", "c"] * 8)
KEPT = np.arange(ROWS) % 5 > 0
DAYS = pd.Series(pd.date_range("2024-01-01", periods=ROWS))
COLUMNS = {
    "floats": NUMBERS.where(KEPT),
    "nullable floats": NUMBERS.astype("Float64").where(KEPT),
    "nullable integers": (3 * NUMBERS).round().astype("Int64").where(KEPT),
    "arrow floats": NUMBERS.astype("double[pyarrow]").where(KEPT),
    "bytes": pd.Series([0, 255, 7] * 8, dtype="uint8"),
    "objects": WORDS.astype(object).where(KEPT, None),
    "strings": WORDS.astype("string").where(KEPT),
    "numbers as text": pd.Series(["1,5", "2", "n/a"] * 8),
    "categories": WORDS.astype(pd.CategoricalDtype(["c", "unused", "b", "a"], True)).where(KEPT),
    "categories of numbers": pd.Series([1, 4, 9] * 8, dtype="category"),
    "dates": DAYS.where(KEPT),
    "dates with a zone": DAYS.dt.tz_localize("UTC"),
    "nothing": pd.Series([None] * ROWS),
}
# A CSV file rounds float32, and capitalises booleans.
PARQUET_ONLY = {
    "float32": NUMBERS.astype("float32"),
    "booleans": NUMBERS > 0,
    "nullable booleans": (NUMBERS > 0).astype("boolean").where(KEPT),
}
# Parquet cannot hold these.
CSV_ONLY = {
    "mixed": pd.Series([1, "2.5", None] * 8),
    "intervals": pd.cut(NUMBERS, 3),
    "sparse": NUMBERS.where(KEPT, 0).astype(pd.SparseDtype(float, 0)),
}


def frame_of(**columns):
    return pd.DataFrame({"dose": NUMBERS, "outcome": ["no", "yes"] * 12} | columns)


def result(table, options=OPTIONS):
    description = describe(table, options, range(len(table)))
    schema = agree({"a": description}, options)
    return description, schema.encode(table).tolist(), schema.encode_target(table).tolist()


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, "csv") for name in COLUMNS | CSV_ONLY]
    + [(name, "parquet") for name in COLUMNS | PARQUET_ONLY],
)
def test_a_frame_gives_what_its_file_gives(tmp_path, name, kind):
    frame = frame_of(x=(COLUMNS | PARQUET_ONLY | CSV_ONLY)[name])
    frame.index = pd.Index(["r", "q"] * 12, name="key")
    before = frame.copy(deep=True)
    getattr(frame, f"to_{kind}")(tmp_path / "file", index=False)
    options = replace(OPTIONS, missing=f"dose={NUMBERS[3]}")
    table = table_from_frame(frame, options, "the frame")
    assert result(table) == result(read_table(tmp_path / "file", options))
    pd.testing.assert_frame_equal(frame, before)


def test_a_frame_of_several_chunks(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(1100, 500)))
    frame.to_parquet(tmp_path / "file")
    options = replace(OPTIONS, target="499", drop=",".join(map(str, range(3, 499))))
    table = table_from_frame(frame, options, "the frame")
    assert result(table, options) == result(read_table(tmp_path / "file", options), options)


def test_numbered_columns_take_the_names_of_the_columns_key():
    options = replace(OPTIONS, columns="dose,outcome")
    numbered = table_from_frame(frame_of().set_axis([0, 1], axis=1), options, "the frame")
    assert result(numbered) == result(table_from_frame(frame_of(), OPTIONS, "the frame"))


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (frame_of(x=1).set_axis(["x", "outcome", "x"], axis=1), " has two columns named 'x'"),
        (frame_of(x=1).set_axis([1, "outcome", "1"], axis=1), " has two columns named '1'"),
        (frame_of(x=[1, 2, np.inf] * 8)[::-1], ", row 0, column 'x': inf is too large"),
        (frame_of().set_index("outcome"), " has no column 'outcome'"),
        (frame_of()[:0], " has a header but no rows"),
        (pd.DataFrame(), " has no column 'outcome'"),
        (pd.DataFrame(np.zeros((1, 5001))), " has 5,001 columns"),
    ],
)
def test_refusals_name_the_frame_and_the_cause(frame, message):
    with pytest.raises(UserError, match=f"^the frame{message}"):
        table_from_frame(frame, OPTIONS, "the frame")


@pytest.mark.parametrize("sites", [WORDS.astype("category"), [10.0, 2.0, 2.0] * 8])
def test_a_frame_splits_into_the_sites_of_its_file(tmp_path, sites):
    frame = frame_of(site=sites, patient=np.arange(ROWS) // 4)
    frame.to_csv(tmp_path / "file", index=False)
    options = replace(OPTIONS, site_column="site", group="patient")
    ours, files = sites_from_frame(frame, options, "it"), read_sites(tmp_path / "file", options)
    assert list(ours) == list(files)
    for name, table in ours.items():
        assert result(table) == result(files[name])
        assert table.groups.tolist() == files[name].groups.tolist()
    with pytest.raises(UserError, match=r"data\.site-column"):
        sites_from_frame(frame, OPTIONS, "it")


@pytest.mark.parametrize(
    ("outcome", "positive", "expected"),
    [
        (["c", "B", "b", "a"], "", [2, 1, 1, 0]),
        ([10, 2, 2, 5], "", [2, 0, 0, 1]),
        ([0, 3, 1, 0], ">0", [0, 1, 1, 0]),
        (["a", "b", "c", "a"], "a", [1, 0, 0, 1]),
    ],
)
def test_the_strata_of_classes_are_the_schemas(outcome, positive, expected):
    options = replace(OPTIONS, positive=positive)
    table = table_from_frame(frame_of(outcome=outcome * 6), options, "the frame")
    assert strata(table, options).tolist() == result(table, options)[2] == expected * 6


def test_the_strata_of_amounts_are_tenths():
    frame = pd.DataFrame({"x": 1, "outcome": np.arange(30)[::-1] ** 2})
    found = strata(table_from_frame(frame, OPTIONS, "the frame"), OPTIONS)
    assert found.dtype == np.int64
    assert found.tolist() == np.repeat(range(10), 3)[::-1].tolist()


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(("width", "chance"), [(1, 0.5), (200, 0.05)])
def test_no_record_of_flags_passes_for_their_mean(seed, width, chance):
    """A mean of flags rounds to a flag, and rare flags that go together leave many rows of 0."""
    flags = np.random.default_rng(seed).random((40, 1)) < chance
    frame = pd.DataFrame(np.repeat(1.0 * flags, width, 1)).add_prefix("flag")
    table = table_from_frame(frame.assign(outcome=np.arange(40) % 2), OPTIONS, "the frame")
    assert len(table) == 40
