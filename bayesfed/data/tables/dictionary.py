"""A data dictionary in Frictionless Table Schema, and a site's mapping onto it.

A dictionary may come from a server, so its size is bounded and it holds nothing that is run.
"""

import json
import logging
import tomllib
from collections import Counter
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic import Field as Limits
from pydantic.alias_generators import to_camel

from bayesfed.data.tables.options import MAX_CATEGORIES, MAX_COLUMNS, MAX_MAGNITUDE, MAX_TEXT
from bayesfed.data.tables.text import label_key, listed, name_key, plain_number, quoted, tidy
from bayesfed.errors import UserError

log = logging.getLogger("bayesfed")

MAX_DICTIONARY = 1 << 20  # Characters. It goes twice into each plan, and a plan may have 8 MiB.
_NUMERIC = ("number", "integer", "year")
_UNCHECKED = ("pattern", "minLength", "maxLength", "jsonSchema", "foreignKeys", "uniqueKeys")
_SLIP = 0.85  # The likeness at which an unknown property is taken for a misspelled one.


def _text(value: object) -> object:
    """JSON's numbers and truth values as a cell would spell them."""
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    return tidy(value) if isinstance(value, str) else value


def _value(item: object) -> object:
    return _text(item.get("value") if isinstance(item, Mapping) else item)


