"""What the sites of one process share: their data source, their network and its optimiser."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping

import torch
from flwr.app import ConfigRecord, RecordDict

from bayesfed.data.sources import SiteRows, Source, open_source
from bayesfed.errors import UserError
from bayesfed.evaluation import ood
from bayesfed.models.network import Network, choose_device
from bayesfed.posterior.weights import Weights
from bayesfed.settings import Scalar, Settings
from bayesfed.settings.reading import at_site
from bayesfed.training.trainer import Trainer
from bayesfed.wire.checks import read_document
from bayesfed.wire.plan import Plan

ONLY_SIMULATED = "method=pooled needs every site's rows, so only `bayesfed run` has it"

_WIDE_LAYER = 1024
_MANY_WEIGHTS = 250_000


class RefusalError(UserError):
    """A mistake whose message says nothing of the site's rows, so the server may be told."""


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def thread_count(settings: Settings, network: Network | None = None) -> int:
    """One for a small model, which more would slow down; else this process's share of the cores.

    Without the `network`, a model of the user's own counts as large.
    """
    if settings.model_kind in ("auto", "linear", "mlp", "cnn"):
        small = max(map(int, settings.model_hidden.split(","))) <= _WIDE_LAYER
    else:
        sizes = [p.numel() for p in network.module.parameters()] if network else [_MANY_WEIGHTS]
        small = sum(sizes) < _MANY_WEIGHTS
    return settings.threads or (1 if small else max(1, cores() // (settings.workers or 1)))


class SiteRuntime:
    """`own` are the keys from the site's own command line. Hold `lock` while using it.

    In a `simulation` one person runs everything: errors are told whole, and rows may be pooled.
    """

    settings: Settings
    network: Network
    trainer: Trainer
    first: Weights
    """The network's seeded weights, from which every run starts."""

    def __init__(self, own: Mapping[str, Scalar], simulation: bool = False) -> None:
        self.own, self.simulation = dict(own), simulation
        self.lock = threading.RLock()
        self._plan: Plan | None = None
        self._read: tuple[object, Plan] | None = None
        self._source: tuple[object, Source] | None = None
        self._rows: dict[str, SiteRows] = {}

    def source(self, settings: Settings) -> Source:
        key = [v for k, v in settings.keyed().items() if k == "seed" or k.startswith("data.")]
        if self._source is None or self._source[0] != key:
            self._source = key, open_source(settings)
        return self._source[1]

    def plan_in(self, content: RecordDict) -> Plan:
        """A message's plan. A table's is long, so the same text is read only once."""
        record = content.get("plan")
        text = record.get("json") if isinstance(record, ConfigRecord) else None
        if self._read is None or self._read[0] != text:
            self._read = text, read_document(content, "plan", Plan)
        return self._read[1]

    def follow(self, plan: Plan) -> None:
        """Get ready for `plan`, which is nearly always the one before."""
        if plan is self._plan or plan == self._plan:
            self._plan = plan
            return
        self._plan, self._rows = None, {}
        try:
            self.settings = at_site(plan.settings, self.own)
            torch.set_num_threads(1)
            device = choose_device(self.settings.device)
        except UserError as error:
            raise RefusalError(str(error)) from None
        if plan.data is not None:
            self.network = Network.build(self.settings, plan.data, device)
            if self.network.fingerprint() != plan.fingerprint:
                raise RefusalError(
                    "its model differs from the server's, in shape or in frozen weights"
                )
            torch.set_num_threads(thread_count(self.settings, self.network))
            self.trainer, self.first = Trainer(self.network, self.settings), self.network.weights()
        if not self.simulation:  # There the server has checked it.
            ood.check(self.settings, plan.data)
        self._plan = plan

    def rows(self, site: str) -> SiteRows:
        if site not in self._rows:
            self._rows[site] = self.source(self.settings).rows(site, self.network.schema)
        return self._rows[site]
