"""Which numbers of a column do not belong with the rest.

No rule uses a mean or a variance, which one cell can move. Each end of the sorted values is
searched for a gap, and the gap is judged by the tail beneath it: incomes thin out slowly, so a
wide gap among them means nothing, whereas ages end abruptly.

Distances are measured from the column's other end. If their tail is Pareto's, the logarithm of the
j-th gap from the top, times j, is exponential (Rényi 1953), and its mean is Hill's (1975) estimate
from the m values beneath. So a gap g has the chance (1 + g / S)^-m, where S is the sum of those
values' log excesses.
"""

import math
import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bayesfed.data.tables.column import Floats, Ints
from bayesfed.data.tables.text import number_label

Verdict = Literal["wild", "code", "likely-code", "two-scales"]

_CODE = re.compile(r"-?(9+|9+[5-8]|6{4,}|7{2,}|8{2,}|9{2,}\.9+|9{2,}0+9)|-[1-8]|-9\.9+|-666?")
"""What surveys and instruments write for "no value": 99, 998, 777, 999.9, -1, -9."""
_FEWEST_ROWS = 8
"""Fewer have no shape to judge by."""
_TAIL_ROWS = 15
"""Enough to estimate a tail to a quarter, and few enough to lie in it at a small site."""
_LEAST_TAIL = 0.25
"""Added to S, since a few tied values do not prove that a tail ends."""
_CHANCE = 3e-4
"""Of a gap under Pareto's tail. Real tails are thinner, so false alarms are rarer still."""
_CODE_CHANCE = 3e-3
"""Higher, because an honest extreme is seldom spelled like a code as well."""
_LARGEST_CHANCE = 0.02
"""The chance allowed grows with the gap, since no real tail stays Pareto's for long; up to this."""
_BLUNT = 2.2
"""Interquartile ranges above the median within which a body without a tail ends: 3 deviations."""
_SURE_ROWS = 30
"""With fewer, a skewed column can look blunt, so the gap must be wider in proportion."""
_SKEWED = 3
"""Times the lower half's length. Weights have an upper half shorter than this, incomes not."""
_WILD_REACH = 5
"""A wild value is at least this many times as far out as any other. A slipped decimal point in a
weight or a blood pressure is farther."""
_CODE_REACH = 3
"""The same for a value spelled like a code. One that is nearer is reported and left alone."""
_SCALES_REACH = 25
"""The same for a whole group of values, or in a long tail. Real ones come nearer than this."""
_WILD_SHARE = 0.05
"""Of the rows. More, with different values, are a second scale and not slips."""
_CODE_STEPS = 3
"""A code stands this many of the column's steps apart, as 9 does from a scale of 1 to 6."""
_MEASURED_STEPS = 5
"""The same among measurements, whose last values often lie a few steps apart by chance."""
_MANY = 10
"""Different values, from which a column is a measurement and not a few doses or grades."""
_MOST_CODES = 5
"""At one end of a column: refused, unknown, not asked and the like."""
_HEAP = 8
"""Times the rows of any nearby value. Rounding heaps rows on 100, but never so on 99."""


@dataclass(frozen=True)
class Outliers:
    """Different values of one column, with one verdict."""

    verdict: Verdict
    values: Floats

    @property
    def certain(self) -> bool:
        return self.verdict in ("wild", "code")


def is_code(value: float) -> bool:
    return bool(_CODE.fullmatch(number_label(value)))


def is_long_code(value: float) -> bool:
    """Whether it is a code of three digits or more, or -99, which no one measures by chance."""
    digits = re.sub(r"\D", "", number_label(value))
    return is_code(value) and (value == -99 or (len(digits) > 2 and len(set(digits[:-1])) == 1))


def find_outliers(numbers: Floats) -> list[Outliers]:
    values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    if counts.sum() < _FEWEST_ROWS:
        return []
    if len(values) <= 2:
        codes = values[[is_long_code(value) for value in values]]
        return [Outliers("code", codes)] if len(codes) else []
    found = []
    # What is taken off one end can have hidden something at the other, so the first comes twice.
    for sign in (1, -1, 1):
        for verdict, size in _upper_end(sign * values[::sign], counts[::sign], sign):
            top, rest = slice(-size, None), slice(-size)
            found.append(Outliers(verdict, np.sort(values[::sign][top])))
            values, counts = values[::sign][rest][::sign], counts[::sign][rest][::sign]
    return found + _heaps(values, counts)


def _upper_end(values: Floats, counts: Ints, sign: int) -> list[tuple[Verdict, int]]:
    """Verdicts on runs of the largest values, from the top down. The column has `sign * values`."""
    found: list[tuple[Verdict, int]] = []
    while len(values) > 2 and len(found) < _MOST_CODES:
        end = _End(values, counts, sign)
        if not (verdict := end.codes() or end.far()):
            break
        found.append(verdict)
        values, counts = values[: -verdict[1]], counts[: -verdict[1]]
    return found


