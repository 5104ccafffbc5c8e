"""A file of any format as named columns, read in chunks."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from bayesfed.data.tables import formats
from bayesfed.data.tables.column import Column, Origin, decimal_votes, note_once, parse
from bayesfed.data.tables.formats import HEADER_SEARCH, Row
from bayesfed.data.tables.layout import (
    data_rows,
    filled_rows,
    find_header,
    is_numeric,
    number_columns,
)
from bayesfed.data.tables.options import DECIMALS, MAX_COLUMNS, MAX_TEXT, TableOptions
from bayesfed.data.tables.text import listed, name_key, quoted, tidy
from bayesfed.data.tables.workbook import workbook_rows
from bayesfed.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

_CHUNK_CELLS = 250_000  # Cells are Python strings of some 60 bytes until their chunk is parsed.


@dataclass(frozen=True)
class Chunk:
    """Some consecutive rows, with one array for each of the sheet's columns."""

    origin: Origin
    cells: list[pa.Array]

    def cut(self, rows: int) -> Iterator["Chunk"]:
        """The same rows in chunks of at most `rows`."""
        for start in range(0, len(self.origin.lines), rows):
            origin = Origin(self.origin.file, self.origin.lines[start : start + rows])
            yield Chunk(origin, [cells.slice(start, rows) for cells in self.cells])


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
        self._mixed = False
        first = list(islice(chunks, 1))
        self.chunks = chain(first, chunks)
        self._decimals = [DECIMALS.get(decimal, "")] * len(names)
        if first and decimal not in DECIMALS:
            votes = [decimal_votes(cells) for cells in first[0].cells]
            seen = [mark for mark in ".," if any(vote[mark] for vote in votes)]
            shared = seen[0] if len(seen) == 1 else usual_decimal
            if seen == [","] and usual_decimal:
                shared = ""  # Where points are usual, a list such as "1,2" proves too little.
            self._mixed = len(seen) == 2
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

    def column(self, chunk: Chunk, position: int, marks: Mapping[str, Collection[str]]) -> Column:
        """Read a column of the chunk. `marks` are those of `missing_marks`."""
        name, decimal = self.names[position], self._decimals[position]
        if self._mixed and decimal == ",":
            where = chunk.origin.column(name)
            note_once(self.notes, f"{where} is read with decimal commas, unlike others.")
        own = marks.get(name_key(name), ())
        return parse(name, chunk.cells[position], chunk.origin, decimal, own, self.notes)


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
        delimiter, source = "", workbook_rows(path, options, keys, notes)
    else:
        delimiter, source = formats.text_rows(path, options, notes)
    with closing(source):
        rows = filled_rows(path, source, notes)
        top = list(islice(rows, HEADER_SEARCH))
        if not top:
            raise UserError(f"{path} is empty.")
        if by_position:
            names, start = number_columns(top)
        else:
            names, start = find_header(path, top, keys, layouts, notes)
        _check_width(path, sum(map(bool, names)))
        data = data_rows(path, names, chain(top[start:], rows), kind == "xlsx", notes)
        usual = ".?" if delimiter in ("", ",", " ") else ""
        yield Sheet(str(path), names, _chunks(path, data, names), notes, options.decimal, usual)


def frame_sheet(frame: "pd.DataFrame", options: TableOptions, label: str) -> Sheet:
    """A DataFrame as the Parquet file that it would make, without its index."""
    _check_width(label, frame.shape[1])
    names = stored_names(frame.columns, options.layouts)
    chunks = frame_chunk(frame, label).cut(_chunk_rows(len(names)))
    return Sheet(label, names, chunks, [], options.decimal)


def frame_chunk(frame: "pd.DataFrame", label: str, first_row: int = 0) -> Chunk:
    """A DataFrame's cells, with the rows numbered by position."""
    rows = np.arange(first_row, first_row + len(frame), dtype=np.int64)
    return Chunk(Origin(label, rows), [_arrow(series) for _, series in frame.items()])


def stored_names(columns: Iterable[object], layouts: Sequence[Sequence[str]]) -> Sequence[str]:
    """The columns' names. Pandas's default 0, 1, 2, ... gives way to a layout of that width."""
    names = [str(name) for name in columns]
    if names == [str(position) for position in range(len(names))]:
        return next((layout for layout in layouts if len(layout) == len(names)), names)
    return names


def known_rows(path: Path) -> int:
    """About how many rows a file has, where that can be told without parsing it."""
    import pyarrow.parquet as pq

    kind = formats.file_format(path)
    if kind == "parquet":
        with formats.reading(path, pa.ArrowException):
            return int(pq.read_metadata(path).num_rows)
    return formats.count_lines(path) - HEADER_SEARCH if kind == "text" else 0


def _check_width(file: Path | str, width: int) -> None:
    if width > MAX_COLUMNS:
        raise UserError(f"{file} has {width:,} columns; the limit is {MAX_COLUMNS:,}.")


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
            for batch in file.iter_batches(_chunk_rows(len(stored)), columns=stored):
                lines = np.arange(line, line + len(batch), dtype=np.int64)
                yield Chunk(Origin(str(path), lines), [_typed(cells) for cells in batch.columns])
                line += len(batch)

    with formats.reading(path, pa.ArrowException):
        file = pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False)
    with file:
        stored = [name for name in file.schema_arrow.names if not name.startswith("__index_level")]
        _check_width(path, len(stored))
        yield Sheet(str(path), stored_names(stored, layouts), chunks(), [], options.decimal)


def _arrow(series: "pd.Series") -> pa.Array:
    try:
        cells = pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):  # Numbers mixed with text, or sparse.
        cells = None
    # Arrow spells a category such as the interval (0, 1] as a record, and a CSV file does not.
    if cells is None or isinstance(getattr(cells.type, "value_type", None), pa.ExtensionType):
        cells = pa.array(series.astype("string"), from_pandas=True)
    return _typed(cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells)


def _typed(cells: pa.Array) -> pa.Array:
    """Widen stored numbers to doubles, so that no decimal mark is ever applied to them."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_decimal(cells.type):
        whole = cells.type.scale <= 0
        return cells if whole else cells.cast(pa.string()).cast(pa.float64())
    return cells.cast(pa.float64()) if pa.types.is_floating(cells.type) else cells


def _chunks(path: Path, rows: Iterator[Row], names: Sequence[str]) -> Iterator[Chunk]:
    while block := list(islice(rows, _chunk_rows(len(names)))):
        lines = np.array([line for line, _ in block], dtype=np.int64)
        columns = zip(*(cells for _, cells in block), strict=True)
        yield Chunk(Origin(str(path), lines), [pa.array(cells, pa.string()) for cells in columns])
