"""FusedIVON against ivon-opt and closed forms, on every set of kernels that runs here."""

import copy
import dataclasses
import io
import math
import pickle
from contextlib import contextmanager
from unittest import mock

import ivon
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

from bayesfed.optim import FusedIVON, LocalProblem, block
from bayesfed.optim.kernels import TorchKernels
from bayesfed.optim.reference import ReferenceIVON, pose, read_posterior

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
pytestmark = pytest.mark.filterwarnings("error:FusedIVON is using slower")


@pytest.fixture(
    params=["cpu", "cpu-torch", *(pytest.param(k, marks=needs_gpu) for k in ("cuda", "cuda-torch"))]
)
def device(request, monkeypatch):
    name, _, plain = request.param.partition("-")
    if plain:
        monkeypatch.setattr(block, "choose_kernels", TorchKernels)
    return name


def network(device, dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 150), nn.Tanh(), nn.Linear(150, 1)).to(device, dtype)


def flat(model):
    return parameters_to_vector(model.parameters()).detach()


def loss_of(model):
    like = next(model.parameters())
    x = torch.randn(16, 6, generator=torch.Generator().manual_seed(1)).to(like)
    return (model(x)[:, 0] - x[:, 0] * x[:, 1]).square().mean()


def draw(optimizer, model):
    with optimizer.sampled_params(train=True):
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        return flat(model)


def train(optimizer, model, steps=5):
    for _ in range(steps):
        draw(optimizer, model)
        optimizer.step()
    return optimizer.posterior()


def problem_for(model, **changes):
    """A problem on the CPU whose factor has a mean, and negative precision in places."""
    size = sum(p.numel() for p in model.parameters() if p.requires_grad)
    u = torch.rand(4, size, dtype=torch.float64, generator=torch.Generator().manual_seed(2))
    tensors = (0.2 * u[0] - 0.1, 300 + 100 * u[1], 20 * u[2] - 10, 900 * u[3] - 300)
    settings = {"ess": 50, "lr": 0.05, "beta2": 0.97, "clip": 0.03, "floor": 250, "seed": 3}
    return LocalProblem(*tensors, **{**settings, **changes})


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


def groups(model):
    own = {"lr": 0.02, "weight_decay": 0.1, "ess": 700, "beta1": 0.5, "hess_init": 2.0}
    return [{"params": model[0].parameters()}, {"params": model[2].parameters(), **own}]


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


@pytest.fixture(params=["fused", "reference"])
def solver(request):
    if request.param == "fused":
        return lambda params: FusedIVON(params, lr=1, ess=1)
    return ReferenceIVON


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


def test_restart_forgets_everything_and_leaves_its_input_alone(device, solver):
    model = network(device)
    optimizer, problem = solver(model.parameters()), problem_for(model)
    optimizer.restart(problem)
    first, diagnostics = train(optimizer, model), optimizer.diagnostics()
    optimizer.restart(dataclasses.replace(problem, seed=4))
    assert not torch.equal(train(optimizer, model)[0], first[0])
    draw(optimizer, model)
    for p in model.parameters():
        p.data.copy_(torch.randn_like(p))
    optimizer.restart(problem)
    assert torch.equal(flat(model).cpu(), problem.mean)
    assert optimizer.diagnostics() == {"clipped": 0, "floored": 0}
    stream = torch.get_rng_state()
    assert_close(train(optimizer, model), first, rtol=0, atol=0)
    assert optimizer.diagnostics() == diagnostics
    assert torch.equal(torch.get_rng_state(), stream)
    assert_close(vars(problem), vars(problem_for(model)), rtol=0, atol=0)


def test_unused_frozen_tied_and_sparse_parameters(device, solver):
    table, head = nn.Embedding(5, 3, sparse=True).to(device), nn.Linear(3, 3).to(device)
    unused = nn.Parameter(torch.zeros(2, device=device))
    frozen = head.bias.requires_grad_(False).clone()
    optimizer = solver([unused, head.weight, head.bias, head.weight, table.weight])
    ones = torch.ones(2 + 9 + 15)
    optimizer.restart(LocalProblem(0 * ones, 9 * ones, 8 * ones, 4 * ones, 1, 0.3, 0.8, 0, 0, 0))
    for _ in range(80):
        with optimizer.sampled_params(train=True):
            optimizer.zero_grad(set_to_none=True)
            (head(head(table.weight.new_ones(3))).sum() * 0).backward()
            table(torch.tensor([0], device=device)).sum().backward()
            assert torch.equal(head.bias, frozen)
        optimizer.step()
    # With no gradient q becomes the factor, N(2, 1/4). A gradient of 1 moves its mean by −1/4.
    assert_close(unused.tolist(), [2.0, 2.0], rtol=1e-4, atol=0)
    assert_close(optimizer.posterior()[1][:2].tolist(), [4.0, 4.0], rtol=1e-4, atol=0)
    assert_close(table.weight[:2, 0].tolist(), [1.75, 2.0], rtol=1e-2, atol=0)


def test_an_exception_restores_the_mean_and_keeps_no_gradient(device, solver):
    model = network(device)
    optimizer = solver(model.parameters())
    optimizer.restart(problem_for(model))
    mean = flat(model)
    with pytest.raises(KeyboardInterrupt), optimizer.sampled_params(train=True):
        loss_of(model).backward()
        assert not torch.equal(flat(model), mean)
        raise KeyboardInterrupt
    assert torch.equal(flat(model), mean)
    with pytest.raises(RuntimeError, match="needs a gradient"):
        optimizer.step()


