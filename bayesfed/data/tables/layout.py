"""Telling a table's header and data from the titles, totals and notes around it."""

import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from bayesfed.data.tables.column import AMOUNT, GAPS, GAPS_AMONG_NUMBERS
from bayesfed.data.tables.findings import Findings, rows_named
from bayesfed.data.tables.formats import Row
from bayesfed.data.tables.options import skipped_rows
from bayesfed.data.tables.text import fold, label_key, listed, name_key
from bayesfed.errors import UserError

SUMMARY = re.compile(
    r"\s*(?:(?P<sure>(?:grand |sub-?|overall )?(?:totals?|totale|totaal|sum|summe|gesamt)"
    r"|mean|median|avg|st(?:d|andard)?\.? ?dev(?:iation)?|mittelwert|moyenne)"
    r"|n|count|average|sd|sem?|std|var(?:iance)?|min(?:imum)?|max(?:imum)?|range|iqr|missing)"
    r"\.?(?: ?\(.*\)| ?± ?sd)?:?\s*",
    re.IGNORECASE,
)
"""A summary row's label. Unless `sure`, it can be a record's too: a state, a name, or N for no."""
_FIGURE = re.compile(r"[-+\d.,' ()±%$€£]*(e[-+]?\d+)?|na|nan|#.*!")
_KEY_NAME = re.compile(r"(?i:(\b|_)(id|no|nr|name|patient|subject|record|case))$|[a-z]I[dD]$")
_HEADER_ROWS = 4  # Below the names. Qualtrics writes two, and a logger's export up to three.
_SUMMARY_ROWS = 20  # Excel's descriptive statistics have 14; a longer block is one of records.
_ENOUGH_ROWS = 10  # To tell what a column's records look like.
_RULE = re.compile(r"[-=_+:| ]*(---|===|___)[-=_+:| ]*")
_UNIT = re.compile(r"[(\[](?![\d.,]+\)).*[)\]]|units?:?|-|", re.IGNORECASE)
_NUMERIC = re.compile(r"[-+−]?[0-9., ']*[0-9][.,]?([eE][-+]?[0-9]+)?")


def is_numeric(cell: str) -> bool:
    return bool(_NUMERIC.fullmatch(cell.strip()))


def filled_rows(rows: Iterable[Row], skip: str, found: Findings) -> Iterator[Row]:
    """Leave out empty rows, ruled lines, and the rows of `data.skip-rows`."""
    ranges, last = skipped_rows(skip)
    waiting, skipped, emptied = deque[Row](), [], False
    for line, cells in rows:
        joined = "".join(cells).strip()
        if not joined or (_RULE.fullmatch(joined) and any(map(_RULE.fullmatch, cells))):
            if cells and not emptied:
                emptied = True
                found.notes.append(
                    f"{found.file}: rows with no values, such as row {line}, are skipped."
                )
        elif ranges and any(line in named for named in ranges):
            skipped.append(line)
        elif not last:
            yield line, cells
        else:
            waiting.append((line, cells))
            if len(waiting) > last:
                yield waiting.popleft()
    if skipped := skipped + [line for line, _ in waiting]:
        found.add("rows-skipped", rows_named(skipped))


def _is_value(cell: str) -> bool:
    """Whether a cell is a number or a mark for a missing one, which no title or name would be."""
    return is_numeric(cell) or label_key(cell) in GAPS - {""}


