"""Named groups of tensors: in memory up to a budget, and on disk beyond it."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from bayesfed.storage import read_tensors, sync, write_tensors, writing

Item = Mapping[str, Tensor]

_SYNCS_AT_ONCE = 16
"""A file system serves syncs that wait together with one flush of its journal."""


class Stored(NamedTuple):
    file: str
    checksum: str


class Shelf:
    """Items are never changed in place, nor files rewritten, so a checkpoint is a list of files.

    A file that `settle` has named is not deleted here: an older checkpoint may still need it.
    """

    def __init__(
        self, folder: Path, budget: int, stored: Mapping[str, Stored] | None = None
    ) -> None:
        self._folder, self._room = folder, budget
        self._stored = dict(stored or {})
        self._held: dict[str, Item] = {}
        self._unsettled: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self._held or key in self._stored

    def __getitem__(self, key: str) -> Item:
        if key in self._held:
            return self._held[key]
        return read_tensors(self._folder / self._stored[key].file, verify=False)[0]

    def __setitem__(self, key: str, item: Item) -> None:
        self.drop(key)
        if _size(item) <= self._room:
            self._held[key] = item
            self._room -= _size(item)
        else:
            self._write(key, item)

    def drop(self, key: str) -> None:
        self._room += _size(self._held.pop(key, {}))
        stored = self._stored.pop(key, None)
        if stored and stored.file in self._unsettled:
            self._unsettled.remove(stored.file)
            (self._folder / stored.file).unlink(missing_ok=True)

    def move(self, key: str, to: str) -> None:
        self.drop(to)
        if key in self._held:
            self._held[to] = self._held.pop(key)
        if key in self._stored:
            self._stored[to] = self._stored.pop(key)

    def settle(self) -> dict[str, Stored]:
        """Make every item durable, and say where each one is."""
        for key in self._held.keys() - self._stored.keys():
            self._write(key, self._held[key])
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
                list(pool.map(sync, [self._folder / file for file in self._unsettled]))
            sync(self._folder)
        self._unsettled.clear()
        return dict(self._stored)

    def _write(self, key: str, item: Item) -> None:
        file = f"{uuid.uuid4().hex[:20]}.safetensors"
        self._stored[key] = Stored(file, write_tensors(self._folder / file, item, durable=False))
        self._unsettled.add(file)


def _size(item: Item) -> int:
    return sum(tensor.nbytes for tensor in item.values())
