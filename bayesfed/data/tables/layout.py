"""Telling a table's header and data from the titles, totals and notes around it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from bayesfed.data.tables.column import GAPS
from bayesfed.data.tables.formats import Row
from bayesfed.data.tables.text import fold, label_key, listed, name_key
from bayesfed.errors import UserError

_TOTAL = re.compile(r"\s*(grand |sub)?(totals?|totale|totaal|sum|summe|gesamt):?\s*", re.IGNORECASE)
_RULE = re.compile(r"[-=_+:| ]*(---|===|___)[-=_+:| ]*")
_UNIT = re.compile(r"[(\[](?![\d.,]+\)).*[)\]]|units?:?|-|", re.IGNORECASE)
_NUMERIC = re.compile(r"[-+−]?[0-9., ']*[0-9][.,]?([eE][-+]?[0-9]+)?")


def is_numeric(cell: str) -> bool:
    return bool(_NUMERIC.fullmatch(cell.strip()))


def filled_rows(path: Path, rows: Iterable[Row], notes: list[str]) -> Iterator[Row]:
    """Leave out empty rows and ruled lines."""
    emptied = False
    for line, cells in rows:
        joined = "".join(cells).strip()
        if joined and not (_RULE.fullmatch(joined) and any(map(_RULE.fullmatch, cells))):
            yield line, cells
        elif cells and not emptied:
            emptied = True
            notes.append(f"{path}: rows with no values, such as row {line}, are skipped.")


def _is_value(cell: str) -> bool:
    """Whether a cell is a number or a mark for a missing one, which no title or name would be."""
    return is_numeric(cell) or label_key(cell) in GAPS - {""}


def _count(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_header(
    path: Path, top: list[Row], keys: set[str], layouts: Sequence[Sequence[str]], notes: list[str]
) -> tuple[Sequence[str], int]:
    """The column names, and the index in `top` of the first row of data."""
    hits = [len(keys.intersection(map(name_key, cells))) for _, cells in top]
    counts = [_count(cells) for _, cells in top]
    wide = next(i for i, count in enumerate(counts) if 2 * count > max(counts))
    start = max(range(len(top)), key=lambda i: (hits[i], counts[i])) if any(hits) else wide
    if layouts and 2 * hits[start] <= counts[start]:
        width = max(len(cells) for _, cells in top)
        used = max(i for _, cells in top for i, cell in enumerate(cells) if cell.strip()) + 1
        fits = [names for w in range(width, used - 1, -1) for names in layouts if len(names) == w]
        if not fits:
            line = next(line for line, cells in top if len(cells) == width)
            raise UserError(
                f"{path}, row {line} has {width} columns, where {len(layouts[0])} are expected: "
                f"{listed(layouts[0])}."
            )
        names = fits[0]
        if any(other[:used] != names[:used] for other in fits):
            raise UserError(
                f"{path} has no header and its last column is empty, so it is unclear which "
                "columns it holds. Add a header row."
            )
        start = next(
            i for i, (_, cells) in enumerate(top) if i == wide or any(map(_is_value, cells))
        )
        first = start
    else:
        names, first = top[start][1], start + 1
    if start:
        notes.append(f"{path}: the text above row {top[start][0]} is skipped.")
    if first + 1 < len(top) and _is_units(top[first][1], top[first + 1][1]):
        notes.append(f"{path}: row {top[first][0]} is taken for units and skipped.")
        first += 1
    return names, first


def _is_units(cells: list[str], below: list[str]) -> bool:
    """Whether a row has only bracketed units or dashes, some of them above numbers."""
    return all(_UNIT.fullmatch(cell.strip()) for cell in cells) and any(
        cell.strip() and is_numeric(number) for cell, number in zip(cells, below, strict=False)
    )


def number_columns(top: list[Row]) -> tuple[Sequence[str], int]:
    """Name the columns of a table of numbers by position, and find its first row of data."""
    width = max(len(cells) for _, cells in top)
    rows = [[cell.strip() for cell in cells] for _, cells in top]
    data = (i for i, row in enumerate(rows) if 2 * len(row) > width and any(map(_is_value, row)))
    start = next(data, len(rows))
    # Pandas heads an array's columns 0, 1, 2, ..., which a narrow row of integers could also be.
    counted = [cell for row in rows[start : start + 1] for cell in row if cell]
    decimals = any("." in cell for row in rows for cell in row)
    if len(counted) > (2 if decimals else 4) and counted == [str(i) for i in range(len(counted))]:
        start += 1
    header = rows[start - 1] if start else []
    used = {i for row in rows[start:] for i, cell in enumerate(row) if cell}
    if header and not header[0] and _count(header) == len(used) - 1:
        used.discard(0)
    return [f"#{i + 1}" if i in used else "" for i in range(width)], start


def data_rows(
    path: Path, names: Sequence[str], rows: Iterator[Row], ragged: bool, notes: list[str]
) -> Iterator[Row]:
    """Rows as wide as the header, without repeats of the header, a last total or footnotes.

    A row that may be a total or a footnote is held back until it is known to end the table.
    """
    width, header = len(names), list(names)
    needed = max((i + 1 for i, name in enumerate(names) if name.strip()), default=0)
    held: list[Row] = []
    total_is_a_label = repeated = False
    previous = 0

    def fitted(line: int, cells: list[str]) -> Row:
        if len(cells) == width:
            return line, cells
        if "".join(cells[width:]).strip() or (len(cells) < needed and not ragged):
            raise UserError(
                f"{path}, row {line} has {len(cells)} cells, but the table has {needed} columns. "
                "Look for a lost or extra delimiter, or a column with no name."
            )
        return line, (cells + [""] * width)[:width]

    for line, cells in rows:
        apart, previous = 0 < previous < line - 1, line
        if cells == header:
            if not repeated:
                notes.append(f"{path}: repeats of the header, as in row {line}, are skipped.")
            repeated = True
            continue
        lead = cells[0] or next(filter(None, cells))
        is_total = not total_is_a_label and _TOTAL.fullmatch(lead) is not None
        if is_total:
            is_total = sum(not is_numeric(c) for c in cells if fold(c) not in ("", "-")) == 1
            total_is_a_label = not is_total
        is_footnote = (
            (apart or bool(held) or (len(cells) < needed and not ragged))
            and needed > 1
            and _count(cells) == 1
            and not is_numeric(lead)
        )
        if is_total or is_footnote:
            held.append((line, cells))
            continue
        if held:
            total_is_a_label |= any(_TOTAL.fullmatch(cell) for _, row in held for cell in row)
            yield from (fitted(*row) for row in held)
            held.clear()
        yield fitted(line, cells)
    notes.extend(f"{path}: row {n} is taken for a total or a note and skipped." for n, _ in held)
