"""The search behind variational Newton, whose objective never rises from one step to the next.

A Newton step of rate r on q = (m, S), under the factor (η_p, S_p), is

    S ← (1−r)·S + r·(S_p + ess·E_q[Hessian]);    m ← m − r·S⁻¹·(ess·E_q[gradient] + S_p·m − η_p).

That needs few steps where the loss is nearly quadratic across q, and hundreds on separable data,
where the mean and the spread must grow together. So once it slows, L-BFGS takes over, with the
Newton step as its preconditioner and with the same fixed point. It works on the mean and the
covariance's Cholesky factor, in which the objective is convex if the factor is proper.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from bayesfed.optim.newton_layer import Layer, mirror
from bayesfed.optim.newton_likelihoods import Rule
from bayesfed.posterior.gaussian import Gaussian, Natural, is_positive

# Under an improper factor only a point this near to stationary shows that a minimum exists,
# and the search may take this many steps to reach one.
_SETTLED = 1e-2
_PATIENCE = 100
_MEMORY = 8
_SMALLEST_RATE = 1e-12
_STRIP = 96


@dataclass(frozen=True, eq=False)
class Point:
    """A Gaussian q, with the objective and its gradient there."""

    mean: Tensor
    root: Tensor  # the covariance's lower Cholesky factor L
    loss: float  # the expected loss of an average row
    value: float
    rounding: float  # the error to be expected in `value`
    by_mean: Tensor
    by_root: Tensor


class Objective:
    """weight·Σ E_q[loss] + KL(q ‖ factor), up to a constant."""

    def __init__(
        self,
        layer: Layer,
        targets: Tensor,
        rule: Rule,
        weight: float,
        factor: Natural,
    ) -> None:
        self.layer, self.factor = layer, factor
        self._targets, self._rule, self._weight = targets, rule, weight

    def at(self, mean: Tensor, root: Tensor) -> Point | None:
        """Evaluate in one pass over the rows; None if q is improper or the value overflows."""
        if not (root.diagonal() > 0).all():
            return None
        layer, factor, covariance = self.layer, self.factor, _square(root)
        loss, gradient, curvature = 0.0, torch.zeros_like(mean), root.new_zeros(root.shape)
        for rows, inputs in layer.chunks(self._rule.points):
            expected = self._rule(*layer.moments(inputs, mean, covariance), self._targets[rows])
            loss += float(expected.loss.sum())
            gradient += (expected.gradient.T @ inputs).flatten()
            layer.add_curvature(curvature, inputs, expected.curvature)
        pull = factor.precision @ mean
        terms = [
            self._weight * loss,
            float(mean @ pull + factor.precision.flatten() @ covariance.flatten()) / 2,
            -float(mean @ factor.eta),
            -float(root.diagonal().log().sum()),
        ]
        if not math.isfinite(sum(terms)):
            return None
        by_root = _lower(mirror(curvature).mul_(self._weight).add_(factor.precision), root)
        by_root.diagonal().sub_(root.diagonal().reciprocal())
        return Point(
            mean,
            root,
            loss=loss / max(layer.rows, 1),
            value=sum(terms),
            rounding=1e-13 * sum(map(abs, terms)),
            by_mean=self._weight * gradient + pull - factor.eta,
            by_root=by_root,
        )

    def cold_start(self) -> Point | None:
        """Zero weights under Böhning's bound on the curvature, which suits any scale of feature."""
        outputs = self.layer.outputs
        bound = (torch.eye(outputs, dtype=torch.float64) - 1 / max(outputs, 2)) / 2
        precision = self.factor.precision + self._weight * torch.kron(bound, self.layer.gram())
        root = _narrowed(torch.eye(len(precision), dtype=torch.float64), precision)
        return None if root is None else self.at(torch.zeros_like(self.factor.eta), root)


def minimise(objective: Objective, start: Gaussian, iterations: int, tolerance: float) -> Gaussian:
    """Descend from `start`, or from a cold start if `start` predicts worse than a guess."""
    proper = is_positive(objective.factor.precision)
    root, failed = torch.linalg.cholesky_ex(start.variance)
    warm = None if failed else objective.at(start.mean, root.contiguous())
    starts = [warm]
    if warm is None or warm.loss > math.log(max(objective.layer.outputs, 2)):
        starts.append(objective.cold_start())
    for point in sorted(filter(None, starts), key=lambda point: point.value):
        point = _descend(objective, point, iterations, tolerance)
        if not proper:
            point = _descend(objective, point, _PATIENCE, _SETTLED)
        if proper or _length(*_whitened(point.root, point.by_mean, point.by_root)) <= _SETTLED:
            return Gaussian(point.mean, _square(point.root))
    raise FloatingPointError(
        "The local problem has no proper solution: the data's curvature does not make up for "
        "the precision that the factor lacks."
    )


