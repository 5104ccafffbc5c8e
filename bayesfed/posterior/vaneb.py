"""Variance-aware nonparametric empirical Bayes (Chang, Auddy and Paul, arXiv 2608.09074).

Site k reports x_k ~ N(θ_k, V_k(θ_k)), and the θ_k share an unknown prior Σ π_j·δ(a_j). The prior
is fitted by a pseudo-EM, which holds P = V⁻¹ still while it moves the atoms:

    r_kj ∝ π_j·N(x_k; a_j, V_k(a_j));    π_j = mean_k r_kj
    a_j = Σ_k r_kj·P_kj·x_k / Σ_k r_kj·P_kj

These equations are our reading of a summary of the paper; blocks and the choice of first atoms
are ours. Inside, arrays are [block, site or atom, coordinate within the block].
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from bayesfed.errors import UserError

# Roughly the most numbers in one temporary, beyond those the size of the input.
_BUDGET = 1 << 20
# In blocks this wide, estimates are seldom close enough to start from one atom.
_WIDE = 8

_Move = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Shrinkage:
    """Each site's posterior, and the prior that was fitted.

    `variance` takes that prior as known. It is therefore too small when sites are few, and 0 for
    a site that has an atom to itself.
    """

    mean: Tensor  # [sites, coordinates]
    variance: Tensor  # [sites, coordinates]
    atoms: Tensor  # [atoms, coordinates]
    weights: Tensor  # [atoms, blocks]; 0 where a block has fewer atoms than the others


def vaneb(
    estimates: Tensor,
    variance: Tensor | Callable[[Tensor], Tensor],
    *,
    block: int | None = None,
    iterations: int = 200,
    tolerance: float = 1e-4,
) -> Shrinkage:
    """Shrink `estimates` [K, D] towards a prior learned from all of them. Results are float64.

    Args:
        variance: Each estimate's sampling variance [K, D], or a function from true values
            [..., K, D] to their variances, such as `lambda rate: rate / exposure`. It must be
            positive all over the estimates' range.
        block: How many consecutive coordinates share a prior; None for all. In many dimensions
            every site keeps an atom of its own and nothing shrinks, so use 1 for a layer.
        iterations: The most EM steps.
        tolerance: A block stops when a step changes its log likelihood by less than this a site.
    """
    estimates = torch.as_tensor(estimates, dtype=torch.float64, device="cpu").detach()
    if estimates.ndim != 2 or estimates.numel() == 0:
        raise UserError(f"Estimates must be [sites, coordinates], not {tuple(estimates.shape)}.")
    if not estimates.isfinite().all():
        raise UserError("The estimates hold a value that is not finite.")
    if block is not None and block < 1:
        raise UserError(f"A block must have at least 1 coordinate, not {block}.")
    sites, size = estimates.shape
    block = min(block or size, size)

    if callable(variance):
        return _fit(_Varying(estimates, variance, block), iterations, tolerance)
    precision = _precision(variance, estimates.shape)
    # Blocks are independent, so fit a few at a time, in cache.
    step = block * max(1, _BUDGET // (64 * sites * block))
    parts = [
        _fit(_Fixed(some, weight, block), iterations, tolerance)
        for some, weight in zip(estimates.split(step, 1), precision.split(step, 1), strict=True)
    ]
    count = max(len(part.atoms) for part in parts)

    def padded(value: Tensor) -> Tensor:
        return torch.nn.functional.pad(value, (0, 0, 0, count - len(value)))

    return Shrinkage(
        torch.cat([part.mean for part in parts], 1),
        torch.cat([part.variance for part in parts], 1),
        torch.cat([padded(part.atoms) for part in parts], 1),
        torch.cat([padded(part.weights) for part in parts], 1),
    )


class _Fixed:
    """Estimates of known precision. Sums over sites and coordinates are matrix products."""

    def __init__(self, estimates: Tensor, precision: Tensor, block: int) -> None:
        self.size, self.block = estimates.shape[1], block
        self.estimates, self.precision = _fold(estimates, block), _fold(precision, block)
        # Squares are expanded about a central value, so that a large offset costs no digits.
        self.centre = self.estimates.median(1, keepdim=True).values
        self._natural = torch.cat(
            [self.precision * (self.estimates - self.centre), self.precision], dim=2
        )
        self.numbers_per_atom = self.estimates[:, :, 0].numel()

    def explain(self, atoms: Tensor) -> tuple[Tensor, _Move]:
        """Log likelihoods [block, atom, site], and the map from responsibilities to new atoms."""

        def move(responsibility: Tensor) -> Tensor:
            eta, precision = (responsibility @ self._natural).chunk(2, dim=2)
            return self.centre + eta / precision

        offset = atoms - self.centre
        return torch.cat([offset, offset.square() / -2], dim=2) @ self._natural.mT, move


class _Varying(_Fixed):
    """Estimates whose precision must be worked out afresh at every atom."""

    def __init__(self, estimates: Tensor, variance: Callable[[Tensor], Tensor], block: int) -> None:
        super().__init__(estimates, _precision(variance(estimates.clone()), estimates.shape), block)
        self._variance = variance
        self.numbers_per_atom = self.estimates.numel()

    def explain(self, atoms: Tensor) -> tuple[Tensor, _Move]:
        values = _unfold(atoms, self.size)[:, None].repeat(1, self.estimates.shape[1], 1)
        precision = _fold(_precision(self._variance(values), values.shape), self.block)
        gap = self.estimates[:, None] - atoms[:, :, None]

        def move(responsibility: Tensor) -> Tensor:
            weight = responsibility[..., None] * precision
            return atoms + (weight * gap).sum(2) / weight.sum(2)

        # The padding of a short last block has no precision, and adds nothing.
        return (precision.log().nan_to_num_(neginf=0) - precision * gap.square()).sum(3) / 2, move


def _fit(data: _Fixed, iterations: int, tolerance: float) -> Shrinkage:
    atoms, weights = _first_atoms(data)
    used = weights > 0
    previous = torch.full((len(atoms),), math.inf, dtype=torch.float64)
    active = torch.ones(len(atoms), 1, dtype=torch.bool)
    for _ in range(iterations):
        moved, shares = torch.empty_like(atoms), torch.empty_like(weights)
        evidence, pieces = _expect(data, atoms, weights)
        active &= ((evidence - previous).abs() > tolerance)[:, None]
        if not active.any():
            break
        for part, responsibility, move in pieces:
            moved[:, part], shares[:, part] = move(responsibility), responsibility.mean(2)
        atoms = torch.where((active & used)[..., None] & moved.isfinite(), moved, atoms)
        weights, previous = torch.where(active & used, shares, weights), evidence

    first, second = torch.zeros_like(data.estimates), torch.zeros_like(data.estimates)
    for part, responsibility, _ in _expect(data, atoms, weights)[1]:
        offset = atoms[:, part] - data.centre
        first.baddbmm_(responsibility.mT, offset)
        second.baddbmm_(responsibility.mT, offset.square())
    return Shrinkage(
        _unfold(data.centre + first, data.size),
        _unfold((second - first.square()).clamp_min(0), data.size),
        _unfold(atoms, data.size),
        weights.T,
    )


def _expect(
    data: _Fixed, atoms: Tensor, weights: Tensor
) -> tuple[Tensor, Iterator[tuple[slice, Tensor, _Move]]]:
    """Each block's mean log likelihood, and the responsibilities of a few atoms at a time."""
    step = max(1, _BUDGET // data.numbers_per_atom)
    parts = [slice(start, start + step) for start in range(0, atoms.shape[1], step)]

    def joint(part: slice) -> tuple[Tensor, _Move]:
        likelihood, move = data.explain(atoms[:, part])
        return likelihood.add_(weights[:, part, None].log()), move

    if len(parts) == 1:
        logs, move = joint(parts[0])
        top = logs.amax(1, keepdim=True)
        total = _exp_(logs.sub_(top)).sum(1, keepdim=True)
        return (top + total.log()).mean((1, 2)), iter([(parts[0], logs.div_(total), move)])

    # Too many to hold: one pass to normalise, and another to hand them out.
    marginal = atoms.new_tensor(-math.inf)
    for part in parts:
        logs = joint(part)[0]
        top = logs.amax(1, keepdim=True).nan_to_num_()
        marginal = marginal.logaddexp(top + _exp_(logs.sub_(top)).sum(1, keepdim=True).log())

    def pieces() -> Iterator[tuple[slice, Tensor, _Move]]:
        for part in parts:
            logs, move = joint(part)
            yield part, _exp_(logs.sub_(marginal)), move

    return marginal.mean((1, 2)), pieces()


def _first_atoms(data: _Fixed) -> tuple[Tensor, Tensor]:
    """Estimates chosen, farthest first, until every site has one within its own deviation.

    A fixed number of atoms would round off sites that differ by much more than their noise.
    """
    estimates = data.estimates
    blocks, sites, _ = estimates.shape
    if data.block >= _WIDE:
        return estimates.clone(), estimates.new_full((blocks, sites), 1 / sites)

    def distances(atom: Tensor) -> Tensor:
        return (data.precision * (estimates - atom).square()).sum(2)

    atoms = [estimates[torch.arange(blocks), distances(data.centre).argmin(1), None]]
    nearest, owner = distances(atoms[0]), torch.zeros(blocks, sites, dtype=torch.long)
    while True:
        gap, farthest = nearest.max(1, keepdim=True)
        if not (gap > 1).any():
            break
        atoms.append(estimates.take_along_dim(farthest[..., None], dim=1))
        distance = distances(atoms[-1])
        closer = (distance < nearest) & (gap > 1)
        nearest = torch.where(closer, distance, nearest)
        owner.masked_fill_(closer, len(atoms) - 1)
    counts = nearest.new_zeros(blocks, len(atoms)).scatter_add_(1, owner, torch.ones_like(nearest))
    return torch.cat(atoms, dim=1), counts / sites


def _precision(variance: Tensor, shape: torch.Size) -> Tensor:
    variance = torch.as_tensor(variance, dtype=torch.float64, device="cpu").detach()
    try:
        precision = variance.reciprocal().expand(shape)
    except RuntimeError:
        raise UserError(
            f"Variances of shape {tuple(variance.shape)} do not fit values of shape {tuple(shape)}."
        ) from None
    low, high = torch.aminmax(precision)
    if not 0 < low <= high < math.inf:
        raise UserError(
            "Every variance must be positive and finite. Give a variance function a floor where "
            "it reaches 0, as at a count of 0."
        )
    return precision


def _exp_(logs: Tensor) -> Tensor:
    """exp in place, kept above the denormal numbers, which are slow."""
    return logs.clamp_min_(-300).exp_()


def _fold(value: Tensor, block: int) -> Tensor:
    """[..., D] to [blocks, ..., block], with a short last block padded by zeros."""
    value = torch.nn.functional.pad(value, (0, -value.shape[-1] % block))
    return torch.unflatten(value, -1, (-1, block)).movedim(-2, 0).contiguous()


def _unfold(value: Tensor, size: int) -> Tensor:
    return value.movedim(0, -2).flatten(-2)[..., :size]
