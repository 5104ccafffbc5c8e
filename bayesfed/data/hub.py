"""`data.source=hf:NAME`: a Hugging Face data set of images or numbers, through flwr-datasets."""

from __future__ import annotations

from typing import Any

import numpy as np

from bayesfed.data.public import Labelled
from bayesfed.errors import UserError
from bayesfed.settings import Settings

_TARGETS = ("label", "fine_label", "labels", "character", "target")


def load(settings: Settings) -> tuple[Labelled, Labelled | None]:
    """The `train` split, and `test` if there is one. NAME is a hub name or a folder.

    `hf:NAME@SUBSET` picks one of a data set's configurations.
    """
    try:
        from flwr_datasets import FederatedDataset
    except ImportError:
        raise UserError("data.source=hf:NAME needs bayesfed's `hf` extra, flwr-datasets") from None
    name, _, subset = settings.data_source.removeprefix("hf:").partition("@")
    # The rows are shared out by `data.split`, like those of any other source.
    hub = FederatedDataset(
        dataset=name, subset=subset or None, partitioners={"train": 1}, shuffle=False
    )
    try:
        train = hub.load_split("train")
    except Exception as error:
        raise UserError(f"cannot load {settings.data_source}: {error}") from error
    try:
        test = _labelled(hub.load_split("test"), settings)
    except UserError:
        raise
    except ValueError:  # It has no such split.
        test = None
    return _labelled(train, settings), test


def _labelled(split: Any, settings: Settings) -> Labelled:
    kinds = {name: type(feature).__name__ for name, feature in split.features.items()}
    wanted = [settings.data_target] if settings.data_target else _TARGETS
    target = next((name for name in wanted if name in kinds), None)
    if target is None:
        raise UserError(f"data.target must name one of the data set's columns: {list(kinds)}")
    left_out = {target, *map(str.strip, settings.data_drop.split(","))}
    columns = [name for name in kinds if name not in left_out and kinds[name] != "ClassLabel"]
    pictures = [name for name in columns if kinds[name] == "Image"]
    try:
        if pictures:
            inputs = np.stack([np.atleast_3d(picture) for picture in split[pictures[0]]])
            inputs = np.ascontiguousarray(inputs.transpose(0, 3, 1, 2))
        else:
            numbers = [np.array(list(split[name]), np.float32) for name in columns]
            inputs = np.column_stack([values.reshape(len(split), -1) for values in numbers])
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{settings.data_source} must hold images of one size, or numbers ({error}); leave"
            " columns out with data.drop, or prepare it in a factory"
        ) from None
    return inputs, np.array(list(split[target]))
