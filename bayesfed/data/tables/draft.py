"""A first data dictionary from one site's file, with what a person should check marked."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bayesfed.data.tables.amounts import FEW
from bayesfed.data.tables.column import AMOUNT, Column, Floats, Origin
from bayesfed.data.tables.kinds import settle
from bayesfed.data.tables.options import TableOptions, name_keys
from bayesfed.data.tables.records import interpret, read_records
from bayesfed.data.tables.sheet import Sheet, open_sheet
from bayesfed.data.tables.text import (
    fold,
    label_key,
    label_order,
    listed,
    name_key,
    number_label,
    plain_number,
    tidy,
)
from bayesfed.diagnostic import Diagnostic
from bayesfed.errors import UserError

_PROFILE = "https://datapackage.org/profiles/2.0/tableschema.json"
_CODE = re.compile(r"-[1-9]|-?(9+[6-9]|77+|88+|66+)(\.9+)?|-1+|-9\d")
_GAP = 0.5  # A missing code lies at least this share of the other values' range beyond them.
_WILD = 10  # Times the range of the middle 80%: further out than the tail of a skewed column.
_Entry = dict[str, Any]


def draft(path: Path, options: TableOptions) -> tuple[_Entry, list[Diagnostic]]:
    """A Table Schema that the file obeys, and what the reader did to the file.

    It has no bounds, since a site's extremes are single rows, and say little of other sites'.
    """
    with open_sheet(path, options, [name for _, name in options.named()], options.layouts) as sheet:
        for key, name in options.named():
            sheet.find(name, key)
        dropped = name_keys(options.drop)
        used = [sheet.find(n, "a field") for n in sheet.names if name_key(n) not in {"", *dropped}]
        if not used:
            raise UserError(f"{path} has no column to describe.")
        origin, columns, texts = read_records(sheet, options, used, used)
    fields = [_field(sheet, at, columns[at], texts[at], origin, options) for at in used]
    return {"$schema": _PROFILE, "fields": fields}, sheet.found.diagnostics()


def _field(
    sheet: Sheet,
    at: int,
    column: Column,
    text: pa.ChunkedArray,
    origin: Origin,
    options: TableOptions,
) -> _Entry:
    key = name_key(column.name)
    field: _Entry = {"name": column.name, "type": "string"}
    if key in map(name_key, (options.id_column, options.group, options.site_column)):
        return field
    missing = {tidy(cell) for cell in pc.unique(text.filter(~column.present)).to_pylist()}
    doubts: list[str] = []
    categorical = key in name_keys(options.categorical)
    is_target = key == name_key(options.target)
    categorical |= is_target and options.task == "classification"
    read = interpret(sheet, at, column, origin, categorical)
    strays = [read.words[code] for code in np.unique(read.codes) if code >= 0]
    numbers = read.numbers[~np.isnan(read.numbers)]
    slips = len(strays) <= FEW and len(np.unique(numbers)) > len(strays) and not categorical
    if slips:
        read = replace(read, codes=np.full_like(read.codes, -1), words=())
    try:
        _, kind = settle(read, origin, categorical, [])
    except UserError:
        doubts.append("It mixes numbers with words or units, so it is left out as text.")
    else:
        if kind == "number":
            field["type"] = "number"
            if np.isnan(column.numbers).sum() > np.isnan(read.numbers).sum():
                field["bareNumber"] = False
                doubts.append("Its units are dropped, and a limit such as <5 is read as 5.")
            if words := [word for word in strays if not AMOUNT.fullmatch(fold(word))]:
                missing.update(words)
                doubts.append(f"{listed(words)} among its numbers are taken to mean no value.")
            if other := [word for word in strays if word not in words]:
                doubts.append(f"Cells such as {listed(other, 3)} break it: give them one unit.")
            if codes := _missing_codes(numbers):
                missing.update(map(number_label, codes))
                doubts.append(f"{listed(map(number_label, codes))} is taken to mean no value.")
            values = numbers[~np.isin(numbers, codes)]
            doubts += _number_doubts(values, sheet, at)
            distinct = np.unique(values)
            few = len(distinct) <= FEW and 2 * len(distinct) < len(values)
            if few and not (distinct % 1).any() and not (is_target and options.task != "auto"):
                if len(distinct) == 2 or is_target:
                    field |= {"type": "integer", "categories": [int(v) for v in distinct]}
                else:
                    doubts.append(
                        f"It has only {listed(map(number_label, distinct), FEW)}. If these are "
                        "codes, list them in `categories`, with the type integer."
                    )
        elif kind == "category":
            field |= _categories(column, sheet, at, options.min_category_count, doubts)
        else:
            field["type"] = "date" if kind == "date" else "string"
            field |= {"format": "any"} if kind == "date" else {}
            what = "dates" if kind == "date" else "identifiers or free text"
            doubts.append(f"It seems to hold {what}, so it is left out of the model.")
    if missing - {""}:
        field["missingValues"] = sorted(missing | {""}, key=label_order)
    return field | ({"doubts": doubts} if doubts else {})


def _categories(column: Column, sheet: Sheet, at: int, least: int, doubts: list[str]) -> _Entry:
    codes, labels = column.labels()
    counts = Counter({labels[code]: n for code, n in Counter(codes.tolist()).items() if code >= 0})
    if rare := sorted((label for label in counts if counts[label] < least), key=label_order):
        doubts.append(
            f"Under {least} rows have {listed(rare)}. Check for slips, and that the other sites "
            "may learn of them: every site gets the dictionary."
        )
    names = sheet.labels.get(at, {})
    keys = set(map(label_key, labels))
    levels = [
        *labels,
        *(code for code in names if code not in keys and plain_number(code) is not None),
    ]
    levels.sort(key=label_order)
    whole = all(re.fullmatch(r"-?\d+", level) for level in levels)
    values: list[Any] = [int(level) if whole else level for level in levels]
    if names:
        values = [{"value": v, "label": names.get(label_key(str(v)), str(v))} for v in values]
    return {"type": "integer" if whole else "string", "categories": values}


def _missing_codes(numbers: Floats) -> list[float]:
    """Values such as -999 and 99 that lie well apart from the rest."""
    distinct = np.unique(numbers).tolist()
    ends = {*distinct[:FEW], *distinct[-FEW:]}
    likely = [value for value in ends if _CODE.fullmatch(number_label(value))]
    rest = numbers[~np.isin(numbers, likely)]
    if len(np.unique(rest)) < 2:
        return []
    low, high = rest.min(), rest.max()
    gap = _GAP * (high - low)
    # Among many amounts that are never negative, any negative code stands apart.
    floor = 0 if low > 0 and len(distinct) > FEW else low - gap - 1
    return sorted(value for value in likely if not floor <= value <= high + gap)


def _number_doubts(values: Floats, sheet: Sheet, at: int) -> Iterator[str]:
    if not len(values):
        yield "It is empty here, so its type is a guess."
        return
    low, middle, high = np.quantile(values, [0.1, 0.5, 0.9])
    if high > low and np.abs(values - middle).max() > _WILD * (high - low):
        yield "Some values lie far from the rest. Give it a minimum and a maximum."
    if labels := sheet.labels.get(at):
        named = [f"{code} {label}" for code, label in labels.items()]
        yield f"The file labels {listed(named)}. Put those that mean no answer in `missingValues`."