def test_autocast_sees_each_draw(device, solver):
    model = network(device, torch.float32)
    optimizer = solver(model.parameters())
    optimizer.restart(problem_for(model))
    with torch.autocast(device, torch.bfloat16):
        losses = [loss_of(model).item()]
        for _ in range(2):
            with optimizer.sampled_params():
                losses.append(loss_of(model).item())
        assert loss_of(model).item() == losses[0]
        mean, precision = train(optimizer, model)
    assert len(set(losses)) == 3
    assert mean.dtype == precision.dtype == torch.float32
    assert mean.isfinite().all()


def test_a_kept_gradient_survives_zeroing_and_an_evaluation(device):
    model, twin = network(device), network(device)
    plain, busy = (FusedIVON(m.parameters(), 0.1, 100, beta2=0.9, seed=1) for m in (model, twin))
    draw(busy, twin)
    busy.zero_grad(set_to_none=False)
    assert not twin[0].weight.grad.any()
    with torch.inference_mode(), busy.sampled_params():
        loss_of(twin)
    busy.step()
    assert_close(busy.posterior(), train(plain, model, 1))


def test_closure_is_called_for_each_sample():
    model, twin = network("cpu"), network("cpu")
    looped, closed = (
        FusedIVON(m.parameters(), 0.1, 100, mc_samples=2, seed=1) for m in (model, twin)
    )
    draw(looped, model)
    train(looped, model, 1)
    losses = iter([1.0, 4.0])
    assert closed.step(lambda: (draw(closed, twin), next(losses))[1]) == 2.5
    assert torch.equal(flat(twin), flat(model))


@pytest.mark.parametrize("posed", [False, True])
def test_saved_and_copied_optimisers_continue_exactly(device, posed):
    model, twin = network(device), network(device)
    optimizer = FusedIVON(groups(model), lr=0.01, ess=300, beta2=0.99)
    if posed:
        optimizer.restart(problem_for(model, fisher_scale=0.1))
    train(optimizer, model)
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    weights, state = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)
    loaded = FusedIVON(groups(twin), lr=1, ess=1)
    twin.load_state_dict(weights)
    loaded.load_state_dict(state)
    pair = (optimizer, model)
    others = [(loaded, twin), copy.deepcopy(pair), pickle.loads(pickle.dumps(pair))]
    expected = train(*pair)
    for other in others:
        assert_close(train(*other), expected, rtol=0, atol=0)
        assert other[0].diagnostics() == optimizer.diagnostics()


def test_follows_changes_to_the_model(device):
    model = network("cpu", torch.float32)
    optimizer = FusedIVON(model[0].parameters(), lr=0.01, ess=300, beta2=0.9)
    optimizer.add_param_group({"params": model[2].parameters()})
    train(optimizer, model)
    model.share_memory()
    before = flat(model)
    assert not torch.equal(train(optimizer, model)[0], before)

    precision = optimizer.posterior()[1]
    model.to(device, torch.float64)
    model[0].weight.requires_grad_(False)
    assert torch.equal(optimizer.posterior()[1].cpu(), precision[900:].double())
    model[2].bias.data = torch.full_like(model[2].bias, 7)
    assert optimizer.posterior()[0][-1] == 7
    frozen = model[0].weight.clone()
    train(optimizer, model)
    assert torch.equal(model[0].weight, frozen)
    model[0].weight.requires_grad_(True)
    train(optimizer, model)
    assert not torch.equal(model[0].weight, frozen)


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


@pytest.mark.parametrize(
    "bad",
    [
        {"lr": -1},
        {"ess": 0},
        {"ess": math.nan},
        {"hess_init": 0},
        {"beta1": 1},
        {"beta2": 1.1},
        {"weight_decay": -1},
        {"mc_samples": 0},
        {"hess_approx": "exact"},
        {"clip_radius": 0},
    ],
    ids=str,
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        FusedIVON(network("cpu").parameters(), **{"lr": 1, "ess": 1, **bad})


def test_bad_problems_are_named(solver):
    model = network("cpu")
    good = problem_for(model)
    for name, value in [
        ("precision", 0 * good.precision),
        ("factor_eta", good.mean * math.nan),
        ("factor_precision", good.mean[1:]),
        ("clip", -1),
        ("floor", math.inf),
    ]:
        with pytest.raises(ValueError, match=name):
            dataclasses.replace(good, **{name: value})
    with pytest.raises(ValueError, match="1201 weights, but the optimiser has 151"):
        solver(model[2].parameters()).restart(good)


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="autocast"):
        FusedIVON(network("cpu", torch.bfloat16).parameters(), lr=1, ess=1)
    model = network("cpu")
    optimizer = FusedIVON(model.parameters(), lr=1, ess=1)
    with pytest.raises(RuntimeError, match="inside sampled_params"), optimizer.sampled_params():
        optimizer.step()
    with pytest.raises(ValueError, match="not the state of a FusedIVON"):
        optimizer.load_state_dict(torch.optim.SGD(model.parameters()).state_dict())
    with pytest.raises(ValueError, match=r"groups of \[151\]"):
        optimizer.load_state_dict(FusedIVON(model[2].parameters(), lr=1, ess=1).state_dict())


@needs_gpu
def test_cuda_steps_never_wait_and_replay_from_a_graph():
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
    with torch.cuda.graph(graph):
        step()
    assert_close([solve(graph.replay, problem) for problem in problems], expected)
