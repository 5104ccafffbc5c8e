"""From a file of inputs to a CSV of predictions, a batch at a time."""

from __future__ import annotations

import csv
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from bayesfed.data import tables
from bayesfed.data.tables.text import quoted
from bayesfed.errors import UserError
from bayesfed.inference.model import Model
from bayesfed.inference.strange import UNLIKE
from bayesfed.settings import Settings

FILE_KEYS = (
    *("data.delimiter", "data.decimal", "data.encoding", "data.sheet", "data.columns"),
    *("data.skip-rows", "data.mapping", "data.invalid"),
)
"""The keys that describe a file, and so may differ from those of the training."""
_ROWS_SHOWN = 5
"""Strange rows that the warning names. The output marks them all."""


def write_predictions(
    model: Model, file: Path, settings: Settings, coverage: float | None, stream: TextIO
) -> list[str]:
    """Write one row for each row of `file`, and return the warnings."""
    if not file.is_file():
        raise UserError(f"{file} is not a file")
    notes = list(filter(None, [model.calibration_note(coverage)]))
    writer, table = csv.writer(stream, lineterminator="\n"), model.card.data.table
    shown: list[str] = []
    written = flagged = 0
    for index, (batch, ids) in enumerate(model.predict_file(file, settings, coverage, notes)):
        columns = batch.columns()
        names, cells = list(columns), [_cells(values) for values in columns.values()]
        if ids is not None and table is not None:
            names, cells = [table.id_column, *names], [list(map(tables.csv_text, ids)), *cells]
        if index == 0:
            writer.writerow(map(tables.csv_text, names))
        writer.writerows(zip(*cells, strict=True))
        odd = np.flatnonzero(columns["strange"] != "")
        for at in odd[: _ROWS_SHOWN - len(shown)]:
            row = quoted(ids[at]) if ids else f"row {written + at + 1:,}"
            shown.append(f"{row} ({columns['strange'][at]})")
        written, flagged = written + len(batch), flagged + len(odd)
    if flagged:
        more = f" and {flagged - len(shown):,} more" if flagged > len(shown) else ""
        notes.append(f"{flagged:,} of {written:,} rows are {UNLIKE}: {', '.join(shown)}{more}")
    return notes


def _cells(values: NDArray[Any]) -> list[str]:
    if values.dtype.kind == "f":
        return [f"{value:.9g}" for value in values.tolist()]
    return [tables.csv_text(str(value)) for value in values.tolist()]
