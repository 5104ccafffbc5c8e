"""What the reader changed or left out, gathered into one diagnostic of each kind."""

from collections import Counter
from collections.abc import Sequence

from bayesfed.data.tables.text import quoted
from bayesfed.diagnostic import Diagnostic

_SHOWN = 12  # Columns or places in one diagnostic, which holds 2,000 characters.

# fmt: off
_KINDS = {
    "encoding": (
        "The file is not UTF-8, and is read as Windows-1252.",
        "If accents come out right, say so with data.encoding=cp1252; or else name the encoding."),
    "sheets-left-out": (
        "Some of the workbook's sheets are not read.",
        "To read another, name it in data.sheet."),
    "formula-errors": (
        "Formulas that failed or have no saved result are read as missing{columns}.",
        "Open the file in a spreadsheet, correct them and save it."),
    "merged-cells": (
        "The workbook has cells merged downward, which in this format fill their first row alone.",
        "Save it as xlsx, where they fill every row."),
    "rows-skipped": (
        "The rows that data.skip-rows names are skipped.",
        "It gives rows by their number in the file; see that none is a record."),
    "title-rows": (
        "Text above the header is skipped.",
        "If it is part of the table, make the header the first row."),
    "header-rows": (
        "Further header rows, such as questions or units, are not read as records.",
        "If one is a record, correct its cells or move it to the end."),
    "summary-rows": (
        "Totals, other summaries or notes at the end of the table are skipped.",
        "If one is a record, move it up among the others."),
    "summary-rows-kept": (
        "Rows labelled as totals or means stand among the records, and are read as records.",
        "If they are not records, delete them or give their numbers in data.skip-rows."),
    "nameless-columns": (
        "Columns with no name, such as row numbers, are left out.",
        "To use one, name it in the header."),
    "no-target": (
        "Rows with no target are left out{columns}.",
        "If they are missing for a reason, the model holds only for the other rows."),
    "decimal-marks": (
        "Some columns are read with decimal commas, unlike the others{columns}.",
        "If that is wrong, set data.decimal=point."),
    "bounds-as-numbers": (
        "Limits written with < or > are read as the limit itself{columns}.",
        "To use another value, such as half a detection limit, write that in the file. If they are "
        "classes, list the column in data.categorical."),
    "units-removed": (
        "Numbers are read without their unit, so that 12% is 12{columns}.",
        "See that every site uses the same unit."),
    "labelled-numbers": (
        "Only some values have labels, so all are read as amounts{columns}.",
        "Declare those that mean no answer in data.missing, or list the column in "
        "data.categorical."),
    "mark-for-all-columns": (
        "In data.missing, a mark with no column follows one with a column, and holds for all.",
        "Write COLUMN=MARK for each mark of one column, and put the marks of all columns first."),
    "site-spellings": (
        "The site column spells this site in several ways, which are read as one site.",
        "If they are different sites, give them names that differ in more than case."),
    "invalid-cells": (
        "Cells that break the data dictionary are read as missing{columns}.",
        "Correct them, or map the site's codes and units with data.mapping."),
    "not-in-dictionary": (
        "Columns that the data dictionary lacks are left out{columns}.",
        "Add them to it, or map them onto its fields with data.mapping."),
    "not-an-input": (
        "The data dictionary's keys, dates and text without categories are left out{columns}.",
        "To use text, give its field `categories`."),
}
# fmt: on


class Findings:
    """`notes` has a line for each kind and column as it is found, for `predict` to print."""

    def __init__(self, file: object, notes: list[str] | None = None) -> None:
        self.file = str(file)
        self.notes = [] if notes is None else notes
        self.serious: set[str] = set()
        self.remedies: dict[str, str] = {}
        """By kind, a sentence to add to the advice."""
        self.first_rows: dict[str, int] = {}
        """By kind, where a finding that may be retracted begins."""
        self._places: dict[str, dict[str, str]] = {}
        self._counts: dict[str, Counter[str]] = {}

    def add(self, kind: str, place: str = "", column: str = "", count: int = 0) -> None:
        """The `column` and the `count` of its cells may leave the site. The `place` never does."""
        self._counts.setdefault(kind, Counter())[column] += count
        places = self._places.setdefault(kind, {})
        if (column or place) not in places:
            where = ", ".join(filter(None, [place, column and f"column {quoted(column)}"]))
            places[column or place] = where
            text = _KINDS[kind][0].format(columns="")
            note = f"{', '.join(filter(None, [self.file, where]))}: {text[0].lower()}{text[1:]}"
            self.notes += [] if note in self.notes else [note]

    def retract(self, kind: str, first_row: int) -> None:
        """Forget a finding that concerns only the rows from this one on."""
        if self.first_rows.get(kind, -1) >= first_row:
            del self._places[kind]

    def most(self, kind: str) -> int:
        """The cells of this kind in the column that has the most."""
        return max(self._counts.get(kind, {}).values(), default=0)

    def diagnostics(self) -> list[Diagnostic]:
        return [self._diagnostic(kind) for kind in self._places]

    def _diagnostic(self, kind: str) -> Diagnostic:
        finding, advice = _KINDS[kind]
        counts = self._counts[kind].items()
        columns = [quoted(name) + (f" ({n:,})" if n else "") for name, n in counts if name]
        places = _some(list(filter(None, self._places[kind].values())), "; ")
        return Diagnostic(
            name=kind,
            finding=finding.format(columns=f": {_some(columns, ', ')}" if columns else ""),
            advice=f"{advice} {self.remedies.get(kind, '')}".strip(),
            serious=kind in self.serious,
            detail=f"See {', '.join(filter(None, [self.file, places]))}.",
        )


def rows_named(lines: Sequence[int]) -> str:
    return f"row{'s' if len(lines) > 1 else ''} {_some([str(line) for line in lines], ', ')}"


def _some(items: Sequence[str], between: str) -> str:
    more = f" and {len(items) - _SHOWN:,} more" if len(items) > _SHOWN else ""
    return between.join(items[:_SHOWN]) + more