_Text = Annotated[str, Limits(max_length=MAX_TEXT), BeforeValidator(_text)]
_Values = Annotated[
    list[Annotated[_Text, BeforeValidator(_value)]], Limits(max_length=MAX_CATEGORIES)
]
_Number = Annotated[float, Limits(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]


class _Part(BaseModel):
    """The standard allows any further property, but one that is nearly ours is a slip."""

    model_config = ConfigDict(frozen=True, alias_generator=to_camel, allow_inf_nan=False)
    misplaced: ClassVar[Mapping[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _no_slips(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        known = {to_camel(name).lower(): to_camel(name) for name in cls.model_fields}
        for name in map(str, given):
            if name in cls.misplaced:
                raise ValueError(f"{name} should be {cls.misplaced[name]}")
            if name not in (*known.values(), "categoriesOrdered") and (
                close := get_close_matches(name[:40].strip().lower(), known, 1, _SLIP)
            ):
                raise ValueError(f"{quoted(name)} should be {known[close[0]]}")
        return {name: value for name, value in given.items() if value is not None}


class Constraints(_Part):
    misplaced = {"min": "minimum", "max": "maximum"} | dict.fromkeys(
        ("categories", "missingValues"), "on the field, outside constraints"
    )

    required: bool = False
    unique: bool = False
    enum: _Values | None = None
    minimum: _Number | None = None
    maximum: _Number | None = None
    exclusive_minimum: _Number | None = None
    exclusive_maximum: _Number | None = None


class Category(_Part):
    value: _Text
    label: _Text = ""


class Field(_Part):
    misplaced = {"levels": "categories", "missing": "missingValues"} | dict.fromkeys(
        ("enum", "minimum", "maximum", "min", "max", "required"), "inside constraints"
    )

    name: Annotated[_Text, Limits(min_length=1)]
    type: Literal[
        "string", "number", "integer", "boolean", "year", "date", "time", "datetime", "yearmonth",
        "duration", "object", "array", "list", "geopoint", "geojson", "any",
    ] = "any"  # fmt: skip
    constraints: Constraints = Constraints()
    categories: Annotated[list[Category], Limits(max_length=MAX_CATEGORIES)] | None = None
    missing_values: _Values | None = None
    true_values: _Values = ["true", "1"]
    false_values: _Values = ["false", "0"]
    decimal_char: Literal[".", ","] | None = None
    group_char: Annotated[str, Limits(pattern=r"^[^0-9eE+-]?$")] = ""
    bare_number: bool = True

    @model_validator(mode="before")
    @classmethod
    def _one_form(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        given = dict(given)
        if isinstance(items := given.get("categories"), list):
            given["categories"] = [i if isinstance(i, Mapping) else {"value": i} for i in items]
        limits = given.get("constraints")
        if isinstance(limits, Mapping) and given.get("type") not in _NUMERIC:
            bounds = [name for name in limits if str(name).lower().endswith("imum")]
            if bounds and given.get("type", "any") in ("string", "any"):
                raise ValueError(f"{bounds[0]} needs the type number or integer")
            given["constraints"] = {n: v for n, v in limits.items() if n not in bounds}
        return given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        low, high = self.constraints.minimum, self.constraints.maximum
        if low is not None and high is not None and low > high:
            raise ValueError("its minimum is above its maximum")
        if self.group_char and self.group_char == self.decimal_char:
            raise ValueError("its groupChar is its decimalChar")
        if set(map(label_key, self.true_values)) & set(map(label_key, self.false_values)):
            raise ValueError("a value is both true and false")
        if self.levels == []:
            raise ValueError("it allows no value")
        keys = [label_key(level) for level in self.levels or ()]
        if len(set(keys)) < len(keys):
            twice = (level for level in self.levels or () if keys.count(label_key(level)) > 1)
            raise ValueError(f"{listed(twice)} would be one category, as case is ignored")
        return self

    @property
    def numeric(self) -> bool:
        return self.type in _NUMERIC

    @cached_property
    def levels(self) -> list[str] | None:
        """The values that it allows, if it lists them."""
        if self.type == "boolean":
            return ["false", "true"]
        allowed = self.constraints.enum
        if self.categories is not None:
            values = [category.value for category in self.categories]
            keys = set(map(label_key, values if allowed is None else allowed))
            allowed = [value for value in values if label_key(value) in keys]
        if allowed is None:
            return None
        return [label_key(value) if self.numeric else value for value in allowed if value]

    @cached_property
    def spellings(self) -> dict[str, str]:
        """The level that each label key stands for. A category's label does for its value."""
        if self.type == "boolean":
            sides = (("false", self.false_values), ("true", self.true_values))
            return {label_key(value): side for side, values in sides for value in values}
        own = {label_key(level): level for level in self.levels or ()}
        named = ((label_key(c.label), label_key(c.value)) for c in self.categories or () if c.label)
        return {label: own[value] for label, value in named if value in own} | own


class Dictionary(_Part):
    misplaced = {"missing": "missingValues"}

    fields: Annotated[list[Field], Limits(min_length=1, max_length=MAX_COLUMNS)]
    missing_values: _Values = []
    primary_key: Annotated[
        _Values, BeforeValidator(lambda key: [key] if isinstance(key, str) else key)
    ] = []

    @cached_property
    def by_key(self) -> dict[str, Field]:
        return {name_key(field.name): field for field in self.fields}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if twice := [f.name for f in self.fields if self.by_key[name_key(f.name)] is not f]:
            raise ValueError(f"two fields are named {quoted(twice[0])}")
        if lacking := [name for name in self.primary_key if name_key(name) not in self.by_key]:
            raise ValueError(f"primaryKey has {quoted(lacking[0])}, which is no field")
        return self

    def marks(self, field: Field) -> set[str]:
        """The label keys that mean missing. A field's own list replaces the schema's."""
        own = self.missing_values if field.missing_values is None else field.missing_values
        return {"", *map(label_key, own)}


class Conversion(BaseModel):
    """How a site's file differs from the dictionary in one field."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    column: _Text = ""
    missing: _Values | None = None
    codes: dict[_Text, _Text] = {}
    multiply: _Number = 1.0
    divide: Annotated[_Number, Limits(gt=0)] = 1.0
    add: _Number = 0.0

    @property
    def rescales(self) -> bool:
        return (self.multiply, self.divide, self.add) != (1, 1, 0)

    def marks(self, declared: set[str]) -> set[str]:
        """The file's missing codes. In other units, a list of its own replaces the numeric ones."""
        if self.missing is not None and self.rescales:
            declared = {mark for mark in declared if plain_number(mark) is None}
        return declared | set(map(label_key, self.missing or ()))


def is_contents(value: str) -> bool:
    """Whether `data.dictionary` holds the JSON itself, and not a path."""
    return value.startswith("{")


def load_dictionary(value: str) -> Dictionary:
    return _parsed(value) if is_contents(value) else _dictionary(_document(Path(value)), value)


def dictionary_contents(value: str) -> str:
    """What a server sends and keeps: only the properties that act, so no title or comment."""
    if not value:
        return ""
    text = load_dictionary(value).model_dump_json(by_alias=True, exclude_defaults=True)
    _parsed(text)  # It must pass the sites' limit.
    return text


def load_mapping(path: Path, dictionary: Dictionary) -> dict[str, Conversion]:
    """The conversions, by the key of their field."""
    if path.is_dir():
        raise UserError(f"data.mapping={path} is a folder, but here it must be one site's file.")
    document = _document(path)
    if not isinstance(document, dict):
        raise UserError(f"{path} must have an entry for each field that the site maps.")
    mapping: dict[str, Conversion] = {}
    for name, entry in document.items():
        where, key = f"{path}, {quoted(name)}", name_key(name)
        own = _valid(Conversion, {"column": entry} if isinstance(entry, str) else entry, where)
        if (field := dictionary.by_key.get(key)) is None or key in mapping:
            raise UserError(
                f"{where}: each entry needs a field of its own. The dictionary has "
                f"{listed((field.name for field in dictionary.fields), 20)}."
            )
        if own.rescales and (field.levels or not field.numeric):
            raise UserError(f"{where}: only amounts have units. Use `codes` for categories.")
        codes = sorted(mark for mark in dictionary.marks(field) if (plain_number(mark) or 0) > 0)
        if own.rescales and codes and own.missing is None:
            raise UserError(
                f"{where}: the missing code {codes[0]} could be a value in this file's unit. List "
                "the file's own codes in `missing`, even if there are none."
            )
        if len(set(map(label_key, own.codes))) < len(own.codes):
            raise UserError(f"{where}: two of its codes differ only in case.")
        if own.column and name_key(own.column) in (name_key(c.column) for c in mapping.values()):
            raise UserError(f"{where}: the column {quoted(own.column)} is mapped twice.")
        mapping[key] = own
    return mapping


@lru_cache(maxsize=2)
def _parsed(text: str) -> Dictionary:
    if len(text) > MAX_DICTIONARY:
        raise UserError(f"data.dictionary has over {MAX_DICTIONARY:,} characters, the limit.")
    try:
        document = json.loads(text, object_pairs_hook=_no_repeats)
    except (ValueError, RecursionError) as cause:
        raise UserError(f"data.dictionary is not valid JSON: {cause}") from None
    return _dictionary(document, "data.dictionary")


def _document(path: Path) -> Any:
    import yaml

    try:
        content = path.read_bytes()
        if path.suffix.lower() == ".toml":
            return tomllib.loads(content.decode("utf-8-sig"))
        if path.suffix.lower() in (".yaml", ".yml"):  # As text, or the level "no" would be false.
            return yaml.load(content, yaml.BaseLoader)
        return json.loads(content, object_pairs_hook=_no_repeats)
    except OSError as cause:
        raise UserError(f"{path} cannot be read: {cause.strerror}.") from None
    except (ValueError, RecursionError, yaml.YAMLError) as cause:
        raise UserError(
            f"{path} is not valid JSON (or, by its name, TOML or YAML) in UTF-8: {cause}"
        ) from None


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        (twice, _), *_ = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"an object gives {quoted(twice)} twice")
    return entries


def _dictionary(document: Any, name: str) -> Dictionary:
    """A Table Schema, alone or as that of a Data Resource or of a Data Package's only one."""
    if isinstance(document, dict) and "fields" not in document:
        resources = document.get("resources")
        one = resources[0] if isinstance(resources, list) and len(resources) == 1 else document
        document = one.get("schema", document) if isinstance(one, dict) else document
    if not (isinstance(document, dict) and isinstance(document.get("fields"), list)):
        raise UserError(f'{name} is no Table Schema, which is an object with a list of "fields".')
    dictionary = _valid(Dictionary, document, name)
    limits = [document, *(field.get("constraints") or {} for field in document["fields"])]
    if unchecked := tuple(rule for rule in _UNCHECKED if any(rule in own for own in limits)):
        _warn_once(name, unchecked)
    return dictionary


@lru_cache
def _warn_once(name: str, rules: tuple[str, ...]) -> None:
    log.warning("%s has %s, which bayesfed does not check", name, ", ".join(rules))


_Model = TypeVar("_Model", bound=BaseModel)


def _valid(model: type[_Model], document: Any, where: str) -> _Model:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        path = list(first["loc"])
        if len(path) > 1 and path[0] == "fields":
            field = document["fields"][path[1]]
            name = field.get("name") if isinstance(field, dict) else None
            path[:2] = [f"field {quoted(name) if isinstance(name, str) else int(path[1]) + 1}"]
        cause = first["msg"].replace("Input should", "it should").removeprefix("Value error, ")
        if first["type"] == "extra_forbidden":
            cause = f"it should be one of {', '.join(model.model_fields)}"
        places = [where, *(str(part)[:80] for part in path if not isinstance(part, int))]
        raise UserError(f"{', '.join(places)}: {cause}.") from None
