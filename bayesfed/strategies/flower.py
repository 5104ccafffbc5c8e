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

from bayesfed.aggregation.screening import implausible
from bayesfed.aggregation.state import Member, ServerState, Task
from bayesfed.errors import RunError, UserError
from bayesfed.names import check_site_name
from bayesfed.posterior.gaussian import Gaussian
from bayesfed.posterior.weights import Layout, Weights
from bayesfed.settings import parse
from bayesfed.storage.files import digest
from bayesfed.storage.store import TensorStore
from bayesfed.strategies.method import GLOBAL, Method
from bayesfed.training.recipes import derive
from bayesfed.wire import flower
from bayesfed.wire.checks import read_document
from bayesfed.wire.codec import plain_text
from bayesfed.wire.jobs import PROTOCOL, Census
from bayesfed.wire.plan import TRAIN
from bayesfed.wire.records import MalformedError, decode, encode

log = logging.getLogger("flwr")  # where the user is looking

_POLL_SECONDS = 0.5


class FlowerStrategy(Method, Strategy):
    """Takes bayesfed's keys, as a mapping or as keywords with `_` for `-`.

    The arrays that Flower passes round are the model's `state_dict` at the posterior's mean.
    `posterior()` has the variances.
    """

    def __init__(self, settings: Mapping[str, Any] | None = None, /, **keys: Any) -> None:
        spelled = {key.replace("_", "-"): value for key, value in keys.items()}
        self.settings = parse({**(settings or {}), **spelled, "method": self.name})
        self._sites: dict[int, str] = {}
        self._asked: set[int] = set()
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
        if self.settings.family not in (None, "diagonal"):
            raise UserError("a site's own IVON loop gives only family=diagonal")
        update = {"rounds": num_rounds, "round_timeout": timeout}
        self.settings, self._opened = self.settings.model_copy(update=update), False
        self._sites, self._asked = {}, set()
        return super().start(
            grid, initial_arrays, num_rounds, timeout, train_config, evaluate_config, evaluate_fn
        )

    def posterior(self) -> dict[str, Tensor]:
        """`<parameter>.mean` and `<parameter>.variance`, and `<buffer>.buffer`."""
        return self.weights.named(self.task.layout)

    def summary(self) -> None:
        given = self.settings.model_dump(by_alias=True, exclude_defaults=True)
        log.info("\t└──> %s", given)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self._opened:
            self._initial = decode(arrays)
        found = self._census(grid)
        if not self._opened:
            self._open_on(found)
        for name, census in found.items():
            self.ledger.sites.setdefault(name, Member(rows=census.rows))
        self.begin()
        config["server-round"] = server_round
        messages = []  # A list, since a SuperLink's grid goes through it twice.
        for node, site in self._sites.items():
            if site in self.round.sites:
                content = self.instruction(site)
                content["config"] = config
                messages.append(flower.instruction(content, node, TRAIN, str(server_round)))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        absent = dict.fromkeys(self.round.sites, "it did not answer")
        for reply in replies:
            if (site := self._sites.get(reply.metadata.src_node_id, "")) in absent:
                try:
                    self.accept(site, _content(reply))
                    del absent[site]
                except MalformedError as error:
                    absent[site] = plain_text(str(error))
        absent |= self.screen()
        for site, why in absent.items():
            log.warning("round %d goes on without site %r: %s", server_round, site, why)
        if not self.round.outcomes:
            site = min(absent)
            raise RunError(f"round {server_round} has no usable reply; {site!r}: {absent[site]}")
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
        records: list[MetricRecord] = []
        for reply in replies:
            if reply.has_error():
                site = self._sites.get(reply.metadata.src_node_id, "?")
                log.warning(
                    "site %r did not evaluate: %s",
                    site,
                    plain_text(reply.error.reason or "it failed"),
                )
            else:
                records += reply.content.metric_records.values()
        numbers = [{k: v for k, v in r.items() if not isinstance(v, list)} for r in records]
        weights = [record.pop("num-examples", 1) for record in numbers]
        if not (total := sum(weights)):
            return None
        means = MetricRecord()
        for key in sorted(set.intersection(*map(set, numbers))):
            means[key] = sum(w * r[key] for w, r in zip(weights, numbers, strict=True)) / total
        return means

    def _census(self, grid: Grid) -> dict[str, Census]:
        """Ask the nodes that are new. At the start, wait for `min-sites` of them, or else for 2."""
        needed = 0 if self._opened else self.settings.min_sites or 2
        deadline = time.monotonic() + self.settings.quorum_wait
        while len(nodes := set(grid.get_node_ids())) < needed:
            if time.monotonic() > deadline:
                raise RunError(f"only {len(nodes)} of {needed} nodes came within quorum-wait")
            time.sleep(_POLL_SECONDS)
        question = RecordDict({"census": ConfigRecord({"protocol": PROTOCOL})})
        asked = [flower.instruction(question, n, TRAIN) for n in sorted(nodes - self._asked)]
        self._asked = set(nodes)
        found: dict[str, Census] = {}
        replies = grid.send_and_receive(asked, timeout=self.settings.round_timeout) if asked else []
        newcomers = {}
        for reply in replies:
            node = reply.metadata.src_node_id
            try:
                census = self._checked(read_document(_content(reply), "census", Census), found)
            except (MalformedError, UserError) as error:
                text = f"node {node} cannot take part: {plain_text(str(error))}"
                if not self._opened:
                    raise UserError(text) from None
                log.warning("%s", text)
                if reply.has_error():  # It may do better next round.
                    self._asked.discard(node)
                continue
            found[census.name], newcomers[node] = census, census.name
        members = self.ledger.sites if self._opened else {}
        rows = {site: told.rows for site, told in (members | found).items()}
        for node, site in list(newcomers.items()) if self.settings.max_influence else ():
            if why := implausible(rows[site], [n for other, n in rows.items() if other != site]):
                log.warning("site %r cannot take part: %s (see max-influence)", site, why)
                del found[site], newcomers[node]
        if not found and not self._opened:
            raise RunError("no node answered within the timeout")
        # A site that restarts comes back as a new node, while its old one is listed a while longer.
        stayed = {n: site for n, site in self._sites.items() if n in nodes and site not in found}
        self._sites = stayed | newcomers
        return found

    def _checked(self, census: Census, found: Mapping[str, Census]) -> Census:
        site, state = f"site {check_site_name(census.name)!r}", self._initial
        if census.protocol != PROTOCOL:
            raise UserError(f"{site} speaks protocol {census.protocol}, and the server {PROTOCOL}")
        if census.name in found:
            raise UserError(f"another node is {site} too")
        travelling = {*census.parameters, *census.buffers, *census.aliases}
        if missing := sorted(travelling - set(state)):
            raise UserError(f"{site} has {missing[0]!r}, which initial_arrays lacks")
        frozen = {name: values for name, values in state.items() if name not in travelling}
        if census.frozen != digest(frozen):
            raise UserError(
                f"{site} leaves weights out of its optimiser that differ from those in"
                " initial_arrays: they never travel, so every party must load the same ones"
            )
        return census

    def _open_on(self, found: Mapping[str, Census]) -> None:
        first, state = found[min(found)], self._initial
        layout = Layout({name: tuple(state[name].shape) for name in first.parameters})
        sites = {name: Member(rows=census.rows) for name, census in found.items()}
        tuning = derive(self.settings, [m.rows for m in sites.values()], layout.size, linear=False)
        self._spool = tempfile.TemporaryDirectory(prefix="bayesfed-")
        store = TensorStore(Path(self._spool.name), self.settings.budget_bytes)
        buffers = {name: state[name] for name in first.buffers}
        store[GLOBAL] = Weights(Gaussian.point(layout.join(state)), buffers).packed()
        ledger = ServerState(segments=[tuning.rounds], sites=sites)
        self.open(self.settings, tuning, Task(layout), ledger, store)
        self._aliases, self._opened = first.aliases, True


def _content(reply: Message) -> RecordDict:
    if reply.has_error():
        raise MalformedError(reply.error.reason)
    return reply.content
