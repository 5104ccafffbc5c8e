"""Each format gives what the same table gives as CSV."""

import zipfile
from dataclasses import replace

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
import xlwt

from bayesfed.data.sources import open_source
from bayesfed.data.tables import read_inputs, read_sites, read_table, table_from_frame
from bayesfed.errors import UserError
from bayesfed.settings import parse
from tests.tables.test_frames import result
from tests.tables.test_reading import OPTIONS, fit

FRAME = pd.DataFrame(
    {
        "dose": [1.234, -0.5, np.nan, 1070.5] * 5,
        "ward": ["east", "main hall"] * 10,
        "outcome": ["no", "yes", "yes", "no"] * 5,
    }
)


def xls(frame, path):
    book = xlwt.Workbook()
    sheet = book.add_sheet("data")
    for row, cells in enumerate([list(frame), *frame.to_numpy().tolist()]):
        for at, cell in enumerate(cells):
            if not pd.isna(cell):
                sheet.write(row, at, cell)
    book.save(path)


def zstd(frame, path):
    with pa.output_stream(path, compression="zstd") as file:
        file.write(frame.to_csv(index=False).encode())


def rewritten(path, *swaps):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            for old, new in swaps:
                content = content.replace(old, new)
            archive.writestr(name, content)


def strict(frame, path):
    frame.to_excel(path, index=False)
    usual, iso = b"http://schemas.openxmlformats.org/", b"http://purl.oclc.org/ooxml/"
    rewritten(
        path,
        (usual + b"spreadsheetml/2006/", iso + b"spreadsheetml/"),
        (usual + b"officeDocument/2006/", iso + b"officeDocument/"),
        (b"main hall", b"main_x000D_hall"),
    )


WRITERS = {
    **{
        f"csv.{suffix}": lambda frame, path: frame.to_csv(path, index=False, encoding="utf-16")
        for suffix in ("gz", "zip")
    },
    **{f"csv.{s}": lambda frame, path: frame.to_csv(path, index=False) for s in ("bz2", "xz")},
    "csv.zst": zstd,
    "xls": xls,
    "xlsx": strict,
    "ods": lambda frame, path: frame.to_excel(path, index=False),
    "dta": lambda frame, path: frame.astype({"dose": "f4"}).to_stata(path, write_index=False),
    "sav": pyreadstat.write_sav,
    "zsav": lambda frame, path: pyreadstat.write_sav(frame, path, compress=True),
    "xpt": pyreadstat.write_xport,
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_format_gives_what_csv_gives(tmp_path, suffix):
    WRITERS[suffix](FRAME, path := tmp_path / f"north.{suffix}")
    ((name, table),) = read_sites(tmp_path, OPTIONS).items()
    assert (name, table.diagnostics) == ("north", [])
    assert result(table) == (expected := result(table_from_frame(FRAME, OPTIONS, "it")))
    path = path.rename(tmp_path / "misnamed.csv")
    assert next(read_inputs(path, fit(path)[1])).features.tolist() == expected[1]
    path.write_bytes(path.read_bytes()[:70])
    with pytest.raises(UserError, match=r"misnamed\.csv"):
        read_table(path, OPTIONS)


CODED = pd.DataFrame(
    {"age": [30.0, 99, 41, 52], "sex": [1.0, 2, 9, 1], "outcome": [0.0, 1, 1, 0], "at": [1.0] * 4}
)
LABELS = {
    "age": {99: "refused"},
    "sex": {1: "male", 2: "female", 9: "unknown", 3: "other"},
    "outcome": {0: "well", 1: "ill"},
    "at": {1: "North"},
}


@pytest.mark.parametrize("write", [pyreadstat.write_sav, pyreadstat.write_dta])
def test_value_labels(tmp_path, write):
    write(CODED, path := tmp_path / "file", variable_value_labels=LABELS)
    options = replace(OPTIONS, site_column="at")
    table = read_sites(path, options)["North"]
    assert set(table.columns["sex"].words) == {"male", "female", "unknown"}
    assert [(d.name, "99 'refused'" in d.detail) for d in table.diagnostics] == [
        ("labelled-numbers", True)
    ]
    table, schema = fit(path, replace(options, missing="refused,sex=9", positive="1"))
    expected = [[30, 0, 1, 0], [41, 1, 0, 0], [41, 0, 2 / 3, 1], [52, 0, 1, 0]]
    assert (schema.encode(table).tolist(), table.diagnostics) == (expected, [])
    assert schema.encode_target(table).tolist() == [0, 1, 1, 0]
    assert next(read_inputs(path, schema)).features.tolist() == expected


def test_a_files_own_missing_codes(tmp_path):
    pyreadstat.write_sav(CODED, tmp_path / "a.sav", missing_ranges={"age": [{"lo": 97, "hi": 99}]})
    tagged = CODED.assign(age=pd.Series([30, "a", 41, 52], dtype=object))
    pyreadstat.write_dta(tagged, tmp_path / "b.dta", missing_user_values={"age": ["a"]})
    for table in read_sites(tmp_path, OPTIONS).values():
        np.testing.assert_array_equal(table.columns["age"].numbers, [30, np.nan, 41, 52])


def test_a_workbook_with_a_sheet_a_site(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "all.xlsx") as book:
        pd.DataFrame({"Variable": list(FRAME)}).to_excel(book, sheet_name="Notes", index=False)
        FRAME.to_excel(book, sheet_name="South", index=False)
        FRAME[:12].to_excel(book, sheet_name="North", index=False, startrow=2, startcol=1)
    keys = {"data.source": "table", "data.path": str(path), "data.target": "outcome"}
    source = open_source(parse(keys))
    assert {s: len(source.samples(s)[0]) for s in source.site_names()} == {"North": 12, "South": 20}
    assert "'Notes'" in source.samples("North")[0].table.diagnostics[0].detail
    with pytest.raises(UserError, match=r"Choose one with data\.sheet"):
        source.samples("East")


def test_a_failed_formula_and_a_cell_far_away(tmp_path):
    book = openpyxl.Workbook()
    for row in (["x", "outcome"], [1, "no"], ["#N/A", "no"], ["#DIV/0!", "yes"]):
        book.active.append(row)
    book.save(path := tmp_path / "a.xlsx")
    (found,) = read_table(path, OPTIONS).diagnostics
    assert (found.name, "cell A4" in found.detail) == ("formula-errors", True)
    book.active["XFD1048576"] = "stray"
    book.save(path)
    with pytest.raises(UserError, match="spans 1,048,576 rows and 16,384 columns"):
        read_table(path, OPTIONS)


@pytest.mark.parametrize("stored", [False, True])
def test_single_precision_matches_marks_and_labels(tmp_path, stored):
    frame = pd.DataFrame({"temp": [36.6, 999.9], "dose": [0.1, 0.3], "outcome": [0.1, 0.2]})
    (frame := frame.astype("float32")).to_parquet(path := tmp_path / "file")
    options = replace(OPTIONS, missing="temp=999.9", categorical="dose,outcome")
    table = read_table(path, options) if stored else table_from_frame(frame, options, "it")
    np.testing.assert_array_equal(table.columns["temp"].numbers, [np.float32(36.6), np.nan])
    assert table.columns["dose"].labels()[1] == ["0.1", "0.3"]
    assert table.target.labels()[1] == ["0.1", "0.2"]
