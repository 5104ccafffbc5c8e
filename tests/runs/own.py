"""Models, data and a loss as users would write them."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from bayesfed.data.public import digits
from bayesfed.models import builtin


class Awkward(nn.Module):
    """BatchNorm and dropout, with a frozen, a tied and an unused layer."""

    def __init__(self, outputs):
        super().__init__()
        self.frozen = nn.Conv2d(1, 4, 3, padding=1).requires_grad_(False)
        self.conv, self.norm = nn.Conv2d(4, 4, 3, 2, 1), nn.BatchNorm2d(4)
        self.mix, self.twin = nn.Linear(64, 64), nn.Linear(64, 64, bias=False)
        self.twin.weight = self.mix.weight
        self.drop, self.unused, self.out = nn.Dropout(0.1), nn.Linear(3, 3), nn.Linear(64, outputs)

    def forward(self, x):
        x = self.norm(self.conv(self.frozen(x))).relu().flatten(1)
        return self.out(self.drop(x + self.twin(self.mix(x).relu())))


def awkward(input_shape, outputs):
    return Awkward(outputs)


def mlp(input_shape, outputs):
    return builtin.build("mlp", input_shape, outputs, "16", "relu")


def resnet20(input_shape, outputs):
    return builtin.build("resnet20", input_shape, outputs, "16", "relu")


def head(input_shape, outputs):
    body = nn.Sequential(nn.Linear(64, 300), nn.Tanh(), nn.Linear(300, 12)).requires_grad_(False)
    return nn.Sequential(nn.Flatten(), body, nn.Linear(12, outputs))


def head_on_another_body(input_shape, outputs):
    model = head(input_shape, outputs)
    model[1][0].bias.add_(1)
    return model


def wrong_outputs(input_shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, outputs + 1))


def three_digits():
    images, labels = digits()
    return images[labels < 3], labels[labels < 3]


class Tokens(Dataset):
    """The label says which of two tokens the sequence holds."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.labels = rng.integers(2, size=80)
        self.ids = rng.integers(2, 10, size=(80, 5))
        self.ids[np.arange(80), rng.integers(5, size=80)] = self.labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        return {
            "input_ids": self.ids[row],
            "mask": np.ones(5, np.float32),
            "label": self.labels[row],
        }


def tokens(site):
    return Tokens(int(site[-1]))


class Bag(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.embedding = nn.Embedding(10, outputs)
        nn.init.zeros_(self.embedding.weight)

    def forward(self, input_ids, mask):
        return {"logits": (self.embedding(input_ids) * mask[..., None]).sum(1)}


def contrary_loss(outputs, targets):
    """Teaches the wrong label, which shows that it is the loss in use."""
    return nn.functional.cross_entropy(outputs, 1 - targets)


def orthogonal(site):
    """A regression whose pooled posterior has little correlation between weights."""
    source = torch.Generator().manual_seed(int(site[-1]))
    x = torch.randn(60 * (1 + int(site[-1])), 3, generator=source) * torch.tensor([0.5, 1.0, 2.0])
    return x, x @ torch.tensor([1.0, -0.5, 0.2]) + 0.5 * torch.randn(len(x), generator=source)
