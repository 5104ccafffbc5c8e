"""Rows that are not records are skipped and named, and records never are."""

import shlex
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bayesfed.data.tables import read_inputs, read_table
from bayesfed.errors import UserError
from bayesfed.settings import gather
from tests.tables.test_reading import OPTIONS, fit, save, text

RNG = np.random.default_rng(0)
AGE = RNG.integers(20, 90, 30).tolist()
MASS = RNG.normal(75, 12, 30).round(1).tolist()
ILL = ["no", "yes"] * 15
HEADER = ["ref", "age", "mass", "outcome"]
ROWS = [[f"r{i}", *row] for i, row in enumerate(zip(AGE, MASS, ILL, strict=True))]
KEYS = replace(OPTIONS, id_column="ref")


def read(tmp_path, rows, options=KEYS, **dialect):
    return read_table(save(tmp_path, text(rows, **dialect)), options)


def found(table):
    return {diagnostic.name: diagnostic for diagnostic in table.diagnostics}


def numbers(table, name):
    return table.columns[name].numbers.tolist()


def test_a_clean_file_raises_nothing(tmp_path):
    assert read(tmp_path, [HEADER, *ROWS]).diagnostics == []


@pytest.mark.parametrize(
    "further",
    [
        [["Reference", "Your age?", "Your weight?", "Ill?"], [f'{{"Id":"{n}"}}' for n in HEADER]],
        [["", "years", "kg", ""]],
        [["text", "numeric", "numeric", "factor"]],
    ],
)
def test_further_header_rows(tmp_path, further):
    table = read(tmp_path, [HEADER, *further, *ROWS])
    assert numbers(table, "age") == AGE
    assert list(found(table)) == ["header-rows"]
    assert ("rows 2, 3" if further[1:] else "row 2") in found(table)["header-rows"].detail
    (batch,) = read_inputs(tmp_path / "site.csv", fit(tmp_path / "site.csv", KEYS)[1])
    assert batch.ids == [row[0] for row in ROWS]


def test_a_second_header_row_completes_the_names_of_a_span(tmp_path):
    head = [["Pressure", "", "Pets", "", "outcome"], ["high", "low", "Cat", "Dog", "Response"]]
    rows = [[a + 90, a, "Cat" * (a % 2), "Dog" * (a > 50), y] for _, a, _, y in ROWS]
    table = read(tmp_path, [*head, *rows], OPTIONS)
    names = [column.name for column in table.columns.values()]
    assert names == ["Pressure high", "Pressure low", "Pets Cat", "Pets Dog"]
    assert numbers(table, "pressurelow") == AGE


def test_a_first_record_with_words_is_no_header(tmp_path):
    with pytest.raises(UserError, match="row 2, column 'age': 'refused'"):
        read(tmp_path, [HEADER, ["r", "refused", "refused", "no"], *ROWS])


