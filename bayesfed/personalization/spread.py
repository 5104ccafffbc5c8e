"""How much each group of weights varies between sites, from sums that add over the sites.

A site fits once under trial variances T₀ and reports a vector and a matrix, with one row a
group. The variances t solve Σ information·t = Σ spread.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from bayesfed.posterior.gaussian import Gaussian, invert

_SWEEPS = 200


def widened(gaussian: Gaussian, sizes: Sequence[int], variances: Sequence[float]) -> Gaussian:
    """The distribution of these weights plus an offset with one variance a group."""
    extra = gaussian.mean.new_tensor(variances).repeat_interleave(torch.tensor(sizes))
    return Gaussian(gaussian.mean, gaussian.variance + (extra.diag() if gaussian.full else extra))


def site_sums(
    factor: Gaussian, fitted: Gaussian, sizes: Sequence[int], trial: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """`spread` and `information` of a site whose rows took it from `factor` to `fitted`.

    With full covariances this is Rao's MINQUE, one Fisher-scoring step on the marginal likelihood
    from T₀, which is unbiased for a linear regression. A diagonal cannot tell an offset from
    sampling noise, so there t is the plain mean square of the move, and `information` a vector.
    """
    move = (fitted.mean - factor.mean).double()
    if not factor.full:
        squares = [part.square().sum() for part in move.split(list(sizes))]
        return torch.stack(squares), move.new_tensor(sizes)
    precision = invert(factor.variance)
    # The inverse covariance of the site's own estimate about the factor's mean.
    weight = precision - precision @ fitted.variance @ precision
    groups = torch.block_diag(*(move.new_ones(1, size) for size in sizes))
    information = groups @ weight.square() @ groups.T
    score = groups @ ((precision @ move).square() - weight.diagonal())
    return score + information @ move.new_tensor(trial), information


def offset_variances(spread: Tensor, information: Tensor) -> Tensor:
    """The variances, none negative, that best satisfy information·t = spread."""
    if information.ndim == 1:
        return (spread / information).where(information > 0, 0).clamp(min=0)
    variances = torch.zeros_like(spread)
    for _ in range(_SWEEPS):
        for group, row in enumerate(information):
            if row[group] > 0:
                step = (spread[group] - row @ variances) / row[group]
                variances[group] = (variances[group] + step).clamp(min=0)
    return variances
