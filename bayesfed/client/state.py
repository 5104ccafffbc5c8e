"""A site's state folder: what it carries from round to round, and at the end its model."""

from __future__ import annotations

from pathlib import Path

from bayesfed.client.dual import DualCopy, DualFile
from bayesfed.errors import RunError, UserError
from bayesfed.inference.saved import POSTERIOR, SITE_FILES
from bayesfed.posterior.weights import Weights
from bayesfed.storage.files import read_json, read_tensors, write_json, write_tensors, writing

_OWNER = "site.json"
_DUAL = "dual.bin"
_ROUNDS = "rounds"
_KEPT_ROUNDS = 2
"""Committed rounds to keep: the server falls back by one if its last checkpoint is damaged."""


class State:
    """A `resident` site has one process to itself for the whole run."""

    def __init__(self, folder: Path, site: str, resident: bool = False) -> None:
        self.folder, self._site, self._run_id = folder, site, ""
        self.dual = DualCopy() if resident else DualFile(folder / _DUAL)

    def check(self) -> str | None:
        """Refuse a folder that belongs to something else, and return the run that it holds."""
        if not (self.folder / _OWNER).exists():
            if taken := [name for name in (*SITE_FILES, _ROUNDS) if (self.folder / name).exists()]:
                raise UserError(f"{self.folder} holds {taken[0]} and is not a site's state folder")
            return None
        owner = read_json(self.folder / _OWNER)
        if owner.get("site") != self._site:
            raise UserError(
                f"{self.folder} is the state of site {owner.get('site')!r}, not {self._site!r}"
            )
        return str(owner.get("run_id"))

    def claim(self, run_id: str) -> None:
        """Use the folder for this run. An earlier run's files move to `previous/`."""
        if run_id == self._run_id:
            return
        earlier, previous = self.check(), self.folder / "previous"
        with writing(self.folder):
            # The owner changes between the two moves, so a crash never mixes two runs' files.
            if earlier != run_id:
                (self.folder / _DUAL).unlink(missing_ok=True)
                if earlier:
                    _move(self.folder, previous / earlier)
                write_json(self.folder / _OWNER, {"site": self._site, "run_id": run_id})
            _move(previous / run_id, self.folder)
        self._run_id = run_id

    def has_model(self, run_id: str) -> bool:
        return self.check() == run_id and (self.folder / POSTERIOR).exists()

    def own(self, committed: int) -> tuple[Weights, float]:
        """The site's private weights and noise variance after the round `committed`."""
        try:
            tensors, about = read_tensors(self.folder / _ROUNDS / f"{committed}.safetensors")
        except UserError as error:
            raise RunError(f"this site's state after round {committed} is lost: {error}") from None
        return Weights.from_packed(tensors), about["noise_variance"]

    def keep_own(
        self, round_: int, committed: int, weights: Weights, noise_variance: float
    ) -> None:
        """Store a round's result beside the last. It counts only once the server names it."""
        folder = self.folder / _ROUNDS
        about = {"noise_variance": noise_variance}
        write_tensors(folder / f"{round_}.safetensors", weights.packed(), about)
        stored = sorted(int(f.stem) for f in folder.glob("*.safetensors") if f.stem.isdecimal())
        kept = [number for number in stored if number <= committed][-_KEPT_ROUNDS:]
        # Later rounds stay: a job that outran its timeout may finish after those that followed it.
        for number in stored:
            if number < round_ and number not in kept:
                (folder / f"{number}.safetensors").unlink(missing_ok=True)


def _move(source: Path, target: Path) -> None:
    """Move one run's files from one folder to another."""
    for name in (*SITE_FILES, _ROUNDS):
        if (source / name).exists():
            target.mkdir(parents=True, exist_ok=True)
            (source / name).replace(target / name)
