"""Randomness derived from names, so that order, engine and restarts never change a result."""

import hashlib
import json

import torch


def derive(seed: int, *purpose: int | str) -> int:
    """A 63-bit seed that depends on `seed` and on every part of `purpose`."""
    digest = hashlib.blake2b(json.dumps([seed, *purpose]).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generator(seed: int, *purpose: int | str) -> torch.Generator:
    """A CPU generator for one purpose."""
    return torch.Generator().manual_seed(derive(seed, *purpose))
