"""A method as a stock Flower strategy, for `strategy.start(...)` in the user's own ServerApp."""

from __future__ import annotations

import logging
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from torch import Tensor

from bayesfed.errors import RunError, UserError
from bayesfed.posterior.gaussian import Gaussian
from bayesfed.posterior.weights import Layout, Weights
from bayesfed.settings import parse
from bayesfed.settings.tuning import derive
from bayesfed.strategies.base import GLOBAL, Method
from bayesfed.strategies.ledger import Ledger, Member, Task
from bayesfed.strategies.shelf import Shelf
from bayesfed.wire import flower
from bayesfed.wire.checks import read_document
from bayesfed.wire.jobs import PROTOCOL, Census
from bayesfed.wire.plan import TRAIN
from bayesfed.wire.records import MalformedError, decode, encode

log = logging.getLogger("bayesfed")

_POLL_SECONDS = 0.5


class Stock(Method, Strategy):
    """Takes bayesfed's keys, as a mapping or as keywords with `_` for `-`.

    The arrays that Flower passes round are the model's `state_dict` at the posterior's mean.
    `posterior()` has the variances.
    """

    def __init__(self, settings: Mapping[str, Any] | None = None, /, **keys: Any) -> None:
        spelled = {key.replace("_", "-"): value for key, value in keys.items()}
        self.settings = parse({**(settings or {}), **spelled, "method": self.name})
        self._sites: dict[int, str] = {}
        self._opened = False

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Flower's own loop. The schedule and the derived settings follow `num_rounds`."""
        update = {"rounds": num_rounds, "round_timeout": timeout}
        self.settings, self._opened = self.settings.model_copy(update=update), False
        self._sites.clear()
        return super().start(
            grid, initial_arrays, num_rounds, timeout, train_config, evaluate_config, evaluate_fn
        )

    def posterior(self) -> dict[str, Tensor]:
        """`<parameter>.mean` and `<parameter>.variance`, and `<buffer>.buffer`."""
        return self.weights.named(self.task.layout)

    def summary(self) -> None:
        given = self.settings.model_dump(by_alias=True, exclude_defaults=True)
        logging.getLogger("flwr").info("\t└──> %s", given)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        found = self._census(grid)
        if not self._opened:
            self._open_on(decode(arrays), found)
        for name, census in found.items():
            self.ledger.sites.setdefault(name, Member(rows=census.rows))
        self.begin()
        config["server-round"] = server_round
        nodes = {site: node for node, site in self._sites.items()}
        for site in self.round.sites:
            if site in nodes:
                content = self.instruction(site)
                content["config"] = config
                yield flower.instruction(content, nodes[site], TRAIN, str(server_round))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        for reply in replies:
            site = self._sites.get(reply.metadata.src_node_id)
            try:
                if reply.has_error():
                    raise MalformedError(reply.error.reason)
                if site in self.round.sites and site not in self.round.outcomes:
                    self.accept(site, reply.content)
            except MalformedError as error:
                log.warning("round %d goes on without site %r: %s", server_round, site, error)
        for site, why in self.screen().items():
            log.warning("round %d goes on without site %r: %s", server_round, site, why)
        if not self.round.outcomes:
            raise RunError(f"no site gave a usable reply in round {server_round}")
        figures = {k: v for k, v in self.fold().items() if isinstance(v, int | float)}
        mean = self.task.layout.split(self.weights.gaussian.mean)
        known = {**self._initial, **mean, **self.weights.buffers}
        state = {name: known[self._aliases.get(name, name)] for name in self._initial}
        return encode(state), MetricRecord(dict(figures))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """What stock FedAvg sends, so that a site's own `evaluate` handler works unchanged."""
        every = self.settings.eval_every
        if not every or server_round % every:
            return []
        config["server-round"] = server_round
        content = RecordDict({"arrays": arrays, "config": config})
        return [flower.instruction(content, n, "evaluate", str(server_round)) for n in self._sites]

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """The mean of each number, weighted by `num-examples`."""
        records = [r for m in replies if m.has_content() for r in m.content.metric_records.values()]
        numbers = [{k: v for k, v in r.items() if not isinstance(v, list)} for r in records]
        weights = [record.pop("num-examples", 1) for record in numbers]
        if not sum(weights):
            return None
        means = MetricRecord()
        for key in set.intersection(*map(set, numbers)):
            means[key] = sum(w * r[key] for w, r in zip(weights, numbers, strict=True)) / sum(
                weights
            )
        return means

    def _census(self, grid: Grid) -> dict[str, Census]:
        """Ask the nodes that are new. At the start, wait for `min-sites` of them, or else for 2."""
        needed = 0 if self._opened else self.settings.min_sites or 2
        deadline = time.monotonic() + self.settings.quorum_wait
        while len(nodes := set(grid.get_node_ids())) < needed:
            if time.monotonic() > deadline:
                raise RunError(f"only {len(nodes)} of {needed} nodes came within quorum-wait")
            time.sleep(_POLL_SECONDS)
        self._sites = {node: site for node, site in self._sites.items() if node in nodes}
        question = RecordDict({"census": ConfigRecord({"protocol": PROTOCOL})})
        asked = [flower.instruction(question, n, TRAIN) for n in sorted(nodes - set(self._sites))]
        found: dict[str, Census] = {}
        replies = grid.send_and_receive(asked, timeout=self.settings.round_timeout) if asked else []
        for reply in replies:
            node = reply.metadata.src_node_id
            try:
                if reply.has_error():
                    raise MalformedError(reply.error.reason)
                census = read_document(reply.content, "census", Census)
                if census.protocol != PROTOCOL:
                    raise MalformedError(f"site {census.name!r} has an incompatible bayesfed")
                if census.name in found:
                    raise MalformedError(f"two nodes call themselves {census.name!r}")
            except MalformedError as error:
                if not self._opened:
                    raise UserError(f"node {node} cannot take part: {error}") from None
                log.warning("node %d cannot take part: %s", node, error)
                continue
            found[census.name], self._sites[node] = census, census.name
        if not found and not self._opened:
            raise RunError("no node answered within the timeout")
        return found

    def _open_on(self, state: Mapping[str, Tensor], found: Mapping[str, Census]) -> None:
        first = found[min(found)]
        if missing := [name for name in (*first.parameters, *first.buffers) if name not in state]:
            raise UserError(f"site {first.name!r} has {missing[0]!r}, which initial_arrays lacks")
        layout = Layout({name: tuple(state[name].shape) for name in first.parameters})
        sites = {name: Member(rows=census.rows) for name, census in found.items()}
        tuning = derive(self.settings, [m.rows for m in sites.values()], layout.size, linear=False)
        self._spool = tempfile.TemporaryDirectory(prefix="bayesfed-")
        shelf = Shelf(Path(self._spool.name), self.settings.memory_budget * 2**20)
        buffers = {name: state[name] for name in first.buffers}
        shelf[GLOBAL] = Weights(Gaussian.point(layout.join(state)), buffers).packed()
        ledger = Ledger(segments=[tuning.rounds], sites=sites)
        self.open(self.settings, tuning, Task(layout), ledger, shelf)
        self._initial, self._aliases, self._opened = state, first.aliases, True
