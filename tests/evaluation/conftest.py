"""Runs that several tests read and none changes."""

import numpy as np
import pytest

import bayesfed
from tests.evaluation.cases import DIGITS, clinics
from tests.support import regression_sites


@pytest.fixture(scope="session")
def noise(tmp_path_factory):
    """Unfamiliar inputs for `digits`."""
    file = tmp_path_factory.mktemp("noise") / "noise.npy"
    np.save(file, np.random.default_rng(0).uniform(0, 16, (300, 8, 8)))
    return file


@pytest.fixture(scope="session")
def digits_run(tmp_path_factory, noise):
    keys = DIGITS | {"data.ood": noise, "personalize": "auto"}
    return bayesfed.run(keys, tmp_path_factory.mktemp("digits"))


@pytest.fixture(scope="session")
def clinic_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clinics")
    return bayesfed.run(clinics(folder / "clinics.csv"), folder / "run")


@pytest.fixture(scope="session")
def regression_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("regression")
    keys, _ = regression_sites(folder / "data", sizes=(200, 400, 300))
    auto = dict.fromkeys(["noise-variance", "data.validation-fraction", "personalize"], "auto")
    keys |= auto | {"data.standardize": True, "data.test-fraction": 0.25, "rounds": 4}
    return bayesfed.run(keys, folder / "run")