def _count(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_header(
    path: Path,
    top: list[Row],
    keys: set[str],
    layouts: Sequence[Sequence[str]],
    marks: Collection[str],
    found: Findings,
) -> tuple[Sequence[str], int]:
    """The column names, and the index in `top` of the first row of data.

    `marks` are the label keys that the user has declared for missing values.
    """
    hits = [len(keys.intersection(map(name_key, cells))) for _, cells in top]
    counts = [_count(cells) for _, cells in top]
    wide = next(i for i, count in enumerate(counts) if 2 * count > max(counts))
    start = max(range(len(top)), key=lambda i: (hits[i], counts[i])) if any(hits) else wide
    if not any(hits) and start and counts[start - 1] > 1 and _repeats(top[start][1]):
        start -= 1  # These are the second row of a header whose first has gaps.
    if layouts and 2 * hits[start] <= counts[start]:
        width = max(len(cells) for _, cells in top)
        used = max(i for _, cells in top for i, cell in enumerate(cells) if cell.strip()) + 1
        fits = [names for w in range(width, used - 1, -1) for names in layouts if len(names) == w]
        if not fits:
            line = next(line for line, cells in top if len(cells) == width)
            raise UserError(
                f"{path}, row {line} has {width} columns, where {len(layouts[0])} are expected: "
                f"{listed(layouts[0])}."
            )
        names = fits[0]
        if any(other[:used] != names[:used] for other in fits):
            raise UserError(
                f"{path} has no header and its last column is empty, so it is unclear which "
                "columns it holds. Add a header row."
            )
        start = next(
            i for i, (_, cells) in enumerate(top) if i == wide or any(map(_is_value, cells))
        )
        first, further = start, 0
    else:
        names, first = top[start][1], start + 1
        below = [cells for _, cells in top[first:]]
        if _has_row_names(names, below):
            names = ["", *names]
        names, further = _further_headers(names, below, keys, marks)
    if start:
        found.add("title-rows", rows_named([line for line, _ in top[:start]]))
    if not further and first + 1 < len(top) and _is_units(top[first][1], top[first + 1][1]):
        further = 1
    if further:
        found.add("header-rows", rows_named([line for line, _ in top[first : first + further]]))
    return names, first + further


def _repeats(cells: Sequence[str]) -> bool:
    keys = list(filter(None, map(name_key, cells)))
    return len(set(keys)) < len(keys)


def _has_row_names(names: Sequence[str], rows: list[list[str]]) -> bool:
    """Whether every row starts with a name that the header lacks, as R's write.table has it."""
    if {len(cells) for cells in rows} != {len(names) + 1} or not names[0].strip():
        return False
    first, second, *_ = columns = list(zip(*rows, strict=True))
    if len(set(first)) < len(first) or 2 * _count(columns[-1]) <= len(rows):
        return False
    if not all(cell.isdecimal() or not is_numeric(cell) for cell in first):
        return False
    # Under a header that starts with an ID, the cell too many may be anywhere.
    return len(set(second)) == len(second) or not _KEY_NAME.search(names[0])


def _further_headers(
    names: Sequence[str], rows: list[list[str]], expected: Collection[str], marks: Collection[str]
) -> tuple[Sequence[str], int]:
    """The full names, and how many of the `rows` below the `names` are still header.

    Where a name spans several columns, the next row completes it: `Drinks Tea`, `Drinks Milk`.
    A name that is `expected` stays as it is.
    """
    rows = [[*map(str.strip, cells), *[""] * len(names)][: len(names)] for cells in rows]
    keys = [name_key(name) for name in names]
    uses = Counter(keys)
    spanned, parents = set[int](), list(names)
    for at, cell in enumerate(rows[0] if rows else ()):
        if cell and keys[at] and uses[keys[at]] > 1:
            spanned.add(at)
        elif cell and not keys[at] and at and parents[at - 1].strip() and rows[0][at - 1]:
            spanned |= {at - 1, at}
            parents[at] = parents[at - 1]
    count = next(
        (
            count
            for count in range(min(_HEADER_ROWS, len(rows) - 1), 0, -1)
            if all(_is_header(row, rows[count:], spanned, marks) for row in rows[:count])
        ),
        0,
    )
    if count:
        spanned -= {at for at in spanned if keys[at] in expected and uses[keys[at]] == 1}
        names = [f"{parents[i]} {rows[0][i]}" if i in spanned else n for i, n in enumerate(names)]
    return names, count


def _is_header(
    row: list[str], records: list[list[str]], spanned: Collection[int], marks: Collection[str]
) -> bool:
    """Whether no cell of `row` could be a record's, and some could not be a slip either."""

    def is_value(cell: str) -> bool:
        return _is_value(cell) or label_key(cell) in marks or bool(AMOUNT.fullmatch(fold(cell)))

    own = [at for at, cell in enumerate(row) if cell and at not in spanned]
    if any(is_value(row[at]) for at in own):
        return False
    over_numbers = over_categories = 0
    for at in (at for at, cell in enumerate(row) if cell):
        below = [label_key(cells[at]) for cells in records if cells[at]]
        key = label_key(row[at])
        if key in below and at not in spanned:
            return False
        if key not in below and key not in GAPS_AMONG_NUMBERS and not is_value(row[at]):
            numbers = 2 * sum(map(is_numeric, below)) > len(below)
            over_numbers += numbers
            over_categories += not numbers and 2 * len(set(below)) < len(below)
    if len(records) < _ENOUGH_ROWS:
        return over_numbers > 1
    if spanned and len(spanned) < len(row) and (over_categories or not own):
        return True
    return over_numbers > 0 or over_categories > 1


def _is_units(cells: list[str], below: list[str]) -> bool:
    """Whether a row has only bracketed units or dashes, some of them above numbers."""
    return all(_UNIT.fullmatch(cell.strip()) for cell in cells) and any(
        cell.strip() and is_numeric(number) for cell, number in zip(cells, below, strict=False)
    )


def number_columns(top: list[Row]) -> tuple[Sequence[str], int]:
    """Name the columns of a table of numbers by position, and find its first row of data."""
    width = max(len(cells) for _, cells in top)
    rows = [[cell.strip() for cell in cells] for _, cells in top]
    data = (i for i, row in enumerate(rows) if 2 * len(row) > width and any(map(_is_value, row)))
    start = next(data, len(rows))
    # Pandas heads an array's columns 0, 1, 2, ..., which a narrow row of integers could also be.
    counted = [cell for row in rows[start : start + 1] for cell in row if cell]
    decimals = any("." in cell for row in rows for cell in row)
    if len(counted) > (2 if decimals else 4) and counted == [str(i) for i in range(len(counted))]:
        start += 1
    header = rows[start - 1] if start else []
    used = {i for row in rows[start:] for i, cell in enumerate(row) if cell}
    if header and not header[0] and _count(header) == len(used) - 1:
        used.discard(0)
    return [f"#{i + 1}" if i in used else "" for i in range(width)], start


def data_rows(
    path: Path, names: Sequence[str], rows: Iterator[Row], ragged: bool, found: Findings
) -> Iterator[Row]:
    """Rows as wide as the header, without repeats of the header, last summaries or footnotes.

    A row that may be a summary or a footnote is held back until it is known to end the table.
    """
    width, header = len(names), list(names)
    needed = max((i + 1 for i, name in enumerate(names) if name.strip()), default=0)
    held: list[Row] = []
    labels: set[str] = set()  # Summaries' labels that have turned out to be records'.
    last: list[str] = []
    repeats: list[int] = []
    doubtful: dict[int, bool] = {}  # Rows labelled as totals, and whether records have IDs there.
    previous = count = 0
    spaced = sure = False

    def fitted(line: int, cells: list[str]) -> Row:
        if len(cells) == width:
            return line, cells
        if "".join(cells[width:]).strip() or (len(cells) < needed and not ragged):
            raise UserError(
                f"{path}, row {line} has {len(cells)} cells, but the table has {needed} columns. "
                "Look for a lost or extra delimiter, or a column with no name."
            )
        return line, (cells + [""] * width)[:width]

    for line, cells in rows:
        apart, previous = 0 < previous < line - 1, line
        parted, spaced = apart and not spaced, apart  # A gap says nothing where all rows have one.
        if cells == header:
            repeats.append(line)
            continue
        count += 1
        lead = cells[0] or next(filter(None, cells))
        label, is_summary, unlike = SUMMARY.fullmatch(lead), False, False
        if (label or parted or held) and len(held) < _SUMMARY_ROWS:
            figures = sum(not _is_figure(cell) for cell in cells) == 1 and not _is_figure(lead)
            again = fold(lead) in labels or any(fold(lead) in map(fold, row) for _, row in held)
            above = "".join(last[cells.index(lead) :][:1])
            unlike = count > _ENOUGH_ROWS and _is_unlike(lead, above)
            if figures and label and label["sure"]:
                doubtful[line] = unlike
            is_summary = figures and not again and bool(label or unlike)
            if label and not is_summary:
                labels.add(fold(lead))
        is_footnote = (
            (apart or bool(held) or (len(cells) < needed and not ragged))
            and needed > 1
            and _count(cells) == 1
            and not is_numeric(lead)
        )
        if is_summary or is_footnote:
            held.append((line, cells))
            sure |= parted or unlike or is_footnote or bool(label and label["sure"])
            continue
        if held:
            labels.update(fold(cell) for _, row in held for cell in row if SUMMARY.fullmatch(cell))
            yield from (fitted(*row) for row in held)
            held, sure = [], False
        last = cells
        yield fitted(line, cells)
    if not sure:
        yield from (fitted(*row) for row in held)
    elif held:
        found.add("summary-rows", rows_named([line for line, _ in held]))
        doubtful = {line: unlike for line, unlike in doubtful.items() if line < held[0][0]}
    if repeats:
        found.add("header-rows", rows_named(repeats))
    if 0 < len(doubtful) <= count / _ENOUGH_ROWS:  # More would be a category, and no subtotals.
        found.add("summary-rows-kept", rows_named(list(doubtful)))
        found.first_rows["summary-rows-kept"] = min(doubtful)
        if any(doubtful.values()):
            found.serious.add("summary-rows-kept")


def _is_unlike(lead: str, record: str) -> bool:
    """Whether a row starts with words, where the last `record` has a number or an ID."""
    numbered, own = (any(map(str.isdigit, cell)) for cell in (record, lead))
    return numbered and (not own or " " in lead.strip()) and " " not in record.strip()


def _is_figure(cell: str) -> bool:
    """Whether a cell could be a summary's, such as 57.2 (15.9) or 45%."""
    return bool(_FIGURE.fullmatch(fold(cell)))
