"""What the server learns from the sites' surveys for their personalisers."""

from __future__ import annotations

import tempfile
from pathlib import Path

import torch
from flwr.app import ArrayRecord, RecordDict
from torch import Tensor

from bayesfed.models.network import Network
from bayesfed.posterior.spread import offset_variances
from bayesfed.posterior.vaneb import vaneb
from bayesfed.settings import Settings
from bayesfed.storage.files import raw_bytes, writing
from bayesfed.wire.checks import read_arrays, read_document
from bayesfed.wire.plan import Pool, Survey
from bayesfed.wire.records import MalformedError, encode

_MOST_VARIANCE = 100.0
_LIMIT = 1e15
"""Bounds an estimate and its precision, so that no sum over them overflows."""
_BUDGET = 1 << 19
"""Estimates in memory at once."""


def wanted(settings: Settings, network: Network) -> Pool:
    """What the sites must tell for `personalize` to work."""
    name, exact = settings.personalize, settings.family == "full" and settings.method != "local"
    if name == "hierarchical" or (name == "auto" and exact):
        return "spread"
    return "head" if name.startswith("vaneb") and network.head is not None else "nothing"


def head_size(network: Network) -> int:
    return sum(p.numel() for p in network.head.parameters()) if network.head is not None else 0


class Spreads:
    """The sums behind `hierarchical`, with a row for each parameter tensor."""

    def __init__(self, groups: int, full: bool) -> None:
        self._shape = (groups, groups) if full else (groups,)
        self._sums: dict[str, tuple[Tensor, Tensor]] = {}

    def read(self, site: str, content: RecordDict) -> None:
        survey = read_document(content, "survey", Survey)
        if not (survey.spread or survey.information):
            return
        spread = torch.tensor(survey.spread, dtype=torch.float64)
        information = torch.tensor(survey.information, dtype=torch.float64)
        if (len(spread), len(information)) != (self._shape[0], torch.Size(self._shape).numel()):
            raise MalformedError("its spread does not fit the model's parameters")
        if information.min() < 0:
            raise MalformedError("its information is negative")
        self._sums[site] = spread, information.view(self._shape)

    def variances(self) -> list[float]:
        if not self._sums:
            return []
        parts = zip(*(self._sums[site] for site in sorted(self._sums)), strict=True)
        found = offset_variances(*(torch.stack(part).sum(0) for part in parts))
        return found.nan_to_num().clamp(max=_MOST_VARIANCE).tolist()


class Heads:
    """The sites' last layers, which wait in a file and are shrunk a few weights at a time."""

    def __init__(self, size: int, folder: Path) -> None:
        self._size, self._folder = size, folder
        self._slots: dict[str, int] = {}
        with writing(folder):
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def read(self, site: str, content: RecordDict) -> None:
        if "head" not in content:
            return
        expected = dict.fromkeys(("mean", "variance"), ((self._size,), "float32"))
        head = read_arrays(content, "head", expected)
        if not (head["mean"].abs() < _LIMIT).all():
            raise MalformedError("its last layer is not finite")
        if not ((head["variance"] > 1 / _LIMIT) & (head["variance"] < _LIMIT)).all():
            raise MalformedError("its last layer's variance is not finite and positive")
        self._slots.setdefault(site, len(self._slots))
        self._put(site, 0, head["mean"], head["variance"])

    def shrink(self) -> None:
        """One prior a weight, since a joint prior over so many would shrink nothing."""
        sites = sorted(self._slots)
        if len(sites) < 2:
            self._slots.clear()
            return
        step = max(1, _BUDGET // len(sites))
        for start in range(0, self._size, step):
            count = min(step, self._size - start)
            told = torch.stack([self._get(site, start, count) for site in sites])
            result = vaneb(told[..., 0], told[..., 1], block=1)
            for site, mean, variance in zip(sites, result.mean, result.variance, strict=True):
                self._put(site, start, mean, variance)

    def records(self, site: str) -> dict[str, ArrayRecord]:
        """The site's own result, and no other's."""
        if site not in self._slots:
            return {}
        mean, variance = self._get(site, 0, self._size).T.contiguous()
        return {"head": encode({"mean": mean, "variance": variance})}

    def _seek(self, site: str, start: int) -> None:
        self._file.seek(8 * (self._slots[site] * self._size + start))

    def _put(self, site: str, start: int, mean: Tensor, variance: Tensor) -> None:
        with writing(self._folder):
            self._seek(site, start)
            self._file.write(raw_bytes(torch.stack([mean, variance], 1).float()))
            self._file.flush()

    def _get(self, site: str, start: int, count: int) -> Tensor:
        self._seek(site, start)
        data = bytearray(self._file.read(8 * count))
        return torch.frombuffer(data, dtype=torch.float32).view(count, 2)
