"""Finding the table in a file: its header, its data rows and its decimal mark."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from bayesfed.errors import UserError
from bayesfed.tasks.tables import formats
from bayesfed.tasks.tables.column import GAPS, Column, Origin, decimal_votes, parse
from bayesfed.tasks.tables.formats import HEADER_SEARCH, Row
from bayesfed.tasks.tables.options import DECIMALS, MAX_COLUMNS, MAX_TEXT, TableOptions
from bayesfed.tasks.tables.text import fold, label_key, listed, name_key, quoted, tidy

_CHUNK_CELLS = 250_000
_TOTAL = re.compile(r"\s*(grand |sub)?(totals?|totale|totaal|sum|summe|gesamt):?\s*", re.IGNORECASE)
_RULE = re.compile(r"[-=_+:| ]*(---|===|___)[-=_+:| ]*")
_UNIT = re.compile(r"[(\[].*[)\]]|units?:?", re.IGNORECASE)
_NUMERIC = re.compile(r"[-+−]?[0-9., ']*[0-9][.,]?([eE][-+]?[0-9]+)?")


@dataclass(frozen=True)
class Chunk:
    """Some consecutive rows, with one array for each of the sheet's columns."""

    origin: Origin
    cells: list[pa.Array]


class Sheet:
    """A table whose cells are yet to be read, a chunk at a time.

    The first chunk settles each column's decimal mark. Its size depends only on the number of
    columns, so the caller's batch size cannot change how a number is read.
    """

    def __init__(
        self,
        file: str,
        names: Sequence[str],
        chunks: Iterator[Chunk],
        notes: list[str],
        decimal: str = "auto",
        usual_decimal: str = ".?",
    ) -> None:
        self.file, self.notes = file, notes
        self.names = [tidy(name) for name in names]
        self.positions: dict[str, int] = {}
        self._repeated: set[str] = set()
        for position, name in enumerate(self.names):
            if len(name) > MAX_TEXT:
                raise UserError(f"{file}: the name {quoted(name)} is over {MAX_TEXT} characters.")
            key = name_key(name)
            if key and self.positions.setdefault(key, position) != position:
                self._repeated.add(key)
        first = list(islice(chunks, 1))
        self.chunks = chain(first, chunks)
        self._decimals = [DECIMALS.get(decimal, "")] * len(names)
        if first and decimal not in DECIMALS:
            votes = [decimal_votes(cells) for cells in first[0].cells]
            seen = [mark for mark in ".," if any(vote[mark] for vote in votes)]
            shared = seen[0] if len(seen) == 1 else usual_decimal
            self._decimals = [
                max(vote, key=vote.__getitem__) if any(vote.values()) else shared for vote in votes
            ]

    def find(self, name: str, reason: str) -> int:
        """The position of a column that must be there, for the `reason` given."""
        key = name_key(name)
        if key in self._repeated:
            raise UserError(f"{self.file} has two columns named {quoted(name)}. Rename one.")
        if key in self.positions:
            return self.positions[key]
        names = [name for name in self.names if name]
        close = get_close_matches(key, self.positions, n=1)
        hint = f" Did you mean {quoted(self.names[self.positions[close[0]]])}?" if close else ""
        if any(map(is_numeric, names)):
            hint = " If the file has no header, name its columns with data.columns."
        raise UserError(
            f"{self.file} has no column {quoted(name)} ({reason}). "
            f"Its columns are {listed(names, 20)}.{hint}"
        )

    def column(self, chunk: Chunk, position: int, marks: Collection[str] = ()) -> Column:
        name, decimal = self.names[position], self._decimals[position]
        return parse(name, chunk.cells[position], chunk.origin, decimal, marks, self.notes)


def is_numeric(cell: str) -> bool:
    return bool(_NUMERIC.fullmatch(cell.strip()))


@contextmanager
def open_sheet(
    path: Path,
    options: TableOptions,
    expected: Iterable[str],
    layouts: Sequence[Sequence[str]] = (),
    by_position: bool = False,
) -> Iterator[Sheet]:
    """Open a file, whose header is the early row with the most of the `expected` names.

    A file with no header takes the first of the `layouts` that is as wide as it is. Columns that
    are read `by_position` hold only numbers, so there the data start at the first row of numbers.
    """
    notes: list[str] = []
    keys = {name_key(name) for name in chain(expected, *layouts)}
    kind = formats.file_format(path)
    if kind == "parquet":
        with _parquet(path, options, layouts) as sheet:
            yield sheet
        return
    if kind == "xlsx":
        delimiter, source = "", formats.workbook_rows(path, options, keys, notes)
    else:
        delimiter, source = formats.text_rows(path, options, notes)
    with closing(source):
        rows = _filled(path, source, notes)
        top = list(islice(rows, HEADER_SEARCH))
        if not top:
            raise UserError(f"{path} is empty.")
        if by_position:
            names, start = _numbered(top)
        else:
            names, start = _header(path, top, keys, layouts, notes)
        _check_width(path, sum(map(bool, names)))
        data = _data(path, names, chain(top[start:], rows), kind == "xlsx", notes)
        usual = ".?" if delimiter in ("", ",", " ") else ""
        yield Sheet(str(path), names, _chunks(path, data, names), notes, options.decimal, usual)


