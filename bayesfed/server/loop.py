"""A whole run on the server, on any engine: the opening, the rounds and the closing."""

from __future__ import annotations

import logging
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from flwr.serverapp import Grid

from bayesfed.aggregation.admission import Admission
from bayesfed.client.runtime import ONLY_SIMULATED, SiteRuntime, thread_count
from bayesfed.errors import UserError
from bayesfed.evaluation import ood
from bayesfed.models.network import choose_device
from bayesfed.report import tensorboard, try_report
from bayesfed.server.checkpoint import Manifest
from bayesfed.server.closing import Closer
from bayesfed.server.dispatcher import Dispatcher
from bayesfed.server.federation import Federation, plan_of
from bayesfed.server.folder import RunFolder
from bayesfed.server.opening import RunContext, expected_sites, open_run
from bayesfed.server.registry import NodeRegistry
from bayesfed.settings import Scalar, parse
from bayesfed.storage.files import exclusive
from bayesfed.strategies.method import GLOBAL
from bayesfed.transport.base import Transport
from bayesfed.wire.jobs import PROTOCOL
from bayesfed.wire.plan import Plan

log = logging.getLogger("bayesfed")

Engine = Callable[[RunContext], AbstractContextManager[Grid]]
Watcher = Callable[[Mapping[str, Any], int], None]
"""Told each committed round's line of metrics, and the number of rounds in all."""

_FAREWELL_SECONDS = 5.0
_CLOSING_BYTES = 8 * 2**20


def run_server(
    given: Mapping[str, Scalar],
    out: Path,
    engine: Engine,
    *,
    resume: bool,
    simulation: bool,
    watch: Watcher = lambda line, rounds: None,
) -> None:
    """Run to the end. In a `simulation` this process can read every site's data."""
    folder = RunFolder(out)
    folder.check(given, resume)
    with exclusive(out, "server"):
        keys, saved = folder.take_up(given, resume)
        if saved and saved.closed and simulation:
            log.info("the run in %s has finished already", out)
            return
        context = _context(keys, out, saved, simulation)
        with _threads(1), engine(context) as grid:
            _hold(context, folder, grid, saved, watch)


def _context(
    keys: dict[str, Scalar], out: Path, saved: Manifest | None, simulation: bool
) -> RunContext:
    settings = parse(keys)
    choose_device(settings.device)
    tensorboard.check(settings)
    ood.check(settings, saved.data if saved else None)
    if not simulation:
        if settings.method == "pooled":
            raise UserError(ONLY_SIMULATED)
        if saved is None:  # Sites that share out a public data set must know how many they are.
            keys["data.sites"] = expected_sites(settings)
        return RunContext(keys, parse(keys), out, SiteRuntime(keys), None)
    runtime = SiteRuntime(keys, simulation=True)
    sites = runtime.source(settings).site_names()
    admission = Admission(settings, saved, trusted=True)
    sites = [site for site in sites if not admission.barred(site)]
    if not sites:
        raise UserError("the roster names none of the data's sites")
    return RunContext(keys, settings, out, runtime, sites)


def _hold(
    context: RunContext, folder: RunFolder, grid: Grid, saved: Manifest | None, watch: Watcher
) -> None:
    """Sites hear of an end only when it is final. After any other they wait for a resume."""
    ours = grid if isinstance(grid, Transport) else None
    if saved and saved.closed:
        log.info("the run in %s has finished already", context.folder)
        if ours:  # A crash may have come before the goodbye, and then the sites are still dialling.
            ours.finish()
            time.sleep(_FAREWELL_SECONDS)
        return
    simulation = context.sites is not None
    admission = Admission(context.settings, saved, trusted=simulation)
    opening = Plan(
        protocol=PROTOCOL, run_id=secrets.token_hex(8), settings=context.settings.for_sites()
    )
    # On Flower's runtimes nobody watches the opening, and a refused node cannot be sent away.
    strict = simulation or not (ours or saved)
    registry = NodeRegistry(grid, admission, plan_of(saved) if saved else opening, strict)
    dispatcher = Dispatcher(grid, registry, context.settings, simulation)
    store = folder.checkpoint.store(context.settings.budget_bytes, saved)
    if saved is None:
        try:
            saved, weights = open_run(context, dispatcher, admission)
        except UserError:
            if ours:
                ours.finish("the run could not be opened; the server's log has the cause")
            raise
        store[GLOBAL], admission.saved = weights.packed(), saved
        del weights
    elif context.sites is not None:
        dispatcher.gather(
            lambda: len(registry.nodes) >= len(context.sites or ()), context.settings.quorum_wait
        )
        for site in saved.ledger.sites.keys() - set(context.sites):
            registry.refused.setdefault(site, "the data no longer has that site")
    registry.strict = simulation
    federation = Federation(folder, saved, store, context.runtime)
    torch.set_num_threads(thread_count(federation.settings, federation.network))
    federation.commit()
    if ours:
        ours.limit_replies(federation.method.reply_bytes + _CLOSING_BYTES)
    with tensorboard.logging(context.settings, context.folder, watch) as watch_and_log:
        _play(federation, dispatcher, admission, watch_and_log)
    dispatcher.missed.clear()
    Closer(federation, dispatcher).close()
    try_report(context.folder)
    # A site that has missed the closing has no model, so a resume must close the run again.
    saved.closed = not (
        owed := sorted(filter(lambda s: not admission.barred(s), dispatcher.missed))
    )
    if owed:
        log.warning("to give %s a model, start the sites again and resume the run", owed[:10])
    federation.commit()
    if ours:
        ours.finish()


def _play(
    federation: Federation, dispatcher: Dispatcher, admission: Admission, watch: Watcher
) -> None:
    ledger, settings = federation.ledger, federation.settings
    rounds, began = ledger.segments[-1], ledger.round
    log.info(
        "%s (%s) on %d sites with %s rows; %s weights; %s",
        *(settings.method, settings.family, len(ledger.sites), f"{ledger.rows:,}"),
        f"{federation.network.layout.size:,}",
        f"resuming after round {began} of {rounds}" if began else f"{rounds} rounds",
    )
    dispatcher.registry.announce(plan_of(federation.saved))
    if began:
        federation.folder.write_config(settings)
    while ledger.round < rounds:
        if joined := admission.admit():
            log.info("joining from round %d: %s", ledger.round + 1, ", ".join(map(repr, joined)))
            ledger.sites |= joined
            dispatcher.registry.announce(plan_of(federation.saved))
        line = federation.play_round(dispatcher)
        if ledger.round == 1:
            federation.folder.write_config(settings)
        watch(line, rounds)


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
