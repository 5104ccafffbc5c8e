"""A workbook (xlsx, xlsb, xls or ods) as numbered rows of text, read by calamine."""

import datetime
import re
import zipfile
from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from bayesfed.data.tables.column import AMBIGUOUS
from bayesfed.data.tables.findings import Findings
from bayesfed.data.tables.formats import BLOCK, HEADER_SEARCH, Row, reading
from bayesfed.data.tables.options import DECIMALS, MAX_CELLS, TableOptions
from bayesfed.data.tables.text import fold, listed, name_key, number_label, quoted
from bayesfed.errors import UserError

_AMBIGUOUS = re.compile(AMBIGUOUS)
# An error but #N/A, or a formula with no value. One whose result is empty text is marked t="str".
_FAILED = re.compile(
    rb'<c r="([A-Z]+\d+)"(?:[^<>]*t="e"[^<>]*>(?:<f[^<>]*>(?:[^<]*</f>)?)?<v>#(?!N/A|NULL)'
    rb'|(?![^<>]*t="str")[^<>]*><f[^<>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>)'
)
_MERGED_IN_ODS = re.compile(rb'number-rows-spanned="(?!1")')
_DIMENSION = re.compile(rb'<dimension ref="(?:\w+:)?([A-Z]+)(\d+)"')
_FILLED = re.compile(rb'<c r="([A-Z]+)(\d+)"[^<>]*(?<!/)>')
_LONGEST_CELL = 2**14  # Bytes of XML: Excel allows a formula 8,192 characters.


class _Book:
    """`visible` tells of each worksheet, by title, whether the user can see it."""

    def __init__(self, path: Path, book: CalamineWorkbook) -> None:
        self._path, self._book = path, book
        self.visible = {
            sheet.name: sheet.visible == SheetVisibleEnum.Visible
            for sheet in book.sheets_metadata
            if sheet.typ == SheetTypeEnum.WorkSheet
        }

    def sheet(self, title: str) -> CalamineSheet:
        """Calamine allocates the whole rectangle, and ends the process if it cannot."""
        stated = _DIMENSION.search(next(self.xml(title), b""))
        if stated and _column(stated[1]) * int(stated[2]) > MAX_CELLS:
            width = height = 0
            for letters, row in (cell for xml in self.xml(title) for cell in _FILLED.findall(xml)):
                width, height = max(width, _column(letters)), max(height, int(row))
            if width * height > MAX_CELLS:
                raise UserError(
                    f"{self._path}: the sheet {quoted(title)} spans {height:,} rows and {width:,} "
                    f"columns; the limit is {MAX_CELLS:,} cells. Delete any far from the table."
                )
        return self._book.get_sheet_by_name(title)

    def top(self, title: str) -> tuple[list[set[str]], int]:
        """The sheet's first rows as sets of name keys, and its height."""
        sheet = self.sheet(title)
        rows = sheet.to_python(nrows=HEADER_SEARCH)
        return [{name_key(_cell(value, ".")) for value in row} - {""} for row in rows], sheet.height

    def xml(self, title: str) -> Iterator[bytes]:
        """The sheet's XML in overlapping blocks, for what calamine shows as empty cells."""
        if not zipfile.is_zipfile(self._path):
            return
        with zipfile.ZipFile(self._path) as archive:
            part = "content.xml"
            if "xl/workbook.xml" in archive.namelist():
                book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
                links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
                entry = next(e for e in book.findall(".//{*}sheet") if e.get("name") == title)
                link = next(value for key, value in entry.items() if key.endswith("}id"))
                target = next(e.get("Target", "") for e in links if e.get("Id") == link)
                part = target[1:] if target.startswith("/") else f"xl/{target}"
            if part in archive.namelist():
                with archive.open(part) as file:
                    text = b""
                    while block := file.read(BLOCK):
                        yield (text := text[-_LONGEST_CELL:] + block)


@contextmanager
def _opened(path: Path) -> Iterator[_Book]:
    # A damaged workbook can fail in the archive, the XML or a cell, each with its own exceptions.
    # Given a file and not a path, calamine goes by the contents and not by the extension.
    with reading(path, Exception), path.open("rb") as file:
        try:
            with CalamineWorkbook.from_filelike(file) as book:
                yield _Book(path, book)
        except BaseException as cause:  # A panic in Rust is no Exception, and cannot be imported.
            if not isinstance(cause, CalamineError) and type(cause).__name__ != "PanicException":
                raise
            raise UserError(
                f"{path} cannot be read: {cause}. Save it as CSV or xlsx, without a password."
            ) from None


