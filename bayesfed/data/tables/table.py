"""A site's rows, read from its own file or from its share of a common one."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from bayesfed.data.tables.column import GAPS, Column, Ints, Origin, as_text, concatenate
from bayesfed.data.tables.kinds import Kind, infer_task, settle, settle_target
from bayesfed.data.tables.options import (
    MAX_CELLS,
    MAX_ROWS,
    MAX_SITES,
    TableOptions,
    missing_marks,
    name_keys,
    positive_test,
)
from bayesfed.data.tables.sheet import Sheet, frame_sheet, known_rows, open_sheet
from bayesfed.data.tables.text import fold, label_order, listed, name_key, quoted, tidy
from bayesfed.diagnostic import Diagnostic
from bayesfed.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".data", ".dat", ".parquet", ".pq", ".xlsx", ".xlsm"}
# Tables that cannot be read get a refusal, because to skip one would lose a site unnoticed.
_UNREADABLE = {".xls", ".xlsb", ".ods", ".gz", ".sav", ".dta", ".sas7bdat"}
_NOT_DATA = re.compile(r"[.~]|(read[-_ ]?me|licen[cs]e|changelog|codebook)(\b|_)", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Table:
    """The rows that have a target. `columns` and `kinds` are the inputs, by `name_key`."""

    origin: Origin
    target: Column
    columns: dict[str, Column]
    kinds: dict[str, Kind]
    groups: Ints | None
    notes: list[str]
    diagnostics: Sequence[Diagnostic] = ()
    """What the reader changed or left out."""
    declared: bool = False
    """Whether a data dictionary gave the kinds, so that none was guessed."""

    def __len__(self) -> int:
        return len(self.origin.lines)

    def take(self, row_indices: ArrayLike) -> "Table":
        rows = indices(row_indices)
        return replace(
            self,
            origin=self.origin.take(rows),
            target=self.target.take(rows),
            columns={key: column.take(rows) for key, column in self.columns.items()},
            groups=None if self.groups is None else self.groups[rows],
            notes=list(self.notes),
        )


def indices(rows: ArrayLike) -> Ints:
    array = np.asarray(rows)
    return np.flatnonzero(array) if array.dtype == bool else array.astype(np.int64)


def strata(table: Table, options: TableOptions) -> Ints:
    """What a skewed split skews: each row's class from 0, or the tenth in which its target lies."""
    if infer_task(table.target, options, table.origin.file) == "regression":
        numbers = table.target.numbers
        return np.searchsorted(np.quantile(numbers, np.arange(1, 10) / 10), numbers)
    codes, labels = table.target.labels()
    if options.positive:
        return np.array(list(map(positive_test(options.positive), labels)), dtype=np.int64)[codes]
    ranks = {label: rank for rank, label in enumerate(sorted(labels, key=label_order))}
    return np.array([ranks[label] for label in labels], dtype=np.int64)[codes]


def read_sites(path: str | Path, options: TableOptions) -> dict[str, Table]:
    """Every site's table: a file each in a folder, or one file split by `data.site-column`."""
    path = Path(path)
    if path.is_dir():
        return {name: read_table(file, options) for name, file in _site_files(path).items()}
    if path.exists() and not options.site_column:
        raise UserError(
            f"{path} is one file, so data.site-column must name the column that gives each row's "
            "site. Or set data.path to a folder with one file for each site."
        )
    return _by_site(*_read_file(path, options, by_site=True), options)


def read_table(path: str | Path, options: TableOptions) -> Table:
    """One site's own file. A site column, if there is one, is no input."""
    return _read_file(Path(path), options, by_site=False)[0]


def sites_from_frame(frame: "pd.DataFrame", options: TableOptions, label: str) -> dict[str, Table]:
    """A DataFrame, which messages call `label`, split by `data.site-column`."""
    if not options.site_column:
        raise UserError(f"data.site-column must name the column of {label} that gives the sites.")
    sheet = frame_sheet(frame, options, label)
    return _by_site(*_read(sheet, options, len(frame), by_site=True), options)


def table_from_frame(frame: "pd.DataFrame", options: TableOptions, label: str) -> Table:
    """A DataFrame, which messages call `label`, read by the same rules as a file."""
    return _read(frame_sheet(frame, options, label), options, len(frame), by_site=False)[0]


def is_table_file(file: Path) -> bool:
    """Whether a file in a folder of data is meant as a table."""
    known = file.suffix.lower() in _SUFFIXES | _UNREADABLE
    return known and not file.is_dir() and not _NOT_DATA.match(file.name)


