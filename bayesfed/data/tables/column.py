"""One column's cells, each read as a number, a word or a gap."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bayesfed.data.tables.findings import Findings
from bayesfed.data.tables.options import MAX_MAGNITUDE, pasted
from bayesfed.data.tables.text import (
    PLAIN_NUMBER,
    fold,
    label_key,
    number_label,
    plain_number,
    quoted,
    tidy,
)
from bayesfed.errors import UserError

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

GAPS = frozenset({"", "?", "na", "n/a", "n.a", "nan", "null", "<na>", "\\n", "#n/a", "#null!"})
# Among words these may be real answers, as in +/- or none/mild/severe.
GAPS_AMONG_NUMBERS = frozenset({"-", "--", ".", "none"})
_FORMULA_ERRORS = frozenset({"#div/0!", "#value!", "#ref!", "#name?", "#num!"})
_INFINITIES = frozenset({"inf", "+inf", "-inf", "infinity", "+infinity", "-infinity", "∞", "-∞"})

AMBIGUOUS = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"
AMOUNT = re.compile(
    r"(?P<limit>[<>]=?|[≤≥])? ?(?P<minus>-(?=\D\D?\d)(?!\.))?"
    r"(?P<currency>(?:us|r)?[$€£¥₹]|usd|eur|gbp|chf)? ?"
    r"(?P<number>[-+]?[.,]?\d(?:[\d.,' ]{0,30}\d)?(?:e[-+]\d\d?)?)"
    r" ?(?P<unit>(?:[^\W\d_]|[%‰°$€£¥₹])\S{0,20})?"
)
"""A number with a limit's sign or a unit, in folded text."""
_HEXADECIMAL = r"[0-9]+[eE][0-9]+"  # An ID such as 41e305. Programs write 4.1e+306.
_VALUE = re.compile(r"[<>≤≥].*|\W*\d[\d\W]*")  # Such as <LOD, (2) or 3-4.
_ADVISED = 8  # More different words than this among numbers are no missing-value marks.
_PLAIN = {".": PLAIN_NUMBER, ",": PLAIN_NUMBER.replace(r"\.", ",")}
_GROUPED = {
    # The second form is India's: 12,34,567.
    ".": r"[+-]?[1-9](?:[0-9]{0,2}(?:[, '][0-9]{3})+|[0-9]?(?:,[0-9]{2})+,[0-9]{3})(?:\.[0-9]*)?",
    ",": r"[+-]?[1-9][0-9]{0,2}(?:[. '][0-9]{3})+(?:,[0-9]*)?",
}


@dataclass(frozen=True)
class Origin:
    """Where rows came from, so that a message can point at a cell."""

    file: str
    lines: Ints
    missing: str = ""
    """The present `data.missing`, which advice must add to and not replace."""

    def column(self, name: str) -> str:
        return f"{self.file}, column {quoted(name)}"

    def cell(self, row: int | np.integer, column: str) -> str:
        return f"{self.file}, row {self.lines[row]}, column {quoted(column)}"

    def take(self, rows: Ints) -> "Origin":
        return replace(self, lines=self.lines[rows])


