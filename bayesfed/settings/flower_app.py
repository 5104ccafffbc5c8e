"""The keys as Flower's run config, where each must be declared before `flwr run -c` can set it.

`python -m bayesfed.settings.flower_app pyproject.toml` brings a file's declarations up to date.
"""

from __future__ import annotations

import re
import sys
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from bayesfed.errors import UserError
from bayesfed.settings.keys import KEYS, Scalar
from bayesfed.settings.reading import anchored, flatten, read_config

UNSET = ""
"""What a key is declared as. A real default would override `config`, or a resumed run's value."""

_APP_KEYS: dict[str, Scalar] = {"config": UNSET, "out": UNSET, "resume": False}
_HEADER = "[tool.flwr.app.config]\n"
_TABLE = re.compile(rf"^{re.escape(_HEADER)}(?:(?!\[).*\n?)*", re.MULTILINE)
_NOTE = (
    '# Flower takes only declared keys; "" leaves one unset. After an upgrade of bayesfed, run\n'
    "# python -m bayesfed.settings.flower_app pyproject.toml\n"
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

"""


@dataclass(frozen=True)
class Request:
    """What `flwr run` asks of the ServerApp."""

    given: dict[str, Scalar]
    out: Path
    resume: bool


def read_request(config: Mapping[str, Scalar], overridden: Collection[str], app: Path) -> Request:
    """Lay the run config over its `config` file. Relative paths start at the folder `app`."""
    keys = {key: value for key, value in config.items() if value != UNSET or key in overridden}
    file, out, resume = (keys.pop(key, default) for key, default in _APP_KEYS.items())
    if not Path(str(out)).is_absolute():
        raise UserError(
            f"out={out!r}: give the results' folder as an absolute path on the SuperLink's machine,"
            " like -c 'out=\"/srv/runs/a\"'"
        )
    if not isinstance(resume, bool):
        raise UserError(f"resume={resume!r}: give true or false, without quotes")
    given = read_config(app / str(file)) if file else {}
    return Request(given | anchored(keys, app), Path(str(out)), resume)


def declarations(values: Mapping[str, Scalar]) -> str:
    """The table of every key. Dotted keys are quoted, so `a` and `a.b` can stand side by side."""
    return _HEADER + _NOTE + tomli_w.dumps(_APP_KEYS | dict.fromkeys(KEYS, UNSET) | dict(values))


def project(name: str, files: Collection[str], values: Mapping[str, Scalar]) -> str:
    """The pyproject.toml of a Flower App that bundles `files` and runs the installed bayesfed."""
    listed = ", ".join(f'"{pattern}"' for pattern in files)
    return _PROJECT.format(name=name, files=listed) + declarations(values)


def redeclared(text: str) -> str:
    """A pyproject.toml with today's keys. Values that were set are kept."""
    if (table := _TABLE.search(text)) is None:
        raise UserError(f"the file has no {_HEADER.strip()} table")
    declared = tomllib.loads(table[0])["tool"]["flwr"]["app"]["config"]
    values = {key: declared.pop(key) for key in _APP_KEYS if key in declared}
    values |= flatten({key: value for key, value in declared.items() if value != UNSET})
    rest = text[table.end() :]
    return text[: table.start()] + declarations(values) + ("\n" + rest if rest else "")


if __name__ == "__main__":
    path = Path(sys.argv[1] if sys.argv[1:] else "pyproject.toml")
    path.write_text(redeclared(path.read_text(encoding="utf-8")), encoding="utf-8")
