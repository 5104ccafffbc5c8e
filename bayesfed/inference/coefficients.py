"""A linear model's coefficients, in the columns' own names and units."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bayesfed.data.schema import Schema
from bayesfed.inference.saved import Card
from bayesfed.likelihoods import Likelihood
from bayesfed.likelihoods.categorical import reference_class
from bayesfed.posterior.gaussian import Gaussian

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Coefficient:
    """The change in the target, or in the log odds of `outcome`, for one unit of a column.

    `unit` is the column's standard deviation where it was standardised, and else 1.
    """

    name: str
    outcome: str
    mean: float
    deviation: float
    unit: float
    intercept: bool = False


def coefficients(gaussian: Gaussian, card: Card, likelihood: Likelihood) -> list[Coefficient]:
    """Of the built-in linear model. Each is linear in the weights, and so Gaussian too.

    The data fix only differences between classes and between a column's categories, so these are
    given against the commonest.
    """
    schema = card.data
    names, forms, units = _terms(schema)
    width = math.prod(schema.input_shape)
    outputs = len(gaussian.mean) // (width + 1)
    factor, shift = likelihood.output_map(card.readout, outputs)
    mean, spread = gaussian.mean.double().numpy(), gaussian.variance.double().numpy()

    def positions(output: int) -> NDArray[np.int64]:
        return np.append(np.arange(width) + output * width, outputs * width + output)

    found, base = [], reference_class(schema)
    for output in range(outputs):
        if outputs > 1 and output == base:
            continue
        at, offset, mixed = positions(output), float(shift[output]), forms
        if outputs > 1:
            at, offset = np.append(at, positions(base)), offset - float(shift[base])
            mixed = np.hstack([forms, -forms])
        means = factor * (mixed @ mean[at])
        means[-1] += offset
        covaried = mixed @ spread[np.ix_(at, at)] if gaussian.full else mixed * spread[at]
        deviations = factor * np.sqrt((covaried * mixed).sum(1).clip(min=0))
        outcome = schema.classes[output if outputs > 1 else 1] if schema.classes else ""
        found += [
            Coefficient(name, outcome, float(m), float(d), unit, k == len(names) - 1)
            for k, (name, m, d, unit) in enumerate(
                zip(names, means, deviations, units, strict=True)
            )
        ]
    return found


def _terms(schema: Schema) -> tuple[list[str], Floats, list[float]]:
    """Each term's name, its linear form in one output's weights and bias, and its unit."""
    width = math.prod(schema.input_shape)
    if schema.table is None:
        names = list(schema.columns) or [f"input {k}" for k in range(width)]
        along = (-1, *[1] * (len(schema.input_shape) - 1 - schema.scale_axis))
        offset, scale = (
            np.broadcast_to(np.reshape(values, along), schema.input_shape or 1).ravel()
            for values in (schema.offset or [0.0], schema.scale or [1.0])
        )
    else:
        names = [feature.name for feature in schema.table.features]
        offset, scale = np.array([(f.offset, f.scale) for f in schema.table.features]).T
    forms = np.vstack([np.eye(width, width + 1) / scale[:, None], np.append(-offset / scale, 1.0)])
    names.append("intercept")
    kept = set(range(width + 1))
    for column, levels in schema.table.levels.items() if schema.table else ():
        assert schema.table is not None
        features = schema.table.features
        own = [k for k in schema.table.inputs.get(column, ()) if features[k].kind == "level"]
        if len(own) > 1:
            base = max(own, key=lambda k: features[k].fill)
            reference, kept = forms[base].copy(), kept - {base}
            forms[own] -= reference
            forms[-1] += reference
            against = features[base].level
        else:
            against = levels[0] if own else ""
        for k in own:
            names[k] += f" (against {against})"
    order, units = sorted(kept), [*map(float, scale), 1.0]
    return [names[k] for k in order], forms[order], [units[k] for k in order]
