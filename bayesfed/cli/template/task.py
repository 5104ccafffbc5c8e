"""The project's data and model. config.toml names these two functions."""

import math

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset


def load_data() -> TensorDataset:
    """Any torch Dataset, which `data.split` shares among the sites.

    To load each site's own rows instead, take the arguments `site` and `path`.
    """
    images, labels = load_digits(return_X_y=True)
    return TensorDataset(torch.tensor(images, dtype=torch.float32), torch.tensor(labels))


def make_model(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    """Any module that gives `outputs` numbers a row."""
    return nn.Sequential(
        nn.Flatten(), nn.Linear(math.prod(input_shape), 64), nn.ReLU(), nn.Linear(64, outputs)
    )
