"""An opened run on the server: its method, its state, and one round of it."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch

from bayesfed.aggregation.screening import overbearing
from bayesfed.aggregation.state import Task
from bayesfed.client.runtime import SiteRuntime
from bayesfed.data.rows import Rows
from bayesfed.errors import RunError, UserError
from bayesfed.evaluation import metrics
from bayesfed.evaluation.sampler import Readout, Sampler
from bayesfed.evaluation.scoring import CURVE_SAMPLES, score
from bayesfed.models.network import Network, choose_device
from bayesfed.server.checkpoint import Manifest
from bayesfed.server.dispatcher import Dispatcher
from bayesfed.server.folder import RunFolder, resolved_settings
from bayesfed.storage.store import TensorStore
from bayesfed.strategies.registry import METHODS
from bayesfed.wire.jobs import PROTOCOL
from bayesfed.wire.plan import TRAIN, Plan

log = logging.getLogger("bayesfed")


def plan_of(saved: Manifest) -> Plan:
    return Plan(
        protocol=PROTOCOL,
        run_id=saved.run_id,
        settings=resolved_settings(saved).for_sites(),
        data=saved.data,
        fingerprint=saved.fingerprint,
        sites=len(saved.ledger.sites),
    )


class Federation:
    def __init__(
        self, folder: RunFolder, saved: Manifest, store: TensorStore, runtime: SiteRuntime
    ) -> None:
        self.folder, self.saved, self.ledger, self._runtime = folder, saved, saved.ledger, runtime
        self.settings = settings = resolved_settings(saved)
        self.network = Network.build(settings, saved.data, choose_device(settings.device))
        if self.network.fingerprint() != saved.fingerprint:
            raise UserError(
                "the model has changed since the run opened, in shape or frozen weights"
            )
        task = Task(self.network.layout, saved.data.task == "regression", saved.data.target_scale)
        self.method = METHODS[settings.method]()
        self.method.open(settings, saved.tuning, task, saved.ledger, store)
        self._clock = time.monotonic()

    @cached_property
    def common_test(self) -> Rows | None:
        """The test rows of a public data set or a simulation. A real server may have no data."""
        public = self.settings.data_source in ("digits", "fashion-mnist")
        if not (self.method.shares_weights and (public or self._runtime.simulation)):
            return None
        try:
            return self._runtime.source(self.settings).common_test(self.saved.data)
        except UserError as error:
            log.warning("the server has no test set, so it will use the sites' rows: %s", error)
            return None

    @property
    def readout(self) -> Readout:
        scale = self.settings.logit_scale or 1.0
        return Readout(logit_scale=scale, noise_variance=self.ledger.noise_variance)

    def sampler(self, samples: int) -> Sampler:
        return Sampler(self.network, self.method.weights, samples, self.settings.seed)

    def commit(self) -> None:
        self.folder.checkpoint.commit(self.saved, self.method.store)
        self.folder.checkpoint.sweep()

    def play_round(self, dispatcher: Dispatcher) -> dict[str, Any]:
        """Train, fold and commit one round, and return its line of metrics."""
        method, sites = self.method, self.ledger.sites
        method.begin()
        title, asked = f"round {method.round.number}", method.round.sites
        dispatcher.bytes_sent = dispatcher.bytes_received = 0
        largest_first = sorted(asked, key=lambda site: -sites[site].rows)
        with self.folder.checkpoint.sweeping():
            absent = dispatcher.exchange(
                TRAIN, title, largest_first, method.instruction, method.accept
            )
        absent |= {site: f"its reply was dropped: {why}" for site, why in method.screen().items()}
        dispatcher.require(title, len(asked), absent)
        line = method.fold()
        gaussian = method.weights.gaussian
        if not (gaussian.mean.sum() + gaussian.marginal_variance.sum()).isfinite():
            raise RunError(f"{title} gave a posterior that is not finite, so it was not kept")
        self._remark(title, absent, line.get("retries", {}))
        line |= {"absent": absent} if absent else {}
        line |= {"bytes_sent": dispatcher.bytes_sent, "bytes_received": dispatcher.bytes_received}
        line["seconds"] = time.monotonic() - self._clock
        line |= self._curve_point()
        self._clock = time.monotonic()
        self.saved.line = line
        self.folder.checkpoint.commit(self.saved, method.store)
        self.folder.append_metrics(line)
        return line

    def believed(self, curves: Mapping[str, metrics.Tally]) -> list[metrics.Tally]:
        """The sites' losses over some candidates, but for any that would choose alone."""
        rows = {site: member.rows for site, member in self.ledger.sites.items()}
        dropped = overbearing(curves, rows, self.settings.max_influence)
        for site in dropped:
            log.warning("site %r has no say in the logit scale: its losses dwarf its peers'", site)
        return [curve for site, curve in curves.items() if site not in dropped]

    def _remark(self, title: str, absent: dict[str, str], retries: dict[str, int]) -> None:
        for site, why in absent.items():
            log.warning("%s went on without site %r: %s", title, site, why)
        if retries and self.settings.family != "full":  # Newton shortens its steps routinely
            log.warning(
                "%s: %s diverged, and trained again with smaller steps", title, sorted(retries)
            )

    def _curve_point(self) -> dict[str, float]:
        every = self.settings.eval_every
        if not every or self.ledger.round % every or (test := self.common_test) is None:
            return {}
        rows = test.take(torch.arange(min(len(test), self.settings.eval_rows)))
        figures = metrics.figures(score(self.sampler(CURVE_SAMPLES), self.readout, rows))
        return {n: value for n, value in figures.items() if n != "rows" and math.isfinite(value)}
