"""Files as people save them read as the clean one does, or fail with the cause."""

import csv
import io
from dataclasses import replace

import numpy as np
import openpyxl
import pandas as pd
import pytest

from bayesfed.data.tables import (
    TableOptions,
    agree,
    csv_text,
    describe,
    read_inputs,
    read_numbers,
    read_sites,
    read_table,
)
from bayesfed.errors import UserError

OPTIONS = TableOptions(target="outcome", standardize=False, min_rows=1, min_category_count=1)
HEADER = ["dose", "body mass", "ward", "outcome"]
ROWS = [
    ["1.234", "1070.5", "café", "no"],
    ["-0.5", "", "main hall", "yes"],
    ["2", "80.5", "café", "yes"],
    ["0.25", "61", "main hall", "no"],
]
# dose, body mass, body mass missing, ward = main hall
EXPECTED = [[1.234, 1070.5, 0, 0], [-0.5, 404, 1, 1], [2, 80.5, 0, 0], [0.25, 61, 0, 1]]


def text(rows=(HEADER, *ROWS), **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n", **dialect).writerows(rows)
    return buffer.getvalue()


def save(folder, content, name="site.csv"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def fit(path, options=OPTIONS):
    table = read_table(path, options)
    return table, agree({"a": describe(table, options, range(len(table)))}, options)


def check(path, clean, options=OPTIONS):
    table, schema = fit(path, options)
    np.testing.assert_allclose(schema.encode(table), EXPECTED, rtol=1e-15)
    assert schema.encode_target(table).tolist() == [0, 1, 1, 0]
    predicted = [batch.features for batch in read_inputs(path, fit(clean, options)[1], options, 3)]
    np.testing.assert_allclose(np.vstack(predicted), EXPECTED, rtol=1e-15)


CLEAN = text()
GERMAN = text(delimiter=";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "utf-16 tabs": text(delimiter="\t").encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1070", "1.070"),
    "thousands spaces": GERMAN.replace("1070", "1\u202f070"),
    "thousands commas": CLEAN.replace("1070.5", '"1,070.5"'),
    "sep line": "sep=;\n" + GERMAN,
    "title": "Export of 3 May, ward 2\nTarget:,outcome\n\n" + CLEAN,
    "units": text([HEADER, ["(mg)", "[kg]", "", ""], *ROWS]),
    "no units": text([HEADER, ["-", "-", "", ""], *ROWS]),
    "empty rows": CLEAN.replace("no\n", "no\n,,,\n\n  \n"),
    "total and footnote": CLEAN + "Total,1212,,\n\nSource: the ward\n",
    "repeated header": text([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "pandas index": text([["", *HEADER], *([i, *row] for i, row in enumerate(ROWS))]),
    "quoted": text(quoting=csv.QUOTE_ALL),
    "spaces": CLEAN.replace(",", " , "),
    "names": CLEAN.replace("body mass", "Body_Mass").replace("outcome", " OUTCOME"),
    "labels": CLEAN.replace("yes", "YES.", 1).replace("café", "Cafe\u0301", 1),
    "accountant's minus": CLEAN.replace("-0.5", "(0.5)"),
    "trailing minus": GERMAN.replace("-0,5", "0,5-"),
    "typographic minus": CLEAN.replace("-", "−"),
    **{f"gap {gap}": CLEAN.replace(",,", f",{gap},") for gap in ("?", "NA", "n/a", "-", "#DIV/0!")},
}


@pytest.mark.parametrize("name", SAVED)
def test_ordinary_ways_of_saving(tmp_path, name):
    check(save(tmp_path, SAVED[name]), save(tmp_path, CLEAN, "clean.csv"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    "label", ["Größe", "œuf à", "¿año?", "Ærø å", "µg/m³ ±½°", "coding=cp1252 é"]
)
def test_short_files_in_the_usual_encodings(tmp_path, encoding, label):
    content = f'"{label}";outcome\n{label};no\n'
    table = read_table(save(tmp_path, content.encode(encoding)), OPTIONS)
    assert [(c.name, c.words) for c in table.columns.values()] == [(label, (label,))]
    assert [d.name for d in table.diagnostics] == ["encoding"] * (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_the_only_accent_may_come_late_and_straddle_two_blocks(tmp_path, encoding):
    start = "ward,outcome\n" + ("a" * 400 + ",no\n") * 5000
    content = start.ljust(2**21 - 1, "\n") + "é,yes\n"
    table = read_table(save(tmp_path, content.encode(encoding)), OPTIONS)
    assert table.columns["ward"].words[-1] == "é"


def test_the_encoding_key_yields_only_to_a_byte_order_mark(tmp_path):
    def words(content, encoding):
        path = save(tmp_path, content)
        return read_table(path, replace(OPTIONS, encoding=encoding)).columns["ward"].words

    content = "ward,outcome\nŤažké,no\n"
    for saved in ("cp1250", "utf-8-sig", "utf-16"):
        assert words(content.encode(saved), "cp1250") == ("Ťažké",)
    assert words(content.encode("utf-16-le"), "utf-16-le") == ("Ťažké",)
    assert words("ward,outcome\né,no\n", "cp1252") == ("Ã©",)
    for wrong in ("auto", "utf-8"):
        with pytest.raises(UserError, match=r"Set data\.encoding"):
            words(content.encode("cp1250"), wrong)


def test_parquet_and_workbook(tmp_path):
    clean = save(tmp_path, CLEAN)
    frame = pd.read_csv(clean)
    frame.astype({"ward": "category"}).set_axis([7, 3, 9, 1]).to_parquet(tmp_path / "a.parquet")
    check(tmp_path / "a.parquet", clean)
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"About": ["An export"]}).to_excel(book, sheet_name="Notes")
        frame.to_excel(book, sheet_name="Data", index=False, startrow=2, startcol=1)
    check(tmp_path / "a.xlsx", clean)
    # Numbers that a workbook stores as numbers have no decimal mark to get wrong.
    table, schema = fit(tmp_path / "a.xlsx", replace(OPTIONS, decimal="comma"))
    np.testing.assert_allclose(schema.encode(table), EXPECTED)


def test_two_likely_sheets_need_a_choice(tmp_path):
    book = openpyxl.Workbook()
    for sheet, rows in ((book.active, ROWS), (book.create_sheet("2024"), ROWS[:2])):
        for row in (HEADER, *rows):
            sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match=r"Choose one with data\.sheet"):
        read_table(tmp_path / "a.xlsx", OPTIONS)
    assert len(read_table(tmp_path / "a.xlsx", replace(OPTIONS, sheet="2024"))) == 2


REFUSED = {
    r"row 4, column 'body mass': 'heavy' is not a number": CLEAN.replace("80.5", "heavy"),
    r"row 4, column 'body mass': inf is too large": CLEAN.replace("80.5", "Infinity"),
    r"row 4, column 'body mass': '80,5' is not a number": CLEAN.replace("80.5", '"80,5"'),
    r"row 2, column 'x': '1.234' could have .*data.decimal": "x;outcome\n1.234;no\n7;yes\n",
    r"row 2, column 'x': '1,234' could have": 'x,outcome\n"1,234",no\n7,yes\n',
    r"row 2, column 'x': '2.500' could have": 'x,picks,outcome\n2.500,"1,2",no\n',
    r"row 3, column 'outcome': 'tbd' is not": "x,outcome\n1,0\n2,tbd\n3,1\n",
    r"row 4 has 5 cells": CLEAN.replace("80.5", "80,5"),
    r"row 4 has 3 cells": CLEAN.replace("80.5,", ""),
    r"row 4: a quotation mark": CLEAN.replace("80.5", '"80.5'),
    r"two columns named": CLEAN.replace("ward", "DOSE"),
    r"no column 'outcome' \(data.target\).*Did you mean 'outcomes'": CLEAN.replace("me", "mes"),
    r"name its columns with data.columns": text(ROWS),
    r"row 2, column 'x'.*unit": "x,outcome\n"
    + "".join(f"{i} kg,no\n{i} lb,no\n" for i in range(6)),
    r"is empty": "",
    r"header but no rows": text([HEADER]),
    r"cannot be read": b"PK\x03\x04 cut short",
    r"Save it as CSV": b"\xd0\xcf\x11\xe0 an old workbook",
    r"5,001 columns; the limit": text([["outcome", *range(5000)], [1] * 5001]),
    r"the limits are 10,000,000 rows": "x,outcome\n" + "1,0\n" * 10_000_100,
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_file_and_the_cause(tmp_path, message):
    with pytest.raises(UserError, match=rf"site\.csv.*{message}"):
        read_table(save(tmp_path, REFUSED[message]), OPTIONS)


@pytest.mark.parametrize(("decimal", "value"), [("point", 1.234), ("comma", 1234)])
def test_the_decimal_key_settles_an_ambiguous_number(tmp_path, decimal, value):
    path = save(tmp_path, "x;outcome\n1.234;no\n7;yes\n")
    table, schema = fit(path, replace(OPTIONS, decimal=decimal))
    assert schema.encode(table).tolist() == [[value], [7]]


def test_signs_and_none_are_categories_among_words(tmp_path):
    _, schema = fit(save(tmp_path, "test,pain,outcome\n+,none,no\n-,mild,yes\n"))
    assert schema.levels == {"test": ["+", "-"], "pain": ["mild", "none"]}


def test_headerless_files_with_marks_and_codes(tmp_path):
    options = replace(
        OPTIONS, columns="outcome,cp,chol", categorical="cp", missing="chol=0", positive=">0"
    )
    save(tmp_path, "0,1.0,200.0\n2,4.0,300.0\n", "processed.a.data")
    save(tmp_path, "1,4,0\n0,1,.7\n?,1,5\n", "processed.b.data")
    for junk in ("README.txt", ".hidden.csv", "~$open.xlsx", "notes.md"):
        save(tmp_path, "not a table", junk)
    sites = read_sites(tmp_path, options)
    assert list(sites) == ["processed.a", "processed.b"]
    (found,) = sites["processed.b"].diagnostics
    assert found.finding == "Rows with no target are left out: 'outcome' (1)."
    assert "processed.b.data, row 3" in found.detail
    schema = agree({k: describe(t, options, range(2)) for k, t in sites.items()}, options)
    assert [feature.name for feature in schema.features] == ["cp = 4", "chol", "chol missing"]
    expected = [[1, 500.7 / 3, 1], [0, 0.7, 0]]
    np.testing.assert_allclose(schema.encode(sites["processed.b"]), expected)
    assert schema.encode_target(sites["processed.a"]).tolist() == [0, 1]
    for content in ("4,0\n1,.7\n", "1,4,0\n0,1,.7\n", "chol,cp\n0,4\n.7,1\n"):
        (batch,) = read_inputs(save(tmp_path, content, "new"), schema)
        np.testing.assert_allclose(batch.features, expected)
    with pytest.raises(UserError, match="unclear which columns"):
        list(read_inputs(save(tmp_path, "4,0,\n", "new"), schema))


def test_site_column_and_groups(tmp_path):
    big = 10**17  # Neighbours are the same float.
    rows = f"North,{big},1,no\nSouth,5,2,no\nnorth ,{big + 1},3,yes\nNorth,{big},4,yes\n"
    path = save(tmp_path, "site,patient,x,outcome\n" + rows)
    options = replace(OPTIONS, site_column="site", group="patient")
    sites = read_sites(path, options)
    assert {name: len(table) for name, table in sites.items()} == {"North": 3, "South": 1}
    (found,) = sites["North"].diagnostics
    assert (found.name, sites["South"].diagnostics) == ("site-spellings", [])
    assert "'North', 'north'" in found.detail
    first, second, third = sites["North"].groups
    assert first == third != second
    assert sites["North"].take([1]).groups.tolist() == [second]
    with pytest.raises(UserError, match=r"data\.site-column"):
        read_sites(path, OPTIONS)
    with pytest.raises(UserError, match="row 3, column 'site' is empty"):
        read_sites(save(tmp_path, path.read_text().replace("South", "")), options)


def test_prediction_keeps_ids_and_treats_each_row_alone(tmp_path):
    _, schema = fit(save(tmp_path, CLEAN), replace(OPTIONS, id_column="ref"))
    path = save(tmp_path, "ward,Ref,dose,body mass\nattic,007,1,2\ncafé,=A1,?,3\ncafé,NA,2,4\n")
    batches = list(read_inputs(path, schema, batch_rows=1))
    assert [batch.ids for batch in batches] == [["007"], ["=A1"], ["NA"]]
    assert "'attic'" in batches[0].notes[0]
    expected = [[1, 2, 0, 0.5], [0.746, 3, 0, 0], [2, 4, 0, 0]]
    np.testing.assert_allclose(np.vstack([batch.features for batch in batches]), expected)
    np.testing.assert_allclose(schema.encode_frame(pd.read_csv(path)), expected)
    with pytest.raises(UserError, match="no column 'dose'"):
        list(read_inputs(save(tmp_path, "ward,body mass\ncafé,1\n"), schema))
    with pytest.raises(UserError, match="row 2, column 'dose': 'low' is not a number"):
        list(read_inputs(save(tmp_path, "ward,body mass,dose\ncafé,1,low\n"), schema))


@pytest.mark.parametrize(
    "content",
    ["body mass\n1,5\n2\n", "My export\nbody mass\n1.5\n2\n", "A, b\nbody mass\n1.5\n2\n"],
)
def test_a_single_input_column(tmp_path, content):
    _, schema = fit(save(tmp_path, CLEAN.replace(",,", ",1,")), replace(OPTIONS, drop="dose,ward"))
    (batch,) = read_inputs(save(tmp_path, content), schema)
    assert batch.features.tolist() == [[1.5], [2]]


def test_a_file_of_several_chunks_is_read_exactly(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1300, 500)) * 10.0 ** rng.integers(-8, 8, 500)
    wards = np.repeat(["b", "a"], 650)
    frame = pd.DataFrame(x[:, :3]).add_prefix("x").assign(ward=wards, outcome=wards)
    unused = [f"unused{i}" for i in range(495)]
    pd.concat([frame, pd.DataFrame(0, frame.index, unused)], axis=1).to_csv(tmp_path / "a.csv")
    table, schema = fit(tmp_path / "a.csv", replace(OPTIONS, drop=",".join(unused)))
    assert np.array_equal(schema.encode(table), np.column_stack([x[:, :3], wards == "b"]))


@pytest.mark.parametrize(
    "content",
    [
        "1.5,2,3\n4,5,6\n",
        "a,b,c\n1.5,2,3\n4,5,6\n",
        ",0,1,2\n0,1.5,2,3\n1,4,5,6\n",
        "1,5;2;3\n4;5;6\n",
        "1.5e+00  2 3\n4 5 6\n",
    ],
)
def test_plain_numbers(tmp_path, content):
    batches = list(read_numbers(save(tmp_path, content), 3, 1))
    assert np.array_equal(batches, [[[1.5, 2, 3]], [[4, 5, 6]]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,2\n", "has 2 columns, but the model takes 3"),
        ("1,x,3\n4,5,6\n", "row 1, column '#2'"),
        ("?,?,3\n4,5,6\n", "row 1, column '#1'"),
    ],
)
def test_plain_numbers_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        list(read_numbers(save(tmp_path, content), 3, 10))


def test_text_stays_text_in_a_spreadsheet():
    for risky in ("=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", " =1", "＝1"):
        assert csv_text(risky) == "'" + risky
    for safe in ("-1", "+2.5e3", "yes", "a=b", ""):
        assert csv_text(safe) == safe


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"missing": "chol="}, "data.missing"),
        ({"skip_rows": "3-2"}, "data.skip-rows"),
        ({"missing": "=9"}, "data.missing"),
        ({"encoding": "klingon"}, "data.encoding"),
        ({"delimiter": ";;"}, "data.delimiter"),
        ({"columns": "a,A"}, "data.columns repeats"),
        ({"id_column": "Outcome"}, "both data.target and data.id-column"),
        ({"positive": "1", "task": "regression"}, "data.positive"),
    ],
)
def test_bad_keys(keys, message):
    with pytest.raises(UserError, match=message):
        replace(OPTIONS, **keys)
