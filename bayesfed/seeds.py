"""Randomness derived from names, so that order, engine and restarts never change a result."""

import hashlib
import json
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_GLOBAL_GENERATORS = threading.RLock()


def derive(seed: int, *purpose: int | str) -> int:
    """A 63-bit seed that depends on `seed` and on every part of `purpose`."""
    digest = hashlib.blake2b(json.dumps([seed, *purpose]).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generator(seed: int, *purpose: int | str) -> torch.Generator:
    """A CPU generator for one purpose."""
    return torch.Generator().manual_seed(derive(seed, *purpose))


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators that users' code draws on, and put them back afterwards."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with _GLOBAL_GENERATORS, torch.random.fork_rng(gpus):
        before = random.getstate(), np.random.get_state()
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(before[0])
            np.random.set_state(before[1])
