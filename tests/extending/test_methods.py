"""A method from outside the package."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import ArrayRecord
from torch import nn

import bayesfed
from bayesfed.settings import Options, key
from bayesfed.strategies import BayesADMM, FedAvg, FedIvon, Method
from tests.contract.cases import AS_GIVEN, SHORT, assert_same_models, blobs, interrupt, unlike_lines
from tests.extending.methods import Heavy
from tests.flower.standin import StandIn
from tests.releases.rig import words
from tests.support import linear_posterior, regression_sites

FILE = Path(__file__).with_name("methods.py")
LINES, BLOBS = unlike_lines(), blobs()
KEYS = SHORT | AS_GIVEN | {"batch-size": 1000, "noise-variance": 1, "heavy.momentum": 0.8}


def at_zero(input_shape, outputs):
    model = nn.Sequential(nn.Flatten(), nn.Linear(*input_shape, outputs))
    nn.utils.vector_to_parameters(torch.zeros(input_shape[0] + 1), model.parameters())
    return model


def heavy_ball(sites):
    mean, before, velocity = 0, None, dict.fromkeys(sites, 0)
    for _ in range(3):
        ends = []
        for site, (x, y) in sites.items():
            x, weights = np.c_[x, np.ones(len(x))], mean + np.zeros(x.shape[1] + 1)
            for _ in range(2):
                velocity[site] = 0.8 * velocity[site] + x.T @ (x @ weights - y) / len(y)
                weights = weights - 0.1 * velocity[site]
            ends.append(weights)
        now = np.average(ends, 0, [len(y) for _, y in sites.values()])
        mean, before = (now + (now if before is None else before)) / 2, now
    return mean


@pytest.mark.parametrize("way", ["file", "entry point", "class"])
def test_it_trains_as_written_across_a_resume(way, install, tmp_path):
    install(FILE.read_text(), "heavy_package", "bayesfed.methods", "heavy = heavy_package:Heavy")
    method = {"file": f"{FILE}:Heavy", "entry point": "heavy", "class": Heavy}[way]
    objects = {"model": at_zero, "data": LINES}
    interrupt(KEYS | {"method": method, "workers": 2}, tmp_path / "run", after=2, **objects)
    again = {"method": Heavy} if way == "class" else {}
    run = bayesfed.run(again, tmp_path / "run", resume=True, **objects)
    np.testing.assert_allclose(linear_posterior(run)[0], heavy_ball(LINES), atol=1e-6)
    assert run.summary["method"] == "heavy-ball"


def test_the_grpc_engine_and_compare_give_the_same_bits(call, tmp_path):
    keys, _ = regression_sites(tmp_path / "data", sizes=(40, 60))
    keys |= SHORT | {"data.test-fraction": 0.3}
    own = {"method": f"{FILE}:Heavy", "heavy.momentum": 0.8}
    usual = bayesfed.run(keys | own, tmp_path / "local")
    assert_same_models(usual, bayesfed.run(keys | own, tmp_path / "grpc", engine="grpc"))

    variants = [
        "--methods",
        f"fedavg,{FILE}:Heavy",
        "--methods",
        f"{FILE}:Heavy heavy.momentum=0.5",
        "heavy.momentum=0.8",
    ]
    code, _, errors = call(
        "compare", *words(keys), *variants, "--seeds", 1, "--out", tmp_path / "c"
    )
    assert code == 0, errors
    found = [linear_posterior(run)[0] for run in (tmp_path / "c").glob("*/seed-0")]
    assert sorted(np.array_equal(mean, linear_posterior(usual)[0]) for mean in found) == [0, 0, 1]
    assert len(pd.read_csv(tmp_path / "c" / "comparison.csv")) == 3


def test_a_subclass_with_keys_of_its_own_keeps_its_parents():
    class Mine(BayesADMM):
        class Options(Options):
            knob: int = key("mine.knob", 1, "Its own.")

    options = Mine({"mine.knob": 3}, penalty=2).options
    assert (options.knob, options.penalty) == (3, 2)


@pytest.mark.parametrize("parent", [FedIvon, BayesADMM])
def test_a_subclass_that_only_sets_a_name_is_its_parent(parent, tmp_path):
    class Mine(parent):
        name = "mine"

    keys = SHORT | {"model.hidden": "8", "personalize": "auto", "aggregate": "w2"}
    mine = bayesfed.run(keys | {"method": Mine}, tmp_path / "mine", data=BLOBS)
    theirs = bayesfed.run(keys | {"method": parent.name}, tmp_path / "theirs", data=BLOBS)
    assert_same_models(mine, theirs)
    assert mine.summary == theirs.summary | {"method": "mine"}


def test_so_it_is_under_flowers_own_loop(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "flower_app")
    from digits_app import client_app, task

    class Mine(FedIvon):
        name = "mine"

    def posterior(strategy):
        torch.manual_seed(0)
        grid = StandIn(client_app.app, [{"partition-id": k, "num-partitions": 9} for k in (0, 1)])
        strategy.start(grid, ArrayRecord(task.make_model().state_dict()), 2)
        return strategy.posterior()

    found = posterior(Mine(aggregate="w2"))
    torch.testing.assert_close(found, posterior(FedIvon(aggregate="w2")), rtol=0, atol=0)
    assert not found["0.bias.variance"].equal(posterior(Mine())["0.bias.variance"])


@pytest.mark.parametrize("hook", ["configure_train", "aggregate_train"])
def test_our_loop_obeys_flowers_hooks(hook, tmp_path):
    """Leaving out a site's message, or its reply, gives the run that never had the site."""
    calls = []

    class Choosy(FedAvg):
        name = "choosy"

        def configure_train(self, server_round, arrays, config, grid):
            calls.append(("configure", server_round, len(list(grid.get_node_ids()))))
            messages = super().configure_train(server_round, arrays, config, grid)
            unwanted = self.nodes["b"] if hook == "configure_train" else None
            return [m for m in messages if m.metadata.dst_node_id != unwanted]

        def aggregate_train(self, server_round, replies):
            calls.append(("aggregate", server_round, len(replies)))
            kept = [r for r in replies if r.metadata.src_node_id != self.nodes["b"]]
            return super().aggregate_train(server_round, kept)

    keys = {key: value for key, value in KEYS.items() if key != "heavy.momentum"}
    run = bayesfed.run(keys | {"method": Choosy}, tmp_path / "a", model=at_zero, data=LINES)
    replies = 2 if hook == "configure_train" else 3
    assert calls == [c for n in (1, 2, 3) for c in (("configure", n, 3), ("aggregate", n, replies))]
    others = {site: LINES[site] for site in "ac"}
    without = bayesfed.run(keys | {"method": "fedavg"}, tmp_path / "b", model=at_zero, data=others)
    assert np.array_equal(linear_posterior(run)[0], linear_posterior(without)[0])


