"""What a method keeps at a site from round to round."""

from __future__ import annotations

import os
from pathlib import Path

from torch import Tensor

from bayesfed.errors import RunError, UserError
from bayesfed.posterior.gaussian import Gaussian, Natural
from bayesfed.storage.files import writing
from bayesfed.storage.tensors import Tensors, digest, raw_bytes, read_tensors, write_tensors

DUAL, ROUNDS = "dual.bin", "rounds"
_KEPT_ROUNDS = 2
"""Committed rounds to keep: the server falls back by one if its last checkpoint is damaged."""


class SiteState:
    """A `resident` site has one process to itself for the whole run."""

    def __init__(self, folder: Path, resident: bool = False) -> None:
        self._rounds = folder / ROUNDS
        self.dual = DualCopy() if resident else DualFile(folder / DUAL)

    def read(self, committed: int) -> tuple[dict[str, Tensor], float]:
        """The method's tensors, and the site's own dispersion, after the round `committed`."""
        try:
            tensors, about = read_tensors(self._rounds / f"{committed}.safetensors")
        except UserError as error:
            raise RunError(f"this site's state after round {committed} is lost: {error}") from None
        return tensors, about["noise_variance"]

    def write(self, round_: int, committed: int, tensors: Tensors, dispersion: float) -> None:
        """Store a round's result beside the last. It counts only once the server names it."""
        folder = self._rounds
        write_tensors(folder / f"{round_}.safetensors", tensors, {"noise_variance": dispersion})
        stored = sorted(int(f.stem) for f in folder.glob("*.safetensors") if f.stem.isdecimal())
        kept = [number for number in stored if number <= committed][-_KEPT_ROUNDS:]
        # Later rounds stay: a job that outran its timeout may finish after those that followed it.
        for number in stored:
            if number < round_ and number not in kept:
                (folder / f"{number}.safetensors").unlink(missing_ok=True)


class DualCopy:
    """A site's copy of its dual; here in memory, for a process that stays with one site.

    It only saves traffic: the server has the truth, and sends it whenever the copy is not that.
    """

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
