"""What all methods share: asking sites, checking their replies and folding them in name order."""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from flwr.app import ArrayRecord, RecordDict
from torch import Tensor

from bayesfed.aggregation.screening import UpdateStats, screen
from bayesfed.aggregation.state import ServerState, Task
from bayesfed.evaluation import metrics
from bayesfed.posterior.gaussian import Gaussian
from bayesfed.posterior.weights import Weights
from bayesfed.seeds import derive, generator
from bayesfed.settings import Settings
from bayesfed.storage.store import TensorStore
from bayesfed.training.recipes import Tuning
from bayesfed.wire.checks import document, read_document, read_weights, shapes_of
from bayesfed.wire.jobs import LEAST_NOISE, Job, Outcome
from bayesfed.wire.records import MalformedError, decode, lend
from bayesfed.wire.tallies import validate

log = logging.getLogger("bayesfed")

GLOBAL = "global"
_FRAMING_BYTES = 4 * 2**20


@dataclass
class Round:
    """The round under way. It leaves no trace until `Method.fold`."""

    number: int
    sites: list[str]
    start: Weights
    """The global posterior as the sites receive it."""
    record: ArrayRecord
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    stats: dict[str, UpdateStats] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)


class Method:
    """The server's half of a method. It owns no loop and does no I/O but through its shelf.

    A round is `begin`, an `instruction` and an `accept` for each site in any order, `screen` and
    `fold`. A method says what a site is to do in `job`, and what follows in `combine`.
    """

    name: ClassVar[str]
    shares_weights: ClassVar[bool] = True
    """False if the sites' weights never leave them, so that there is no global model."""
    keeps_private: ClassVar[bool] = False
    """True if each site carries weights of its own from round to round."""

    settings: Settings
    tuning: Tuning
    task: Task
    ledger: ServerState
    store: TensorStore
    weights: Weights
    round: Round

    @abstractmethod
    def job(self, site: str) -> Job:
        """What `site` is to do in this round."""

    @abstractmethod
    def combine(self, sites: Sequence[str]) -> Gaussian:
        """The next global posterior, from the `reply` of each of these sites."""

    @property
    def bayesian(self) -> bool:
        """Whether replies have a variance."""
        return True

    def open(
        self,
        settings: Settings,
        tuning: Tuning,
        task: Task,
        ledger: ServerState,
        store: TensorStore,
    ) -> None:
        """Take up a federation, new or resumed, whose global weights are on the shelf."""
        self.settings, self.tuning, self.task = settings, tuning, task
        self.ledger, self.store = ledger, store
        self.weights = Weights.from_packed(store[GLOBAL])
        if settings.noise_variance is not None:
            ledger.noise_variance = settings.noise_variance / task.target_scale**2
        mean = self.weights.gaussian.mean.to("meta")
        sides = 2 if tuning.family == "full" else 1
        like = Weights(Gaussian(mean, mean.new_empty(sides * mean.shape)), self.weights.buffers)
        named = like.named(task.layout, self.bayesian)
        self._expected = shapes_of(named)
        self.reply_bytes = sum(t.nbytes + 1024 for t in named.values()) + _FRAMING_BYTES
        if settings.memory_budget is None:
            store.widen(2 * self.reply_bytes)

    def sample(self, number: int) -> list[str]:
        """The sites of a round, drawn from all that have joined, connected or not."""
        sites = sorted(self.ledger.sites)
        count = max(1, round(self.settings.fraction_train * len(sites)))
        order = torch.randperm(len(sites), generator=generator(self.settings.seed, "sites", number))
        return sorted(sites[k] for k in order[:count].tolist())

    def begin(self) -> None:
        number, layout = self.ledger.round + 1, self.task.layout
        half = self.settings.encoding == "half"
        record = lend(self.weights.named(layout, not self.weights.gaussian.is_point), half)
        start = Weights.from_named(decode(record), layout) if half else self.weights
        self.round = Round(number, self.sample(number), start, record)
        self._rows = self.ledger.rows

    def standard_job(self, site: str, **own: Any) -> Job:
        """The local problem of a site that stands for all rows, with `own` fields laid over it."""
        settings, tuning, number = self.settings, self.tuning, self.round.number
        fields: dict[str, Any] = {
            "kind": "variational",
            "round": number,
            "seed": derive(settings.seed, "train", number, site),
            "epochs": settings.local_epochs,
            "batch_size": settings.batch_size,
            "lr": tuning.lr * self.ledger.schedule(number),
            "ess": self._rows / tuning.temperature,
            "beta1": tuning.beta1,
            "beta2": tuning.beta2,
            "fisher": tuning.fisher(min(settings.batch_size, self.ledger.sites[site].rows)),
            "clip": tuning.clip,
            "prior_precision": tuning.prior_precision,
            "noise_variance": self.ledger.noise_variance,
            "hess_init": tuning.hess_init if self.round.start.gaussian.is_point else None,
            "committed": self.ledger.sites[site].committed,
            "half": settings.encoding == "half",
            "evaluate": bool(settings.eval_every) and (number - 1) % settings.eval_every == 0,
        }
        return Job(**fields | own)

    def instruction(self, site: str) -> RecordDict:
        return RecordDict({"job": document(self.job(site)), "arrays": self.round.record})

    def accept(self, site: str, content: RecordDict) -> bool:
        """Check a reply and set it aside. False means that the site must be asked again."""
        outcome = read_document(content, "outcome", Outcome)
        if outcome.round != self.round.number:
            raise MalformedError(f"it answers round {outcome.round}, not {self.round.number}")
        rows = self.ledger.sites[site].rows
        validate(outcome, rows, self.settings, self.task.regression)
        if self.shares_weights:
            start = self.round.start
            local = read_weights(content, self.task.layout, self._expected, start.buffers)
            ess, residual = self.job(site).ess, outcome.squared_residual or 0.0
            self.round.stats[site] = UpdateStats.of(local, start, rows, ess, residual)
            self.set_aside(site, local.gaussian)
            if local.buffers:
                self.store[f"buffers/{site}"] = local.buffers
        self.round.outcomes[site] = outcome
        return True

    def set_aside(self, site: str, local: Gaussian) -> None:
        """Shelve a reply until the round is folded. Nothing else holds its tensors."""
        self.store[f"reply/{site}"] = Weights(local).packed()

    def reply(self, site: str) -> Gaussian:
        return Weights.from_packed(self.store[f"reply/{site}"]).gaussian

    def screen(self) -> dict[str, str]:
        """Drop the replies that would have too much influence, and say why."""
        self.round.record = ArrayRecord()
        limit = self.settings.max_influence
        dropped = screen(self.round.stats, limit, self.round.start, self.tuning)
        for site in dropped:
            del self.round.outcomes[site]
        return dropped

    def fold(self) -> dict[str, Any]:
        """Advance the federation by the accepted replies, and return the round's figures."""
        now, ledger = self.round, self.ledger
        sites = sorted(now.outcomes)
        if self.shares_weights:
            self.set_global(Weights(self.combine(sites), self._mean_buffers(sites)))
            self._learn_noise(sites)
        for site in now.sites:
            member = ledger.sites[site]
            member.asked += 1
            if site in now.outcomes:
                member.answered += 1
                member.committed = now.number
                member.distance = now.stats[site].distance if site in now.stats else 0.0
            for kind in ("reply", "buffers", "next"):
                self.store.drop(f"{kind}/{site}")
        ledger.round, now.start = now.number, self.weights
        return self._figures(sites)

    def set_global(self, weights: Weights) -> None:
        self.weights = weights
        self.store.keep(GLOBAL, weights.packed())

    def shares(self, sites: Iterable[str]) -> dict[str, float]:
        """w_k, renormalised over `sites`."""
        rows = {site: self.ledger.sites[site].rows for site in sites}
        total = sum(rows.values())
        return {site: count / total for site, count in rows.items()}

    def noise_changed(self, ratio: float) -> None:
        """Told the old noise variance over the new, for a method that can follow it at once."""

    def _learn_noise(self, sites: Sequence[str]) -> None:
        """One step of EM. A site reports on the incoming posterior, so round 1 has nothing."""
        told = {s: r for s in sites if (r := self.round.outcomes[s].squared_residual) is not None}
        if told and self.task.regression and self.settings.noise_variance is None:
            noise = sum(share * told[site] for site, share in self.shares(told).items())
            before, self.ledger.noise_variance = self.ledger.noise_variance, max(noise, LEAST_NOISE)
            self.noise_changed(before / self.ledger.noise_variance)

    def _mean_buffers(self, sites: Sequence[str]) -> dict[str, Tensor]:
        """Statistics are averaged by rows, and counters take their largest value."""
        sent = self.round.start.buffers
        total: dict[str, Tensor] = {}
        for site, share in self.shares(sites).items() if sent else ():
            for name, values in self.store[f"buffers/{site}"].items():
                if values.is_floating_point():
                    total[name] = total.get(name, 0.0) + share * values.double()
                else:
                    total[name] = torch.maximum(total.get(name, values), values)
        return {name: total[name].to(values.dtype) for name, values in sent.items()}

    def _figures(self, sites: Sequence[str]) -> dict[str, Any]:
        outcomes: Mapping[str, Outcome] = self.round.outcomes
        shares = self.shares(sites)
        figures: dict[str, Any] = {
            "round": self.round.number,
            "sites": len(sites),
            "lr": self.tuning.lr * self.ledger.schedule(self.round.number),
        }
        for name in ("loss", "clipped", "floored"):
            figures[name] = sum(w * getattr(outcomes[site], name) for site, w in shares.items())
        if retries := {site: outcomes[site].retries for site in sites if outcomes[site].retries}:
            figures["retries"] = retries
        if validation := metrics.figures(metrics.add(outcomes[s].validation for s in sites)):
            figures["validation"] = validation
        if self.task.regression and self.shares_weights:
            figures["noise_variance"] = self.ledger.noise_variance * self.task.target_scale**2
        return figures | self.round.figures