def _site_files(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for file in sorted(filter(is_table_file, folder.iterdir())):
        other = files.setdefault(fold(file.stem), file)
        if other != file:
            raise UserError(f"{other} and {file} would be the same site. Keep one in the folder.")
    if not files:
        raise UserError(f"{folder} holds no table ({', '.join(sorted(_SUFFIXES))}).")
    return dict(sorted((file.stem, file) for file in files.values()))


def _by_site(table: Table, sites: pa.ChunkedArray, options: TableOptions) -> dict[str, Table]:
    codes, names = _identities(sites, table.origin, options.site_column)
    if len(names) > MAX_SITES:
        raise UserError(
            f"{table.origin.file}: data.site-column gives {len(names):,} sites; "
            f"the limit is {MAX_SITES:,}."
        )
    shares = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return {
        names[i]: table.take(shares[i]) for i in sorted(range(len(names)), key=names.__getitem__)
    }


def _read_file(path: Path, options: TableOptions, by_site: bool) -> tuple[Table, pa.ChunkedArray]:
    with open_sheet(path, options, [name for _, name in options.named()], options.layouts) as sheet:
        return _read(sheet, options, known_rows(path), by_site)


def _read(
    sheet: Sheet, options: TableOptions, least_rows: int, by_site: bool
) -> tuple[Table, pa.ChunkedArray]:
    """The sheet's table, and the text of its site column if it is to be split `by_site`."""
    file, notes = sheet.file, sheet.notes
    target_at, inputs = _roles(sheet, options)
    site_at = sheet.find(options.site_column, "data.site-column") if by_site else None
    group_at = sheet.find(options.group, "data.group") if options.group else None
    _check_size(sheet, least_rows)
    marks = missing_marks(options.missing)
    parts: dict[int, list[Column]] = {at: [] for at in (target_at, *inputs)}
    texts: dict[int, list[pa.Array]] = {at: [] for at in (site_at, group_at) if at is not None}
    unnamed = {at for at, name in enumerate(sheet.names) if not name_key(name)}
    lines, count = [], 0
    for chunk in sheet.chunks:
        count += len(chunk.origin.lines)
        _check_size(sheet, count)
        lines.append(chunk.origin.lines)
        for at, part in parts.items():
            part.append(sheet.column(chunk, at, marks))
        for at, text in texts.items():
            text.append(as_text(chunk.cells[at]))
        for at in sorted(unnamed):
            if any(map(str.strip, as_text(chunk.cells[at]).to_pylist())):
                notes.append(f"{file}: column {at + 1} has no name and is left out.")
                unnamed.remove(at)
    if not lines:
        raise UserError(f"{file} has a header but no rows.")

    origin = Origin(file, np.concatenate(lines))
    target = settle_target(concatenate(parts.pop(target_at)), origin, options, notes)
    kept = np.flatnonzero(target.present)
    if not len(kept):
        raise UserError(f"{file}: no row has a value in the target {quoted(target.name)}.")
    if len(kept) < count:
        notes.append(
            f"{file}: {count - len(kept):,} of {count:,} rows have no {quoted(target.name)} and "
            f"are left out, the first being row {origin.lines[np.argmin(target.present)]}."
        )
    origin = origin.take(kept)
    declared = name_keys(options.categorical)
    columns: dict[str, Column] = {}
    kinds: dict[str, Kind] = {}
    for at in inputs:
        key = name_key(sheet.names[at])
        column = concatenate(parts.pop(at)).take(kept)
        columns[key], kinds[key] = settle(column, origin, key in declared, notes)
    groups = None
    if group_at is not None:
        groups, _ = _identities(pa.chunked_array(texts[group_at]).take(kept), origin, options.group)
    sites = None if site_at is None else pa.chunked_array(texts[site_at]).take(kept)
    return Table(origin, target.take(kept), columns, kinds, groups, notes), sites


def _roles(sheet: Sheet, options: TableOptions) -> tuple[int, list[int]]:
    """The positions of the target and of the inputs."""
    if not options.target:
        raise UserError(
            f"Set data.target to the column to predict. {sheet.file} has {listed(sheet.names, 20)}."
        )
    target_at = sheet.find(options.target, "data.target")
    aside = set()
    for key, name in options.named():
        if key in ("data.categorical", "data.missing"):
            if name_key(name) not in name_keys(options.drop):
                sheet.find(name, key)
            continue
        aside.add(name_key(name))
        if key in ("data.drop", "data.id-column") and name_key(name) not in sheet.positions:
            # Only some sites may have the column, so this cannot be an error.
            sheet.notes.append(f"{sheet.file} has no column {quoted(name)} ({key}).")
    inputs = [
        sheet.find(sheet.names[at], "an input")
        for key, at in sheet.positions.items()
        if key not in aside
    ]
    if not inputs:
        raise UserError(f"{sheet.file} has no column left to predict from.")
    return target_at, inputs


def _check_size(sheet: Sheet, rows: int) -> None:
    if rows > MAX_ROWS or rows * len(sheet.positions) > MAX_CELLS:
        raise UserError(
            f"{sheet.file} has at least {rows:,} rows of {len(sheet.positions):,} columns; "
            f"the limits are {MAX_ROWS:,} rows and {MAX_CELLS:,} cells."
        )


def _identities(text: pa.ChunkedArray, origin: Origin, name: str) -> tuple[Ints, Sequence[str]]:
    """Number sites or patients as they first appear.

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
    names = [counts.most_common(1)[0][0] for counts in spellings]
    return np.array(merged, dtype=np.int64)[codes], names
