"""A strategy in the user's own ServerApp, where nothing but the grid says who the sites are."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from bayesfed.aggregation.admission import Admission, check_release
from bayesfed.errors import RunError, UserError
from bayesfed.names import check_site_name
from bayesfed.posterior.gaussian import Gaussian
from bayesfed.posterior.weights import Layout, Weights
from bayesfed.settings import Settings
from bayesfed.storage.tensors import digest
from bayesfed.wire import flower
from bayesfed.wire.checks import content_of, read_document
from bayesfed.wire.codec import plain_text
from bayesfed.wire.jobs import PROTOCOL, Census
from bayesfed.wire.plan import TRAIN
from bayesfed.wire.records import MalformedError, decode, encode

log = logging.getLogger("flwr")  # where the user is looking

_POLL_SECONDS = 0.5
"""Each look at a SuperLink costs an HTTP request."""


class OwnApp:
    """`nodes` has the node of each site that is there. `initial` is the model's `state_dict`."""

    def __init__(self, settings: Settings, initial: ArrayRecord) -> None:
        self._settings, self._initial = settings, decode(initial)
        self.admission = Admission(settings)
        self.nodes: dict[str, int] = {}
        self._asked: set[int] = set()
        self._models: dict[str, Census] = {}

    def take_census(self, grid: Grid) -> None:
        """Ask the nodes that are new. At the start, wait for `min-sites` of them, or else for 2."""
        admission, opening = self.admission, not self.admission.members
        needed = (self._settings.min_sites or 2) * opening
        deadline = time.monotonic() + self._settings.quorum_wait
        while len(nodes := set(grid.get_node_ids())) < needed:
            if time.monotonic() > deadline:
                raise RunError(f"only {len(nodes)} of {needed} nodes came within quorum-wait")
            time.sleep(_POLL_SECONDS)
        question = RecordDict({"census": ConfigRecord({"protocol": PROTOCOL})})
        asked = [flower.instruction(question, n, TRAIN) for n in sorted(nodes - self._asked)]
        self._asked, found = set(nodes), dict[str, int]()
        timeout = self._settings.round_timeout
        for reply in grid.send_and_receive(asked, timeout=timeout) if asked else ():
            node = reply.metadata.src_node_id
            try:
                found[self._welcome(reply, found)] = node
            except (MalformedError, UserError) as error:
                text = f"node {node} cannot take part: {plain_text(str(error))}"
                if opening:
                    raise UserError(text) from None
                log.warning("%s", text)
                if reply.has_error():  # It may do better next round.
                    self._asked.discard(node)
        for site, why in admission.outliers().items() if opening else ():
            log.warning("site %r cannot take part: %s", site, why)
            admission.forget(site)
            del found[site]
        if not admission.admit() and opening:
            raise RunError("no node answered within the timeout")
        # A site that restarts comes back as a new node, while its old one is listed a while longer.
        self.nodes = {site: node for site, node in self.nodes.items() if node in nodes} | found

    def _welcome(self, reply: Message, found: Iterable[str]) -> str:
        census = read_document(content_of(reply), "census", Census)
        site = f"site {check_site_name(census.name)!r}"
        check_release(census)
        if census.name in found:
            raise UserError(f"another node is {site} too")
        travelling = {*census.parameters, *census.buffers, *census.aliases}
        if missing := sorted(travelling - set(self._initial)):
            raise UserError(f"{site} has {missing[0]!r}, which initial_arrays lacks")
        if census.frozen != digest({n: t for n, t in self._initial.items() if n not in travelling}):
            raise UserError(
                f"{site} leaves weights out of its optimiser that differ from those in"
                " initial_arrays: they never travel, so every party must load the same ones"
            )
        self.admission.welcome(census.name, census.rows)
        self._models[census.name] = census
        return census.name

    def first_weights(self) -> tuple[Layout, Weights]:
        """What of `initial` the first site trains."""
        first, state = self._models[min(self.nodes)], self._initial
        layout = Layout({name: tuple(state[name].shape) for name in first.parameters})
        self._aliases, buffers = first.aliases, {name: state[name] for name in first.buffers}
        return layout, Weights(Gaussian.point(layout.join(state)), buffers)

    def state_dict(self, weights: Weights, layout: Layout) -> ArrayRecord:
        known = {**self._initial, **layout.split(weights.gaussian.mean), **weights.buffers}
        return encode({name: known[self._aliases.get(name, name)] for name in self._initial})


def mean_metrics(replies: Iterable[Message]) -> MetricRecord | None:
    """The mean of each number, weighted by `num-examples`."""
    records = [record for reply in replies for record in reply.content.metric_records.values()]
    numbers = [{k: v for k, v in record.items() if not isinstance(v, list)} for record in records]
    weights = [record.pop("num-examples", 1) for record in numbers]
    if not (total := sum(weights)):
        return None
    means = MetricRecord()
    for key in sorted(set.intersection(*map(set, numbers))):
        means[key] = sum(w * r[key] for w, r in zip(weights, numbers, strict=True)) / total
    return means
