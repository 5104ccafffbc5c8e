"""A site's own last layer on the shared body, which VANEB then shrinks towards the others'."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from bayesfed.models.network import Network, two_sided
from bayesfed.personalization.context import Candidate, PersonalizationContext
from bayesfed.posterior.gaussian import Gaussian
from bayesfed.posterior.weights import Weights
from bayesfed.training.trainer import DivergedError

_STEPS = 60
_LEAST_SCALE, _MOST_SCALE = 0.02, 10.0


def head_positions(network: Network) -> Tensor:
    """Where the last layer's weights, and then its bias, lie in the flat vector."""
    assert network.head is not None
    spans, start = {}, 0
    for parameter in network.parameters:
        spans[id(parameter)] = start, (start := start + parameter.numel())
    return torch.cat([torch.arange(*spans[id(p)]) for p in network.head.parameters()])


def fit_head(
    context: PersonalizationContext,
    centre: Tensor,
    precision: Tensor | float,
    rows: slice = slice(None),
) -> Gaussian:
    """The last layer's mode under N(centre, 1/precision), and its inverse diagonal Fisher."""
    network, head, shared = context.network, context.network.head, context.shared
    assert head is not None
    features, targets = (network.move(x[rows]) for x in (context.features, context.train.targets))
    centre = network.move(centre)
    held, noise = network.move(torch.as_tensor(precision)), shared.readout.noise_variance

    def outputs(flat: Tensor) -> Tensor:
        weight, bias = flat.tensor_split([head.weight.numel()])
        return functional.linear(features, weight.view_as(head.weight), bias if len(bias) else None)

    def fisher(flat: Tensor) -> Tensor:
        if context.regression:
            curvature = features.new_full((len(features), 1), 1 / noise)
        else:
            chance = two_sided(outputs(flat)).softmax(1)[:, -head.out_features :]
            curvature = chance * (1 - chance)
        both = torch.cat([(curvature.T @ features.square()).flatten(), curvature.sum(0)])
        return held + both[: len(flat)]

    unit = fisher(centre).rsqrt()
    move = torch.zeros_like(centre, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [move], max_iter=_STEPS, history_size=8, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = network.criterion(outputs(centre + unit * move), targets, noise) * len(targets)
        loss = loss + (held * (unit * move).square()).sum() / 2
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    mean = centre + unit * move.detach()
    variance = fisher(mean).reciprocal()
    if not (mean.isfinite().all() and (variance > 0).all()):
        raise DivergedError("the fit of its last layer diverged")
    return Gaussian(mean.cpu(), variance.cpu())


def own_head(context: PersonalizationContext) -> Gaussian:
    """What a site tells VANEB: its estimate, and that estimate's sampling variance.

    Where the rows are separable the inverse Fisher is many times too large, and everything would
    be shrunk away. So it is scaled to match how much fits to two halves of the rows differ.
    """
    ridge = context.tuning.prior_precision
    centre = context.shared.weights.gaussian.mean[head_positions(context.network)]
    whole = fit_head(context, centre, ridge)
    if len(context.train) < 2:
        return whole
    even, odd = (fit_head(context, centre, ridge / 2, slice(at, None, 2)).mean for at in (0, 1))
    scale = (even - odd).square().sum() / 4 / whole.variance.sum()
    return Gaussian(whole.mean, whole.variance * scale.clamp(_LEAST_SCALE, _MOST_SCALE))


def with_head(context: PersonalizationContext, name: str, head: Gaussian) -> Candidate:
    """The global posterior with this last layer, whose variance adds to the global one's."""
    shared, positions = context.shared.weights, head_positions(context.network)
    mean, variance = shared.gaussian.mean, shared.gaussian.variance
    mean = mean.index_copy(0, positions, head.mean.to(mean.dtype))
    if not context.point:
        extra = torch.zeros_like(mean).index_copy_(0, positions, head.variance.to(mean.dtype))
        variance = variance + (extra.diag() if context.exact else extra)
    weights = Weights(Gaussian(mean, variance), shared.buffers)
    return Candidate(name, weights, context.shared.readout)