class _End:
    """The upper end of sorted, different `values`. A cut `at` parts values[at:] from the body."""

    def __init__(self, values: Floats, counts: Ints, sign: int) -> None:
        self._values, self._counts, self._sign = values, counts, sign
        # Not the very lowest value, which may be wild itself.
        origin = values[min(len(values) // _MANY, 2 + len(values) // 100)]
        self._distances = values - origin
        self._above = counts[::-1].cumsum()[::-1]

    def codes(self) -> tuple[Verdict, int] | None:
        """The longest run of top values that are all spelled like codes and stand apart."""
        size, spelled = len(self._values), self._sign * self._values
        first = size
        while first > max(2, size - _MOST_CODES) and (
            is_code(spelled[first - 1]) or (spelled[-1] == 9 and spelled[first - 1] in (7, 8))
        ):
            first -= 1
        for at in range(first, size):
            value, rows = spelled[at], int(self._above[at])
            alone_negative = self._sign < 0 and value < 0 <= spelled[at - 1]
            steps = (self._values[at] - self._values[at - 1]) / self._step(at)
            # A short scale has no gaps, and -1 is only two steps from one of 1 to 5.
            if steps < (_CODE_STEPS - alone_negative if at <= _MANY else _MEASURED_STEPS):
                continue
            # Each repeat of a code is one more sign that it is no chance extreme.
            repeats = int(self._counts[at:].max())
            usual = np.median(self._counts[max(0, at - _MANY) : at])
            heaped = repeats > _CODE_STEPS * usual and (abs(value) > _MANY or alone_negative)
            repeated = heaped or (repeats > 2 and self._chance(at, rows) < _CODE_CHANCE)
            if value == 9 and not repeated and self._skewed(at):  # a count, once high
                continue
            if self._reach(at) >= _CODE_REACH and (
                repeated or is_long_code(value) or self._too_wide(at, _CODE_CHANCE, _CODE_REACH)
            ):
                return "code", size - at
            if alone_negative and (repeated or "9" in number_label(value)):
                return "code", size - at
            if repeated and (self._sign > 0) == (value > 0) and value not in range(-8, 0):
                return "likely-code", size - at
        return None

    def far(self) -> tuple[Verdict, int] | None:
        """The deepest cut with too wide a gap."""
        size, rows, distances = len(self._values), int(self._above[0]), self._distances
        wide = (distances[1:] >= _WILD_REACH * distances[:-1]) & (distances[:-1] > 0)
        for at in (np.flatnonzero(wide & (2 * self._above[1:] <= rows)) + 1).tolist():
            beyond = self._above[at]
            if rows - beyond < _FEWEST_ROWS or not self._too_wide(at, _CHANCE, _WILD_REACH):
                continue
            if self._sign * self._values[at] in (0, 1):  # None and all are never slips.
                continue
            # Repeats among a few values are one more dose, and a long tail may go on for far.
            doses = at < _MANY and self._counts[at:].max() > 2
            if (doses or self._skewed(at)) and self._reach(at) < _SCALES_REACH:
                continue
            if beyond <= max(2, _WILD_SHARE * rows, min(size - at, _MOST_CODES, at // _MOST_CODES)):
                return "wild", size - at
            if at >= _MANY and self._reach(at) >= _SCALES_REACH:
                return "code" if size - at == 1 else "two-scales", size - at
        return None

    def _too_wide(self, at: int, chance: float, reach: float) -> bool:
        """Pareto's tail is far too cautious for a body that has none, or for a very wide gap."""
        if (times := self._reach(at) / reach) < 1:
            return False
        if self._chance(at) < min(chance * times, _LARGEST_CHANCE):
            return True
        low, middle, high = self._quartiles(at)
        ends = self._distances[at - 1] - middle <= _BLUNT * min(middle, high - low)
        return bool(ends and at > _MOST_CODES and times * self._counts[:at].sum() >= _SURE_ROWS)

    def _quartiles(self, at: int) -> Floats:
        ranks = self._counts[:at].cumsum()
        places = np.searchsorted(ranks, ranks[-1] * np.array([0.25, 0.5, 0.75]))
        quartiles: Floats = self._distances[places]
        return quartiles

    def _skewed(self, at: int) -> bool:
        middle = self._quartiles(at)[1]
        return bool(at > 2 and self._distances[at - 1] - middle > _SKEWED * middle)

    def _step(self, at: int) -> float:
        """The usual space between the body's top values."""
        return float(np.median(np.diff(self._values[max(0, at - _MANY) : at])))

    def _reach(self, at: int) -> float:
        """How many times as far out as the body, which could well have gone one step further."""
        return float(self._distances[at] / (self._distances[at - 1] + self._step(at)))

    def _chance(self, at: int, times: int = 1) -> float:
        start = max(0, at - _TAIL_ROWS - 1)
        counts = np.minimum(self._counts[start:at], _TAIL_ROWS + 1)
        tail = np.repeat(self._distances[start:at], counts)
        # In a small column the tail stops at the median, as the lower half says nothing of it.
        body = int(self._above[0] - self._above[at])
        tail = np.log(tail[tail > 0][-min(_TAIL_ROWS, body // 2) - 1 :])
        if len(tail) < 2:
            return 1.0
        gap = times * (math.log(self._distances[at]) - tail[-1])
        return float((1 + gap / ((tail - tail[0]).sum() + _LEAST_TAIL)) ** (1 - len(tail)))


def _heaps(values: Floats, counts: Ints) -> list[Outliers]:
    """Codes inside the column's range, which show only in having too many rows."""
    if len(values) < 2 * _MANY:
        return []
    heaped = []
    for at in np.flatnonzero(counts >= _HEAP)[np.argsort(-counts[counts >= _HEAP])][:_MOST_CODES]:
        near = np.delete(counts[max(0, at - _MANY) : at + _MANY + 1], min(at, _MANY))
        usual = max(np.quantile(near, 0.75), 1)
        if (
            is_code(values[at])
            and abs(values[at]) > _MANY
            and counts[at] >= max(_HEAP * usual, 2 * near.max())
        ):
            heaped.append(values[at])
    return [Outliers("likely-code", np.sort(heaped))] if heaped else []
