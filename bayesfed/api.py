"""Running a whole federation on this machine from Python."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from bayesfed.engines.grpc import GrpcEngine
from bayesfed.engines.local import local_engine
from bayesfed.errors import UserError
from bayesfed.inference.saved import SUMMARY, read_metrics
from bayesfed.server.loop import Engine, Watcher, run_server
from bayesfed.settings.reading import anchored, read_config
from bayesfed.storage.files import read_json

_ENGINES: dict[str, Engine] = {"local": local_engine, "grpc": GrpcEngine}


@dataclass(frozen=True)
class Run:
    """A finished run: its folder, its summary.json and the lines of its metrics.jsonl."""

    path: Path
    summary: dict[str, Any]
    metrics: list[dict[str, Any]]

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def run(
    settings: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    model: str | nn.Module | Callable[..., nn.Module] | None = None,
    data: Any = None,
    engine: str = "local",
    resume: bool = False,
    on_round: Watcher | None = None,
) -> Run:
    """Train with these keys, or with those of a TOML file, and write the results to `out`.

    `model` is a module, which is copied and never changed, or a function that makes one. `data` is
    an (inputs, targets) pair, a Dataset, a DataFrame, a dict of site name to any of these, or a
    function that gives one. The keys `method`, `likelihood` and `model.loss` take objects too. No
    object is stored, so give them again to resume.

    `on_round` is given each round's line of metrics and the number of rounds in all.

    Raises:
        UserError: for a mistake in the settings or the data.
        RunError: if the run cannot go on. Its finished rounds are kept for `resume=True`.
    """
    if out is None:
        raise UserError("give out=, the folder for the results")
    if engine not in _ENGINES:
        raise UserError(f"engine={engine!r}: choose {' or '.join(_ENGINES)}")
    if settings is None or isinstance(settings, Mapping):
        given = anchored(settings or {}, Path.cwd())
    else:
        given = read_config(Path(settings))
    objects = {"model.kind": model, "data.source": data}
    given |= anchored({k: v for k, v in objects.items() if v is not None}, Path.cwd())
    folder, watch = Path(out), on_round or (lambda line, rounds: None)
    run_server(given, folder, _ENGINES[engine], resume=resume, simulation=True, watch=watch)
    return Run(folder, read_json(folder / SUMMARY), read_metrics(folder))
