"""Whether a column holds numbers, categories, or something that a model should not see."""

import re
from dataclasses import replace
from typing import Literal

import numpy as np

from bayesfed.data.tables.column import Column, Floats, Origin
from bayesfed.data.tables.options import (
    MAX_CATEGORIES,
    MAX_TEXT,
    TableOptions,
    name_keys,
    positive_test,
    threshold,
)
from bayesfed.data.tables.text import fold, label_key, listed, name_key, quoted
from bayesfed.errors import UserError

Kind = Literal["number", "category", "identifier", "date"]
Task = Literal["classification", "regression"]

_IDENTIFIER_NAME = re.compile(
    r"(.*[ _.-])?(id|uuid|mrn|ssn|identifier)|id[ _.-].*|unnamed: \d+|e-?mail"
    r"|(patient|subject|person|participant|record|case|row)[ _.-]?(id|no\.?|nr|number|name)?"
    r"|(first|last|full|sur)?[ _.-]?name"
)
_DATE_NAME = re.compile(r"(?<!to )\b(date|datetime|timestamp|dob|birthdate|datum|fecha)\b")
# A spreadsheet's days since 1900, YYYYMMDD, and seconds or milliseconds since 1970.
_DATE_NUMBERS = ((7_000, 73_000), (19_000_101, 21_001_231), (1e8, 4e9), (1e11, 4e12))
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{2,4}}|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}"
    rf"|{_MONTH} \d\d?,? \d{{4}})([ t,].*)?"
)
_AMOUNT = re.compile(r"[-+]?[$€£¥] ?-?[\d.,]+|[-+]?\d[\d., ]*(?:[%$€£¥°]\w?| [^\d\s]+|[a-zμ]{1,4})")
_SAMPLE = 200  # Labels enough to tell a majority, in a column that may have millions.


def settle(column: Column, origin: Origin, declared: bool, notes: list[str]) -> tuple[Column, Kind]:
    """Decide an input's kind. `declared` says that `data.categorical` names it."""
    where = origin.column(column.name)
    words = fold(re.sub(r"(?<=[a-z])(?=[A-Z])|[_.-]", " ", column.name))
    named_as_id = any(map(_IDENTIFIER_NAME.fullmatch, (fold(column.name), words)))
    dates = f"{where} holds dates and is left out. To use it, turn it into a number such as an age."
    advice = "Name it in data.id-column, data.group or data.drop"
    if not declared and _is_numbers(column):
        values = column.numbers[~np.isnan(column.numbers)]
        if _DATE_NAME.search(words) and _could_be_dates(values):
            notes.append(dates)
            return _blank(column), "date"
        whole = len(values) > 10 and bool((values == np.round(values)).all())
        distinct = len(np.unique(values)) if whole else 0
        if named_as_id and distinct > 10:
            notes.append(f"{where} looks like an identifier and is left out. {advice}.")
            return _blank(column), "identifier"
        if distinct == len(values) > 20 and (
            np.ptp(values) < distinct or (np.diff(values) > 0).all() or values.min() >= 1e6
        ):
            notes.append(f"{where} is used as a number, but may be an ID. {advice}.")
        column.require_numbers(origin, f", or list {quoted(column.name)} in data.categorical")
        return _without_words(column), "number"

    codes, labels = column.labels()
    if declared:
        if len(labels) > MAX_CATEGORIES:
            raise UserError(
                f"{where} has {len(labels):,} categories; the limit is {MAX_CATEGORIES:,}."
            )
    elif _mostly(_DATE, labels):
        notes.append(dates)
        return _blank(column), "date"
    elif len(labels) > 10 and not named_as_id and _mostly(_AMOUNT, labels):
        row = np.argmax(column.codes >= 0)
        raise UserError(
            f"{origin.cell(row, column.name)}: {quoted(column.words[column.codes[row]])} looks "
            "like a number with a unit. Remove the units, or list the column in data.categorical "
            "or data.drop."
        )
    elif (
        len(labels) > MAX_CATEGORIES
        or len(labels) > max(20, (codes >= 0).sum() / 2)
        or (named_as_id and len(labels) > 2)
        or max(map(len, labels)) > MAX_TEXT
    ):
        notes.append(
            f"{where} looks like an identifier or free text ({len(labels):,} different values) "
            f"and is left out. {advice}, or in data.categorical to use it."
        )
        return _blank(column), "identifier"
    elif _mostly(_AMOUNT, labels):
        notes.append(
            f"{where}: values such as {quoted(labels[-1])} are used as categories, not as amounts. "
            "Remove the units, or list the column in data.categorical."
        )
    _check_labels(column, labels, where, notes)
    return column, "category"


