"""Columns that are not what they seem are read rightly, or get a warning."""

import shlex
from dataclasses import replace

import numpy as np
import openpyxl
import pandas as pd
import pytest

from bayesfed.data.tables import check, read_inputs, read_table
from bayesfed.errors import UserError
from bayesfed.settings import gather
from tests.tables.test_reading import OPTIONS, fit, save

RNG = np.random.default_rng(0)
SHUFFLED = RNG.permutation(60) * 7
DAYS = pd.Timestamp("2021-03-01") + pd.to_timedelta(SHUFFLED, unit="D")


def some(*values):
    return np.resize(values, 60)


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("visit_date", 45_000 + SHUFFLED, "date"),
        ("DOB", 19_700_101 + SHUFFLED % 28, "date"),
        ("AdmitTimestamp", 1.7e9 + SHUFFLED, "date"),
        ("Geburtsdatum", 15_000 + 30 * SHUFFLED + 1, "date"),
        ("BRTHDT", 15_000 + 31 * SHUFFLED, "date"),
        ("v1", 44_000 + SHUFFLED, "date"),
        ("v1", 1_650_000_000_000 + SHUFFLED * 86_400_000, "date"),
        *(
            ("v1", DAYS.strftime(form), "date")
            for form in (
                *("%Y%m%d", "%d%m%Y", "%m%d%Y", "%d%m%y", "%y%m%d", "%Y%m", "%Y%m%d0830"),
                *("%d%b%Y", "%d.%m.%Y", "%d de marzo de %Y", "%Y年%m月%d日", "%A, %d %B %Y"),
            )
        ),
        ("days since date", SHUFFLED, "number"),
        ("cost to date", 45_000 + SHUFFLED, "number"),
        ("salary", 41_000 + 9 * SHUFFLED, "number"),
        ("births", 8_000 + 9 * SHUFFLED, "number"),
        ("pressure", 101_001 + SHUFFLED, "number"),
        ("year", 1960 + np.arange(60), "number"),
        ("age", np.sort(RNG.integers(40, 65, 60)), "number"),
        ("uric acid", SHUFFLED, "number"),
        ("cp", some(1, 2, 3, 4), "number"),
        ("patient", some(0, 1), "number"),
        ("SampleID", SHUFFLED, "identifier"),
        ("USUBJID", np.repeat(SHUFFLED[:20], 3), "identifier"),
        ("v1", 10**8 + SHUFFLED, "identifier"),
        ("v1", RNG.permutation(60), "identifier"),
        ("v1", np.repeat(np.arange(2000, 2020) + 5000, 3), "identifier"),
        ("v1", np.repeat([f"P-{k:04}" for k in range(30)], 2), "identifier"),
        ("v1", [f"{k:06x}" for k in RNG.integers(16**6, size=59)] + ["41e305"], "identifier"),
        ("v1", some("02139", "94305", "10001"), "identifier"),
        ("v1", some("SW1A 1AA", "M1 1AE", "B33 8TH"), "identifier"),
        ("v1", some("a@b.org", "c@d.org"), "identifier"),
        ("v1", some("Smith", "García", "Müller", "Okafor", "Nguyen"), "identifier"),
        ("PLZ", some(10115, 80331, 50667), "identifier"),
        ("Código postal", some(28001, 41001), "identifier"),
        ("zip", some("94305", "10001", "60601-1234"), "identifier"),
        *(
            (name, some("Abara", "Bekele", "Chukwu"), "identifier")
            for name in ("Nachname", "Prénom", "apellido_1", "Фамилия", "患者氏名", "PtLastName")
        ),
        ("drug_name", some("aspirin", "warfarin", "heparin"), "category"),
        ("state", some("Oregon", "Wisconsin", "Texas", "Ohio"), "category"),
        ("icd", some(*(f"{letter}{k}0" for letter in "EIJ" for k in range(10, 18))), "category"),
        ("class", some("1st", "2nd", "3rd"), "category"),
    ],
)
def test_a_columns_kind(tmp_path, name, values, kind):
    pd.DataFrame({name: values, "outcome": "no"}).to_csv(tmp_path / "a.csv", index=False)
    table = read_table(tmp_path / "a.csv", OPTIONS)
    assert list(table.kinds.values()) == [kind]
    found = [d for d in check(table, OPTIONS, range(60)) if d.name != "concealed"]
    left_out = kind in ("identifier", "date")
    assert [(d.name, repr(name) in d.finding) for d in found] == [(kind, True)] * left_out
    assert any(column.present.any() for column in table.columns.values()) != left_out


def test_the_advice_brings_a_column_back(tmp_path):
    name = "the patient's, or the carer's, post code"
    frame = pd.DataFrame({name: some(10115, 80331), "cp": some(1, 2, 3), "outcome": "no"})
    frame.to_csv(tmp_path / "a.csv", index=False)
    options = replace(OPTIONS, categorical="cp")
    (found,) = check(read_table(tmp_path / "a.csv", options), options, range(60))
    keys = gather(shlex.split(found.advice[found.advice.index("data.categorical=") :]))
    options = replace(OPTIONS, categorical=keys["data.categorical"])
    assert set(read_table(tmp_path / "a.csv", options).kinds.values()) == {"category"}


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