def _descend(objective: Objective, point: Point, iterations: int, tolerance: float) -> Point:
    previous = math.inf
    for done in range(iterations):
        pull, excess = _whitened(point.root, point.by_mean, point.by_root)
        distance = _length(pull, excess)
        if distance <= tolerance:
            break
        slow = done >= 2 and distance > previous / 4
        following = None if slow else _newton_step(objective, point, mirror(excess.T))
        if following is None:
            return _quasi_newton(objective, point, iterations - done, tolerance)
        point, previous = following, distance
    return point


def _newton_step(objective: Objective, point: Point, excess: Tensor) -> Point | None:
    """One step, shrunk until it helps. `excess` is Lᵀ·(S_p + ess·E_q[Hessian] − S)·L."""
    rate = 1.0
    while rate > _SMALLEST_RATE:
        relative = rate * excess
        relative.diagonal().add_(1)
        root = _narrowed(point.root, relative)
        if root is not None:
            trial = objective.at(point.mean - rate * (root @ (root.T @ point.by_mean)), root)
            if trial is not None and trial.value <= point.value + point.rounding:
                return trial
        rate /= 3
    return None


def _quasi_newton(objective: Objective, point: Point, iterations: int, tolerance: float) -> Point:
    size = len(point.mean)
    rows, columns = torch.tril_indices(size, size)
    triangle = rows * size + columns

    def pack(mean: Tensor, root: Tensor) -> Tensor:
        return torch.cat([mean, root.flatten().index_select(0, triangle)])

    def unpack(vector: Tensor) -> tuple[Tensor, Tensor]:
        root = vector.new_zeros(size * size).index_copy_(0, triangle, vector[size:])
        return vector[:size], root.view(size, size)

    position, gradient = pack(point.mean, point.root), pack(point.by_mean, point.by_root)
    history: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=_MEMORY)
    scale = 1.0
    for _ in range(iterations):
        direction, shares = gradient.clone(), []
        for move, change, product in reversed(history):
            shares.append(float(move @ direction) / product)
            direction.sub_(change, alpha=shares[-1])
        pull, excess = _whitened(point.root, *unpack(direction))
        excess.diagonal().div_(2)
        direction = pack(point.root @ pull, _lower(point.root, excess)).mul_(scale)
        for move, change, product in history:
            direction.add_(move, alpha=shares.pop() - float(change @ direction) / product)
        slope = float(direction @ gradient)
        if not slope > tolerance**2:
            break

        rate = 1.0
        while True:
            move = -rate * direction
            trial = objective.at(*unpack(position + move))
            rise = math.inf if trial is None else trial.value - point.value
            if trial is not None and rise <= point.rounding - 1e-4 * rate * slope:
                break
            # Go to the bottom of the parabola through the two values, within reason.
            rate *= min(0.5, max(0.1, rate * slope / (2 * (rise + rate * slope))))
            if rate < _SMALLEST_RATE or rate * slope < point.rounding:
                return point
        following = pack(trial.by_mean, trial.by_root)
        change = following - gradient
        product = float(move @ change)
        if product > 0:
            history.append((move, change, product))
            length = _length(*_whitened(trial.root, *unpack(change)))
            scale = product / length / length
        else:
            # An indefinite factor bends the objective down here, which the history cannot model.
            history.clear()
            scale = 1.0
        point, position, gradient = trial, position + move, following
    return point


def _whitened(root: Tensor, by_mean: Tensor, by_root: Tensor) -> tuple[Tensor, Tensor]:
    """A gradient in the coordinates in which q is standard normal."""
    return root.T @ by_mean, _lower(root.T, by_root)


def _length(pull: Tensor, excess: Tensor) -> float:
    """A whitened gradient's length in the Fisher metric: the Newton decrement."""
    flat = excess.flatten()
    return math.sqrt(pull @ pull + flat @ flat - excess.diagonal().square().sum() / 2)


def _narrowed(root: Tensor, precision: Tensor) -> Tensor | None:
    """The Cholesky factor of root·precision⁻¹·rootᵀ, if `precision` is positive definite."""
    backwards, failed = torch.linalg.cholesky_ex(precision.flip(0, 1))
    if failed:
        return None
    result: Tensor = torch.linalg.solve_triangular(
        backwards.flip(0, 1).T, root, upper=False, left=False
    )
    return result.contiguous()


def _lower(left: Tensor, right: Tensor) -> Tensor:
    """The lower triangle of left·right for a lower triangular `right`, skipping the zeros."""
    result = right.new_zeros(right.shape)
    for at in range(0, len(right), _STRIP):
        result[at:, at : at + _STRIP].addmm_(left[at:, at:], right[at:, at : at + _STRIP])
    return result.tril_()


def _square(root: Tensor) -> Tensor:
    """root·rootᵀ for a lower triangular `root`, skipping the zeros."""
    result = root.new_zeros(root.shape)
    for at in range(0, len(root), _STRIP):
        end = at + _STRIP
        result[at:end, at:].addmm_(root[at:end, :end], root[at:, :end].T)
    return mirror(result)
