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

from bayesfed.client.workbench import ONLY_SIMULATED, Workbench, thread_count
from bayesfed.errors import UserError
from bayesfed.evaluation import board, unfamiliar
from bayesfed.evaluation.report import try_report
from bayesfed.server.checkpoint import Saved
from bayesfed.server.closing import Closer
from bayesfed.server.courier import Courier
from bayesfed.server.directory import Directory
from bayesfed.server.federation import Federation, plan_of
from bayesfed.server.folder import RunFolder
from bayesfed.server.grid import BaseGrid
from bayesfed.server.opening import Venue, expected_sites, open_run
from bayesfed.server.roll import Roll
from bayesfed.settings import Scalar, parse
from bayesfed.storage import exclusive
from bayesfed.strategies.base import GLOBAL
from bayesfed.tasks.network import choose_device
from bayesfed.wire.jobs import PROTOCOL
from bayesfed.wire.plan import Plan

log = logging.getLogger("bayesfed")

Engine = Callable[[Venue], AbstractContextManager[Grid]]
Watcher = Callable[[Mapping[str, Any], int], None]
"""Told each committed round's line of metrics, and the number of rounds in all."""

_FAREWELL_SECONDS = 5.0
_CLOSING_BYTES = 8 * 2**20


def conduct(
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
        venue = _venue(keys, out, saved, simulation)
        with _threads(1), engine(venue) as grid:
            _hold(venue, folder, grid, saved, watch)


def _venue(keys: dict[str, Scalar], out: Path, saved: Saved | None, simulation: bool) -> Venue:
    settings = parse(keys)
    choose_device(settings.device)
    board.check(settings)
    unfamiliar.check(settings, saved.data if saved else None)
    if not simulation:
        if settings.method == "pooled":
            raise UserError(ONLY_SIMULATED)
        if saved is None:  # Sites that share out a public data set must know how many they are.
            keys["data.sites"] = expected_sites(settings)
        return Venue(keys, parse(keys), out, Workbench(keys), None)
    bench = Workbench(keys, simulation=True)
    sites = bench.source(settings).site_names()
    roll = Roll(settings, saved, trusted=True)
    sites = [site for site in sites if not roll.barred(site)]
    if not sites:
        raise UserError("the roster names none of the data's sites")
    return Venue(keys, settings, out, bench, sites)


def _hold(venue: Venue, folder: RunFolder, grid: Grid, saved: Saved | None, watch: Watcher) -> None:
    """Sites hear of an end only when it is final. After any other they wait for a resume."""
    ours = grid if isinstance(grid, BaseGrid) else None
    if saved and saved.closed:
        log.info("the run in %s has finished already", venue.folder)
        if ours:  # A crash may have come before the goodbye, and then the sites are still dialling.
            ours.finish()
            time.sleep(_FAREWELL_SECONDS)
        return
    simulation = venue.sites is not None
    roll = Roll(venue.settings, saved, trusted=simulation)
    opening = Plan(
        protocol=PROTOCOL, run_id=secrets.token_hex(8), settings=venue.settings.for_sites()
    )
    # On Flower's runtimes nobody watches the opening, and a refused node cannot be sent away.
    strict = simulation or not (ours or saved)
    directory = Directory(grid, roll, plan_of(saved) if saved else opening, strict)
    courier = Courier(grid, directory, venue.settings, simulation)
    shelf = folder.checkpoint.shelf(venue.settings.budget_bytes, saved)
    if saved is None:
        try:
            saved, weights = open_run(venue, courier, roll)
        except UserError:
            if ours:
                ours.finish("the run could not be opened; the server's log has the cause")
            raise
        shelf[GLOBAL], roll.saved = weights.packed(), saved
        del weights
    elif venue.sites is not None:
        courier.gather(
            lambda: len(directory.nodes) >= len(venue.sites or ()), venue.settings.quorum_wait
        )
        for site in saved.ledger.sites.keys() - set(venue.sites):
            directory.refused.setdefault(site, "the data no longer has that site")
    directory.strict = simulation
    federation = Federation(folder, saved, shelf, venue.bench)
    torch.set_num_threads(thread_count(federation.settings, federation.network))
    federation.commit()
    if ours:
        ours.limit_replies(federation.method.reply_bytes + _CLOSING_BYTES)
    with board.logging(venue.settings, venue.folder, watch) as watch_and_log:
        _play(federation, courier, roll, watch_and_log)
    courier.missed.clear()
    Closer(federation, courier).close()
    try_report(venue.folder)
    # A site that has missed the closing has no model, so a resume must close the run again.
    saved.closed = not (owed := sorted(filter(lambda s: not roll.barred(s), courier.missed)))
    if owed:
        log.warning("to give %s a model, start the sites again and resume the run", owed[:10])
    federation.commit()
    if ours:
        ours.finish()


def _play(federation: Federation, courier: Courier, roll: Roll, watch: Watcher) -> None:
    ledger, settings = federation.ledger, federation.settings
    rounds, began = ledger.segments[-1], ledger.round
    log.info(
        "%s (%s) on %d sites with %s rows; %s weights; %s",
        *(settings.method, settings.family, len(ledger.sites), f"{ledger.rows:,}"),
        f"{federation.network.layout.size:,}",
        f"resuming after round {began} of {rounds}" if began else f"{rounds} rounds",
    )
    courier.directory.announce(plan_of(federation.saved))
    if began:
        federation.folder.write_config(settings)
    while ledger.round < rounds:
        if joined := roll.admit():
            log.info("joining from round %d: %s", ledger.round + 1, ", ".join(map(repr, joined)))
            ledger.sites |= joined
            courier.directory.announce(plan_of(federation.saved))
        line = federation.play_round(courier)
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
