"""The model, the data and the loops. Only `sampled_params` is not as it would be with SGD."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset


def make_model():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def load_data(node_config):
    """The node's share of the digits, as loaders to train and to test on."""
    images, labels = load_digits(return_X_y=True)
    share = slice(node_config["partition-id"], None, node_config["num-partitions"])
    x, y = torch.tensor(images[share] / 16).float(), torch.tensor(labels[share])
    held = len(y) // 5
    return (
        DataLoader(TensorDataset(x[held:], y[held:]), batch_size=32, shuffle=True),
        DataLoader(TensorDataset(x[:held], y[:held]), batch_size=held),
    )


def train(model, optimizer, loader, epochs):
    model.train()
    total = 0.0
    for _ in range(epochs):
        for x, y in loader:
            with optimizer.sampled_params(train=True):
                optimizer.zero_grad()
                loss = cross_entropy(model(x), y)
                loss.backward()
            optimizer.step()
            total += loss.item()
    return total / (epochs * len(loader))


@torch.no_grad()
def accuracy(model, loader):
    model.eval()
    return sum(int((model(x).argmax(1) == y).sum()) for x, y in loader) / len(loader.dataset)
