"""The search behind variational Newton: natural-gradient steps that never raise the objective."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bayesfed.optim.newton_layer import Layer, mirror
from bayesfed.optim.newton_likelihoods import Logistic, Softmax
from bayesfed.posterior.gaussian import Gaussian, Natural, is_positive

# Under an improper factor only a point this near to stationary shows that a minimum exists,
# and the search may take this many steps to reach one.
_SETTLED = 1e-2
_PATIENCE = 100


@dataclass(frozen=True, eq=False)
class Point:
    """A Gaussian q = (m, S), with the objective and its derivatives there."""

    mean: Tensor
    precision: Tensor
    covariance: Tensor
    loss: float  # the expected loss of an average row
    value: float
    rounding: float  # the error to be expected in `value`
    gradient: Tensor  # in the mean
    excess: Tensor  # S_p + ess·E[Hessian] − S, which is twice the gradient in the covariance

    @cached_property
    def distance(self) -> float:
        """The length of a full step in q's own deviations: the Newton decrement."""
        relative = self.covariance @ self.excess
        square = self.gradient @ self.covariance @ self.gradient + (relative * relative.T).sum() / 2
        return math.sqrt(abs(square))


@dataclass(frozen=True, eq=False)
class Objective:
    """weight·Σ E_q[loss] + KL(q ‖ factor), up to a constant."""

    layer: Layer
    targets: Tensor
    rule: Logistic | Softmax
    weight: float
    factor: Natural

    def at(self, mean: Tensor, precision: Tensor) -> Point | None:
        """Evaluate in one pass over the rows; None if q is improper or the value overflows."""
        root, failed = torch.linalg.cholesky_ex(precision)
        if failed:
            return None
        layer, factor = self.layer, self.factor
        covariance = torch.cholesky_inverse(root).T
        loss, gradient, curvature = 0.0, torch.zeros_like(mean), torch.zeros_like(precision)
        for rows, inputs in layer.chunks(self.rule.points):
            expected = self.rule(*layer.moments(inputs, mean, covariance), self.targets[rows])
            loss += float(expected.loss.sum())
            gradient += (expected.gradient.T @ inputs).flatten()
            layer.add_curvature(curvature, inputs, expected.curvature)
        pull = factor.precision @ mean
        terms = [
            self.weight * loss,
            float(mean @ pull + (factor.precision * covariance).sum()) / 2,
            -float(mean @ factor.eta),
            float(root.diagonal().log().sum()),
        ]
        if not math.isfinite(sum(terms)):
            return None
        return Point(
            mean,
            precision,
            covariance,
            loss=loss / max(layer.rows, 1),
            value=sum(terms),
            rounding=1e-13 * sum(map(abs, terms)),
            gradient=self.weight * gradient + pull - factor.eta,
            excess=mirror(curvature).mul_(self.weight).add_(factor.precision).sub_(precision),
        )

    def cold_start(self) -> Point | None:
        """Zero weights under Böhning's bound on the curvature, which suits any scale of feature."""
        outputs = self.layer.outputs
        bound = (torch.eye(outputs, dtype=torch.float64) - 1 / max(outputs, 2)) / 2
        precision = self.factor.precision + self.weight * torch.kron(bound, self.layer.gram())
        return self.at(torch.zeros_like(self.factor.eta), precision)


def minimise(
    objective: Objective, mean: Tensor, precision: Tensor | None, iterations: int, tolerance: float
) -> Gaussian:
    """Descend from (mean, precision), or from a cold start where that is better or safer."""
    proper = is_positive(objective.factor.precision)
    warm = None if precision is None else objective.at(mean, precision)
    chance = math.log(max(objective.layer.outputs, 2))
    if warm is not None and warm.loss <= chance:
        starts = [warm]
    else:
        starts = [point for point in (warm, objective.cold_start()) if point is not None]
    for start in sorted(starts, key=lambda point: point.value):
        end = _descend(objective, start, iterations, tolerance)
        if not proper:
            end = _descend(objective, end, _PATIENCE, _SETTLED)
        if proper or end.distance <= _SETTLED:
            return Gaussian(end.mean, end.covariance)
    raise FloatingPointError(
        "The local problem has no proper solution: the data's curvature does not make up for "
        "the precision that the factor lacks."
    )


def _descend(objective: Objective, point: Point, iterations: int, tolerance: float) -> Point:
    rate = 1.0
    for _ in range(iterations):
        if point.distance <= tolerance:
            break
        while rate > 1e-12:
            precision = point.precision + rate * point.excess
            root, failed = torch.linalg.cholesky_ex(precision)
            if not failed:
                step = torch.cholesky_solve(point.gradient[:, None], root)[:, 0]
                trial = objective.at(point.mean - rate * step, precision)
                if trial is not None and trial.value <= point.value + point.rounding:
                    break
            rate /= 2
        else:
            break
        point, rate = trial, min(1.0, 1.5 * rate)
    return point
