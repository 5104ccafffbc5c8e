"""The keys as Flower's run config, where each must be declared before `flwr run -c` can set it.

`python -m bayesfed.settings.flower_app pyproject.toml` brings a file's declarations up to date.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit

from bayesfed.errors import UserError
from bayesfed.settings.options import Scalar
from bayesfed.settings.reading import anchored, built_in_keys, flatten, read_config
from bayesfed.storage.files import write_text

UNSET = ""
"""What a key is declared as. A real default would override `config`, or a resumed run's value."""

_APP_KEYS: dict[str, Scalar] = {"config": UNSET, "out": UNSET, "resume": False}
CAST = Path("checkpoint", "simulation.json")
"""In a simulation's folder: the run's keys, and the site that each node plays."""
FAILURE = "failure"
"""A run config may name a file under this key, in which the ServerApp then leaves its error."""

_NOTE = (
    'Flower takes only declared keys; "" leaves one unset. After an upgrade of bayesfed, run',
    "python -m bayesfed.settings.flower_app pyproject.toml",
)
_PROJECT = """\
[project]
name = "{name}"
version = "0.1.0"
description = "A bayesfed federation"
# Flower would install these anew for each run. Install bayesfed beside Flower instead.
dependencies = []

[tool.flwr.app]
publisher = "bayesfed"
fab-include = [{files}]

[tool.flwr.app.components]
serverapp = "bayesfed.server.app:app"
clientapp = "bayesfed.client.app:app"

[tool.flwr.app.config]
"""


@dataclass(frozen=True)
class RunRequest:
    """What `flwr run` asks of the ServerApp."""

    given: dict[str, Scalar]
    out: Path
    resume: bool


def read_request(
    config: Mapping[str, Scalar], overridden: Collection[str], app: Path
) -> RunRequest:
    """Lay the run config over its `config` file. Relative paths start at the folder `app`."""
    keys = {key: value for key, value in config.items() if value != UNSET or key in overridden}
    keys.pop(FAILURE, None)
    file, out, resume = (keys.pop(key, default) for key, default in _APP_KEYS.items())
    if not Path(str(out)).is_absolute():
        raise UserError(
            f"out={out!r}: give the results' folder as an absolute path on the SuperLink's machine,"
            " like -c 'out=\"/srv/runs/a\"'"
        )
    if not isinstance(resume, bool):
        raise UserError(f"resume={resume!r}: give true or false, without quotes")
    given = read_config(app / str(file)) if file else {}
    return RunRequest(given | anchored(keys, app), Path(str(out)), resume)


def project(name: str, files: Collection[str], values: Mapping[str, Scalar]) -> str:
    """The pyproject.toml of a Flower App that bundles `files` and runs the installed bayesfed."""
    listed = ", ".join(f'"{pattern}"' for pattern in files)
    return redeclared(_PROJECT.format(name=name, files=listed), values)


def redeclared(text: str, values: Mapping[str, Scalar] | None = None) -> str:
    """A pyproject.toml with today's keys and these `values`. Others that were set are kept."""
    document: Any = tomlkit.parse(text)
    try:
        app = document["tool"]["flwr"]["app"]
        declared = flatten(app["config"].unwrap())
    except KeyError:
        raise UserError("the file has no [tool.flwr.app.config] table") from None
    table = tomlkit.table()
    for line in _NOTE:
        table.add(tomlkit.comment(line))
    # Dotted keys are quoted, so that `a` and `a.b` can stand side by side.
    table.update(_APP_KEYS | dict.fromkeys(built_in_keys(), UNSET) | declared | dict(values or {}))
    app["config"] = table
    return tomlkit.dumps(document)


if __name__ == "__main__":
    path = Path(sys.argv[1] if sys.argv[1:] else "pyproject.toml")
    write_text(path.resolve(), redeclared(path.read_text(encoding="utf-8")))
