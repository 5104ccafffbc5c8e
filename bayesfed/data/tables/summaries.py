"""Rows at the end of a table that summarise the others, told by arithmetic and not by a label."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from bayesfed.data.tables.column import Column, Floats
from bayesfed.data.tables.layout import SUMMARY

_MOST_ROWS = 8  # As many as pandas's `describe` gives.
_LEAST_RECORDS = 10  # Fewer say too little of what a record looks like.
_CHANCE = 1e-5  # That real records fit so well: about one table in ten thousand, over all tries.
_UNLIKELY = 1e-3  # The chance given to a record's lying outside all others, or being named Mean.
_Statistic = Callable[[Floats], Any]
_COMPUTED: list[_Statistic] = [np.sum, np.mean, len, partial(np.std, ddof=1), np.std]
_COMPUTED += [partial(np.var, ddof=1)]
# A record can equal these, so they prove nothing, and count only with a label or below a summary.
_PICKED: list[_Statistic] = [np.min, np.max, *(partial(np.quantile, q=q / 4) for q in (1, 2, 3))]


def summary_rows(columns: Sequence[Column]) -> int:
    """How many of the last rows each hold one statistic, such as the mean, of all rows above."""
    size = len(columns[0].numbers)
    for count in range(min(_MOST_ROWS, size - _LEAST_RECORDS), 0, -1):
        chance = 1.0
        for row in range(size - count, size):
            if (own := _chance(columns, row, size - count)) is None:
                break
            chance *= own
        else:
            if chance < _CHANCE:
                return count
    return 0


def _chance(columns: Sequence[Column], row: int, records: int) -> float | None:
    """How likely a record is to fit as well as `row` does; None if `row` is no summary."""
    worded = [column for column in columns if column.codes[row] >= 0]
    if any((column.codes[:records] == column.codes[row]).any() for column in worded):
        return None
    labelled = any(SUMMARY.fullmatch(column.words[column.codes[row]]) for column in worded)
    filled = [column for column in columns if not np.isnan(column.numbers[row])]
    statistics = _COMPUTED + _PICKED if worded or row > records else _COMPUTED
    for statistic in statistics if filled else ():
        chance, alike = 1.0, np.ones(records, dtype=bool)
        for column in filled:
            value, above = float(column.numbers[row]), column.numbers[:records]
            above = above[~np.isnan(above)]
            decimals = len(np.format_float_positional(value).partition(".")[2])
            rounding = max(0.5 * 10.0**-decimals, 1e-9 * abs(value))
            if len(above) < 2 or abs(statistic(above) - value) > rounding:
                break
            alike &= np.abs(column.numbers[:records] - statistic(above)) <= rounding
            if near := np.mean(np.abs(above - value) <= rounding):
                chance *= float(near)
            else:
                inside = above.min() < value < above.max()
                chance *= min(1 / len(above), rounding / above.std()) if inside else _UNLIKELY
        else:
            # Columns go together, and coarse values round alike, so whole records may fit as well.
            chance = max(chance, float(alike.mean())) * (_UNLIKELY if labelled else 1.0)
            return chance if statistic in _COMPUTED else 1.0
    return None
