"""What a user's data factory may return, turned into samples."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import TensorDataset

from bayesfed.data.rows import Inputs, concatenate, each
from bayesfed.data.samples import ArraySamples
from bayesfed.errors import UserError
from bayesfed.settings import Settings

TrainAndTest = tuple[ArraySamples, ArraySamples | None]

_TARGET_KEYS = ("label", "labels", "target", "y")


def train_and_test(made: Any, settings: Settings) -> TrainAndTest:
    """A data set, or a (train, test) pair of them. A data set is a Dataset or (inputs, targets)."""
    if isinstance(made, tuple) and len(made) == 2 and not hasattr(made[0], "__array__"):
        return _samples(made[0], settings), _samples(made[1], settings)
    return _samples(made, settings), None


def _samples(data: Any, settings: Settings) -> ArraySamples:
    if type(data) is TensorDataset:
        data = data.tensors
    if isinstance(data, tuple) and len(data) == 2:
        inputs = _tensor(data[0])
        labels = _labels(data[1], settings)
        if len(inputs) != len(labels):
            raise UserError(f"data.source gave {len(inputs)} inputs and {len(labels)} targets")
        return ArraySamples.of(inputs, labels)
    if isinstance(data, torch.utils.data.IterableDataset):
        data = list(data)
    if isinstance(data, str | Mapping) or not hasattr(data, "__getitem__"):
        raise UserError(
            f"data.source gave a {type(data).__name__}; it must give a torch Dataset or"
            " (inputs, targets), or a (train, test) pair of these"
        )
    if not len(data):
        raise UserError("data.source gave a data set with no rows")
    separate = _separator(data[0], settings)

    def fetch(positions: Tensor) -> Inputs:
        items = [separate(data[position])[0] for position in positions.tolist()]
        try:
            return concatenate([each(item, lambda tensor: tensor[None]) for item in items])
        except RuntimeError as error:
            raise UserError(f"data.source must give inputs of one shape: {error}") from None

    labels = _labels([np.asarray(separate(data[i])[1]) for i in range(len(data))], settings)
    return ArraySamples(fetch, labels)


def _separator(first: Any, settings: Settings) -> Callable[[Any], tuple[Inputs, Any]]:
    """How to take an item apart: it is an (input, target) pair, or a dict that holds both."""
    if isinstance(first, Mapping):
        wanted = [settings.data_target] if settings.data_target else _TARGET_KEYS
        target = next((key for key in wanted if key in first), None)
        if target is None:
            raise UserError(f"data.target must name one of the items' keys: {list(first)}")
        left_out = {target, *(key.strip() for key in settings.data_drop.split(","))}
        keys = [k for k, v in first.items() if k not in left_out and not isinstance(v, str)]
        if not keys:
            raise UserError(f"the items of data.source have no numeric input: {list(first)}")
        return lambda item: ({key: _tensor(item[key]) for key in keys}, item[target])
    if not isinstance(first, tuple | list) or len(first) != 2:
        raise UserError("each item of data.source must be (input, target), or a dict")
    if isinstance(first[0], Mapping):
        return lambda item: ({key: _tensor(value) for key, value in item[0].items()}, item[1])
    return lambda item: (_tensor(item[0]), item[1])


def _tensor(values: Any) -> Tensor:
    try:
        return (
            values.detach().cpu() if isinstance(values, Tensor) else torch.tensor(np.array(values))
        )
    except (TypeError, ValueError) as error:
        raise UserError(
            f"data.source gave an input that is not numbers: {error}. A table with text goes in as"
            " one DataFrame, with data.target naming its target"
        ) from None


def _labels(values: Any, settings: Settings) -> NDArray[Any]:
    labels = np.asarray(values)
    if not len(labels) or labels.size != len(labels):
        raise UserError(f"data.source must give one target a row, not the shape {labels.shape}")
    labels = labels.reshape(-1)
    if labels.dtype.kind == "f" and not np.isfinite(labels).all():
        raise UserError(f"the target of row {np.argmin(np.isfinite(labels))} is not finite")
    if labels.dtype.kind not in "iubf":
        if settings.data_task == "regression":
            raise UserError("data.task is regression, but the targets are not numbers")
        return labels.astype(str)
    whole = bool((labels == labels.astype(np.float64).round()).all())
    if settings.data_task == "classification" and not whole:
        raise UserError("data.task is classification, but the targets are not whole numbers")
    floats = labels.dtype.kind == "f" and not np.isin(labels, (0, 1)).all()
    task = settings.data_task or ("regression" if floats else "classification")
    return labels.astype(np.float64 if task == "regression" else np.int64)
