"""Reading a column as the data dictionary declares it, so that nothing about it is guessed."""

import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bayesfed.data.tables.amounts import read_amounts
from bayesfed.data.tables.column import AMOUNT, Column, Mask, Origin, as_text, is_stored, parse
from bayesfed.data.tables.dictionary import Conversion, Field
from bayesfed.data.tables.findings import Findings
from bayesfed.data.tables.options import MAX_MAGNITUDE
from bayesfed.data.tables.text import fold, label_key, listed, number_label, quoted, tidy
from bayesfed.errors import UserError

_BOUNDS = {
    "minimum": (operator.lt, "is below the minimum"),
    "maximum": (operator.gt, "is above the maximum"),
    "exclusive_minimum": (operator.le, "is not above"),
    "exclusive_maximum": (operator.ge, "is not below"),
}
_ROUNDING = 1e-12  # Relative: a change of units may carry a value this far past its bound.


@dataclass(frozen=True)
class Declared:
    """A field as one file has it: under the `heading`, with the file's own value `labels`."""

    field: Field
    conversion: Conversion
    heading: str
    marks: Collection[str]
    labels: Mapping[str, str]
    decimal: str

    def read(self, cells: pa.Array, origin: Origin, lenient: bool, found: Findings) -> Column:
        """A cell that breaks the field is an error, or if `lenient` is missing and counted."""
        field = self.field
        if pa.types.is_float32(cells.type):  # At the digits that its author saw.
            cells = cells.cast(pa.string()).cast(pa.float64())
        if field.numeric and not field.levels:
            column = self._numbers(cells, origin, found)
            faults = list(self._number_faults(column))
        else:
            column, unknown = self._words(cells)
            allowed = field.spellings if field.type == "boolean" else field.levels or ()
            faults = [(unknown, f"is not one of {listed(allowed, 12)}")]
        if field.constraints.required:
            faults.append((~column.present, "is missing, but the field is required"))
        broken = np.logical_or.reduce([rows for rows, _ in faults])
        if broken.any():
            row = int(broken.argmax())
            cell = quoted(as_text(cells.slice(row, 1))[0].as_py())
            if not lenient:
                if self.conversion.rescales and not np.isnan(column.numbers[row]):
                    cell += f", which data.mapping makes {column.numbers[row]:.6g},"
                raise UserError(
                    f"{origin.cell(row, self.heading)}: {cell} "
                    f"{next(why for rows, why in faults if rows[row])} (data.dictionary). Correct "
                    f"it or the dictionary, {self._remedy(column, row)}"
                )
            place = f"{cell} in row {origin.lines[row]}"
            found.add("invalid-cells", place, field.name, int(broken.sum()))
        numbers = np.where(broken, np.nan, column.numbers)
        codes = np.where(broken, np.int32(-1), column.codes)
        return Column(field.name, numbers, codes, column.words)

    def _remedy(self, column: Column, row: int) -> str:
        word = column.words[column.codes[row]] if column.codes[row] >= 0 else ""
        if self.field.numeric and not self.field.levels and AMOUNT.fullmatch(fold(word)):
            return 'where "bareNumber": false allows limits and one unit.'
        return "map it with data.mapping, or read such cells as missing with data.invalid=missing."

    def _words(self, cells: pa.Array) -> tuple[Column, Mask]:
        """Each spelling as its level, and the rows that fit none of the field's levels."""
        distinct = as_text(cells).dictionary_encode()
        recoded = {label_key(code): value for code, value in self.conversion.codes.items()}
        spellings, stored = self.field.spellings, is_stored(cells)
        if pa.types.is_boolean(cells.type) and self.field.type == "boolean":
            spellings = {"false": "false", "true": "true"}
        words: dict[str, int] = {}
        codes, unknown = [], np.zeros(len(distinct.dictionary), dtype=bool)
        for i, cell in enumerate(distinct.dictionary.to_pylist()):
            key = label_key(cell)
            if self.field.numeric and self.decimal == "," and key not in spellings:
                key = label_key(key.replace(",", "."))
            keys = [key, label_key(self.labels.get(key, key))]
            if mapped := [recoded[own] for own in keys if own in recoded]:
                cell, keys = mapped[0], [label_key(mapped[0])]
            if any(own in self.marks for own in keys) or (stored and key == "nan"):
                codes.append(-1)
                continue
            level = next((spellings[own] for own in keys if own in spellings), None)
            unknown[i] = bool(spellings) and level is None
            codes.append(words.setdefault(level or self.labels.get(key, tidy(cell)), len(words)))
        rows = distinct.indices.to_numpy()
        gaps, chosen = np.full(len(rows), np.nan), np.array(codes, dtype=np.int32)[rows]
        return Column(self.field.name, gaps, chosen, tuple(words)), unknown[rows]

    def _numbers(self, cells: pa.Array, origin: Origin, found: Findings) -> Column:
        field, conversion = self.field, self.conversion
        if field.group_char not in ".," and not is_stored(cells):
            cells = pc.replace_substring(as_text(cells), field.group_char, "")
        column = parse(self.heading, cells, origin, self.decimal, self.marks, found, strict=True)
        if conversion.codes:
            written, labels = column.labels()
            recoded = {label_key(code): value for code, value in conversion.codes.items()}
            values = pa.array([*(recoded.get(label_key(own), own) for own in labels), ""])
            column = parse(self.heading, values, origin, ".", self.marks, found, strict=True)
            column = column.take(written)
        if not field.bare_number:
            named = replace(column, name=field.name)
            column = read_amounts(named, origin, self.decimal, found, certain=True, declared=True)
        if not conversion.rescales:
            return column
        numbers = column.numbers * conversion.multiply / conversion.divide + conversion.add
        for name in _BOUNDS:
            if (bound := getattr(field.constraints, name)) is not None:
                numbers[np.isclose(numbers, bound, _ROUNDING, _ROUNDING)] = bound
        return replace(column, numbers=numbers)

    def _number_faults(self, column: Column) -> Iterator[tuple[Mask, str]]:
        numbers = column.numbers
        yield column.codes >= 0, "is not a number"
        yield np.abs(numbers) > MAX_MAGNITUDE, "is too large to compute with"
        if self.field.type != "number" and not self.conversion.rescales:
            yield numbers > np.floor(numbers), "is not a whole number"
        for name, (beyond, text) in _BOUNDS.items():
            if (bound := getattr(self.field.constraints, name)) is not None:
                yield beyond(numbers, bound), f"{text} {number_label(bound)}"


def check_unique(columns: Sequence[pa.ChunkedArray], names: Sequence[str], origin: Origin) -> None:
    """Refuse two rows with the same values in all these `columns`, none of them empty."""
    seen: dict[tuple[str, ...], int] = {}
    for row, key in enumerate(zip(*(column.to_pylist() for column in columns), strict=True)):
        if all(key) and (first := seen.setdefault(key, row)) != row:
            raise UserError(
                f"{origin.cell(row, ', '.join(names))}: {listed(key)} is in row "
                f"{origin.lines[first]} too, but must be unique (data.dictionary). Delete or "
                "correct one of the rows."
            )
