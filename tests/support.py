"""What tests of whole runs share."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file

QUICK = {
    "data.sites": 3,
    "data.rows": 360,
    "data.split": "dirichlet:0.5",
    "model.hidden": "16",
    "rounds": 3,
    "samples": 4,
    "personalize": "none",
    "workers": 1,
}
"""A run on `digits` that takes a fraction of a second."""

BAYESFED = [sys.executable, "-m", "bayesfed"]


def arguments(keys):
    return [f"{key}={value}" for key, value in keys.items()]


def command(*words, **options):
    """Run `bayesfed` as its own process."""
    line = [*BAYESFED, *map(str, words)]
    return subprocess.run(line, capture_output=True, text=True, timeout=300, **options)


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def posterior(folder):
    return load_file(Path(folder) / "posterior.safetensors")


def assert_same_posterior(first, second):
    torch.testing.assert_close(posterior(first), posterior(second), rtol=0, atol=0)


def regression_sites(folder, sizes=(30, 200, 75), width=4, seed=0):
    """One CSV a site of a linear regression. Returns keys that train on every row as it is,
    and each site's (inputs, targets)."""
    rng, sites = np.random.default_rng(seed), {}
    weights = rng.normal(size=width)
    folder.mkdir(parents=True)
    for k, size in enumerate(sizes):
        x = rng.normal(0.3 * k, size=(size, width))
        y = x @ weights + 0.7 + 0.5 * rng.normal(size=size)
        frame = pd.DataFrame(x, columns=[f"x{j}" for j in range(width)]).assign(y=y)
        frame.to_csv(folder / f"s{k}.csv", index=False)
        sites[f"s{k}"] = x, y
    keys = {
        "data.source": "table",
        "data.path": str(folder),
        "data.target": "y",
        "data.standardize": False,
        "data.test-fraction": 0,
        "data.validation-fraction": 0,
        "noise-variance": 0.25,
        "prior-precision": 2.0,
        "personalize": "none",
        "workers": 1,
    }
    return keys, sites


def pooled_regression(sites, noise_variance=0.25, prior_precision=2.0):
    """The closed-form posterior's mean and covariance; the intercept is last."""
    x = np.concatenate([np.c_[x, np.ones(len(x))] for x, _ in sites.values()])
    y = np.concatenate([y for _, y in sites.values()])
    covariance = np.linalg.inv(x.T @ x / noise_variance + prior_precision * np.eye(x.shape[1]))
    return covariance @ x.T @ y / noise_variance, covariance


def linear_posterior(folder):
    """A linear model's flat mean, and its covariance or else its variances."""
    saved = posterior(folder)
    flat = {
        part: torch.cat([saved[f"1.{name}.{part}"].flatten() for name in ("weight", "bias")])
        for part in ("mean", "variance")
    }
    return flat["mean"].numpy(), saved.get("covariance", flat["variance"]).numpy()


def heart_folder():
    """The UCI heart files, which are not shipped: BAYESFED_DATA names a folder with heart/."""
    folder = Path(os.environ.get("BAYESFED_DATA", "data")) / "heart"
    return folder if folder.is_dir() else None
