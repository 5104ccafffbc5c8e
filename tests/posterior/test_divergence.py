import math

import numpy as np
import pytest
import torch
from scipy.linalg import sqrtm
from torch.distributions import MultivariateNormal, kl_divergence

from bayesfed.errors import UserError
from bayesfed.posterior.divergence import kl, wasserstein2
from bayesfed.posterior.gaussian import Gaussian


def matrix(gaussian):
    return gaussian.variance if gaussian.full else gaussian.variance.diag()


def pairs(family):
    a, b = family.draw(0), family.draw(1)
    flat = Gaussian(b.mean, b.marginal_variance)
    return [(a, b), (b, a), (a, flat), (flat, a), (a, a)]


def test_kl_agrees_with_torch(family):
    for pair in pairs(family):
        expected = kl_divergence(*(MultivariateNormal(g.mean, matrix(g)) for g in pair))
        assert kl(*pair) == pytest.approx(float(expected), abs=1e-11)


def test_wasserstein_agrees_with_the_trace_formula(family):
    for a, b in pairs(family):
        first, second = matrix(a).numpy(), matrix(b).numpy()
        bures = np.trace(first + second - 2 * sqrtm(sqrtm(first) @ second @ sqrtm(first)))
        expected = bures + float((a.mean - b.mean).square().sum())
        assert wasserstein2(a, b) ** 2 == pytest.approx(expected, abs=1e-10)


def test_points(family):
    a = family.draw(0)
    point = Gaussian.point(a.mean + 1)
    assert wasserstein2(a, point) ** 2 == pytest.approx(3 + float(a.marginal_variance.sum()))
    assert kl(point, a) == math.inf
    with pytest.raises(UserError, match="positive variance"):
        kl(a, point)


def test_sizes_must_agree(family):
    with pytest.raises(UserError, match="differ in size"):
        wasserstein2(family.draw(0), Gaussian.point(torch.zeros(1)))
