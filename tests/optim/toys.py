"""A small network and local problem for the optimiser's tests."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from bayesfed.optim import LocalProblem

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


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


def groups(model):
    own = {"lr": 0.02, "weight_decay": 0.1, "ess": 700, "beta1": 0.5, "hess_init": 2.0}
    return [{"params": model[0].parameters()}, {"params": model[2].parameters(), **own}]
