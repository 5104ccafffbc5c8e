"""From a file of inputs to a CSV of predictions, a batch at a time."""

from __future__ import annotations

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch
from numpy.typing import NDArray

from bayesfed.errors import UserError
from bayesfed.evaluation.model import Model
from bayesfed.settings import Settings
from bayesfed.tasks import tables
from bayesfed.tasks.rows import Inputs
from bayesfed.tasks.schema import table_options

FILE_KEYS = ("data.delimiter", "data.decimal", "data.encoding", "data.sheet", "data.columns")
"""The keys that describe a file, and so may differ from those of the training."""

_BATCH_VALUES = 2**22
_BATCH_ROWS = 8192


def write_predictions(
    model: Model, file: Path, settings: Settings, coverage: float | None, stream: TextIO
) -> list[str]:
    """Write one row for each row of `file`, and return the warnings."""
    if not file.is_file():
        raise UserError(f"{file} is not a file")
    notes = list(filter(None, [model.calibration_note(coverage)]))
    writer, table = csv.writer(stream, lineterminator="\n"), model.card.data.table
    for index, (inputs, ids) in enumerate(_batches(model, file, settings, notes)):
        columns = model.predict_encoded(inputs, coverage).columns()
        names, cells = list(columns), [_cells(values) for values in columns.values()]
        if ids is not None and table is not None:
            names, cells = [table.id_column, *names], [list(map(tables.csv_text, ids)), *cells]
        if index == 0:
            writer.writerow(map(tables.csv_text, names))
        writer.writerows(zip(*cells, strict=True))
    return notes


def _cells(values: NDArray[Any]) -> list[str]:
    if values.dtype.kind == "f":
        return [f"{value:.9g}" for value in values.tolist()]
    return [tables.csv_text(str(value)) for value in values.tolist()]


def _batches(
    model: Model, file: Path, settings: Settings, notes: list[str]
) -> Iterator[tuple[Inputs, list[str] | None]]:
    schema = model.card.data
    width = torch.Size(schema.input_shape).numel()
    rows = max(1, min(_BATCH_ROWS, _BATCH_VALUES // width))
    if file.suffix.lower() == ".npy":
        array = _array(file)
        if schema.table is None and array.size == width:
            rows = len(array)  # one input, with or without a leading axis
        for start in range(0, len(array), rows):
            yield model.encode(array[start : start + rows]), None
    elif schema.table is not None:
        for batch in tables.read_inputs(file, schema.table, table_options(settings)):
            notes += batch.notes
            yield torch.from_numpy(batch.features), batch.ids
    else:
        for numbers in tables.read_numbers(file, width):
            yield model.encode(numbers), None


def _array(file: Path) -> NDArray[Any]:
    try:
        array = np.load(file, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{file} is not a whole .npy file of numbers: {error}") from None
    if not isinstance(array, np.ndarray) or not array.ndim or not array.size:
        raise UserError(f"{file} holds no rows")
    return array
