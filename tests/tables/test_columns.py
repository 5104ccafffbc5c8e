"""Columns that are not what they seem are read rightly, or get a warning."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

from bayesfed.data.tables import read_inputs, read_table
from bayesfed.errors import UserError
from tests.tables.test_reading import OPTIONS, fit, save

SHUFFLED = np.random.default_rng(0).permutation(30) * 7


@pytest.mark.parametrize(
    ("name", "values", "kind", "warning"),
    [
        ("visit_date", 45_000 + SHUFFLED, "date", "holds dates"),
        ("DOB", 19_700_101 + SHUFFLED % 28, "date", "holds dates"),
        ("AdmitTimestamp", 1.7e9 + SHUFFLED, "date", "holds dates"),
        ("days since date", SHUFFLED, "number", ""),
        ("cost to date", 45_000 + SHUFFLED, "number", ""),
        ("SampleID", SHUFFLED, "identifier", "looks like an identifier"),
        ("uric acid", SHUFFLED, "number", ""),
        ("barcode", 10**8 + SHUFFLED, "number", "may be an ID"),
        ("dose", ["5 mg", "10 mg"] * 15, "category", "not as amounts"),
    ],
)
def test_a_columns_kind(tmp_path, name, values, kind, warning):
    pd.DataFrame({name: values, "outcome": "no"}).to_csv(tmp_path / "a.csv", index=False)
    table = read_table(tmp_path / "a.csv", OPTIONS)
    assert list(table.kinds.values()) == [kind]
    assert [warning in note for note in table.notes] == ([True] if warning else [])


def test_lakhs_and_numbers_guarded_as_text(tmp_path):
    path = save(tmp_path, 'x,outcome\n"12,34,567.5",no\n\'2.5,yes\n="007",no\n')
    table, schema = fit(path)
    assert schema.encode(table).tolist() == [[1234567.5], [2.5], [7]]


def workbook(path, rows, merged=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(path)
    return path


def test_a_cell_merged_downward_belongs_to_each_of_its_rows(tmp_path):
    rows = [["Export"], ["outcome", "x"], ["no", 1], ["yes"], ["no"], ["yes", 4], ["no"]]
    path = workbook(tmp_path / "a.xlsx", rows, merged=["A1:B1", "B3:B5"])
    table, schema = fit(path)
    expected = [[1, 0], [1, 0], [1, 0], [4, 0], [1.75, 1]]
    assert schema.encode(table).tolist() == expected
    assert next(read_inputs(path, schema)).features.tolist() == expected


def test_a_formula_that_was_never_calculated_gets_a_warning(tmp_path):
    rows = [["outcome", "x"], ["no", 1], ["yes", "=B2*2"]]
    (found,) = read_table(workbook(tmp_path / "a.xlsx", rows), OPTIONS).diagnostics
    assert "no saved result" in found.finding and "cell B3" in found.detail


def test_too_many_features_for_the_rows_are_refused_before_allocation(tmp_path):
    rows = "".join(f"ward {i % 1000} a,no\nward {i % 1000} a,yes\n" for i in range(1500))
    table, schema = fit(save(tmp_path, "ward,outcome\n" + rows))
    with pytest.raises(UserError, match=r"1,000,001 rows of 1,000 features.*'ward'"):
        schema.encode(table.take(np.zeros(1_000_001)))
