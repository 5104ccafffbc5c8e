"""The public data sets that bayesfed knows by name."""

from __future__ import annotations

import gzip
import hashlib
import logging
import math
import os
import urllib.request
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesfed.errors import UserError
from bayesfed.storage.files import replacing

log = logging.getLogger("bayesfed")

Labelled = tuple[NDArray[Any], NDArray[Any]]

FASHION_DEBIAN = Path("/usr/share/datasets/fashion-mnist")
FASHION_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
# Of the contents after decompression, which is the same whoever compressed them.
FASHION_SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}


def digits() -> Labelled:
    """scikit-learn's 1,797 handwritten digits, 8 pixels a side, with values from 0 to 16."""
    from sklearn.datasets import load_digits  # Slow to import, and only this source needs it.

    pixels, labels = load_digits(return_X_y=True)
    return pixels.reshape(-1, 1, 8, 8).astype(np.float32), labels.astype(np.int64)


def fashion_mnist(path: str) -> tuple[Labelled, Labelled]:
    """Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017): its training and its test file."""
    if path:
        folder = Path(path)
    elif all(_find(FASHION_DEBIAN, name) for name in FASHION_SHA256):
        folder = FASHION_DEBIAN
    else:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = cache / "bayesfed" / "fashion-mnist"
        for name, checksum in FASHION_SHA256.items():
            download(f"{FASHION_URL}/{name}.gz", folder / f"{name}.gz", checksum)

    def read(name: str) -> NDArray[Any]:
        file = _find(folder, name)
        if file is None:
            raise UserError(f"data.path: {folder} does not hold {name}.gz")
        return read_idx(file)

    def pair(part: str) -> Labelled:
        images, labels = read(f"{part}-images-idx3-ubyte"), read(f"{part}-labels-idx1-ubyte")
        if images.ndim != 3 or labels.shape != images.shape[:1]:
            raise UserError(f"data.path: the {part} images and labels in {folder} do not match")
        return images[:, None], labels.astype(np.int64)

    return pair("train"), pair("t10k")


def _find(folder: Path, name: str) -> Path | None:
    return next((f for f in (folder / f"{name}.gz", folder / name) if f.is_file()), None)


def download(url: str, file: Path, checksum: str) -> None:
    """Fetch a gzip file unless it is there. It is kept only if its contents match `checksum`."""
    if file.exists():
        return
    log.info("downloading %s", url)
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            packed = response.read()
        found = hashlib.sha256(gzip.decompress(packed)).hexdigest()
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(
            f"cannot download {url}: {error}. Put the files in a folder and give it as data.path"
        ) from None
    if found != checksum:
        raise UserError(f"{url} does not have the expected checksum, and was not kept")
    with replacing(file) as partial:
        partial.write_bytes(packed)


def read_idx(file: Path) -> NDArray[np.uint8]:
    """An IDX file of bytes, as the MNIST family uses, compressed or not."""
    try:
        data = file.read_bytes()
        if data[:2] == b"\x1f\x8b":
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {file}: {error}") from None
    start = 4 + 4 * data[3] if len(data) > 3 else 0
    shape = [int.from_bytes(data[at : at + 4], "big") for at in range(4, start, 4)]
    if data[:3] != b"\0\0\x08" or not shape or len(data) != start + math.prod(shape):
        raise UserError(f"{file} is not a whole IDX file of bytes")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape).copy()
