"""A file's format, and delimited text as numbered rows."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import charset_normalizer
import pyarrow as pa

from bayesfed.data.tables.findings import Findings
from bayesfed.data.tables.options import DELIMITERS, TableOptions
from bayesfed.errors import UserError

Row = tuple[int, list[str]]
HEADER_SEARCH = 50  # The rows in which a header is sought, below any titles.
BLOCK = 1 << 20  # A multiple of 4, so that UTF-16 and UTF-32 stay aligned if a block is left out.
# UTF-16 and UTF-32 need their byte-order marks. A second 8-bit code page would be a guess.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_SIGNATURES = {
    "parquet": rb"PAR1\x15",
    "workbook": rb"\xd0\xcf\x11\xe0",
    "zip": rb"PK\x03\x04",
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9]1AY&SY",
    "xz": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "dta": rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01[\x00\x01]",
    "sav": rb"\$FL[23]",
    "por": rb".{40}ASCII SPSS PORT FILE",
    "sas7bdat": rb"\x00{12}\xc2\xea\x81\x60",
    "xport": rb"HEADER RECORD\*{7}LIB",
    "": rb"%PDF|\x93NUMPY|RD[XA][23]\n|ARROW1|7z\xbc\xaf|\x89HDF|SQLite format 3",
}
STORED = ("parquet", "dta", "sav", "por", "sas7bdat", "xport")
_UNPACK: dict[str, Callable[[Path], Any]] = {
    "text": lambda path: path.open("rb"),
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    "zstd": lambda path: io.BufferedReader(pa.input_stream(path, compression="zstd")),
    "zip": lambda path: zipfile.Path(path, zipped(path)[0]).open("rb"),
}
# RuntimeError is zipfile's word for a password.
_DAMAGE = (EOFError, RuntimeError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


def file_format(path: Path) -> str:
    """Go by the first bytes, since exports often carry the wrong extension.

    The result is "workbook", one of `STORED`, "text", or the compression of a text.
    """
    if not path.is_file():
        raise UserError(f"{path} is not a file." if path.exists() else f"{path} does not exist.")
    with reading(path), path.open("rb") as file:
        start = file.read(64)
    kind = next((k for k, sign in _SIGNATURES.items() if re.match(sign, start, re.DOTALL)), "text")
    if kind == "zip":
        names = zipped(path)
        if {"[Content_Types].xml", "content.xml"}.intersection(names):
            return "workbook"
        if len(names) != 1:
            raise UserError(f"{path} is an archive of {len(names)} files. Unpack it.")
    if not kind:
        raise UserError(
            f"{path} is not in a format that can be read. Save it as CSV, Parquet or xlsx."
        )
    return kind


def zipped(path: Path) -> list[str]:
    """The files in an archive, but for those that macOS adds."""
    with reading(path, *_DAMAGE), zipfile.ZipFile(path) as archive:
        return [name for name in archive.namelist() if not re.search(r"^__MACOSX/|/$", name)]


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


@contextmanager
def _bytes(path: Path) -> Iterator[Any]:
    with reading(path, *_DAMAGE), _UNPACK[file_format(path)](path) as file:
        yield file


def _blocks(path: Path) -> Iterator[bytes]:
    with _bytes(path) as file:
        yield from iter(lambda: file.read(BLOCK), b"")


def count_lines(path: Path) -> int:
    return sum(block.count(b"\n") for block in _blocks(path))


def text_rows(
    path: Path, options: TableOptions, found: Findings
) -> tuple[str, Generator[Row, None, None]]:
    """The file's delimiter, and its rows."""
    encoding = _encoding(path, options, found)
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


def _encoding(path: Path, options: TableOptions, found: Findings) -> str:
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
        found.add("encoding")
    return "utf_8_sig" if match.encoding == "utf_8" else match.encoding


def _lines(path: Path, encoding: str) -> Generator[str, None, None]:
    try:
        with _bytes(path) as raw, io.TextIOWrapper(raw, encoding) as file:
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
    if lines and re.fullmatch(r'"[^"]*"( "[^"]*")+', lines[0]):
        return " "  # As R's write.table has it, whatever the labels below hold.
    best = max("\t;|,", key=score)
    if score(best):
        return best
    return " " if score(" ") > max(len(lines) / 2, 1) and " " in lines[-1] else ","
