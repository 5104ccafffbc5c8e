"""Where a model runs, and on how many threads."""

import math
import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from bayesfed.errors import UserError
from bayesfed.settings import Settings

CPU = torch.device("cpu")

_WIDE_LAYER, _MANY_WEIGHTS = 1024, 250_000
"""Below these, sharing a step among threads costs more than it saves."""


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return CPU
    device = torch.device("cuda" if name == "auto" else name)
    if (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"device={name}, but torch sees {torch.cuda.device_count()} CUDA devices")
    return device


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def memory_bytes() -> float:
    """What the machine has, or its container's limit; infinite where the system does not say."""
    limits = [math.inf]
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def thread_count(settings: Settings, module: nn.Module | None = None) -> int:
    """One for a small model, which more would slow down; else this process's share of the cores.

    Without the `module`, a model of the user's own counts as large.
    """
    if settings.model_kind in ("auto", "linear", "mlp", "cnn"):
        small = max(map(int, settings.model_hidden.split(","))) <= _WIDE_LAYER
    else:
        sizes = [p.numel() for p in module.parameters()] if module is not None else [_MANY_WEIGHTS]
        small = sum(sizes) < _MANY_WEIGHTS
    return settings.threads or (1 if small else max(1, cores() // (settings.workers or 1)))
