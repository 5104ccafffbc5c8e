"""kill -9, at random instants and inside writes. benchmarks/survival.py does many more."""

import pytest

from tests.survival.kills import survive


@pytest.mark.parametrize(
    ("keys", "engine"),
    [
        ({"method": "bayes-admm", "memory-budget": 0, "fraction-train": 0.7}, "server"),
        ({"method": "pfedbayes"}, "server"),
        ({"method": "local", "workers": 2}, "local"),
    ],
)
def test_a_killed_run_ends_as_an_uninterrupted_one(keys, engine, tmp_path):
    assert survive(tmp_path, keys, kills=5, seed=1, engine=engine).total() >= 2
