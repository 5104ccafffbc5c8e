"""The strategies through Flower's own `strategy.start`, with a user's own training loop."""

import importlib

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Context, RecordDict
from flwr.clientapp import ClientApp
from ivon import IVON
from safetensors.torch import load_file
from torch import nn

from bayesfed import RunError, UserError
from bayesfed.client.stock import train_round
from bayesfed.optim import FusedIVON
from bayesfed.strategies import BayesADMM, FedIvon
from tests.flower.standin import StandIn
from tests.namespaces import ROOT
from tests.support import pooled_regression


def federation(make_model, sites, optimizer_class=FusedIVON, spoil=lambda name, loss: loss):
    """One node a site, each with a full-batch loop on squared error."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        name, model = context.node_config["name"], make_model()
        x, y = (torch.as_tensor(part, dtype=torch.float32) for part in sites[name])
        optimizer = optimizer_class(list(model.parameters())[::-1], lr=1.0, ess=1.0)

        def loop(epochs):
            for _ in range(epochs):
                with optimizer.sampled_params(train=True):
                    optimizer.zero_grad()
                    loss = spoil(name, (model(x)[:, 0] - y).square().mean() / 2)
                    loss.backward()
                optimizer.step()
            return loss

        return train_round(message, model, optimizer, loop, name=name, rows=len(y))

    return StandIn(app, [{"name": name} for name in sites])


def unlike_sites():
    """Their slopes and spreads differ, so no average of their own fits is the pooled one."""
    rng, sites = np.random.default_rng(0), {}
    for name, rows, spread, slope in (("a", 60, 2.0, 1.0), ("b", 140, 0.5, -1.0)):
        x = spread * rng.normal(size=(rows, 2))
        sites[name] = x, slope * x.sum(1) + 0.5 + rng.normal(size=rows)
    return sites


def linear():
    return nn.Linear(2, 1)


def start(strategy, grid, make_model=linear, rounds=2, **more):
    torch.manual_seed(0)
    return strategy.start(grid, ArrayRecord(make_model().state_dict()), rounds, **more)


@pytest.mark.parametrize("optimizer_class", [IVON, FusedIVON])
def test_bayes_admm_finds_the_pooled_posterior_of_a_regression(optimizer_class):
    sites = unlike_sites()
    keys = {"temperature": 1, "prior_precision": 1, "penalty": 1, "hess_init": 1, "beta2": 0.997}
    strategy = BayesADMM(local_epochs=150, lr=0.05, eval_every=0, **keys)
    start(strategy, federation(linear, sites, optimizer_class), rounds=12)
    mean, covariance = pooled_regression(sites, noise_variance=1, prior_precision=1)
    variance, found = 1 / np.diag(np.linalg.inv(covariance)), strategy.posterior()
    means, variances = (
        torch.cat([found[f"weight.{part}"][0], found[f"bias.{part}"]]).numpy()
        for part in ("mean", "variance")
    )
    assert np.all(np.abs(means - mean) < 0.5 * np.sqrt(variance))
    np.testing.assert_allclose(variances, variance, rtol=0.3)


class Awkward(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.frozen = nn.Linear(2, 4).requires_grad_(False)
        self.norm, self.first, self.second = nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.unused = nn.Linear(1, 1)

    def forward(self, x):
        return self.second(self.first(self.norm(self.frozen(x))))


@pytest.mark.parametrize("optimizer_class", [IVON, FusedIVON])
def test_buffers_and_tied_and_frozen_weights_come_back_as_a_state_dict(optimizer_class):
    strategy, before = FedIvon(local_epochs=3, eval_every=0), Awkward().state_dict()
    result = start(strategy, federation(Awkward, unlike_sites(), optimizer_class), Awkward)
    after = result.arrays.to_torch_state_dict()
    Awkward().load_state_dict(after)
    assert torch.equal(after["frozen.weight"], before["frozen.weight"])
    assert torch.equal(after["first.weight"], after["second.weight"])
    assert not torch.equal(after["first.weight"], before["first.weight"])
    count = after["norm.num_batches_tracked"]
    assert (count.dtype, count.item()) == (torch.int64, 6)
    assert "frozen.weight.mean" not in strategy.posterior()


def test_frozen_weights_that_differ_from_the_servers_are_refused():
    grid = federation(lambda: Awkward(seed=1), unlike_sites())
    with pytest.raises(UserError, match="site 'a' leaves weights out of its optimiser"):
        start(FedIvon(), grid, Awkward)


def test_a_site_that_diverges_is_named_and_left_out(caplog):
    grid = federation(linear, unlike_sites(), spoil=lambda n, loss: loss / (n != "b"))
    result = start(BayesADMM(eval_every=0), grid)
    assert result.train_metrics_clientapp[2]["sites"] == 1
    assert "goes on without site 'b': its training diverged" in caplog.text
    assert all(values.isfinite().all() for values in result.arrays.to_torch_state_dict().values())


def test_a_site_that_comes_back_as_a_new_node_changes_nothing():
    def posterior(restart):
        grid, strategy = federation(linear, unlike_sites()), BayesADMM(eval_every=0)

        def between_rounds(number, _arrays):
            if restart and number == 2:
                grid.nodes[7], grid.nodes[100] = grid.nodes[100], {}  # listed still, but dead

        start(strategy, grid, rounds=4, evaluate_fn=between_rounds)
        return strategy.posterior()

    torch.testing.assert_close(posterior(True), posterior(False), rtol=0, atol=0)


def test_mistakes_are_named():
    grid = federation(linear, unlike_sites())
    with pytest.raises(RunError, match="only 2 of 3 nodes"):
        start(FedIvon(min_sites=3, quorum_wait=0), grid)
    with pytest.raises(UserError, match="must be an IVON, not Adam"):
        adam = federation(linear, unlike_sites(), lambda params, lr, ess: torch.optim.Adam(params))
        start(FedIvon(), adam)
    with pytest.raises(UserError, match="site 'a' has 'bias', which initial_arrays lacks"):
        start(FedIvon(), grid, lambda: nn.Linear(2, 1, bias=False))
    grid.nodes[101] = {"name": "a"}
    with pytest.raises(UserError, match="another node is site 'a' too"):
        start(FedIvon(), grid)


@pytest.mark.parametrize("strategy", ["bayes-admm", "fedivon"])
def test_the_example_app_learns_the_digits(strategy, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "flower_app")
    client, server, task = (
        importlib.import_module(f"digits_app.{name}")
        for name in ("client_app", "server_app", "task")
    )
    nodes = [{"partition-id": k, "num-partitions": 2} for k in range(2)]
    config = {"strategy": strategy, "rounds": 3, "out": str(tmp_path / "posterior.safetensors")}
    torch.manual_seed(0)
    server.app(StandIn(client.app, nodes), Context(0, 1, {}, RecordDict(), config))
    model, saved = task.make_model(), load_file(config["out"])
    model.load_state_dict({name: saved[f"{name}.mean"] for name in model.state_dict()})
    assert task.accuracy(model, task.load_data(nodes[0])[1]) > 0.85
