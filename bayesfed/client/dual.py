"""A site's copy of its dual. It only saves traffic: the server has the truth, and sends it again
whenever the copy is lost, torn or out of date."""

from __future__ import annotations

import os
from pathlib import Path

from bayesfed.posterior.gaussian import Gaussian, Natural
from bayesfed.storage.files import digest, raw_bytes, writing


class DualCopy:
    """In memory, for a process that stays with one site."""

    _version = ""
    _dual: Natural | None = None

    def read(self, version: str, like: Gaussian) -> Natural | None:
        """Hand over the copy, if it is whole and is the one that the server means."""
        dual, self._dual = self._dual, None
        return dual if version == self._version else None

    def write(self, dual: Natural) -> str:
        """Return the copy's version."""
        self._dual, self._version = dual, digest(vars(dual))
        return self._version


class DualFile(DualCopy):
    """The bare bytes, overwritten in place. Their digest is the version, so any damage shows."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self, version: str, like: Gaussian) -> Natural | None:
        dual = Natural(
            like.mean.new_empty(like.mean.shape), like.mean.new_empty(like.variance.shape)
        )
        try:
            with self._path.open("rb") as file:
                for tensor in vars(dual).values():
                    file.readinto(raw_bytes(tensor))
        except OSError:
            return None
        return dual if digest(vars(dual)) == version else None

    def write(self, dual: Natural) -> str:
        with writing(self._path), open(self._path, "wb", opener=_without_emptying) as file:
            for tensor in vars(dual).values():
                file.write(raw_bytes(tensor))
        return digest(vars(dual))


def _without_emptying(path: str, flags: int) -> int:
    """Giving a file's blocks back and taking new ones costs more than the writing does."""
    return os.open(path, flags & ~os.O_TRUNC, 0o666)