FRAME = pd.DataFrame({"age": AGE, "mass": MASS})
ENDINGS = {
    "labelled": [[], ["Mean", 1, 2], ["SD", 3, 4], ["N", 30, 30]],
    "adjoining": [["Mean (SD)", "5 (1.5)", "7 (2)"], ["Max", 3, 4]],
    "one that a record could have": [["Average", 1, 2]],
    "apart": [[], ["Summary statistics", "", ""], ["CV %", 1, 2], ["95% CI lower", 3, 4]],
    "in any language": [["Keskiarvo", *FRAME.mean().round(2)], ["Hajonta", *FRAME.std().round(2)]],
    "unlabelled sums": [["", *FRAME.sum().round(1)]],
    "from pandas": FRAME.describe().reset_index().to_numpy().tolist(),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_summary_rows(tmp_path, name):
    rows = [row[:3] for row in (HEADER, *ROWS)]
    table = read(tmp_path, [*rows, *ENDINGS[name]], replace(KEYS, target="mass"))
    assert table.target.numbers.tolist() == MASS
    assert list(found(table)) == ["summary-rows"]


@pytest.mark.parametrize("last", ["SD", "N", "Max", "Average"])
def test_a_last_record_with_a_summarys_label_stays(tmp_path, last):
    rows = [["ref", "age", "outcome"], *([y, a, m] for _, a, m, y in ROWS), [last, 50, 70.5]]
    table = read(tmp_path, rows)
    assert (len(table), table.diagnostics) == (31, [])


def test_a_last_record_at_the_rounded_means_stays(tmp_path):
    rows = [[1 + i % 5, 1 + i // 6, 1 + 2 * i % 5] for i in range(30)]
    assert len(read(tmp_path, [["a", "b", "outcome"], *rows, [3, 3, 3]], OPTIONS)) == 31


def test_a_subtotal_among_the_records_is_named_and_can_be_skipped(tmp_path):
    rows = [row[:3] for row in (HEADER, *ROWS[:15], ["Subtotal", 800, 1100], *ROWS[15:])]
    options = replace(KEYS, target="mass")
    assert "row 17" in found(read(tmp_path, rows, options))["summary-rows-kept"].detail
    table = read(tmp_path, rows, replace(options, skip_rows="2-3,17,last:1"))
    assert table.target.numbers.tolist() == MASS[2:-1]
    assert "rows 2, 3, 17, 32" in found(table)["rows-skipped"].detail


@pytest.mark.parametrize("delimiter", [" ", "\t", ","])
def test_row_names_that_the_header_lacks(tmp_path, delimiter):
    rows = [HEADER[1:], *([str(i + 1), a, m, y + ", ill"] for i, (_, a, m, y) in enumerate(ROWS))]
    table = read(tmp_path, rows, OPTIONS, delimiter=delimiter, quoting=2)
    assert (numbers(table, "age"), numbers(table, "mass")) == (AGE, MASS)
    assert list(found(table)) == ["nameless-columns"]


def test_a_header_that_has_lost_a_name_is_refused(tmp_path):
    with pytest.raises(UserError, match="row 2 has 4 cells"):
        read(tmp_path, [["id", "mass", "outcome"], *ROWS], OPTIONS)


def column(tmp_path, cells, **keys):
    rows = [["x", "outcome"], *([cell, ILL[i % 2]] for i, cell in enumerate(cells))]
    return read(tmp_path, rows, replace(OPTIONS, **keys), delimiter=";")


@pytest.mark.parametrize(
    "form", ["{}%", "{} %", "{} €", "${}", "EUR {}", "{}mg/dL", "{} ml/min/1.73m2"]
)
@pytest.mark.parametrize("mark", ".,")
def test_one_unit_is_dropped(tmp_path, form, mark):
    table = column(tmp_path, [form.format(str(m).replace(".", mark)) for m in MASS])
    assert (numbers(table, "x"), list(found(table))) == (MASS, ["units-removed"])


def test_limits_are_read_as_the_limit_in_training_and_in_prediction(tmp_path):
    table = column(tmp_path, [*MASS, "<0.5", "> 200", "≤1"])
    assert numbers(table, "x") == [*MASS, 0.5, 200, 1]
    assert "'x' (3)" in found(table)["bounds-as-numbers"].finding
    assert "row 32" in found(table)["bounds-as-numbers"].detail
    (batch,) = read_inputs(save(tmp_path, "x\n<0.2\n", "new"), fit(tmp_path / "site.csv")[1])
    assert batch.features.tolist() == [[0.2]] and "limit" in batch.notes[0]


def test_bands_stay_categories(tmp_path):
    assert column(tmp_path, ["<18", "18-65", ">65"] * 5).kinds == {"x": "category"}
    assert ">2" in column(tmp_path, [0, 1, 2, ">2"] * 5, categorical="x").columns["x"].words


@pytest.mark.parametrize("odd", ["154 lb", "12%", "<LOD"])
def test_a_unit_among_bare_numbers_is_refused_without_harmful_advice(tmp_path, odd):
    with pytest.raises(UserError, match=r"row 32.*one unit") as refusal:
        column(tmp_path, [*MASS, odd])
    assert "data.missing" not in str(refusal.value)


@pytest.mark.parametrize("name", ["x", 'How often, if ever, did you say "I can\'t"? ' * 3 + "Why"])
@pytest.mark.parametrize("present", ["", "-999"])
def test_advice_can_be_pasted(tmp_path, name, present):
    cells = [*AGE, "refused", "don't know", *filter(None, [present])]
    rows = [[name, "outcome"], *([cell, "no"] for cell in cells)]
    with pytest.raises(UserError) as refusal:
        read(tmp_path, rows, replace(OPTIONS, missing=present))
    advice = str(refusal.value).partition(" add ")[2].partition(" to the run's")[0]
    keys = gather(shlex.split(advice))
    table = read(tmp_path, rows, replace(OPTIONS, missing=keys["data.missing"]))
    (read_column,) = table.columns.values()
    assert read_column.numbers[read_column.present].tolist() == AGE


def test_one_mark_for_all_columns(tmp_path):
    rows = [HEADER, *ROWS, ["a", -999, "-999.0", "no"], ["b", 0, 0, "yes"]]
    table = read(tmp_path, rows, replace(KEYS, missing="-999,mass=0"))
    np.testing.assert_array_equal(numbers(table, "age"), [*AGE, np.nan, 0])
    np.testing.assert_array_equal(numbers(table, "mass"), [*MASS, np.nan, np.nan])
    assert table.diagnostics == []
    assert "mark-for-all-columns" in found(read(tmp_path, rows, replace(KEYS, missing="age=0,9")))
    with pytest.raises(UserError, match="write COLUMN=MARK"):
        read(tmp_path, rows, replace(KEYS, missing="mass"))


@pytest.mark.parametrize("rows", [40, 2000])
def test_hexadecimal_ids_are_no_numbers(tmp_path, rows):
    ids = [f"{n:06x}" for n in RNG.integers(0, 16**6, rows)]
    assert column(tmp_path, [*ids, "41e305", "12E999"]).kinds == {"x": "identifier"}
    with pytest.raises(UserError, match="'41e305' is too large"):
        column(tmp_path, [*MASS, "41e305"])
