"""`init`."""

import re
import shlex
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from bayesfed.errors import UserError

_COPIED = ("config.toml", "task.py", "README.md")


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The project's folder.")],
) -> None:
    """Write a small project that runs at once, and is a Flower App."""
    from bayesfed.settings.flower_app import project

    template = resources.files("bayesfed.cli") / "template"
    files = {name: (template / name).read_text(encoding="utf-8") for name in _COPIED}
    bundled = ["/config.toml", "*.py"]
    files["pyproject.toml"] = project(_app_name(folder), bundled, {"config": "config.toml"})
    try:
        if taken := [name for name in files if (folder / name).exists()]:
            raise UserError(f"{folder} already has {taken[0]}: choose another folder")
        if not (folder / ".gitignore").exists():  # Flower leaves these out of its bundle too.
            files[".gitignore"] = "/runs/\n/data/\n.venv/\n__pycache__/\n"
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write a project in {folder}: {error.strerror}") from None
    print(f"Wrote {', '.join(files)}. Next:\n")
    print(f"  cd {shlex.quote(str(folder))}\n  bayesfed run config.toml --out runs/first")


def _app_name(folder: Path) -> str:
    """Flower's rule: a letter, then letters, digits and hyphens, 32 at most."""
    words = "-".join(re.findall("[a-z0-9]+", folder.resolve().name.lower()))
    return words.lstrip("0123456789-")[:32].rstrip("-") or "federation"
