"""The CPU kernels: one vectorised loop to sample and one to update.

They use one thread, so they are safe across a fork and their results do not depend on the thread
count. Numba widens integers to 64 bits and literals to float64, which would halve the vector
width; hence the casts.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy import float32, int32, uint32
from numpy.typing import NDArray

from bayesfed.optim.kernels import NEGLIGIBLE, Buffers, Kernels, Settings

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

# Fused multiply-adds only: full fast-math would let a NaN gradient pass unnoticed through the clip.
_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy", "nogil": True}


def _kernel(function: Function) -> Function:
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # Neither the package's folder nor the user's cache can be written.
        return cast(Function, numba.njit(**_OPTIONS)(function))


def _inlined(function: Function) -> Function:
    return cast(Function, numba.njit(forceinline=True, **_OPTIONS)(function))


@_inlined
def _round(a: uint32, b: uint32, turn: int) -> tuple[uint32, uint32]:
    a = uint32(a + b)
    return a, uint32(a ^ (uint32(b << turn) | uint32(b >> (32 - turn))))


@_inlined
def _rounds(a: uint32, b: uint32, turns: tuple[int, int, int, int]) -> tuple[uint32, uint32]:
    a, b = _round(a, b, turns[0])
    a, b = _round(a, b, turns[1])
    a, b = _round(a, b, turns[2])
    return _round(a, b, turns[3])


@_inlined
def threefry(a: uint32, b: uint32, key0: uint32, key1: uint32) -> tuple[uint32, uint32]:
    """Return 64 random bits for the counter (a, b): Threefry-2x32-13 (Salmon et al., SC 2011)."""
    key2 = uint32(key0 ^ key1 ^ uint32(0x1BD11BDA))
    a, b = _rounds(uint32(a + key0), uint32(b + key1), (13, 15, 26, 6))
    a, b = _rounds(uint32(a + key1), uint32(b + uint32(key2 + 1)), (17, 29, 16, 24))
    a, b = _rounds(uint32(a + key2), uint32(b + uint32(key0 + 2)), (13, 15, 26, 6))
    return _round(uint32(a + key0), uint32(b + uint32(key1 + 3)), 17)


@_inlined
def box_muller(a: uint32, b: uint32) -> tuple[float32, float32]:
    """Turn 64 random bits into two standard normals, which reach out to 6.66.

    Series stand in for log, sin and cos, since calls to those would not vectorise.
    """
    # The uniform u = (a//2 + ½)/2³¹ is split as 2^exponent·x with x in [√½, √2).
    bits = float32(float32(int32(a >> 1)) + float32(0.5)).view(int32)
    shifted = int32(bits - 0x3F3504F3)
    exponent = float32(int32((shifted >> 23) - 31))
    x = int32((shifted & 0x7FFFFF) + 0x3F3504F3).view(float32)
    t = (x - float32(1)) / (x + float32(1))
    tt = t * t
    series = float32(-4) + tt * (float32(-4 / 3) + tt * (float32(-4 / 5) + tt * float32(-4 / 7)))
    radius = np.sqrt(t * series + exponent * float32(-2 * math.log(2)))

    # An angle in ±π/2 comes from the upper bits of b; its lowest bit picks the half plane.
    angle = float32(int32(b)) * float32(math.pi / 2**32)
    aa = angle * angle
    sin = float32(1 / 362880) + aa * float32(-1 / 39916800)
    sin = float32(-1 / 6) + aa * (float32(1 / 120) + aa * (float32(-1 / 5040) + aa * sin))
    sin = angle + angle * aa * sin
    cos = float32(-1 / 720) + aa * (float32(1 / 40320) + aa * float32(-1 / 3628800))
    cos = float32(1) + aa * (float32(-1 / 2) + aa * (float32(1 / 24) + aa * cos))
    cos = uint32(float32(cos).view(uint32) ^ uint32(b << 31)).view(float32)
    return radius * cos, radius * sin


@_kernel
def _sample(mean: Array, precision: Array, sample: Array, key: int, draw: int) -> None:
    # Pair i goes to coordinates i and half + i, so that both are written in runs.
    key0, key1 = uint32(key), uint32(key >> 32)
    pairs = mean.size // 2
    half = mean.size - pairs
    upper_mean, upper_precision, upper_sample = mean[half:], precision[half:], sample[half:]
    for i in range(pairs):
        a, b = threefry(uint32(i), uint32(draw), key0, key1)
        first, second = box_muller(a, b)
        sample[i] = mean[i] + first / np.sqrt(precision[i])
        upper_sample[i] = upper_mean[i] + second / np.sqrt(upper_precision[i])
    if half > pairs:
        a, b = threefry(uint32(pairs), uint32(draw), key0, key1)
        sample[pairs] = mean[pairs] + box_muller(a, b)[0] / np.sqrt(precision[pairs])


@_kernel
def _update(
    mean: Array,
    precision: Array,
    momentum: Array,
    factor_eta: Array,
    factor_precision: Array,
    sample: Array,
    grad: Array,
    settings: Array,
    debias: float,
    averaged: bool,
) -> tuple[int, int]:
    real = mean.dtype.type
    lr, ess, momentum_rate, precision_rate, clip, floor, fisher_scale, _ = settings
    fisher, fisher_weight = fisher_scale > 0, fisher_scale * ess * ess
    momentum_weight = real(ess * debias)
    clipped = floored = 0
    for i in range(mean.size):
        m, s, g, theta, s_p = mean[i], precision[i], grad[i], sample[i], factor_precision[i]
        average = momentum[i] + momentum_rate * (g - momentum[i])
        average = real(0) if abs(average) < real(NEGLIGIBLE) else average

        product = theta if averaged else g * (g if fisher else theta - m)
        change = precision_rate * (product * (fisher_weight if fisher else ess * s) + (s_p - s))
        s += change + real(0.5) * change * (change / s)
        floored += s < floor
        s = floor if s < floor else s

        move = (momentum_weight * average + (s_p * m - factor_eta[i])) / s
        clipped += abs(move) > clip
        move = clip if move > clip else move
        move = -clip if move < -clip else move
        mean[i], precision[i], momentum[i] = m - lr * move, s, average
    return clipped, floored


class NumbaKernels(Kernels):
    """Runs the compiled loops on the buffers' own memory."""

    def __init__(self, buffers: Buffers) -> None:
        super().__init__(buffers)
        self._address = 0
        self._arrays: dict[str, Array] = {}

    def _views(self) -> dict[str, Array]:
        # `Module.share_memory` moves the mean's storage, and would leave an old view dangling.
        address = self.buffers.mean.data_ptr() + self.buffers.sample.data_ptr()
        if address != self._address:
            self._address = address
            self._arrays = {name: flat.numpy() for name, flat in vars(self.buffers).items()}
        return self._arrays

    def configure(self, settings: Settings) -> None:
        super().configure(settings)
        self._settings = np.array(settings, self._views()["mean"].dtype)

    def sample(self) -> None:
        arrays = self._views()
        _sample(arrays["mean"], arrays["precision"], arrays["sample"], self.key, self.draws)
        self.draws += 1

    def update(self, averaged: bool) -> None:
        clipped, floored = _update(
            **self._views(), settings=self._settings, debias=self._next_debias(), averaged=averaged
        )
        self.clipped += clipped
        self.floored += floored
