"""What training loops do to an optimiser: odd parameters, interruptions, copies and mistakes."""

import copy
import dataclasses
import io
import math
import pickle

import pytest
import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.testing import assert_close

from bayesfed.optim import FusedIVON, LocalProblem
from tests.optim.toys import draw, flat, groups, loss_of, network, problem_for, train

pytestmark = pytest.mark.filterwarnings("error:FusedIVON is using slower")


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


def test_step_hooks_run_once_a_step():
    model = network("cpu")
    optimizer, seen = FusedIVON(model.parameters(), lr=0.01, ess=300), []
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        with register(lambda hooked, *_: seen.append(hooked.current_step)):
            train(optimizer, model, 1)
    train(optimizer, model, 1)
    assert seen == [0, 2, 2, 4]


def test_a_gradient_with_a_graph_is_kept_as_plain_numbers():
    weights = nn.Parameter(torch.ones(3))
    optimizer = FusedIVON([weights], lr=0.1, ess=1e6)
    with optimizer.sampled_params(train=True):
        (weights.grad,) = torch.autograd.grad(weights.square().sum(), weights, create_graph=True)
    optimizer.step()
    assert_close(weights.tolist(), [0.8] * 3, rtol=0.01, atol=0)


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
