import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from torch.testing import assert_close

from bayesfed.errors import UserError
from bayesfed.posterior.barycentre import barycentre
from bayesfed.posterior.divergence import kl, wasserstein2
from bayesfed.posterior.gaussian import Gaussian

DIVERGENCES = {
    "rkl": kl,
    "w2": lambda a, b: wasserstein2(a, b) ** 2,
    "eaa": lambda a, b: float(
        (a.mean - b.mean).norm() ** 2 + (a.variance - b.variance).norm() ** 2
    ),
}
UNIT = Gaussian(torch.zeros(2), torch.ones(2))


@pytest.mark.parametrize(
    ("kind", "family"),
    [*((kind, "diagonal") for kind in DIVERGENCES), ("rkl", "full"), ("eaa", "full")],
    indirect=["family"],
)
def test_equals_a_numerical_minimiser(kind, family):
    members = [(weight, family.draw(seed)) for seed, weight in enumerate([3.0, 0.5, 1.5])]

    def total(vector):
        q = family.unpack(vector)
        return sum(weight * DIVERGENCES[kind](q, member) for weight, member in members)

    expected = family.unpack(minimize(total, np.zeros(family.size)).x)
    assert_close(vars(barycentre(kind, iter(members))), vars(expected), atol=1e-4, rtol=0)


def test_streams_large_members_through_one_buffer_without_writing_to_it():
    generator = torch.Generator().manual_seed(0)
    means = torch.randn(3, 300_001, generator=generator)
    variances = torch.rand(3, 300_001, generator=generator) + 0.1
    weights = torch.tensor([[1.0], [0.0], [3.0]])
    buffer = Gaussian(torch.empty(300_001), torch.empty(300_001))

    def members():
        for weight, mean, variance in zip(weights, means, variances, strict=True):
            buffer.mean.copy_(mean)
            buffer.variance.copy_(variance)
            yield float(weight), buffer
            assert torch.equal(buffer.mean, mean) and torch.equal(buffer.variance, variance)

    result, precisions = barycentre("rkl", members()), weights / 4 / variances
    assert_close(result.variance, 1 / precisions.sum(0))
    assert_close(result.mean, (precisions * means).sum(0) / precisions.sum(0))


@pytest.mark.parametrize("kind", ["w2", "eaa"])
def test_points_average_to_a_point(kind):
    result = barycentre(kind, [(w, Gaussian.point(torch.full((2,), w))) for w in (1.0, 3.0)])
    assert result.is_point
    assert result.mean.tolist() == [2.5, 2.5]


@pytest.mark.parametrize(
    ("kind", "members", "cause"),
    [
        ("mean", [(1, UNIT)], "Unknown"),
        ("eaa", [], "at least one"),
        ("eaa", [(0, UNIT)], "at least one"),
        ("eaa", [(-1, UNIT)], "weights"),
        ("eaa", [(math.nan, UNIT)], "weights"),
        ("eaa", [(1, UNIT), (1, Gaussian.point(torch.zeros(1)))], "shape"),
        ("rkl", [(1, Gaussian.point(UNIT.mean))], "positive variances"),
        ("w2", [(1, Gaussian(UNIT.mean, torch.eye(2)))], "diagonal"),
    ],
)
def test_bad_input(kind, members, cause):
    with pytest.raises(UserError, match=cause):
        barycentre(kind, members)
