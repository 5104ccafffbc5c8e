"""A file's format, and delimited text as numbered rows."""

import csv
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

import charset_normalizer

from bayesfed.data.tables.options import DELIMITERS, TableOptions
from bayesfed.errors import UserError

Row = tuple[int, list[str]]
HEADER_SEARCH = 50  # The rows in which a header is sought, below any titles.
_BLOCK = 1 << 20  # A multiple of 4, so that UTF-16 and UTF-32 stay aligned if a block is left out.
# UTF-16 and UTF-32 need their byte-order marks. A second 8-bit code page would be a guess.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def file_format(path: Path) -> Literal["text", "xlsx", "parquet"]:
    """Go by the first bytes, since exports often carry the wrong extension."""
    if not path.is_file():
        raise UserError(f"{path} is not a file." if path.exists() else f"{path} does not exist.")
    with reading(path), path.open("rb") as file:
        start = file.read(8)
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    if start.startswith(b"PK\x03\x04"):
        return "xlsx"
    if start.startswith((b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"%PDF", b"\x93NUMPY")):
        raise UserError(
            f"{path} is not in a format that can be read. Save it as CSV, TSV, Parquet or xlsx, "
            "without compression or a password."
        )
    return "text"


@contextmanager
def reading(path: Path, *damage: type[Exception]) -> Iterator[None]:
    """Turn a failure to read, or a library's complaint about damage, into the user's error."""
    failures: tuple[type[Exception], ...] = (OSError, *damage)
    try:
        yield
    except UserError:
        raise
    except failures as cause:
        raise UserError(f"{path} cannot be read: {cause}") from None


def _blocks(path: Path) -> Iterator[bytes]:
    with reading(path), path.open("rb") as file:
        yield from iter(lambda: file.read(_BLOCK), b"")


def count_lines(path: Path) -> int:
    return sum(block.count(b"\n") for block in _blocks(path))


def text_rows(
    path: Path, options: TableOptions, notes: list[str]
) -> tuple[str, Generator[Row, None, None]]:
    """The file's delimiter, and its rows."""
    encoding = _encoding(path, options, notes)
    with closing(_lines(path, encoding)) as lines:
        sample = list(islice(lines, 4 * HEADER_SEARCH))
    if sample and "\0" in sample[0]:
        raise UserError(f"{path} is not text, or is UTF-16 and needs data.encoding=utf-16-le.")
    declared = re.fullmatch(r'"?sep=(.)"?\s*', sample[0], re.IGNORECASE) if sample else None
    delimiter = DELIMITERS.get(options.delimiter, options.delimiter)
    if delimiter in ("", "auto"):
        delimiter = declared[1] if declared else _delimiter(sample)

    def rows() -> Generator[Row, None, None]:
        line = 1
        with closing(_lines(path, encoding)) as lines:
            source = chain(["\n"], islice(lines, 1, None)) if declared else lines
            reader = _reader(source, delimiter, strict=True)
            try:
                for cells in reader:
                    yield line, cells
                    line = reader.line_num + 1
            except csv.Error as cause:
                raise UserError(
                    f"{path}, row {line}: a quotation mark is unclosed or misplaced, or a cell "
                    f"is too long ({cause})."
                ) from None

    return delimiter, rows()


def _encoding(path: Path, options: TableOptions, notes: list[str]) -> str:
    """The encoding of a byte-order mark, or else `data.encoding`, or else the first that fits."""
    match = charset_normalizer.from_bytes(
        b"".join(block for block in _blocks(path) if not block.isascii()),  # To spare memory.
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,  # A cell that says "charset=..." declares nothing.
        # Score no text: the scores are made for prose, and reject tables with units and symbols.
        steps=1,
        chunk_size=0,
    ).best()
    if options.encoding not in ("", "auto") and not (match and match.bom):
        return options.encoding
    if match is None:
        raise UserError(f"{path} is neither Unicode nor Windows-1252 text. Set data.encoding.")
    if match.encoding == "cp1252":
        notes.append(f"{path} is not UTF-8 and is read as Windows-1252; see data.encoding.")
    return "utf_8_sig" if match.encoding == "utf_8" else match.encoding


def _lines(path: Path, encoding: str) -> Generator[str, None, None]:
    try:
        with reading(path), path.open(encoding=encoding) as file:
            for line in file:
                yield line.rstrip(" \n\x1a") + "\n"
    except UnicodeError:
        raise UserError(f"{path} is not {encoding} text. Set data.encoding.") from None


def _reader(lines: Iterable[str], delimiter: str, strict: bool) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _delimiter(sample: list[str]) -> str:
    """Choose the delimiter under which the most rows are equally wide.

    The comma loses ties, because decimal commas can make rows equally wide too.
    """

    def score(delimiter: str) -> int:
        try:
            rows = [row for row in _reader(sample, delimiter, strict=False) if any(row)]
        except csv.Error:
            return 0
        widths = Counter(len(row) for row in rows)
        if rows and len(rows[-1]) == 1 and 2 * widths[1] > len(rows):
            return 0  # One column, under a title that happens to contain this character.
        return max((count for width, count in widths.items() if width > 1), default=0)

    lines = [line.strip() for line in sample if line.strip()]
    numbers = all(re.fullmatch(r"-?\d+(,\d+)?", line) for line in lines[1:])
    if lines and numbers and "," not in lines[0] and any("," in line for line in lines):
        return ";"  # One column with decimal commas.
    best = max("\t;|,", key=score)
    if score(best):
        return best
    return " " if score(" ") > max(len(lines) / 2, 1) and " " in lines[-1] else ","
