"""Files that are whole or absent after a crash, and that say which format they are in."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from bayesfed.errors import RunError, UserError

FORMAT = 1
"""The version of every JSON document and tensor file that bayesfed writes."""

_LOCK_SECONDS = 2.0


class WriteError(RunError):
    """The disk would not take a file."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a missing permission into an error that names the file."""
    try:
        yield
    except (OSError, safetensors.SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise WriteError(f"cannot write {path}: {cause}") from error


def sync(path: Path) -> None:
    """Force a file, or a folder's list of files, to the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Give a temporary path that takes the place of `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            if durable:
                sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        if durable:
            sync(path.parent)


@contextmanager
def exclusive(folder: Path, who: str) -> Iterator[None]:
    """Keep other processes out of `folder`. The lock goes with its holder, however that ends."""
    lock = filelock.FileLock(folder / ".lock", timeout=_LOCK_SECONDS)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"another {who} is using {folder}") from None
    except OSError as error:
        raise UserError(f"cannot use {folder} as a folder: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, document: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format": FORMAT, **document}, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return _versioned(path.read_text(encoding="utf-8"), path)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is damaged: it is not text") from None


class NewerFormatError(UserError):
    """A file that is not damaged, but comes from a later release."""


def _versioned(text: str, path: Path) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        raise UserError(f"{path} is damaged: it is not valid JSON") from None
    if not isinstance(document, dict) or not isinstance(document.get("format"), int):
        raise UserError(f"{path} is damaged, or was not written by bayesfed")
    if document["format"] > FORMAT:
        raise NewerFormatError(f"{path} is in format {document['format']}: upgrade bayesfed")
    return document


def raw_bytes(tensor: Tensor) -> memoryview:
    """The bytes of a tensor of any dtype, without a copy where it is dense and on the CPU."""
    dense = tensor.detach().cpu().contiguous()
    # Not `reshape`: under two elements any stride counts as contiguous, and `view` needs 1.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data


def digest(tensors: Mapping[str, Tensor]) -> str:
    """A fingerprint of names, shapes, dtypes and contents. It detects accidents, not forgery."""
    state = xxhash.xxh3_128()
    for name in sorted(tensors):
        tensor = tensors[name]
        state.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
        state.update(raw_bytes(tensor))
    return state.hexdigest()


def write_tensors(
    path: Path,
    tensors: Mapping[str, Tensor],
    about: Mapping[str, Any] | None = None,
    durable: bool = True,
) -> str:
    """Write a safetensors file with `about` and a checksum in its header; return the checksum."""
    dense = {name: tensor.contiguous() for name, tensor in tensors.items()}
    checksum = digest(dense)
    header = json.dumps({"format": FORMAT, "checksum": checksum, **(about or {})})
    with replacing(path, durable) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors would ignore the umask
        safetensors.torch.save_file(dense, partial, {"bayesfed": header})
        partial.chmod(mode)
    return checksum


def read_tensors(path: Path, verify: bool = True) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors of a file from `write_tensors`, and its header."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            about = _versioned((file.metadata() or {}).get("bayesfed", "{}"), path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except FileNotFoundError:
        raise UserError(f"{path} is missing") from None
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is damaged or unreadable: {error}") from None
    if verify and digest(tensors) != about.get("checksum"):
        raise UserError(f"{path} is damaged: its checksum does not match")
    # A file's tensors lie at any offset, and BLAS rounds a matrix product by its alignment.
    return {n: t.clone() if t.dtype == torch.float64 else t for n, t in tensors.items()}, about
