"""The built-in models."""

from __future__ import annotations

import itertools
import math

from torch import Tensor, nn
from torch.nn import functional

from bayesfed.errors import UserError
from bayesfed.models.devices import memory_bytes

_ACTIVATIONS = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh, "gelu": nn.GELU}
_BYTES_A_WEIGHT = 16
"""The least that any use takes: four float32 copies, such as a weight, its gradient and Adam's."""


def build(
    kind: str, input_shape: tuple[int, ...], outputs: int, hidden: str, activation: str
) -> nn.Module:
    """A plain `nn.Module`; all but ResNet-20 use only torch's own layers."""
    if kind in ("linear", "mlp"):
        widths = [int(width) for width in hidden.split(",")] if kind == "mlp" else []
        widths = [math.prod(input_shape), *widths, outputs]
        _check_size(widths, f"model.hidden={hidden}" if kind == "mlp" else "model.kind=linear")
        return nn.Sequential(nn.Flatten(), *_dense(widths, activation))
    if len(input_shape) != 3 or min(input_shape[1:]) < 4:
        raise UserError(
            f"model.kind={kind} needs images shaped (channels, height, width), at least 4 pixels"
            f" a side, and these inputs are {input_shape}"
        )
    if kind == "cnn":
        return _lenet(input_shape, outputs, activation)
    return _resnet20(input_shape[0], outputs)


def _check_size(widths: list[int], cause: str) -> None:
    weights = sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(widths))
    if (needed := weights * _BYTES_A_WEIGHT) > (there := memory_bytes()):
        raise UserError(
            f"{cause} makes {weights:,} weights, which need over {needed / 1e9:,.0f} GB of memory,"
            f" and this machine has {there / 1e9:,.0f} GB: choose a smaller model"
        )


def _dense(widths: list[int], activation: str) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), _ACTIVATIONS[activation]()]
    return layers[:-1]


def _lenet(input_shape: tuple[int, ...], outputs: int, activation: str) -> nn.Module:
    """After LeCun et al. 1998; small images keep their size through the second convolution."""
    channels, height, width = input_shape
    padding = 0 if min(height, width) >= 20 else 2
    area = math.prod((side // 2 - 4 + 2 * padding) // 2 for side in (height, width))
    return nn.Sequential(
        nn.Conv2d(channels, 6, 5, padding=2),
        nn.MaxPool2d(2),
        _ACTIVATIONS[activation](),
        nn.Conv2d(6, 16, 5, padding=padding),
        nn.MaxPool2d(2),
        _ACTIVATIONS[activation](),
        nn.Flatten(),
        *_dense([16 * area, 120, 84, outputs], activation),
    )


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride, self.extra = outputs // inputs, outputs - inputs
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, self.stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x
        if self.extra:
            shortcut = x[:, :, :: self.stride, :: self.stride]
            shortcut = functional.pad(shortcut, (0, 0, 0, 0, 0, self.extra))
        return functional.relu(self.body(x) + shortcut)


def _resnet20(channels: int, outputs: int) -> nn.Module:
    """The CIFAR network of He et al. 2016, with its parameter-free shortcuts."""
    widths = [16] * 4 + [32] * 3 + [64] * 3
    return nn.Sequential(
        nn.Conv2d(channels, 16, 3, 1, 1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        *itertools.starmap(_Residual, itertools.pairwise(widths)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, outputs),
    )
