"""What each site says of its data at the opening, and the encoding that all then share."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, model_validator

from bayesfed.data import tables
from bayesfed.data.rows import Inputs
from bayesfed.diagnostic import Diagnostic
from bayesfed.errors import UserError
from bayesfed.likelihoods import likelihood_of
from bayesfed.settings import Settings

MAX_CLASSES = 10_000

_Number = Annotated[float, Field(ge=-1e100, le=1e100)]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Moments(_Frozen):
    """Means and variances: one a channel for images, one a feature for vectors."""

    mean: list[_Number]
    variance: list[Annotated[_Number, Field(ge=0)]]


class ArrayDescription(_Frozen):
    """Tensors or a torch Dataset. `inputs` is absent for token ids and dict batches."""

    input_shape: tuple[Annotated[int, Field(ge=1)], ...]
    inputs: Moments | None = None
    labels: dict[str, Annotated[int, Field(ge=0)]] = Field({}, max_length=MAX_CLASSES)
    target: Moments | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for moments, size in ((self.inputs, channels(self.input_shape)), (self.target, 1)):
            if moments and not len(moments.mean) == len(moments.variance) == size:
                raise ValueError("the statistics do not fit the shape")
        if bool(self.labels) == bool(self.target):
            raise ValueError("the target must be either labels or numbers")
        return self


class Description(_Frozen):
    """All that a site reveals before the first round. `rows` are those it trains on."""

    rows: int = Field(ge=1, le=2**53)
    array: ArrayDescription | None = None
    table: tables.TableDescription | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.array is None) == (self.table is None):
            raise ValueError("it must describe either arrays or a table")
        counted = self.table.rows if self.table else self.array and sum(self.array.labels.values())
        if counted and counted != self.rows:
            raise ValueError(f"it claims {self.rows:,} rows and describes {counted:,}")
        return self


class Schema(_Frozen):
    """How raw inputs and targets become a model's. It is saved with the posterior."""

    task: Literal["classification", "regression"]
    input_shape: tuple[int, ...]
    classes: list[str] = []
    class_counts: list[int] = []
    offset: list[float] = []
    scale: list[float] = []
    target_mean: float = 0.0
    target_scale: float = 1.0
    table: tables.TableSchema | None = None

    def standardised(self, raw: Inputs) -> Inputs:
        """Raw array inputs as the model takes them. Tables have an encoding of their own."""
        if not isinstance(raw, torch.Tensor):
            return raw
        values = raw.float() if raw.dtype == torch.uint8 else raw
        if not self.offset:
            return values
        shape = (-1, *[1] * (len(self.input_shape) - 1))
        dtype = torch.promote_types(values.dtype, torch.float32)
        offset, scale = (
            torch.tensor(v, dtype=dtype).view(shape) for v in (self.offset, self.scale)
        )
        return (values - offset).div_(scale)


def channels(input_shape: Sequence[int]) -> int:
    """How many separate scalings inputs of this shape get: one for a plain 2-D image."""
    return 1 if len(input_shape) in (0, 2) else input_shape[0]


def table_options(settings: Settings) -> tables.TableOptions:
    fields = tables.TableOptions.__dataclass_fields__
    values = {name: getattr(settings, f"data_{name}") for name in fields}
    values["task"] = settings.data_task or "auto"
    return tables.TableOptions(**values)


def agree(
    descriptions: Mapping[str, Description], settings: Settings, found: list[Diagnostic]
) -> Schema:
    """One schema for all sites, whatever the order in which they reported. It adds to `found`."""
    sites = dict(sorted(descriptions.items()))
    tabled = {name: site.table for name, site in sites.items() if site.table}
    arrays = {name: site.array for name, site in sites.items() if site.array}
    if tabled and arrays:
        raise UserError(f"site {min(tabled)!r} has a table, but {min(arrays)!r} has not")
    if tabled:
        table = tables.agree(tabled, table_options(settings), found)
        shared = table.model_dump(include=set(Schema.model_fields))
        schema = Schema(**shared, input_shape=(len(table.features),), table=table)
    else:
        schema = _agree_arrays(arrays, [site.rows for site in sites.values()], settings)
    if len(schema.classes) == 1:
        raise UserError(f"the sites' rows all have one class, {schema.classes}: nothing to learn")
    if not likelihood_of(settings, schema).standardize:
        return schema.model_copy(update={"target_mean": 0.0, "target_scale": 1.0})
    return schema


def _agree_arrays(
    sites: Mapping[str, ArrayDescription], rows: Sequence[int], settings: Settings
) -> Schema:
    (first_name, first), *others = sites.items()
    for name, site in others:
        if site.input_shape != first.input_shape:
            raise UserError(
                f"site {name!r} has inputs shaped {site.input_shape}, and {first_name!r} has"
                f" {first.input_shape}"
            )
        if (bool(site.target), bool(site.inputs)) != (bool(first.target), bool(first.inputs)):
            raise UserError(
                f"sites {name!r} and {first_name!r} have inputs or targets of different types;"
                " give both the same dtypes, or set data.task"
            )
    counts: Counter[str] = Counter()
    for site in sites.values():
        counts.update(site.labels)
    classes = sorted(counts)
    if classes and all(c.isdecimal() and len(c) < 5 for c in classes):
        # A label that is a small whole number is its own output's index.
        classes = [str(label) for label in range(max(map(int, classes)) + 1)]
    scaled = sites.values() if settings.data_standardize else ()
    offset, scale = _pooled([site.inputs for site in scaled if site.inputs], rows)
    target_mean, target_scale = _pooled([site.target for site in scaled if site.target], rows)
    return Schema(
        task="regression" if first.target else "classification",
        input_shape=first.input_shape,
        classes=classes,
        class_counts=[counts[label] for label in classes],
        offset=offset,
        scale=scale,
        target_mean=(target_mean or [0.0])[0],
        target_scale=(target_scale or [1.0])[0],
    )


def _pooled(parts: Sequence[Moments], rows: Sequence[int]) -> tuple[list[float], list[float]]:
    """The mean and deviation over all sites; a constant keeps the scale 1."""
    if not parts:
        return [], []
    means, variances = np.array([(p.mean, p.variance) for p in parts]).swapaxes(0, 1)
    mean = np.average(means, axis=0, weights=rows)
    variance = np.average(variances + (means - mean) ** 2, axis=0, weights=rows)
    scale = [math.sqrt(v) if v > 1e-20 * m**2 else 1.0 for m, v in zip(mean, variance, strict=True)]
    return mean.tolist(), scale
