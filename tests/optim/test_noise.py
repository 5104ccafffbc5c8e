"""The counter-based generator: known answers, distribution, tails and independence."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from bayesfed.optim import FusedIVON, kernels_numba
from tests.optim.toys import needs_gpu

SIZE = 2**18 + 1


def draws(count, seed=0, size=SIZE, device="cpu", groups=1):
    params = [torch.nn.Parameter(torch.zeros(size, device=device)) for _ in range(groups)]
    optimizer = FusedIVON([{"params": p} for p in params], lr=1, ess=1, weight_decay=0, seed=seed)
    rows = []
    for _ in range(count):
        with optimizer.sampled_params():
            rows += [p.detach().cpu().double().numpy() for p in params]
    return np.array(rows)


@pytest.fixture(scope="module")
def noise():
    return draws(16)


def test_bits_are_those_of_threefry():
    # Random123's known answers for Threefry-2x32 with 13 rounds.
    for words, expected in [
        ((0, 0, 0, 0), (0x9D1C5EC6, 0x8BD50731)),
        ((0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), (0xBA3E4725, 0xF27D669E)),
    ]:
        assert kernels_numba.threefry(*map(np.uint32, words)) == expected


def test_series_match_the_library_functions():
    edges = [0, 1, 2, 2**31 - 1, 2**31, 2**32 - 1]
    for word in map(np.uint32, [*edges, *np.random.default_rng(0).integers(2**32, size=2000)]):
        exact = -2 * math.log((int(word) // 2 + 0.5) / 2**31)
        assert 0 <= kernels_numba.squared_radius(word) == pytest.approx(exact, rel=1e-6, abs=1e-6)
        angle = int(word.view(np.int32)) * math.pi / 2**32
        point = ((-1) ** int(word & 1) * math.cos(angle), math.sin(angle))
        assert kernels_numba.direction(word) == pytest.approx(point, abs=1e-6)


def test_distribution_and_tails_are_normal(noise):
    z = noise.ravel()
    assert stats.kstest(noise[0], "norm").pvalue > 1e-3
    for power, mean, variance in [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)]:
        assert abs(np.mean(z**power) - mean) < 4 * math.sqrt(variance / z.size)
    edges = np.array([-np.inf, *np.linspace(-4.5, 4.5, 37), np.inf])
    expected = z.size * np.diff(stats.norm.cdf(edges))
    assert stats.chisquare(np.histogram(z, edges)[0], expected).pvalue > 1e-3


def assert_independent(x, y):
    """Compare the joint counts in 8 x 8 equally likely cells, and the correlation, with chance."""
    edges = stats.norm.ppf(np.arange(1, 8) / 8)
    cells = np.bincount(8 * np.searchsorted(edges, x) + np.searchsorted(edges, y), minlength=64)
    assert stats.chisquare(cells).pvalue > 1e-4
    assert abs(np.mean(x * y)) < 4.5 / math.sqrt(x.size)


@pytest.mark.parametrize("lag", [1, 2, 8, kernels_numba.CHUNK, (SIZE + 1) // 2])
def test_coordinates_are_independent(noise, lag):
    first = np.flatnonzero(np.arange(SIZE - lag) // lag % 2 == 0)
    assert_independent(noise[0, first], noise[0, first + lag])


def test_steps_sites_and_groups_are_independent(noise):
    next_site = draws(2, seed=1)
    for other in (noise[1], noise[8], next_site[0], draws(1, seed=2**32)[0], draws(1, groups=2)[1]):
        assert_independent(noise[0], other)
    assert_independent(noise[1], next_site[0])
    assert_independent(noise[0, 1:], noise[1, :-1])


@pytest.mark.parametrize("size", [1, 2, 3, 1023, 1025])
def test_every_coordinate_gets_fresh_noise(size):
    z = draws(200, size=size)
    assert np.abs(z.std(axis=0) - 1).max() < 0.25


def test_torch_seed_fixes_the_default_seed():
    results = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        results.append(draws(1, seed=None, size=4).tolist())
    assert results[0] == results[1] != results[2]


@needs_gpu
@pytest.mark.parametrize("size", [1, 4096, SIZE])
def test_cuda_draws_the_noise_of_the_cpu(size):
    np.testing.assert_allclose(draws(3, size=size, device="cuda"), draws(3, size=size), atol=1e-4)
