"""The tensors of a federation's state: the files of its checkpoint, cached within a budget."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from bayesfed.storage.files import sync, writing
from bayesfed.storage.spool import Budget
from bayesfed.storage.tensors import Tensors, create_tensors, digest, read_tensors, size_of

_SYNCS_AT_ONCE = 16
"""A file system serves syncs that wait together with one flush of its journal."""
_SMALL_BYTES, _IN_ONE_FILE = 2**16, 64
"""Small items share a file, since a file costs more than their bytes do."""
_LARGE_BYTES = 2**24
"""A larger item that must go to the disk anyway is cheap to map, and is never held."""


class Stored(NamedTuple):
    file: str
    checksum: str
    prefix: str = ""
    """Of the item's tensors, in a file that it shares."""


class TensorStore:
    """Items are never changed in place, nor files rewritten, so a checkpoint is a list of files.

    A file that `settle` has named is not deleted here: an older checkpoint may still need it.
    Only a `durable` store expects to be settled.
    """

    def __init__(
        self,
        folder: Path,
        budget: Budget,
        stored: Mapping[str, Stored] | None = None,
        durable: bool = False,
    ) -> None:
        self._folder, self._durable = folder, durable
        self.budget = budget
        self._stored = dict(stored or {})
        self._held: dict[str, Tensors] = {}
        self._unsettled: dict[str, Future[None] | None] = {}
        self._syncs = ThreadPoolExecutor(_SYNCS_AT_ONCE, "bayesfed-sync")

    def __contains__(self, key: str) -> bool:
        return key in self._held or key in self._stored

    def __getitem__(self, key: str) -> Tensors:
        if key in self._held:
            return self._held[key]
        stored = self._stored[key]
        return read_tensors(self._folder / stored.file, verify=False, prefix=stored.prefix)[0]

    def __setitem__(self, key: str, item: Tensors) -> None:
        self.put(key, item)

    def put(self, key: str, item: Tensors) -> str:
        """Store an item, and return its digest.

        Unless it is small it starts for the disk at once, so that `settle` has less to wait for.
        """
        self.drop(key)
        size = size_of(item)
        if not (self._durable and size > _LARGE_BYTES) and self.budget.take(size):
            self._held[key] = item
            if not self._durable or size <= _SMALL_BYTES:
                return digest(item)
        stored = self._stored[key] = self._write(item)
        if self._durable:
            self._start_sync(stored.file)
        return stored.checksum

    def drop(self, key: str) -> None:
        self.budget.give_back(size_of(self._held.pop(key, {})))
        stored = self._stored.pop(key, None)
        if stored and stored.file in self._unsettled:
            if syncing := self._unsettled.pop(stored.file):
                syncing.exception()  # Windows cannot delete an open file.
            (self._folder / stored.file).unlink(missing_ok=True)

    def move(self, key: str, to: str) -> None:
        self.drop(to)
        if key in self._held:
            self._held[to] = self._held.pop(key)
        if key in self._stored:
            self._stored[to] = self._stored.pop(key)

    def settle(self) -> dict[str, Stored]:
        """Make every item durable, and say where each one is."""
        small = sorted(self._held.keys() - self._stored.keys())
        for first in range(0, len(small), _IN_ONE_FILE):
            self._write_together(small[first : first + _IN_ONE_FILE])
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            syncs = [self._start_sync(file) for file in self._unsettled]
            sync(self._folder)
            for syncing in syncs:
                syncing.result()
        self._unsettled.clear()
        return dict(self._stored)

    def _write(self, item: Tensors) -> Stored:
        file = f"{uuid.uuid4().hex[:20]}.safetensors"
        checksum = create_tensors(self._folder / file, item)
        self._unsettled[file] = None
        return Stored(file, checksum)

    def _write_together(self, keys: list[str]) -> None:
        prefixes = {key: f"{number}/" for number, key in enumerate(keys)}
        file, checksum, _ = self._write(
            {prefixes[key] + name: t for key in keys for name, t in self._held[key].items()}
        )
        self._stored |= {key: Stored(file, checksum, prefixes[key]) for key in keys}

    def _start_sync(self, file: str) -> Future[None]:
        syncing = self._unsettled[file] or self._syncs.submit(sync, self._folder / file)
        self._unsettled[file] = syncing
        return syncing
