"""FusedIVON against ivon-opt and closed forms, on every set of kernels that runs here."""

import math
from contextlib import contextmanager
from unittest import mock

import ivon
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from bayesfed.optim import FusedIVON, LocalProblem
from bayesfed.optim.reference import pose, read_posterior
from tests.optim.toys import draw, flat, groups, loss_of, needs_gpu, network, problem_for

pytestmark = pytest.mark.filterwarnings("error:FusedIVON is using slower")


@contextmanager
def noise_of(optimizer, weights):
    """Make ivon-opt's next draw land on `weights`."""
    mean, precision = read_posterior(optimizer)
    parts = ((weights - mean) * precision.sqrt()).split(
        [g["numel"] for g in optimizer.param_groups]
    )
    with mock.patch("torch.randn", side_effect=parts):
        manager = optimizer.sampled_params(train=True)
        manager.__enter__()
    yield
    manager.__exit__(None, None, None)


def step_both(ours, model, theirs, twin, draws=1):
    for _ in range(draws):
        with noise_of(theirs, draw(ours, model)):
            theirs.zero_grad()
            loss_of(twin).backward()
    ours.step()
    theirs.step()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mc_samples": 3},
        {"hess_approx": "gradsq", "beta2": 0.9999},
        {"hess_approx": "gradsq", "beta2": 0.9999, "mc_samples": 2},
        {"debias": False, "rescale_lr": False, "clip_radius": 0.01},
    ],
    ids=str,
)
def test_equals_ivon_on_the_same_noise(device, options):
    model, twin = network(device), network(device)
    options = {"lr": 0.01, "ess": 1000, "hess_init": 0.5, "beta2": 0.999, **options}
    ours, theirs = FusedIVON(groups(model), **options), ivon.IVON(groups(twin), **options)
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(o, 40) for o in (ours, theirs)]
    for step in range(30):
        step_both(ours, model, theirs, twin, options.get("mc_samples", 1))
        for schedule in schedules:
            schedule.step()
        if step == 10:
            for optimizer in (ours, theirs):
                optimizer.param_groups[0].update(ess=2000, weight_decay=0.01)
    assert_close(ours.posterior(), read_posterior(theirs), rtol=1e-9, atol=1e-11)
    assert torch.equal(ours.posterior()[0], flat(model))
    assert ours.current_step == 30


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 2e-4)])
@pytest.mark.parametrize("fisher_scale", [0.0, 0.3])
def test_equals_ivon_with_a_factor(device, dtype, tolerance, fisher_scale):
    model, twin = network(device, dtype), network(device, dtype)
    problem = problem_for(model, fisher_scale=fisher_scale)
    ours, theirs = FusedIVON(groups(model), lr=1, ess=1), ivon.IVON(groups(twin), lr=1, ess=1)
    ours.restart(problem)
    posed = pose(theirs, problem)
    for _ in range(30):
        step_both(ours, model, theirs, twin)
    assert_close(ours.posterior(), read_posterior(theirs), rtol=tolerance, atol=tolerance)
    assert ours.diagnostics() == pytest.approx(posed.diagnostics(), abs=tolerance)
    assert min(ours.diagnostics().values()) > 0.01
    assert ours.posterior()[1].min() == problem.floor


def test_finds_the_posterior_of_a_quadratic(device, solver):
    size, ess, curvature, target, eta, factor = 4000, 10, 3.0, 2.0, -16.0, -10.0
    weights = nn.Parameter(torch.zeros(size, device=device))
    optimizer, ones = solver([weights]), torch.ones(size)
    optimizer.restart(
        LocalProblem(ones, 30 * ones, eta * ones, factor * ones, ess, 0.05, 0.994, 0, 1, 0)
    )
    for _ in range(900):
        with optimizer.sampled_params(train=True):
            weights.grad = curvature * (weights.detach() - target)
        optimizer.step()
    mean, precision = optimizer.posterior()
    exact = ess * curvature + factor
    assert precision.mean().item() == pytest.approx(exact, rel=0.04)
    assert mean.mean().item() == pytest.approx((ess * curvature * target + eta) / exact, rel=0.01)


