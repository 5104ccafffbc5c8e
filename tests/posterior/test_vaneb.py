import math

import pytest
import torch
from torch.distributions import Normal
from torch.testing import assert_close

from bayesfed.errors import UserError
from bayesfed.posterior import vaneb as module
from bayesfed.posterior.vaneb import vaneb

CLUSTERS = torch.tensor([[2.0, 6.0], [5.0, 2.0], [10.0, 9.0]], dtype=torch.float64)


def rates(seed, sites, size):
    """Estimates of rates from three clusters, with Poisson's variance θ/n."""
    torch.manual_seed(seed)
    truth = CLUSTERS[torch.randint(3, (sites,)), :size]
    exposure = 1 + 4 * torch.rand(sites, 1).double()

    def variance(rate):
        return rate.abs().clamp_min(0.5) / exposure

    return truth, truth + variance(truth).sqrt() * torch.randn(sites, size), variance


def head(sites, size):
    torch.manual_seed(0)
    truth, variance = 0.7 * torch.randn(sites, size), 0.5 + torch.rand(sites, size)
    return truth, truth + variance.sqrt() * torch.randn(sites, size), variance


def log_joint(x, atoms, weights, variance):
    density = Normal(atoms[:, None], variance(atoms[:, None]).sqrt()).log_prob(x)
    return density.sum(2) + weights.log()


def error(estimate, truth):
    return float((estimate - truth).square().mean())


def test_tweedie_gives_the_mean_and_the_variance():
    _, x, function = rates(0, 100, 2)
    variance = function(x)
    result = vaneb(x, variance)
    x.requires_grad_()
    marginal = log_joint(x, result.atoms, result.weights, lambda _: variance).logsumexp(0)
    (score,) = torch.autograd.grad(marginal.sum(), x, create_graph=True)
    assert_close(result.mean, x + variance * score)
    (bend,) = torch.autograd.grad(score[:, 0].sum(), x)
    assert_close(result.variance[:, 0], (variance + variance**2 * bend)[:, 0])


def test_generalised_tweedie_and_the_fixed_point():
    _, x, variance = rates(0, 100, 2)
    result = vaneb(x, variance, tolerance=1e-9, iterations=2000)
    atoms = result.atoms[:, None]
    joint = log_joint(x.requires_grad_(), result.atoms, result.weights, variance)
    (score,) = torch.autograd.grad(joint.logsumexp(0).sum(), x)
    posterior = joint.softmax(0)[..., None]
    weighted = posterior / variance(atoms)
    assert_close(result.mean, (posterior * atoms).sum(0))
    assert_close((weighted * atoms).sum(0) / weighted.sum(0), x + score / weighted.sum(0))
    assert_close(posterior.mean(1), result.weights, atol=1e-3, rtol=0)
    assert_close((weighted * x).sum(1) / weighted.sum(1), result.atoms, atol=1e-2, rtol=0)


@pytest.mark.parametrize("seed", range(5))
def test_comes_within_a_fifth_of_the_oracle(seed):
    truth, x, variance = rates(seed, 500, 1)
    atoms = CLUSTERS[:, :1]
    oracle = log_joint(x, atoms, torch.ones(3, 1), variance).softmax(0).T @ atoms
    assert error(vaneb(x, variance).mean, truth) < 1.2 * error(oracle, truth) < error(x, truth)


def test_in_high_dimension_only_separate_priors_shrink():
    truth, x, variance = head(100, 500)
    assert_close(vaneb(x, variance).mean, x.double())
    assert error(vaneb(x, variance, block=1).mean, truth) < 0.45 * error(x, truth)


def test_sites_far_apart_are_not_rounded_together():
    x = 1e9 + 100 * torch.arange(200.0, dtype=torch.float64)[:, None]
    assert_close(vaneb(x, torch.ones_like(x)).mean, x, atol=1e-3, rtol=0)


@pytest.mark.parametrize("block", [1, 3, 8])
@pytest.mark.parametrize("budget", [200, 1 << 20])
def test_blocks_are_separate_fits_in_any_memory(block, budget, monkeypatch):
    _, x, variance = head(20, 16)
    pairs = zip(x.split(block, 1), variance.split(block, 1), strict=True)
    alone = [vaneb(*pair) for pair in pairs]
    monkeypatch.setattr(module, "_BUDGET", budget)
    for given in (variance, lambda _: variance):
        result = vaneb(x, given, block=block)
        assert_close(result.mean, torch.cat([part.mean for part in alone], 1))
        assert_close(result.variance, torch.cat([part.variance for part in alone], 1))
        assert_close(result.weights.sum(0), torch.ones(len(alone), dtype=torch.float64))


def test_one_site_keeps_its_estimate():
    assert vaneb(torch.tensor([[1.0, 2.0]]), torch.ones(1, 2)).mean.tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("estimates", "variance", "block", "cause"),
    [
        (torch.ones(3), torch.ones(3), 1, "sites, coordinates"),
        (torch.full((3, 2), math.nan), torch.ones(3, 2), 1, "not finite"),
        (torch.ones(3, 2), torch.ones(2, 3), 1, "do not fit"),
        (torch.ones(3, 2), -torch.ones(3, 2), 1, "positive"),
        (torch.zeros(3, 2), lambda rate: rate / 5, 1, "floor"),
        (torch.ones(3, 2), torch.ones(3, 2), 0, "block"),
    ],
)
def test_bad_input(estimates, variance, block, cause):
    with pytest.raises(UserError, match=cause):
        vaneb(estimates, variance, block=block)
