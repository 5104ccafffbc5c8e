"""Reading settings from a file and a command line, with errors that name the key."""

from __future__ import annotations

import difflib
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from bayesfed.errors import UserError
from bayesfed.settings.keys import KEYS, OWN, Scalar, Settings, names_a_file

CONFIG_FORMAT = 1

_PATH_KEYS = ("data.path", "data.ood", "tls.ca", "tls.cert", "tls.key", "tls.revoked")
_DERIVED = {str(f.alias) for f in Settings.model_fields.values() if f.default is None}
_FLAGS = {key for key, known in KEYS.items() if isinstance(known.default, bool)}
_FAMILIES = {
    "bayes-admm": ("diagonal", "full", "isotropic"),
    "fedivon": ("diagonal", "full"),
    "pvi": ("diagonal", "full"),
    "local": ("diagonal", "full"),
    "pooled": ("diagonal", "full"),
}


def parse(given: Mapping[str, Any]) -> Settings:
    """Validate keys and values. Tables are flattened to dotted keys."""
    flat = flatten(given)
    values = {k: None if k in _DERIVED and v == "auto" else v for k, v in flat.items()}
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0])
        cause = first["msg"].replace("Input should", "it should")
        if first["type"] == "string_pattern_mismatch":
            cause = f"it is not in the expected form. {KEYS[key].text}"
        raise UserError(f"{key}={flat[key]!r}: {cause}") from None
    if settings.family not in (None, *_FAMILIES.get(settings.method, ("diagonal",))):
        raise UserError(f"method={settings.method} does not work with family={settings.family}")
    if settings.family == "full" and settings.method == "fedivon" and settings.aggregate == "w2":
        raise UserError("aggregate=w2 needs family=diagonal")
    _check_personalizer(settings)
    return settings


def _check_personalizer(settings: Settings) -> None:
    """Refuse now what would otherwise fail only after all the training."""
    name = settings.personalize
    if settings.projection_lambda is not None and settings.projection_radius is not None:
        raise UserError("give projection.lambda or projection.radius, and set the other to auto")
    if 0 < settings.prior_beta < 1e-6:
        raise UserError(f"prior.beta={settings.prior_beta}: it should be 0, or at least 1e-6")
    if settings.method == "local" and name not in ("auto", "none"):
        raise UserError(f"personalize={name} needs a global model, and method=local has none")
    if settings.method in ("fedavg", "fedprox") or settings.family == "isotropic":
        cause = "family=isotropic" if settings.family == "isotropic" else settings.method
        if name in ("prior", "hierarchical"):
            raise UserError(f"personalize={name} needs variances, and {cause} learns none")
        if settings.projection_metric == "rkl":
            raise UserError(f"projection.metric=rkl needs variances, and {cause} learns none")


def flatten(given: Mapping[str, Any], prefix: str = "") -> dict[str, Scalar]:
    """Dotted keys with scalar values; an unknown key is an error that names the nearest."""
    flat: dict[str, Scalar] = {}
    for name, value in given.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{key}.")
            continue
        if key not in KEYS:
            raise UserError(f"unknown key {key!r}; the nearest is {_nearest(key)!r}")
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, int) and abs(value) >= 2**64:
            raise UserError(f"{key}: the number is too large")
        if isinstance(value, str) and re.search("[\0\ud800-\udfff]", value):
            raise UserError(f"{key}={value!r}: it holds a NUL, or bytes that are not UTF-8")
        if not isinstance(value, Scalar):
            raise UserError(f'{key}={value!r}: give one value; write a list as text, like "a,b"')
        if isinstance(value, bool) and key not in _FLAGS:
            raise UserError(f"{key}={str(value).lower()}: this key is not a yes or no")
        flat[key] = value
    return flat


def _nearest(key: str) -> str:
    tails = [known for known in KEYS if known.endswith(f".{key}")]
    return (tails or difflib.get_close_matches(key.replace("_", "-"), KEYS, 1, cutoff=0))[0]


def gather(arguments: Sequence[str]) -> dict[str, Scalar]:
    """The keys of `[CONFIG.toml] [KEY=VALUE ...]`, the later ones winning."""
    given: dict[str, Scalar] = {}
    for position, argument in enumerate(arguments):
        key, equals, value = argument.partition("=")
        if position == 0 and (not equals or (key not in KEYS and argument.endswith(".toml"))):
            given |= read_config(Path(argument))
        elif not equals:
            raise UserError(f"{argument!r} is not KEY=VALUE; a config file must come first")
        else:
            quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
            given |= anchored({key.strip(): value[1:-1] if quoted else value}, Path.cwd())
    return given


def read_config(path: Path) -> dict[str, Scalar]:
    """The keys of a TOML file. Its relative paths start at its own folder."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"cannot read the config file {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML in UTF-8: {error}") from None
    if table.pop("format", CONFIG_FORMAT) != CONFIG_FORMAT:
        raise UserError(f"{path} was written by a newer bayesfed; upgrade to read it")
    return anchored(table, path.absolute().parent)


def anchored(given: Mapping[str, Any], folder: Path) -> dict[str, Scalar]:
    """Flatten `given` and make its paths absolute, so that they hold from any directory."""
    flat = flatten(given)
    for key, value in flat.items():
        if not isinstance(value, str) or not value:
            continue
        file, _, function = value.rpartition(":")
        if key in _PATH_KEYS or (key == "data.split" and names_a_file(key, value)):
            flat[key] = _absolute(value, folder)
        elif names_a_file(key, value) and file.endswith(".py"):
            flat[key] = f"{_absolute(file, folder)}:{function}"
    return flat


def _absolute(path: str, folder: Path) -> str:
    return os.path.normpath(folder / os.path.expanduser(path))  # noqa: PTH111 (never raises)


def at_site(shared: Mapping[str, Scalar], own: Mapping[str, Scalar]) -> Settings:
    """A site's settings: the server's keys, completed by the site's own paths and code."""
    merged = dict(own)
    for key, value in shared.items():
        if key not in KEYS:
            raise UserError(f"the server set {key!r}, which this bayesfed does not know: upgrade")
        if KEYS[key].owner != "server":
            continue
        if names_a_file(key, value):
            if not names_a_file(key, own.get(key, KEYS[key].default)):
                raise UserError(f"the server's {key} is {OWN}: give this site its own {key}")
        elif key == "data.source" and own.get(key, value) != value:
            raise UserError(f"the server's data.source is {value}, and this site's is not")
        elif key == "data.drop":
            merged[key] = ",".join(dict.fromkeys(filter(None, [str(value), str(own.get(key, ""))])))
        elif value != "":
            merged[key] = value
    return parse(merged)
