"""Whether a column holds numbers, categories, or something that a model should not see."""

import re
from dataclasses import replace
from typing import Literal

import numpy as np

from bayesfed.data.tables.column import Column, Origin
from bayesfed.data.tables.identifiers import (
    Unusable,
    among_numbers,
    among_words,
    are_codes,
    named_as_identifier,
)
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

_AMOUNT = re.compile(r"[-+]?[$€£¥] ?-?[\d.,]+|[-+]?\d[\d., ]*(?:[%$€£¥°]\w?| [^\d\s]+|[a-zμ]{1,4})")
_SAMPLE = 200  # Labels enough to tell a majority, in a column that may have millions.
_FEW_LABELS = 10  # Doses or grades. A measurement has more different values.


def settle(column: Column, origin: Origin, declared: bool, notes: list[str]) -> tuple[Column, Kind]:
    """Decide an input's kind. `declared` says that `data.categorical` names it.

    The cells of an identifier or a date are forgotten here, so that nothing can send them.
    """
    where = origin.column(column.name)
    if not declared and _is_numbers(column):
        if unusable := _unusable_numbers(column):
            return _blank(column), unusable
        column.require_numbers(origin, f", or list {column.name!r} in data.categorical")
        return _without_words(column), "number"

    codes, labels = column.labels()
    if declared:
        if len(labels) > MAX_CATEGORIES:
            raise UserError(
                f"{where} has {len(labels):,} categories; the limit is {MAX_CATEGORIES:,}."
            )
    elif unusable := among_words(column.name, labels):
        return _blank(column), unusable
    elif len(labels) > _FEW_LABELS and look_like_amounts(labels):
        row = np.argmax(column.codes >= 0)
        raise UserError(
            f"{origin.cell(row, column.name)}: {quoted(column.words[column.codes[row]])} looks "
            "like a number with a unit. Remove the units, or list the column in data.categorical "
            "or data.drop."
        )
    elif (
        len(labels) > MAX_CATEGORIES
        or len(labels) > max(2 * _FEW_LABELS, (codes >= 0).sum() / 2)
        or max(map(len, labels)) > MAX_TEXT
    ):
        return _blank(column), "identifier"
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
        otherwise = f", or list {column.name!r} in data.categorical"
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


def _unusable_numbers(column: Column) -> Unusable | None:
    """Among codes, some are bound to read as numbers: 02139 beside SW1A 1AA, or 41e305."""
    stray = [column.words[code] for code in np.unique(column.codes[column.stray_words()])]
    if are_codes(stray) or (len(stray) > 2 and named_as_identifier(column.name)):
        return "identifier"
    return among_numbers(column.name, column.numbers[np.isfinite(column.numbers)], column.padded)


def look_like_amounts(labels: list[str]) -> bool:
    """Whether most labels are numbers with a unit."""
    sample = labels[:: len(labels) // _SAMPLE + 1]
    return 2 * sum(bool(_AMOUNT.fullmatch(fold(label))) for label in sample) > len(sample)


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