def settle_target(
    column: Column, origin: Origin, options: TableOptions, notes: list[str]
) -> Column:
    """Check the target's cells, so that a slip does not become a class of its own."""
    where = origin.column(column.name)
    declared = name_key(column.name) in name_keys(options.categorical)
    compared = threshold(options.positive) is not None
    if options.task == "regression" or (not declared and _is_numbers(column)):
        otherwise = f", or list {quoted(column.name)} in data.categorical"
        column.require_numbers(origin, "" if options.task == "regression" else otherwise)
        return _without_words(column)
    _, labels = column.labels()
    _check_labels(column, labels, where, notes)
    if options.positive:
        test = positive_test(options.positive)
        negative = [label for label in labels if not test(label)]
        if compared and len(negative) == len(labels) and not declared:
            column.require_numbers(origin)
        if len(negative) > 1:
            notes.append(f"{where}: {listed(negative)} all count as negative (data.positive).")
    return column


def infer_task(target: Column, options: TableOptions, file: str) -> Task:
    """The task that the options state, or that the target's values make clear."""
    if options.task == "regression":
        return "regression"
    declared = name_key(target.name) in name_keys(options.categorical)
    if options.task != "auto" or options.positive or declared or (target.codes >= 0).any():
        return "classification"
    values = np.unique(target.numbers)
    if len(values) > 20 or (values != np.round(values)).any():
        return "regression"
    repeated = 2 * len(values) <= len(target.numbers)
    if len(values) <= 10 and (repeated or np.ptp(values) <= 10):
        return "classification"
    if not repeated and np.ptp(values) > 20:
        return "regression"
    raise UserError(
        f"{file}: the target {quoted(target.name)} has {len(values)} different whole numbers, "
        "which could be classes or amounts. Set data.task to classification or regression."
    )


def _is_numbers(column: Column) -> bool:
    """Whether any words in the column are better taken for slips than for categories."""
    numbers = column.numbers[~np.isnan(column.numbers)]
    if not len(numbers):
        return not (column.codes >= 0).any()
    stray = column.codes[column.stray_words()]
    return len(numbers) >= len(stray) or len(np.unique(numbers)) > min(len(np.unique(stray)), 10)


def _could_be_dates(values: Floats) -> bool:
    return bool(len(values)) and any(low < np.median(values) < high for low, high in _DATE_NUMBERS)


def _mostly(pattern: re.Pattern[str], labels: list[str]) -> bool:
    sample = labels[:: len(labels) // _SAMPLE + 1]
    return 2 * sum(bool(pattern.fullmatch(fold(label))) for label in sample) > len(sample)


def _check_labels(column: Column, labels: list[str], where: str, notes: list[str]) -> None:
    if max(map(len, labels), default=0) > MAX_TEXT:
        raise UserError(f"{where} has a label of over {MAX_TEXT} characters.")
    chosen = {label_key(label): label for label in labels}
    for word in (column.words[code] for code in np.unique(column.codes) if code >= 0):
        if (label := chosen[label_key(word)]) != word:
            notes.append(f"{where}: spellings such as {listed([label, word])} count as one label.")
            return


def _without_words(column: Column) -> Column:
    return replace(column, codes=np.full_like(column.codes, -1), words=())


def _blank(column: Column) -> Column:
    return replace(_without_words(column), numbers=np.full_like(column.numbers, np.nan))
