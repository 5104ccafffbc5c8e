"""Finding the user's own functions by name."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from bayesfed.errors import UserError


def resolve(key: str, name: str) -> Callable[..., Any]:
    """The function that `key` names as `module:function` or `file.py:function`."""
    where, _, attribute = name.rpartition(":")
    if not where:
        raise UserError(f"{key}={name} is not built in, nor module:function, nor file.py:function")
    try:
        module = _from_file(Path(where)) if where.endswith(".py") else _by_name(where)
    except Exception as error:
        raise UserError(f"{key}: cannot import {where}: {error}") from error
    function = getattr(module, attribute, None)
    if not callable(function):
        raise UserError(f"{key}: {where} has no function {attribute!r}")
    return function  # type: ignore[no-any-return]


def _by_name(name: str) -> ModuleType:
    _search(Path.cwd())
    return importlib.import_module(name)


def _from_file(path: Path) -> ModuleType:
    # Named by content too, so that a file edited between two runs in one process is read again.
    identity = hashlib.sha256(bytes(path.absolute()) + path.read_bytes()).hexdigest()[:12]
    name = f"_bayesfed_{path.stem}_{identity}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        _search(path.absolute().parent)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