def known_rows(path: Path) -> int:
    """About how many rows a file has, where that can be told without parsing it."""
    import pyarrow.parquet as pq

    kind = formats.file_format(path)
    if kind == "parquet":
        with formats.reading(path, pa.ArrowException):
            return int(pq.read_metadata(path).num_rows)
    return formats.count_lines(path) - HEADER_SEARCH if kind == "text" else 0


def _check_width(path: Path, width: int) -> None:
    if width > MAX_COLUMNS:
        raise UserError(f"{path} has {width:,} columns; the limit is {MAX_COLUMNS:,}.")


def _chunk_rows(width: int) -> int:
    return max(_CHUNK_CELLS // max(width, 1), 500)


@contextmanager
def _parquet(
    path: Path, options: TableOptions, layouts: Sequence[Sequence[str]]
) -> Iterator[Sheet]:
    import pyarrow.parquet as pq

    def chunks() -> Iterator[Chunk]:
        line = 1
        with formats.reading(path, pa.ArrowException):
            for batch in file.iter_batches(_chunk_rows(len(names)), columns=stored):
                lines = np.arange(line, line + len(batch), dtype=np.int64)
                yield Chunk(Origin(str(path), lines), [typed(cells) for cells in batch.columns])
                line += len(batch)

    with formats.reading(path, pa.ArrowException):
        file = pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False)
    with file:
        stored = [name for name in file.schema_arrow.names if not name.startswith("__index_level")]
        _check_width(path, len(stored))
        names: Sequence[str] = stored
        if stored == [str(position) for position in range(len(stored))]:
            names = next((layout for layout in layouts if len(layout) == len(stored)), stored)
        yield Sheet(str(path), names, chunks(), [], options.decimal)


def typed(cells: pa.Array) -> pa.Array:
    """Widen stored numbers to doubles, so that no decimal mark is ever applied to them."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_decimal(cells.type):
        whole = cells.type.scale <= 0
        return cells if whole else cells.cast(pa.string()).cast(pa.float64())
    return cells.cast(pa.float64()) if pa.types.is_floating(cells.type) else cells


def _filled(path: Path, rows: Iterable[Row], notes: list[str]) -> Iterator[Row]:
    """Leave out empty rows and ruled lines."""
    emptied = False
    for line, cells in rows:
        joined = "".join(cells).strip()
        if joined and not (_RULE.fullmatch(joined) and any(map(_RULE.fullmatch, cells))):
            yield line, cells
        elif len(cells) > 1 and not emptied:
            emptied = True
            notes.append(f"{path}: rows with no values, such as row {line}, are skipped.")


def _count(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _header(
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
        start = next(
            i
            for i, (_, cells) in enumerate(top)
            if i == wide or any(is_numeric(c) or label_key(c) in GAPS - {""} for c in cells)
        )
        first = start
    else:
        names, first = top[start][1], start + 1
    if start:
        notes.append(f"{path}: the text above row {top[start][0]} is skipped.")
    under = [cell.strip() for _, cells in top[first : first + 1] for cell in cells if cell.strip()]
    if under and all(map(_UNIT.fullmatch, under)) and not any(re.search(r"\d,", c) for c in under):
        notes.append(f"{path}: row {top[first][0]} is taken for units and skipped.")
        first += 1
    return names, first


def _numbered(top: list[Row]) -> tuple[Sequence[str], int]:
    """Name the columns of a table of numbers by position, and find its first row of data."""
    width = max(len(cells) for _, cells in top)
    rows = [[cell.strip() for cell in cells] for _, cells in top]
    start = next(
        (
            i
            for i, row in enumerate(rows)
            if 2 * sum(map(is_numeric, row)) >= max(_count(row), 1) and 2 * len(row) > width
        ),
        len(rows),
    )
    # Pandas heads the columns of an array 0, 1, 2, ... and leaves its index unnamed.
    counted = [cell for row in rows[start : start + 1] for cell in row if cell]
    if len(counted) > 2 and counted == [str(i) for i in range(len(counted))]:
        start += 1
    header = rows[start - 1] if start else []
    used = {i for row in rows[start:] for i, cell in enumerate(row) if cell}
    if header and not header[0] and _count(header) == len(used) - 1:
        used.discard(0)
    return [f"#{i + 1}" if i in used else "" for i in range(width)], start


def _data(
    path: Path, names: Sequence[str], rows: Iterator[Row], ragged: bool, notes: list[str]
) -> Iterator[Row]:
    """Rows as wide as the header, without repeats of the header, a last total or footnotes.

    A row that may be a total or a footnote is held back until it is known to end the table.
    """
    width, header = len(names), list(names)
    needed = max((i + 1 for i, name in enumerate(names) if name.strip()), default=0)
    held: list[Row] = []
    total_is_a_label = False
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
            notes.append(f"{path}: row {line} repeats the header and is skipped.")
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


def _chunks(path: Path, rows: Iterator[Row], names: Sequence[str]) -> Iterator[Chunk]:
    while block := list(islice(rows, _chunk_rows(len(names)))):
        lines = np.array([line for line, _ in block], dtype=np.int64)
        columns = zip(*(cells for _, cells in block), strict=True)
        yield Chunk(Origin(str(path), lines), [pa.array(cells, pa.string()) for cells in columns])
