"""The containers that users keep inputs in, as tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesfed.data.arrays import MAX_NAME, order_of
from bayesfed.data.rows import Inputs, by_position
from bayesfed.data.schema import Schema
from bayesfed.data.tables.text import listed, name_key
from bayesfed.errors import UserError
from bayesfed.settings import Settings

_TARGET_KEYS = ("label", "labels", "target", "y")
_AS_A_TABLE = "A table with text goes in as one DataFrame, with data.target naming its target"


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "toarray")


def column_names(inputs: Any) -> list[str]:
    """A DataFrame's, if they are texts that tell its columns apart."""
    names = list(getattr(inputs, "columns", ()))
    usable = all(isinstance(name, str) and 0 < len(name) <= MAX_NAME for name in names)
    return names if usable and len(set(names)) == len(names) else []


def column_order(wanted: Sequence[str], notes: list[str], names: Sequence[str]) -> list[int] | None:
    """Where a model's columns are among `names`. If it knows none of them, they go by position."""
    if not wanted:
        return None
    if order := order_of(names, wanted):
        return order
    known = set(map(name_key, names))
    lacking = [name for name in wanted if name_key(name) not in known]
    if len(lacking) < len(wanted):
        raise UserError(
            f"the inputs lack the model's columns {listed(lacking)}"
            if lacking
            else "the inputs have one of the model's columns twice"
        )
    notes.append(f"the columns lack the model's names, and are taken as {listed(wanted, 30)}")
    return None


def as_trained(x: Any, schema: Schema, notes: list[str]) -> Any:
    """Inputs to predict from: named columns in the model's order, and a tuple as in training."""
    shape = schema.input_shape
    if schema.columns and hasattr(x, "keys"):  # A DataFrame, one of its rows, or a dict.
        names = list(x.keys())
        if order := column_order(schema.columns, notes, [str(name) for name in names]):
            chosen = [names[at] for at in order]
            if hasattr(x, "columns"):
                return x[chosen]
            return np.array([np.asarray(x[name]) for name in chosen]).T
    elif isinstance(x, tuple) and len(x) > 1 and all(map(is_array, x)):
        shapes = [tuple(np.shape(part)) for part in x]
        if set(shapes) != {shape} and shapes[0]:  # Else they are rows.
            stacked = len(set(shapes)) == 1 and (len(x), *shapes[0][1:]) == shape
            return np.stack(x, 1) if stacked else by_position([tensor_of(part) for part in x])
    return x


def numbers_of(values: Any) -> np.ndarray[Any, Any]:
    """A sparse matrix is made dense, and a DataFrame's columns of several types are made floats."""
    array = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
    if array.dtype != object or not hasattr(values, "select_dtypes"):
        return array
    if texts := list(values.select_dtypes(exclude=["number", "bool", "boolean"]).columns):
        raise TypeError(f"its columns {listed(map(str, texts))} hold something else")
    return np.asarray(values.to_numpy(np.float64, na_value=np.nan))


def tensor_of(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu().to_dense()
    try:
        array = np.array(numbers_of(values))
        wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1  # torch cannot index these
        return torch.tensor(array.astype(np.int64) if wide_unsigned else array)
    except (TypeError, ValueError) as error:
        if "inhomogeneous" in str(error):
            raise UserError("data.source must give inputs of one shape: pad them") from None
        raise UserError(
            f"data.source gave an input that is not numbers: {error}. {_AS_A_TABLE}"
        ) from None


def _is_numeric(value: Any) -> bool:
    try:
        return isinstance(value, Tensor) or np.asarray(value).dtype.kind in "biufc"
    except ValueError:  # Ragged, which `tensor_of` explains.
        return True


def input_keys(entries: Mapping[Any, Any], settings: Settings, target: str = "") -> list[Any]:
    """Those of a dict's entries that go to the model."""
    left_out = {target, *(key.strip() for key in settings.data_drop.split(","))}
    keys = [key for key, value in entries.items() if key not in left_out and _is_numeric(value)]
    if not keys:
        raise UserError(f"the items of data.source have no numeric input: {list(entries)}")
    return keys


def separator(first: Any, settings: Settings) -> Callable[[Any], tuple[Inputs, Any]]:
    """How to take an item apart: it is inputs followed by a target, or a dict that holds both."""
    if isinstance(first, Mapping):
        wanted = [settings.data_target] if settings.data_target else _TARGET_KEYS
        target = next((key for key in wanted if key in first), None)
        if target is None:
            raise UserError(f"data.target must name one of the items' keys: {list(first)}")
        keys = input_keys(first, settings, target)
        return lambda item: ({key: tensor_of(item[key]) for key in keys}, item[target])
    if not isinstance(first, tuple | list) or len(first) < 2:
        raise UserError("each item of data.source must be (input, target), or a dict")
    if len(first) > 2:
        if not all(map(_is_numeric, first[:-1])) or not any(map(np.ndim, first[:-1])):
            raise UserError("each item of data.source must be (input, target), or a dict")
        return lambda item: (by_position([tensor_of(part) for part in item[:-1]]), item[-1])
    inputs = first[0]
    if isinstance(inputs, Mapping):
        keys = input_keys(inputs, settings)
        return lambda item: ({key: tensor_of(item[0][key]) for key in keys}, item[1])
    # Parts of one shape are the rows of one input, which a model may still take apart.
    if isinstance(inputs, tuple | list) and len({np.shape(part) for part in inputs}) > 1:
        return lambda item: (by_position([tensor_of(part) for part in item[0]]), item[1])
    return lambda item: (tensor_of(item[0]), item[1])