def test_finds_the_mean_field_posterior_of_a_correlated_regression():
    generator = torch.Generator().manual_seed(0)
    x, noise = torch.randn(50, 4, generator=generator), torch.randn(50, generator=generator)
    x = (x + 0.7 * x[:, :1]) * torch.tensor([0.5, 1, 2, 3])
    y, ones = x.sum(1) + noise, torch.ones(4)
    weights = nn.Parameter(torch.zeros(4))
    optimizer = FusedIVON([weights], lr=1, ess=1)
    optimizer.restart(LocalProblem(0 * ones, 300 * ones, ones, 2 * ones, 50, 0.01, 0.999, 0, 0, 0))
    for _ in range(10_000):
        with optimizer.sampled_params(train=True):
            weights.grad = x.T @ (x @ weights.detach() - y) / 50
        optimizer.step()
    mean, precision = optimizer.posterior()
    exact = x.T @ x + 2 * torch.eye(4)
    assert_close(precision, exact.diag(), rtol=0.15, atol=0)
    error = mean - torch.linalg.solve(exact, x.T @ y + ones)
    assert (error * exact.diag().sqrt()).abs().max() < 0.4  # In standard deviations.


def test_dead_momentum_reaches_zero_and_nan_is_not_hidden(device):
    weights = nn.Parameter(torch.zeros(20, device=device))
    optimizer = FusedIVON([weights], lr=0.1, ess=10, beta1=0.6, clip_radius=0.1)

    def step(gradient):
        with optimizer.sampled_params(train=True):
            weights.grad = torch.full_like(weights, gradient)
        optimizer.step()

    for gradient in [1.0] + [0.0] * 150:  # 0.6¹⁵⁰ is 5e-34, still a normal float32.
        step(gradient)
    assert not optimizer.state_dict()["fused_ivon"]["blocks"][0]["momentum"].any()
    step(math.nan)
    assert weights.isnan().all()


def test_a_step_allocates_no_buffer(device):
    weights = nn.Parameter(torch.zeros(100_000, device=device))
    weights.grad = torch.ones_like(weights)
    optimizer = FusedIVON([weights], lr=0.1, ess=10, clip_radius=0.1)

    def largest_allocation(action):
        with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
            action()
        return max(max(e.cpu_memory_usage, e.device_memory_usage) for e in profile.events())

    def step():
        with optimizer.sampled_params(train=True):
            pass
        optimizer.step()

    assert largest_allocation(step) < 10_000
    assert largest_allocation(optimizer.posterior) >= 400_000


@needs_gpu
@pytest.mark.parametrize("device", ["cuda", "cuda-torch"], indirect=True)
def test_cuda_steps_never_wait_and_replay_from_a_graph(device, request):
    model, x = network("cuda", torch.float32), torch.randn(16, 6, device="cuda")
    optimizer = FusedIVON(model.parameters(), lr=1, ess=1)

    def step():
        with optimizer.sampled_params(train=True):
            optimizer.zero_grad()
            model(x).square().mean().backward()
        optimizer.step()

    def solve(run, problem):
        optimizer.restart(problem)
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(10):
                run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return optimizer.posterior(), optimizer.diagnostics()

    problems = [problem_for(model), problem_for(model, seed=9, lr=0.01, fisher_scale=0.1)]
    expected = [solve(step, problem) for problem in problems]
    graph = torch.cuda.CUDAGraph()
    if request.node.callspec.params["device"] == "cuda-torch":
        with pytest.raises(RuntimeError, match="needs Triton"), torch.cuda.graph(graph):
            step()
        return
    with torch.cuda.graph(graph):
        step()
    assert_close([solve(graph.replay, problem) for problem in problems], expected)
