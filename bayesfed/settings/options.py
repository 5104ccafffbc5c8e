"""Declaring keys: each with its default, its range, its owner and the text that documents it."""

from __future__ import annotations

import functools
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from bayesfed.errors import UserError

Scalar = bool | int | float | str
Owner = Literal["server", "site", "process"]
"""Who sets a key.

server:  the server, which tells the sites. It is frozen when the run opens.
site:    each party for itself. It shapes the data, so it is frozen too.
process: each party for itself, and it may change when a run is resumed.
"""

AUTO = "auto"


@dataclass(frozen=True)
class Key:
    """A `closing` key acts only once the training is over, and may still change then."""

    default: Scalar = AUTO
    text: str = ""
    owner: Owner = "server"
    closing: bool = False
    choices: tuple[str, ...] = ()


def key(
    name: str,
    default: Any,
    text: str,
    owner: Owner = "server",
    closing: bool = False,
    **limits: Any,
) -> Any:
    """A field of `Options` that users set as `name`. `limits` are pydantic's, such as `gt=0`."""
    about: dict[str, Any] = {"owner": owner, "closing": closing}
    return Field(default, alias=name, description=text, json_schema_extra=about, **limits)


class Options(BaseModel):
    """A group of keys. `None` is what the user spells "auto"."""

    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )

    @classmethod
    @functools.cache
    def declared(cls) -> dict[str, Key]:
        keys = {}
        for name, field in cls.model_fields.items():
            about: Any = field.json_schema_extra or {}
            default = AUTO if field.default is None else field.default
            if not field.exclude:
                keys[field.alias or name] = Key(
                    default, field.description or "", choices=_choices(field.annotation), **about
                )
        return keys

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        """Validate those of `values` that belong to this group."""
        derived = {f.alias or n for n, f in cls.model_fields.items() if f.default is None}
        for name, known in cls.declared().items():
            if isinstance(values.get(name), bool) and not isinstance(known.default, bool):
                raise UserError(f"{name}={str(values[name]).lower()}: this key is not a yes or no")
        try:
            return cls.model_validate(
                {k: None if k in derived and v == AUTO else v for k, v in values.items()}
            )
        except ValidationError as error:
            first = error.errors()[0]
            cause = first["msg"].replace("Input should", "it should").removeprefix("Value error, ")
            if not first["loc"]:
                raise UserError(cause) from None
            name = str(first["loc"][0])
            if first["type"] == "string_pattern_mismatch":
                cause = f"it is not in the expected form. {cls.declared()[name].text}"
            raise UserError(f"{name}={values.get(name, AUTO)!r}: {cause}") from None

    def keyed(self) -> dict[str, Scalar]:
        """Every value, under the key and in the spelling that users write."""
        dumped = self.model_dump(by_alias=True)
        return {name: AUTO if value is None else value for name, value in dumped.items()}


def _choices(annotation: object) -> tuple[str, ...]:
    if typing.get_origin(annotation) is Literal:
        return typing.get_args(annotation)
    return tuple(choice for part in typing.get_args(annotation) for choice in _choices(part))
