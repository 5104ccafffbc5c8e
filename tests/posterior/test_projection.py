import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from torch.testing import assert_close

from bayesfed.errors import UserError
from bayesfed.posterior.divergence import kl, wasserstein2
from bayesfed.posterior.gaussian import Gaussian
from bayesfed.posterior.projection import project

DISTANCES = {"w2": wasserstein2, "rkl": kl}
each_metric = pytest.mark.parametrize("metric", DISTANCES)


@each_metric
def test_radius_solves_the_constrained_problem(family, metric):
    shared, local, distance = family.draw(0), family.draw(1), DISTANCES[metric]
    radius = 0.3 * distance(shared, local)
    solution = minimize(
        lambda v: distance(family.unpack(v), shared),
        np.zeros(family.size),
        method="SLSQP",
        bounds=[(-3, 3)] * family.size,
        constraints={"type": "ineq", "fun": lambda v: radius - distance(family.unpack(v), local)},
        tol=1e-11,
    )
    result = project(shared, local, metric, radius=radius)
    assert_close(vars(result), vars(family.unpack(solution.x)), atol=1e-4, rtol=0)
    assert distance(result, local) == pytest.approx(radius, rel=1e-8)


@each_metric
def test_strength_is_the_multiplier(family, metric):
    shared, local, distance = family.draw(0), family.draw(1), DISTANCES[metric]
    power = 2 if metric == "w2" else 1

    def lagrangian(vector):
        q = family.unpack(vector)
        return distance(q, shared) ** power + 3 * distance(q, local) ** power

    expected = family.unpack(minimize(lagrangian, np.zeros(family.size)).x)
    result = project(shared, local, metric, strength=3)
    assert_close(vars(result), vars(expected), atol=1e-4, rtol=0)


@each_metric
def test_the_ends_are_the_two_posteriors(family, metric):
    shared, local = family.draw(0), family.draw(1)
    for knob in ({"strength": 0}, {"strength": 1e-12}, {"radius": 1e6}, {"radius": math.inf}):
        assert_close(vars(project(shared, local, metric, **knob)), vars(shared))
    for knob in ({"strength": math.inf}, {"strength": 1e12}, {"radius": 0}):
        assert_close(vars(project(shared, local, metric, **knob)), vars(local))
    assert_close(vars(project(local, local, metric, radius=1)), vars(local))


def test_points_interpolate_under_w2(family):
    shared = family.draw(0)
    point = Gaussian.point(shared.mean + 2)
    halfway = project(shared, point, "w2", strength=1)
    assert_close(vars(halfway), {"mean": shared.mean + 1, "variance": shared.variance / 4})
    both = project(Gaussian.point(shared.mean), point, "w2", radius=math.sqrt(3))
    assert both.is_point
    assert_close(both.mean, shared.mean + 1)


@pytest.mark.parametrize(
    ("metric", "knob", "cause"),
    [
        ("w2", {}, "either"),
        ("w2", {"strength": 1, "radius": 1}, "either"),
        ("w2", {"strength": -1}, "strength"),
        ("w2", {"radius": math.nan}, "radius"),
        ("eaa", {"strength": 1}, "Unknown"),
        ("rkl", {"strength": 1}, "positive variances"),
    ],
)
def test_bad_input(metric, knob, cause):
    point = Gaussian.point(torch.zeros(2))
    with pytest.raises(UserError, match=cause):
        project(point, point, metric, **knob)
