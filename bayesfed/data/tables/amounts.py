"""Numbers written with a limit or a unit: `<0.5`, `12%`, `5 €`."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from bayesfed.data.tables.column import AMOUNT, Column, Origin, decimal_votes, read_number
from bayesfed.data.tables.findings import Findings
from bayesfed.data.tables.text import fold, quoted
from bayesfed.errors import UserError

FEW = 10
"""Up to so many different values, such as the doses 5 mg and 10 mg, may well be categories."""
_SAMPLE = 200  # Words enough to meet an amount, in a column of IDs that may have millions.


def read_amounts(
    column: Column,
    origin: Origin,
    decimal: str,
    found: Findings,
    certain: bool = False,
    declared: bool = False,
) -> Column:
    """Turn such words into numbers, if the column is one of amounts in one unit.

    Unless it is `certain` to hold amounts, a column that could be categories is left as it is.
    Units that a dictionary has `declared` are no finding.
    """
    if not any(AMOUNT.fullmatch(fold(w)) for w in column.words[: None if certain else _SAMPLE]):
        return column
    cells = np.bincount(column.codes + 1, minlength=len(column.words) + 1)[1:]
    matches = {i: AMOUNT.fullmatch(fold(column.words[i])) for i in np.flatnonzero(cells)}
    parts = {i: match for i, match in matches.items() if match}
    units = {_unit(match) for match in parts.values()} - {""}
    bare = column.numbers[~np.isnan(column.numbers)]
    if len(units) > 1 or (bare.any() and units and ("%" in units or not certain)):
        return column  # 0.5 beside 12%, or 70 beside 154 lb, may not be on one scale.
    if not certain:
        stray, distinct = int(column.stray_words().sum()), len(np.unique(bare))
        limited = len(bare) >= stray or distinct > min(len(matches), FEW)
        if not (len(parts) > max(FEW, len(matches) / 2) if units else limited):
            return column

    votes = decimal_votes(pa.array([match["number"] for match in parts.values()], pa.string()))
    if decimal not in (".", ",") and any(votes.values()):
        decimal = max(votes, key=votes.__getitem__)
    values = np.full(len(column.words) + 1, np.nan)
    limits = np.zeros(len(values), dtype=bool)
    for i, match in parts.items():
        try:
            number = read_number(match["number"], decimal)
        except ValueError as cause:
            where = origin.cell(np.argmax(column.codes == i), column.name)
            raise UserError(f"{where}: {quoted(column.words[i])} {cause}") from None
        if number is not None:
            values[i], limits[i] = -number if match["minus"] else number, bool(match["limit"])
    read = ~np.isnan(values[column.codes])
    changes = {"bounds-as-numbers": limits[column.codes]}
    if units and not declared:
        changes["units-removed"] = read
    for kind, rows in changes.items():
        if rows.any():
            word = quoted(column.words[column.codes[rows.argmax()]])
            place = f"{word} in row {origin.lines[rows.argmax()]}"
            found.add(kind, place, column.name, int(rows.sum()))
    numbers = np.where(read, values[column.codes], column.numbers)
    return replace(column, numbers=numbers, codes=np.where(read, np.int32(-1), column.codes))


def _unit(match: re.Match[str]) -> str:
    """The same for `1 year` and `2 years`."""
    return re.sub(r"(?<=\w\w)s$", "", (match["currency"] or "") + (match["unit"] or ""))
