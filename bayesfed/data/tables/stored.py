"""Formats that store typed columns: Parquet, DataFrames, and the files of Stata, SPSS and SAS."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from bayesfed.data.tables.formats import reading
from bayesfed.data.tables.options import TableOptions, check_size, chunk_rows
from bayesfed.data.tables.text import label_key, tidy

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Stored:
    """Batches of an array for each column. `labels` name a column's codes, by its position."""

    names: list[str]
    rows: int
    batches: Iterator[list[pa.Array]]
    labels: dict[int, dict[str, str]] = field(default_factory=dict)


@contextmanager
def open_stored(path: Path, kind: str, options: TableOptions) -> Iterator[Stored]:
    if kind != "parquet":
        yield _statistical(path, kind, options)
        return
    import pyarrow.parquet as pq

    def batches() -> Iterator[list[pa.Array]]:
        with reading(path, pa.ArrowException):
            for batch in file.iter_batches(chunk_rows(len(names)), columns=names):
                yield [_typed(cells) for cells in batch.columns]

    with reading(path, pa.ArrowException):
        file = pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False)
    with file:
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level")]
        yield Stored(names, file.metadata.num_rows, batches())


def frame_cells(frame: "pd.DataFrame") -> list[pa.Array]:
    return [_arrow(series) for _, series in frame.items()]


def _statistical(path: Path, kind: str, options: TableOptions) -> Stored:
    """Read by ReadStat, which makes the file's own missing codes gaps."""
    import pyreadstat

    read: Any = getattr(pyreadstat, f"read_{kind}")
    known = options.encoding in ("", "auto") or kind == "por"
    given: dict[str, Any] = {} if known else {"encoding": options.encoding}
    with reading(path, Exception):  # ReadStat's errors share no other base.
        _, about = read(path, metadataonly=True, **given)
        check_size(path, about.number_rows or 0, len(about.column_names))
        frame, about = read(path, **given)
        sets = about.value_labels
        catalogues = (path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat"))
        if kind == "sas7bdat" and (catalogue := next(filter(Path.exists, catalogues), None)):
            sets = pyreadstat.read_sas7bcat(catalogue, **given)[1].value_labels
    cells, labels = frame_cells(frame), {}
    for at, name in enumerate(about.column_names):
        if about.readstat_variable_types[name] == "float":  # Stata's default, of seven digits.
            cells[at] = cells[at].cast(pa.float32()).cast(pa.string()).cast(pa.float64())
        if named := sets.get(about.variable_to_label.get(name)):
            labels[at] = {label_key(str(code)): tidy(text) for code, text in named.items() if text}
    step = chunk_rows(len(cells))
    batches = ([own.slice(start, step) for own in cells] for start in range(0, len(frame), step))
    return Stored(about.column_names, len(frame), batches, labels)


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
    """Keep stored numbers as numbers, so that no decimal mark is ever applied to them."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_decimal(cells.type) and cells.type.scale > 0:
        return cells.cast(pa.string()).cast(pa.float64())
    return cells
