"""Files that are whole or absent after a crash, and that say which format they are in."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors
import torch
import xxhash
from torch import Tensor

from bayesfed.errors import RunError, UserError

FORMAT = 1
"""The version of every JSON document and tensor file that bayesfed writes."""

_LOCK_SECONDS = 2.0
_SAFETENSORS_TYPES = {
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
}


class WriteError(RunError):
    """The disk would not take a file."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a missing permission into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror or error}") from error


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
def replacing(path: Path, mode: int = 0o666, durable: bool = True) -> Iterator[Path]:
    """Give a temporary path that takes the place of `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.unlink(missing_ok=True)  # One that a crash left would keep its own mode.
            partial.touch(mode, exist_ok=False)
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
    if tensor.dtype == torch.float32 and tensor.is_cpu and tensor.ndim == 1:  # the usual, quickly
        return np.ascontiguousarray(tensor.detach().numpy()).view(np.uint8).data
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
    path: Path, tensors: Mapping[str, Tensor], about: Mapping[str, Any] | None = None
) -> None:
    """Write a safetensors file with `about` and a checksum in its header."""
    with replacing(path) as partial:
        _save(partial, tensors, about or {})


def create_tensors(path: Path, tensors: Mapping[str, Tensor]) -> str:
    """The same for a new file that counts only once it is synced and named; returns its digest."""
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            return _save(path, tensors, {})
        except OSError:
            path.unlink(missing_ok=True)
            raise


def _save(path: Path, tensors: Mapping[str, Tensor], about: Mapping[str, Any]) -> str:
    """The library's writer ignores the umask, and its fixed cost shows in a small round."""
    checksum = digest(tensors)
    ours = json.dumps({"format": FORMAT, "checksum": checksum, **about})
    header: dict[str, Any] = {"__metadata__": {"bayesfed": ours}}
    names, end = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)), 0
    for name in names:  # The widest types come first, so that each lies aligned.
        tensor = tensors[name]
        if tensor.dtype not in _SAFETENSORS_TYPES:
            raise UserError(f"{name!r} cannot be saved, since it is {tensor.dtype}")
        header[name] = {
            "dtype": _SAFETENSORS_TYPES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [end, end := end + tensor.nbytes],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(raw_bytes(tensors[name]))
    return checksum


def read_tensors(
    path: Path, verify: bool = True, prefix: str = ""
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors of a file of ours whose names have the `prefix`, without it; and its header."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            about = _versioned((file.metadata() or {}).get("bayesfed", "{}"), path)
            names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            tensors = {name.removeprefix(prefix): file.get_tensor(name) for name in names}
    except FileNotFoundError:
        raise UserError(f"{path} is missing") from None
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is damaged or unreadable: {error}") from None
    if verify and digest(tensors) != about.get("checksum"):
        raise UserError(f"{path} is damaged: its checksum does not match")
    # A file's tensors lie at any offset, and BLAS rounds a matrix product by its alignment.
    return {n: t.clone() if t.dtype == torch.float64 else t for n, t in tensors.items()}, about