class Nameless(Method):
    def aggregate(self, sites):
        return self.aggregator.barycentre("rkl", self.shares(sites))


class Idle(Method):
    name = "idle"


class Greedy(FedAvg):
    class Options(Options):
        lr: float = key("lr", 0.1, "A key that every run has.")


class Forgetful(FedAvg):
    sends = ("control",)


class Silent(FedAvg):
    def aggregate(self, sites):
        super().aggregate(sites)


class Mute(FedAvg):
    def train(self, site):
        super().train(site)


class Hoarding(FedAvg):
    def train(self, site):
        return site.state


class Stunted(FedAvg):
    def aggregate(self, sites):
        return super().aggregate(sites)[:-1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"method": Nameless}, "needs a `name`"),
        ({"method": Idle}, "method=idle does not define aggregate"),
        ({"method": Greedy}, "declares the key 'lr', which is bayesfed's own"),
        ({"method": Forgetful}, "has no 'extra' record"),
        ({"method": Silent}, "aggregate must give"),
        ({"method": Mute}, "train must return"),
        ({"method": Hoarding}, "must declare keeps_state"),
        ({"method": Stunted}, "aggregate must give"),
        ({"method": Heavy()}, "is no subclass of bayesfed.strategies.Method"),
        ({"method": dict}, "is no subclass of bayesfed.strategies.Method"),
        ({"method": f"{FILE}:Light"}, "has no function or class 'Light'"),
        ({"method": "absent.py:Heavy"}, "cannot import .*absent.py"),
        ({"method": "heavy-ball"}, "should be one of bayes-admm, .* or file.py:Class"),
        ({"method": Heavy, "heavy.momentun": 0}, "the nearest is 'heavy.momentum'"),
        ({"method": Heavy, "heavy.momentum": 1}, "heavy.momentum=1: it should be less than 1"),
        ({"method": Heavy, "heavy.momentum": "high"}, "heavy.momentum='high': .* valid number"),
        ({"method": Heavy, "family": "full"}, "heavy-ball does not work with family=full"),
        ({"heavy.momentum": 0.5}, "unknown key 'heavy.momentum'"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_mistake_is_named(keys, message, tmp_path):
    with pytest.raises(bayesfed.BayesfedError, match=message):
        bayesfed.run(SHORT | keys, tmp_path, model=at_zero, data=LINES)
