"""Which file, which mapping and which rows belong to which site."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from bayesfed.data.tables.column import GAPS, Ints, Origin
from bayesfed.data.tables.formats import zipped
from bayesfed.data.tables.options import TableOptions
from bayesfed.data.tables.text import fold, listed, tidy
from bayesfed.errors import UserError

_SUFFIXES = (
    *(".csv", ".tsv", ".tab", ".txt", ".data", ".dat", ".parquet", ".pq"),
    *(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".dta", ".sav", ".zsav", ".por", ".sas7bdat"),
    ".xpt",
)
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
_MAPPINGS = (".toml", ".json", ".yaml", ".yml")
_NOT_DATA = re.compile(r"[.~]|(read[-_ ]?me|licen[cs]e|changelog|codebook)(\b|_)", re.IGNORECASE)


def is_table_file(file: Path) -> bool:
    """Whether a file in a folder of data is meant as a table."""
    suffix = file.suffix.lower()
    if file.is_dir() or _NOT_DATA.match(file.name):
        return False
    if suffix == ".zip":  # One of several files is a backup, or a bundle of documents.
        return len(names := zipped(file)) == 1 and names[0].lower().endswith(_SUFFIXES)
    return suffix in _SUFFIXES or suffix in _COMPRESSED


def site_files(folder: Path) -> dict[str, Path]:
    """By the site's name, which is `north` for north.csv and for north.csv.gz."""
    files: dict[str, tuple[str, Path]] = {}
    for file in sorted(filter(is_table_file, folder.iterdir())):
        packed = file.suffix.lower() in _COMPRESSED and file.stem.lower().endswith(_SUFFIXES)
        name = Path(file.stem).stem if packed else file.stem
        _, other = files.setdefault(fold(name), (name, file))
        if other != file:
            raise UserError(f"{other} and {file} would be the same site. Keep one in the folder.")
    if not files:
        raise UserError(f"{folder} holds no table ({', '.join(sorted(_SUFFIXES))}).")
    return dict(sorted(files.values()))


def at_site(options: TableOptions, site: str) -> TableOptions:
    """With the site's own mapping, or none, if `data.mapping` is a folder with a file a site."""
    if (files := _mappings(options)) is None:
        return options
    return replace(options, mapping=str(files.get(fold(site), "")))


def check_mappings(options: TableOptions, sites: Iterable[str]) -> None:
    """A mapping under a wrong name would leave a site in its own units."""
    sites = list(sites)
    for key, file in (_mappings(options) or {}).items():
        if key not in map(fold, sites):
            raise UserError(f"{file} (data.mapping) is named after none of {listed(sites)}.")


def _mappings(options: TableOptions) -> dict[str, Path] | None:
    if not options.mapping or not (folder := Path(options.mapping)).is_dir():
        return None
    files: dict[str, Path] = {}
    for file in sorted(folder.iterdir()):
        wanted = file.suffix.lower() in _MAPPINGS and not _NOT_DATA.match(file.name)
        if wanted and (other := files.setdefault(fold(file.stem), file)) != file:
            raise UserError(f"{other} and {file} would map the same site. Keep one in the folder.")
    if not files:
        raise UserError(f"data.mapping={folder} holds no mapping ({', '.join(_MAPPINGS)}).")
    return files


def identities(text: pa.ChunkedArray, origin: Origin, name: str) -> tuple[Ints, list[list[str]]]:
    """Number sites or patients as they first appear, and give each's spellings, commonest first.

    They are compared as text, since a long record number does not survive as a float.
    """
    distinct = text.combine_chunks().dictionary_encode()
    codes = distinct.indices.to_numpy()
    index: dict[str, int] = {}
    spellings: list[Counter[str]] = []
    merged = []
    for code, (cell, count) in enumerate(
        zip(distinct.dictionary.to_pylist(), np.bincount(codes), strict=True)
    ):
        spelling = re.sub(r"^(\d+)[.,]0$", r"\1", tidy(cell))
        key = fold(spelling).removesuffix(".")
        if key in GAPS - {"na"}:  # NA can be a region or someone's initials.
            raise UserError(
                f"{origin.cell(np.argmax(codes == code), name)} is empty, "
                "but every row needs its site and its group."
            )
        merged.append(index.setdefault(key, len(index)))
        if merged[-1] == len(spellings):
            spellings.append(Counter())
        spellings[merged[-1]][spelling] += int(count)
    names = [[spelling for spelling, _ in counts.most_common()] for counts in spellings]
    return np.array(merged, dtype=np.int64)[codes], names
