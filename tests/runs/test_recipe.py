"""Which update a run takes, and each recipe's server step against its equations."""

import pytest
import torch
from flwr.app import RecordDict

import bayesfed
from bayesfed.aggregation.state import Member, ServerState, Task
from bayesfed.errors import UserError
from bayesfed.posterior.gaussian import Gaussian
from bayesfed.posterior.weights import Layout, Weights
from bayesfed.settings import parse
from bayesfed.storage.store import TensorStore
from bayesfed.strategies import BayesADMM
from bayesfed.strategies.method import GLOBAL
from bayesfed.training.recipes import derive
from bayesfed.wire.checks import document
from bayesfed.wire.jobs import Outcome
from bayesfed.wire.records import encode

ROWS = {"a": 20, "b": 30, "c": 40, "d": 10}
PAPER = {"lr": 5e-5, "hess-init": 1e-3, "beta2": 0.9998}
LAYOUT = Layout({"weight": (4,)})


def opened(keys, folder, linear=False, classifies=True):
    method, store = BayesADMM(), TensorStore(folder, 2**20)
    settings = parse(keys)
    tuning = derive(settings, ROWS.values(), LAYOUT.size, linear, classifies)
    store[GLOBAL] = Weights(Gaussian.point(torch.zeros(4))).packed()
    ledger = ServerState(segments=[9], sites={site: Member(rows=n) for site, n in ROWS.items()})
    method.open(settings, tuning, Task(LAYOUT), ledger, store)
    return method


@pytest.mark.parametrize(
    ("keys", "task", "tuned"),
    [
        ({}, {}, True),
        ({"lr": 0.01}, {}, True),
        (PAPER | {"recipe": "tuned"}, {}, True),
        (PAPER, {}, False),
        ({"recipe": "paper"}, {}, False),
        ({"model.loss": "own.py:loss"}, {}, False),
        ({}, {"classifies": False}, False),
        ({"family": "diagonal"}, {"linear": True}, False),
    ],
    ids=str,
)
def test_sites_take_ivons_own_step_unless_the_recipe_is_tuned(keys, task, tuned, tmp_path):
    method = opened(keys, tmp_path, **task)
    method.begin()
    job = method.job("a")
    assert (job.beta1, job.fisher) == ((0.96, 2 * ROWS["a"]) if tuned else (0.9, 0))


def test_the_tuned_recipe_is_refused_where_there_is_no_ivon():
    with pytest.raises(UserError, match="recipe=tuned is for"):
        derive(parse({"recipe": "tuned", "method": "fedavg"}), [10], 4, linear=False)


def answer(method, site, mean, precision):
    arrays = encode(Weights(Gaussian(mean, 1 / precision)).named(LAYOUT))
    outcome = document(Outcome(round=method.round.number))
    assert method.accept(site, RecordDict({"arrays": arrays, "outcome": outcome}))
    return torch.stack([mean * precision, precision])


@pytest.mark.parametrize("recipe", ["paper", "tuned"])
def test_the_server_step_with_absent_sites(recipe, tmp_path):
    keys = {"recipe": recipe, "penalty": 2, "damping": 0.5, "prior-precision": 3}
    method, source = opened(keys, tmp_path), torch.Generator().manual_seed(0)
    share = {site: rows / 100 for site, rows in ROWS.items()}
    prior = consensus = torch.tensor([[0.0], [3.0]]).expand(2, 4)
    duals, last = 0, {}
    for present in ("abcd", "b", "d", "b", "ac", "c"):
        method.begin()
        for site in present:
            mean, precision = torch.randn(4, generator=source), 9 + torch.rand(4, generator=source)
            last[site] = answer(method, site, mean, precision)
        method.fold()

        moves = sum(share[site] * (last[site] - consensus) for site in present)
        duals = duals + 0.5 * 2 * moves
        if recipe == "paper":
            sites = sum(share[site] * last[site] for site in ROWS)
        else:
            sites = consensus + moves / sum(share[site] for site in present) ** 0.6
        consensus = (prior + duals + 2 * sites) / 3
        found = method.weights.gaussian.natural()
        torch.testing.assert_close(torch.stack([found.eta, found.precision]), consensus)


@pytest.mark.parametrize("recipe", ["paper", "tuned"])
def test_a_step_to_a_negative_precision_is_halved(recipe, tmp_path):
    keys = {"recipe": recipe, "penalty": 2, "damping": 2, "prior-precision": 3}
    method = opened(keys, tmp_path)
    method.begin()
    for site in ROWS:
        answer(method, site, torch.ones(4), torch.ones(4))
    # (3 + 2·damping·(1 − 3) + 2·1)/3 is −1 at a damping of 2.
    assert method.fold()["damping"] == 1
    torch.testing.assert_close(method.weights.gaussian.variance, torch.full((4,), 3.0))
    torch.testing.assert_close(method.weights.gaussian.mean, torch.full((4,), 4.0))


@pytest.mark.parametrize(
    "keys",
    [{"rounds": 3}, {"rounds": 3, "method": "fedivon"}, {"rounds": 8, "model.kind": "cnn"}],
    ids=str,
)
def test_a_short_run_on_few_rows_learns(keys, tmp_path):
    """With first noise that follows the rows alone, the CNN stays at chance."""
    plain = {"data.sites": 4, "data.split": "dirichlet:0.5", "personalize": "none", "workers": 1}
    assert bayesfed.run(plain | keys, tmp_path).summary["global"]["accuracy"] > 0.75


@pytest.mark.parametrize("method", ["bayes-admm", "fedivon", "local"])
@pytest.mark.parametrize("name", ["lr", "hess_init", "clip", "beta2", "penalty"])
def test_giving_a_derived_value_by_hand_changes_no_other(method, name):
    def tuning(keys):
        return derive(parse({"method": method, "rounds": 3} | keys), [100, 100], 4, False, True)

    assert tuning({name.replace("_", "-"): getattr(tuning({}), name)}) == tuning({})
