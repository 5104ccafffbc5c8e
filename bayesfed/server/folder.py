"""A run's folder: whether it may be written to, and its config.toml and metrics.jsonl."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from bayesfed.errors import UserError
from bayesfed.inference.saved import METRICS, POSTERIOR, REPORT, SUMMARY, read_metrics
from bayesfed.models.network import model_kind
from bayesfed.server.checkpoint import Checkpoint, Manifest
from bayesfed.settings import KEYS, Scalar, Settings, parse
from bayesfed.settings.keys import CLOSING_KEYS
from bayesfed.settings.reading import CONFIG_FORMAT
from bayesfed.storage.files import FORMAT, read_json, write_json, write_text, writing

CONFIG = "config.toml"
_GIVEN = "given.json"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoint = path, Checkpoint(path)

    def holds_a_run(self) -> bool:
        """A run that never finished a round has nothing to lose."""
        outputs = (CONFIG, METRICS, POSTERIOR, SUMMARY, REPORT)
        return any(self.checkpoint.rounds()) or any((self.path / n).exists() for n in outputs)

    def refuse_if_taken(self) -> None:
        if self.holds_a_run():
            raise UserError(
                f"{self.path} already holds a run, or files named like one: continue it with"
                " --resume, or choose another --out"
            )

    def check(self, given: Mapping[str, Scalar], resume: bool) -> None:
        """Refuse what can be refused before the folder is made or locked."""
        if not resume:
            parse(given)
            self.refuse_if_taken()
        elif not (given or self.checkpoint.folder.exists()):
            raise UserError(f"{self.path} holds no run to resume")

    def take_up(
        self, given: Mapping[str, Scalar], resume: bool
    ) -> tuple[dict[str, Scalar], Manifest | None]:
        """The run's keys, and its state if there is any to resume."""
        note = self.checkpoint.folder / _GIVEN
        if not resume:
            self.refuse_if_taken()
            self.checkpoint.forget_opening()
        elif saved := self.checkpoint.latest():
            _reconcile(saved, given)
            self._trim_metrics(saved)
            return saved.given, saved
        elif self.holds_a_run():
            raise UserError(f"{self.path} has no checkpoint, so it cannot be resumed")
        elif note.exists():
            given = {**read_json(note)["given"], **given}
        elif not given:
            raise UserError(f"{self.path} holds no run to resume")
        parse(given)
        write_json(note, {"given": dict(given)})
        return dict(given), None

    def write_config(self, settings: Settings) -> None:
        tables: dict[str, Any] = {"format": CONFIG_FORMAT}
        for key, value in settings.keyed().items():
            table, _, name = key.rpartition(".")
            (tables.setdefault(table, {}) if table else tables)[name] = value
        write_text(self.path / CONFIG, tomli_w.dumps(tables))

    def append_metrics(self, line: Mapping[str, Any]) -> None:
        with (
            writing(self.path / METRICS),
            (self.path / METRICS).open("a", encoding="utf-8") as file,
        ):
            file.write(_text(line))
            file.flush()
            os.fsync(file.fileno())

    def write_metrics(self, lines: list[dict[str, Any]]) -> None:
        write_text(self.path / METRICS, "".join(map(_text, lines)))

    def _trim_metrics(self, saved: Manifest) -> None:
        """Exactly one line for each committed round, wherever a crash came."""
        found = read_metrics(self.path)
        lines = [line for line in found if line["round"] < saved.ledger.round]
        if saved.line or found:
            self.write_metrics([*lines, saved.line] if saved.line else [])


def _text(line: Mapping[str, Any]) -> str:
    return json.dumps({"format": FORMAT, **line}) + "\n"


def _reconcile(saved: Manifest, given: Mapping[str, Scalar]) -> None:
    """Lay new keys over the stored ones, refusing any that would make the run a different one."""
    stored, asked = parse(saved.given), parse({**saved.given, **given})
    before, resolved, after = stored.keyed(), resolved_settings(saved).keyed(), asked.keyed()
    changed = [key for key in given if after[key] not in (before[key], resolved[key])]
    # A server fills in data.sites as it starts, and the horizon is stored.
    changed = [k for k in changed if not (k in ("data.sites", "rounds") and after[k] == "auto")]
    for key in changed:
        free = KEYS[key].owner == "process" or key in ("rounds", "data.path")
        if not free and not key.startswith(CLOSING_KEYS):
            raise UserError(
                f"{key} was {resolved[key]!r} and cannot become {after[key]!r} in a resumed run:"
                " leave it out, or start a new run"
            )
    segments = saved.ledger.segments
    if "rounds" in changed and asked.rounds is not None:
        if asked.rounds < segments[-1]:
            raise UserError(f"rounds was {segments[-1]} and cannot become fewer in a resumed run")
        segments.append(asked.rounds)
    if any(key == "rounds" or key.startswith(CLOSING_KEYS) for key in changed):
        saved.closed = False
    saved.given |= {key: given[key] for key in changed if key != "rounds"}


def resolved_settings(saved: Manifest) -> Settings:
    """The settings with every derived value filled in."""
    settings = saved.tuning.into(parse(saved.given))
    update = {"rounds": saved.ledger.segments[-1], "model_kind": model_kind(settings, saved.data)}
    return settings.model_copy(update=update)