@dataclass(frozen=True)
class Column:
    """`numbers` is NaN where a cell is no number; `codes` indexes `words`, or is -1."""

    name: str
    numbers: Floats
    codes: NDArray[np.int32]
    words: tuple[str, ...] = ()
    stored: type[np.floating[Any]] = np.float64
    """The precision at which the file held the numbers, and so at which they are labels."""
    padded: bool = False
    """Whether a whole number of four digits or more was written with a leading zero."""

    @property
    def present(self) -> Mask:
        present: Mask = ~np.isnan(self.numbers) | (self.codes >= 0)
        return present

    def take(self, rows: Ints) -> "Column":
        return replace(self, numbers=self.numbers[rows], codes=self.codes[rows])

    def labels(self) -> tuple[Ints, list[str]]:
        """Read the cells as categories: each row's index (-1 for a gap) into the labels in use.

        Spellings of one label share an index, and the commonest spelling stands for them.
        """
        codes = np.full(len(self.codes), -1, dtype=np.int64)
        is_number, is_word = ~np.isnan(self.numbers), self.codes >= 0
        values, codes[is_number] = np.unique(self.numbers[is_number], return_inverse=True)
        labels = [number_label(float(str(value))) for value in values.astype(self.stored)]
        used, inverse, counts = np.unique(
            self.codes[is_word], return_inverse=True, return_counts=True
        )
        words = [self.words[code] for code in used]
        index: dict[str, int] = {}
        merged = np.empty(len(words), dtype=np.int64)
        for i in sorted(range(len(words)), key=lambda i: (-counts[i], words[i])):
            merged[i] = index.setdefault(label_key(words[i]), len(labels))
            if merged[i] == len(labels):
                labels.append(words[i])
        codes[is_word] = merged[inverse]
        return codes, labels

    def stray_words(self) -> Mask:
        """The cells that stop this from being a column of numbers."""
        stray = [label_key(word) not in GAPS_AMONG_NUMBERS for word in self.words]
        return np.array([*stray, False])[self.codes]

    def as_words(self, names: Mapping[str, str]) -> "Column":
        """Every cell as a word: the one that `names` has for its label key, or else its label."""
        codes, labels = self.labels()
        index: dict[str, int] = {}
        words = (names.get(label_key(label), label) if names else label for label in labels)
        merged = [index.setdefault(word, len(index)) for word in words]
        codes = np.array([*merged, -1])[codes]
        return Column(self.name, np.full(len(codes), np.nan), codes.astype(np.int32), tuple(index))

    def require_numbers(self, origin: Origin, otherwise: str = "") -> Floats:
        stray = np.flatnonzero(self.stray_words())
        if not len(stray):
            return self.numbers
        words = [self.words[code] for code in dict.fromkeys(self.codes[stray].tolist())]
        where = f"{origin.cell(stray[0], self.name)}: {quoted(words[0])}"
        if plain_number(words[0]) is not None:
            raise UserError(f"{where} is too large to compute with. Correct it.")
        # To call an amount missing would turn it into the mean.
        amounts = {w for w in words[:_ADVISED] if _VALUE.fullmatch(w) or AMOUNT.fullmatch(fold(w))}
        if words[0] in amounts:
            raise UserError(
                f"{where} is not a number like the rest. Write all the column's values in one "
                f"unit and in one way, and a limit with its number, as in <0.5{otherwise}."
            )
        marks = [f"{self.name}={w}" for w in words[:_ADVISED] if w not in amounts]
        raise UserError(
            f"{where} is not a number. Correct it, or if it means no value add "
            f"{pasted('data.missing', origin.missing, marks)} to the run's keys{otherwise}."
        )


def note_once(notes: list[str], text: str, detail: str = "") -> None:
    """Say `text` once, however many chunks it is true of and whatever `detail` each would add."""
    if not any(note.startswith(text) for note in notes):
        notes.append(text + detail)


def concatenate(parts: Sequence[Column]) -> Column:
    index: dict[str, int] = {}
    codes = []
    for part in parts:
        renumber = [index.setdefault(word, len(index)) for word in part.words]
        codes.append(np.array([*renumber, -1], dtype=np.int32)[part.codes])
    numbers = np.concatenate([part.numbers for part in parts])
    name, stored, padded = parts[0].name, parts[0].stored, any(part.padded for part in parts)
    return Column(name, numbers, np.concatenate(codes), tuple(index), stored, padded)


def as_text(cells: pa.Array) -> pa.Array:
    """The cells as they were written, with empty text for a null."""
    try:
        text = cells.cast(pa.string())
    except pa.ArrowException:
        text = pa.array([None if cell is None else str(cell) for cell in cells.to_pylist()], "str")
    return text.fill_null("")


def decimal_votes(cells: pa.Array) -> dict[str, int]:
    """For each decimal mark, count the cells that are numbers under that mark alone."""
    if is_stored(cells):
        return {".": 0, ",": 0}
    text = pc.utf8_trim_whitespace(as_text(cells))
    point, comma = (_matches(text, f"{_PLAIN[mark]}|{_GROUPED[mark]}") for mark in ".,")
    return {".": int((point & ~comma).sum()), ",": int((comma & ~point).sum())}


