"""An xlsx workbook as numbered rows of text."""

import re
import warnings
from collections.abc import Collection, Generator
from contextlib import closing
from pathlib import Path
from typing import IO, Any

from bayesfed.data.tables.column import AMBIGUOUS
from bayesfed.data.tables.formats import HEADER_SEARCH, Row, reading
from bayesfed.data.tables.options import DECIMALS, TableOptions
from bayesfed.data.tables.text import fold, listed, name_key, number_label, quoted
from bayesfed.errors import UserError

_MERGED_DOWN = re.compile(rb'mergeCell ref="([A-Z]{1,3})(\d{1,7}):\1(\d{1,7})"')
# A formula whose result is empty text is marked t="str"; any other needs a value.
_UNCALCULATED = re.compile(
    rb'<c r="([A-Z]+\d+)"(?![^<>]*t="str")[^<>]*><f[^<>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>'
)


def workbook_rows(
    path: Path, options: TableOptions, expected: Collection[str], notes: list[str]
) -> Generator[Row, None, None]:
    """The rows of the sheet that `data.sheet` names, or else of the one with the table."""
    from openpyxl.reader.excel import ExcelReader  # Slow to import, and most runs need none.

    mark = DECIMALS.get(options.decimal, ".")
    # A damaged workbook can fail in the archive, the XML or a cell, each with its own exceptions.
    with reading(path, Exception), path.open("rb") as file:
        with warnings.catch_warnings(action="ignore"):  # About styles, which are not read.
            reader = ExcelReader(file, read_only=True, data_only=True)
            reader.read()
            parts = {sheet.name: link.target for sheet, link in reader.parser.find_sheets()}
        with closing(reader.wb) as book:
            sheet = _sheet(path, book.worksheets, options.sheet, expected, notes)
            with reader.archive.open(parts[sheet.title]) as xml:
                merges = _survey(path, xml, notes)
            above: dict[int, tuple[int, str]] = {}
            for line, values in enumerate(sheet.iter_rows(values_only=True), start=1):
                cells = [_cell(value, mark) for value in values]
                above = {at: merge for at, merge in above.items() if merge[0] >= line}
                if any(cells):
                    for at, (_, text) in above.items():
                        cells += [""] * (at + 1 - len(cells))
                        cells[at] = text
                for at, last in merges.get(line, ()):
                    above[at] = last, "".join(cells[at : at + 1])
                yield line, cells


def _survey(path: Path, xml: IO[bytes], notes: list[str]) -> dict[int, list[tuple[int, int]]]:
    """The (column, last row) of cells merged downward, by first row. Notes unfinished formulas.

    openpyxl's streaming reader shows both as empty cells, so they are sought in the sheet's XML.
    """
    from openpyxl.utils import column_index_from_string

    found: set[tuple[bytes, bytes, bytes]] = set()
    formula, text = None, b""
    while block := xml.read(2**20):
        text = text[-(2**14) :] + block  # The overlap holds a cell that two blocks share.
        found.update(_MERGED_DOWN.findall(text))
        formula = formula or _UNCALCULATED.search(text)
    if formula:
        notes.append(
            f"{path}: formulas with no saved result, as in cell {formula[1].decode()}, are read "
            "as missing. Open the file in a spreadsheet and save it to calculate them."
        )
    merges: dict[int, list[tuple[int, int]]] = {}
    for column, first, last in found:
        at = column_index_from_string(column.decode()) - 1
        merges.setdefault(int(first), []).append((at, int(last)))
    return merges


def _sheet(
    path: Path, sheets: list[Any], wanted: str, expected: Collection[str], notes: list[str]
) -> Any:
    for sheet in sheets:
        sheet.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
    titles = listed(sheet.title for sheet in sheets)
    if wanted not in ("", "auto"):
        for sheet in sheets:
            if fold(sheet.title) == fold(wanted):
                return sheet
        raise UserError(f"{path} has no sheet {quoted(wanted)} (data.sheet). It has {titles}.")
    if len(sheets) == 1:
        return sheets[0]

    def score(sheet: Any) -> tuple[bool, int, bool]:
        rows = [
            {name_key(str(value)) for value in row if value is not None}
            for row in sheet.iter_rows(max_row=HEADER_SEARCH, values_only=True)
        ]
        hits = max((len(row.intersection(expected)) for row in rows), default=0)
        return any(rows) and sheet.sheet_state == "visible", hits, any(rows)

    scores = [score(sheet) for sheet in sheets]
    if not sheets or (scores.count(max(scores)) > 1 and any(max(scores))):
        raise UserError(f"{path} has the sheets {titles}. Choose one with data.sheet.")
    best = sheets[scores.index(max(scores))]
    if sum(filled for _, _, filled in scores) > 1:
        notes.append(f"{path}: only the sheet {quoted(best.title)} is read; see data.sheet.")
    return best


def _cell(value: object, mark: str) -> str:
    if isinstance(value, float):
        text = number_label(value).replace(".", mark)
        # A fourth decimal keeps 1.234 from looking like a thousand.
        return text + "0" if re.fullmatch(AMBIGUOUS, text) else text
    return "" if value is None else str(value)