def workbook_rows(
    path: Path, options: TableOptions, expected: Collection[str], found: Findings
) -> Generator[Row, None, None]:
    """The rows of the sheet that `data.sheet` names, or else of the one with the table."""
    mark = DECIMALS.get(options.decimal, ".")
    with _opened(path) as book:
        title = _choose(path, book, options.sheet, expected, found)
        sheet = book.sheet(title)
        for xml in book.xml(title):
            if (b"<f" in xml or b't="e"' in xml) and (failed := _FAILED.search(xml)):
                found.add("formula-errors", f"cell {failed[1].decode()}")
                break
            if _MERGED_IN_ODS.search(xml):
                found.add("merged-cells")
    if sheet.start is None:
        return
    merges: dict[int, list[tuple[int, int]]] = {}
    for (first, at), (last, right) in sheet.merged_cell_ranges or ():
        if at == right:
            merges.setdefault(first + 1, []).append((at, last + 1))
    above: dict[int, tuple[int, str]] = {}
    margin = [""] * sheet.start[1]
    for line, values in enumerate(sheet.iter_rows(), start=1):
        if line <= sheet.start[0]:
            continue
        cells = margin + [_cell(value, mark) for value in values]
        above = {at: merge for at, merge in above.items() if merge[0] >= line}
        if above and any(cells):
            for at, (_, text) in above.items():
                cells[at] = text
        above |= {at: (last, cells[at]) for at, last in merges.get(line, ()) if at < len(cells)}
        yield line, cells


def table_sheets(path: Path, expected: Collection[str]) -> tuple[list[str], list[str]]:
    """The visible sheets that have most of the columns of the longest table, and the others."""
    with _opened(path) as book:
        titles = [title for title, visible in book.visible.items() if visible]
        if len(titles) < 2:
            return titles, []
        tops = {title: top for title in titles if (top := book.top(title))[1]}

    def fit(row: set[str]) -> tuple[int, int]:
        return len(row.intersection(expected)), len(row)

    heads = [(max(rows, key=fit), height) for rows, height in tops.values()]
    header, _ = max(heads, key=lambda h: (fit(h[0])[0] > 0, h[1]), default=(set[str](), 0))
    alike = [t for t in tops if any(2 * len(row & header) > len(header) for row in tops[t][0])]
    return alike, [title for title in tops if title not in alike]


def _choose(
    path: Path, book: _Book, wanted: str, expected: Collection[str], found: Findings
) -> str:
    titles = list(book.visible)
    if wanted not in ("", "auto"):
        for title in sorted(titles, key=lambda title: title != wanted):
            if fold(title) == fold(wanted):
                return title
        raise UserError(
            f"{path} has no sheet {quoted(wanted)} (data.sheet). It has {listed(titles)}."
        )
    if len(titles) == 1:
        return titles[0]

    def score(title: str) -> tuple[bool, int, bool]:
        rows, _ = book.top(title)
        hits = max((len(row.intersection(expected)) for row in rows), default=0)
        return any(rows) and book.visible[title], hits, any(rows)

    scores = [score(title) for title in titles]
    if not titles or (scores.count(max(scores)) > 1 and any(max(scores))):
        raise UserError(f"{path} has the sheets {listed(titles)}. Choose one with data.sheet.")
    best = titles[scores.index(max(scores))]
    if rest := [t for t, own in zip(titles, scores, strict=True) if own[2] and t != best]:
        found.add("sheets-left-out", f"{listed(rest)} beside {quoted(best)}")
    return best


def _cell(value: object, mark: str) -> str:
    if isinstance(value, float):
        if value.is_integer() and abs(value) < 2**63:  # A record number keeps all its digits.
            return str(int(value))
        text = number_label(value).replace(".", mark)
        # A fourth decimal keeps 1.234 from looking like a thousand.
        return text + "0" if _AMBIGUOUS.fullmatch(text) else text
    # A date is a midnight, so that it is spelled as the times in its column are.
    return f"{value} 00:00:00" if type(value) is datetime.date else str(value)


def _column(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(letters[::-1]))
