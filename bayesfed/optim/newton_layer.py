"""A linear layer's algebra: from a Gaussian over its weights to its logits, and back.

Inside, the bias is one more weight on a feature of ones, so a flat vector is a [outputs, width]
matrix and the sums over rows are plain matrix products.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from bayesfed.errors import UserError

# The most numbers in one temporary, which bounds memory at any number of rows.
_BUDGET = 1 << 19


class Layer:
    """`features` [N, F] feeding an `nn.Linear` whose weights are flat: weight, then bias."""

    def __init__(self, features: Tensor, outputs: int, bias: bool, size: int) -> None:
        if features.ndim != 2:
            raise UserError(f"Features must be [rows, features], not {tuple(features.shape)}.")
        self._features, self._bias = features.detach(), bias
        self.rows, self.outputs, self.width = len(features), outputs, features.shape[1] + bias
        if size != outputs * self.width:
            raise UserError(
                f"A linear layer from {features.shape[1]} features to {outputs} outputs has "
                f"{outputs * self.width} weights, but the Gaussian has {size}."
            )
        weights = outputs * features.shape[1]
        self._order = torch.cat(
            [
                torch.arange(weights).view(outputs, -1),
                torch.arange(weights, size).view(outputs, -1),
            ],
            dim=1,
        ).flatten()

    def inward(self, value: Tensor) -> Tensor:
        """A flat vector or matrix, from `nn.Linear`'s order to ours, in float64."""
        return _permute(value.detach().to("cpu", torch.float64), self._order)

    def outward(self, value: Tensor) -> Tensor:
        """A flat vector or matrix, from our order to `nn.Linear`'s."""
        return _permute(value, self._order.argsort())

    def chunks(self, points: int = 1) -> Iterator[tuple[slice, Tensor]]:
        """Runs of rows with their inputs, leaving room for `points` values of each logit."""
        step = max(64, _BUDGET // (self.outputs * max(self.width, self.outputs, points)))
        for start in range(0, self.rows, step):
            rows = slice(start, start + step)
            inputs = self._features[rows].to("cpu", torch.float64)
            yield rows, torch.nn.functional.pad(inputs, (0, int(self._bias)), value=1.0)

    def moments(self, inputs: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The mean [n, C] and covariance [n, C, C] of the logits."""
        outputs, width = self.outputs, self.width
        centre = inputs @ mean.view(outputs, width).T
        if variance.ndim == 1:
            return centre, (inputs.square() @ variance.view(outputs, width).T).diag_embed()
        covariance = inputs.new_empty(len(inputs), outputs, outputs)
        for c in range(outputs):
            half = inputs @ variance[c * width : (c + 1) * width, c * width :]
            row = torch.linalg.vecdot(half.view(len(inputs), -1, width), inputs[:, None])
            covariance[:, c, c:] = covariance[:, c:, c] = row
        return centre, covariance

    def add_curvature(self, total: Tensor, inputs: Tensor, curvature: Tensor) -> None:
        """Add Σ curvature_n ⊗ x_n·x_nᵀ to the upper triangle of `total`; see `mirror`."""
        width = self.width
        for c in range(self.outputs):
            scaled = curvature[:, c, c:, None] * inputs[:, None]
            total[c * width : (c + 1) * width, c * width :].addmm_(inputs.T, scaled.flatten(1))

    def gram(self) -> Tensor:
        """Σ x_n·x_nᵀ."""
        total = torch.zeros(self.width, self.width, dtype=torch.float64)
        for _, inputs in self.chunks():
            total.addmm_(inputs.T, inputs)
        return mirror(total)


def mirror(upper: Tensor) -> Tensor:
    """The symmetric matrix with this upper triangle."""
    return upper.triu().add_(upper.triu(1).T)


def _permute(value: Tensor, order: Tensor) -> Tensor:
    value = value.index_select(0, order)
    return value.index_select(1, order) if value.ndim == 2 else value