def parse(
    name: str,
    cells: pa.Array,
    origin: Origin,
    decimal: str,
    marks: Collection[str],
    found: Findings,
    strict: bool = False,
) -> Column:
    """Read cells, given the column's own missing-value `marks`: if `strict`, the only ones.

    `decimal` is "." or ",", or "" where the file does not show which, or ".?" where a point is
    safe to assume but a comma before three digits could still be either.
    """
    codes = np.full(len(cells), -1, dtype=np.int32)
    words: dict[str, int] = {}
    stored = np.dtype(cells.type.to_pandas_dtype() if pa.types.is_floating(cells.type) else float)
    gaps = {"", "nan"} if strict else GAPS
    if is_stored(cells):
        numbers = _floats(cells)
    else:
        text = pc.utf8_trim_whitespace(as_text(cells))
        mark = "," if decimal == "," else "."
        plain = _matches(text, _PLAIN[mark])
        if not decimal:
            plain &= ~_matches(text, AMBIGUOUS)
        digits = text.filter(plain)
        numbers = np.full(len(cells), np.nan)
        numbers[plain] = _floats(pc.replace_substring(digits, ",", ".") if mark == "," else digits)

        if (huge := np.abs(numbers) > MAX_MAGNITUDE).any():
            plain &= ~(huge & _matches(text, _HEXADECIMAL))

        # Whatever is not a plain number is read once for each distinct spelling.
        rest = np.flatnonzero(~plain)
        distinct = text.take(rest).dictionary_encode()
        indices = distinct.indices.to_numpy()
        spellings = distinct.dictionary.to_pylist()
        values = np.full(len(spellings), np.nan)
        word_codes = np.full(len(spellings), -1, dtype=np.int32)
        for i, spelling in enumerate(spellings):
            key = label_key(spelling)
            if key in gaps or key in marks:
                continue
            if key in _FORMULA_ERRORS and not strict:
                rows = rest[indices == i]
                found.add("formula-errors", f"row {origin.lines[rows[0]]}", name, len(rows))
                continue
            try:
                number = read_number(fold(spelling), decimal)
            except ValueError as cause:
                where = origin.cell(rest[np.argmax(indices == i)], name)
                raise UserError(f"{where}: {quoted(spelling)} {cause}") from None
            if number is None or (abs(number) > MAX_MAGNITUDE and spelling[0].isdigit()):
                word_codes[i] = words.setdefault(tidy(spelling), len(words))
            else:
                values[i] = number
        numbers[rest], codes[rest] = values[indices], word_codes[indices]

    marked = [np.inf if "inf" in marks else np.nan, -np.inf if "-inf" in marks else np.nan]
    marked += [number for number in map(plain_number, marks) if number is not None]
    with np.errstate(over="ignore"):  # In single precision, 999.9 is 999.900024.
        rounded = np.array(marked).astype(stored)
    numbers[np.isin(numbers, [*marked, *rounded[np.isfinite(rounded)]])] = np.nan
    if not strict and (huge := np.abs(numbers) > MAX_MAGNITUDE).any():
        value = number_label(numbers[huge.argmax()])
        advice = pasted("data.missing", origin.missing, [f"{name}={value}"])
        raise UserError(
            f"{origin.cell(huge.argmax(), name)}: {value} is too large to compute with. "
            f"Correct it, or add {advice} to the run's keys."
        )
    return Column(name, numbers, codes, tuple(words), stored.type, _padded(cells))


def _padded(cells: pa.Array) -> bool:
    if is_stored(cells):
        return False
    text = as_text(cells)
    return bool(_matches(text.filter(pc.starts_with(text, "0")), "[0-9]{4,}").any())


def read_number(text: str, decimal: str) -> float | None:
    if text in _INFINITIES:
        return -np.inf if text.startswith("-") else np.inf
    # Exports write '12 or ="12" to keep a spreadsheet from reformatting a cell.
    if guarded := re.fullmatch('\'([^\']+)|="([^"]+)"', text):
        return read_number(guarded[1] or guarded[2], decimal)
    # Accounts write negatives as (1.5) or 1.5-. A bare (2) or 2- may be a note or a grade.
    if negative := re.fullmatch(r"\((\d[\d ']*[.,][\d.,]+)\)|(\d[\d ']*[.,][\d.,]+)-", text):
        return read_number(f"-{negative[1] or negative[2]}", decimal)
    if decimal in ("", ".?") and re.fullmatch(AMBIGUOUS, text) and ("," in text or not decimal):
        raise ValueError(
            "could have a decimal mark or a thousands mark. "
            "Set data.decimal=point or data.decimal=comma."
        )
    for mark in decimal if decimal in (".", ",") else ".,":
        if re.fullmatch(_PLAIN[mark], text):
            return float(text.replace(",", "."))
        if re.fullmatch(_GROUPED[mark], text):
            return float(re.sub(f"[^-0-9{mark}]", "", text).replace(",", "."))
    if decimal == "," and plain_number(text) is not None:
        raise ValueError(
            "has a decimal point, but this column is read with decimal commas. "
            "Correct it, or set data.decimal."
        )
    return None


def is_stored(cells: pa.Array) -> bool:
    """Whether the cells are numbers already, and not text."""
    return bool(pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type))


def _floats(cells: pa.Array) -> Floats:
    return np.array(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _matches(text: pa.Array, pattern: str) -> Mask:
    found = pc.match_substring_regex(text, f"^(?:{pattern})$")
    return np.array(found.to_numpy(zero_copy_only=False), dtype=bool)
