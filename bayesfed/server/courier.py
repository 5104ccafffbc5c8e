"""Asking many sites one thing over any Flower grid, while they come, go, stall and fail."""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from bayesfed.errors import RunError, UserError
from bayesfed.server.directory import Directory
from bayesfed.server.grid import BaseGrid
from bayesfed.settings import Settings
from bayesfed.wire import flower
from bayesfed.wire.codec import plain_text
from bayesfed.wire.jobs import DISK_FAULT, USER_MISTAKE
from bayesfed.wire.records import MalformedError

log = logging.getLogger("bayesfed")

GRACE_SECONDS = 30.0
"""How long a round that has its quorum still waits for a site that is not connected."""
_TICK_SECONDS = 0.1
_SUPERLINK_TICK_SECONDS = 0.5  # Each look costs two HTTP requests, and a reply takes seconds.
_MOST_LOSSES = 20


@dataclass
class Errand:
    """`make` gives a site's message. `take` uses its reply, and is False to ask it again."""

    kind: str
    title: str
    make: Callable[[str], RecordDict]
    take: Callable[[str, RecordDict], bool]
    waiting: dict[str, None]
    flying: dict[str, tuple[str, int]] = field(default_factory=dict)
    answered: set[str] = field(default_factory=set)
    failed: dict[str, str] = field(default_factory=dict)
    asked_at: dict[str, int] = field(default_factory=dict)
    losses: Counter[str] = field(default_factory=Counter)
    mistakes: int = 0


class Courier:
    """Each site's reply is taken once. One that comes after its exchange is never read."""

    def __init__(
        self, grid: Grid, directory: Directory, settings: Settings, simulation: bool
    ) -> None:
        self._grid, self.directory, self._settings = grid, directory, settings
        self._ours = grid if isinstance(grid, BaseGrid) else None
        self._simulation = simulation
        self.bytes_sent = self.bytes_received = 0
        self.missed: set[str] = set()
        """The sites that some exchange has gone on without."""

    def quorum(self, asked: int) -> int:
        return min(asked, self._settings.min_sites or math.ceil(asked / 2))

    def gather(self, enough: Callable[[], bool], seconds: float) -> None:
        """Greet nodes until there are `enough`. The time runs out only between greetings."""
        directory, began = self.directory, time.monotonic()
        while True:
            directory.look()
            for reply in self._pull(directory.greetings):
                if reply.metadata.reply_to_message_id in directory.greetings:
                    directory.hear(reply)
            patience = (
                max(seconds, self._settings.round_timeout) if directory.greetings else seconds
            )
            if enough() or time.monotonic() - began > patience:
                return
            self._wait()

    def exchange(
        self,
        kind: str,
        title: str,
        sites: Iterable[str],
        make: Callable[[str], RecordDict],
        take: Callable[[str, RecordDict], bool],
    ) -> dict[str, str]:
        """Ask `sites` in order, and return those with no usable reply, each with the reason."""
        errand = Errand(kind, title, make, take, dict.fromkeys(sites))
        everyone = list(errand.waiting)
        try:
            self._run(errand, self.quorum(len(everyone)))
        finally:
            if self._ours:
                self._ours.cancel(errand.flying)
        absent = {site: self._why(errand, site) for site in sorted(set(everyone) - errand.answered)}
        if errand.mistakes == len(everyone):
            raise UserError(f"site {min(absent)!r}: {absent[min(absent)]}")
        self.require(title, len(everyone), absent)
        self.missed.update(absent)
        return absent

    def require(self, title: str, asked: int, absent: Mapping[str, str]) -> None:
        """Stop the run if too few of those `asked` are left."""
        if asked - len(absent) < self.quorum(asked):
            named = "; ".join(f"{site!r}: {why}" for site, why in list(absent.items())[:5])
            raise RunError(
                f"{title} needs {self.quorum(asked)} sites and has {asked - len(absent)} ({named})."
                " Every finished round is kept: continue with --resume"
            )

    def _run(self, errand: Errand, need: int) -> None:
        settings, directory = self._settings, self.directory
        deadline, give_up = time.monotonic() + settings.round_timeout, math.inf
        while True:
            directory.look()
            self._send(errand)
            for reply in self._pull([*errand.flying, *directory.greetings]):
                if reply.metadata.reply_to_message_id in errand.flying:
                    self._receive(errand, reply)
                    if self._ours and self._ours.window < math.inf:  # The rest were only queueing.
                        deadline = time.monotonic() + settings.round_timeout
                elif reply.metadata.reply_to_message_id in directory.greetings:
                    self._greeted(errand, reply)
                del reply  # A large reply must not outlive its use.
            now = time.monotonic()
            if now > deadline or self._settled(errand):
                awaited = errand.flying or errand.waiting.keys() - directory.refused.keys()
                hopeless = self._simulation and not awaited
                if len(errand.answered) >= need or hopeless or now > give_up:
                    return
                if give_up == math.inf:
                    give_up = now + settings.quorum_wait
                    log.warning(
                        "%s has %d of the %d sites that it needs; waiting up to %g s",
                        *(errand.title, len(errand.answered), need, settings.quorum_wait),
                    )
            if not self._ready(errand):
                self._wait()

    def _settled(self, errand: Errand) -> bool:
        """Whether no reply is on its way, and nobody is about to be asked."""
        directory = self.directory
        if any(site not in errand.answered for site, _ in errand.flying.values()):
            return False
        return all(
            site not in directory.nodes
            and not directory.greetings
            and (site in directory.refused or directory.away_for(site) > GRACE_SECONDS)
            for site in errand.waiting
        )

    def _ready(self, errand: Errand) -> str | None:
        """The next site to ask, if the grid has room."""
        if self._ours and len(errand.flying) >= self._ours.window:
            return None
        return next((site for site in errand.waiting if site in self.directory.nodes), None)

    def _send(self, errand: Errand) -> None:
        while (site := self._ready(errand)) is not None:
            del errand.waiting[site]
            content, node = errand.make(site), self.directory.nodes[site]
            content["plan"] = self.directory.plan_record
            self.bytes_sent += flower.payload_bytes(content)
            message = flower.instruction(content, node, errand.kind, errand.title)
            (sent,) = self._grid.push_messages([message])
            errand.flying[sent], errand.asked_at[site] = (site, node), node

    def _receive(self, errand: Errand, reply: Message) -> None:
        site, node = errand.flying.pop(reply.metadata.reply_to_message_id)
        if site in errand.answered or (reply.has_error() and node != errand.asked_at[site]):
            return
        if reply.has_error():
            errand.losses[site] += 1
            if reply.error.code in flower.LOST and errand.losses[site] <= _MOST_LOSSES:
                self.directory.lose(node)
                errand.waiting[site] = None
            else:
                errand.failed[site] = plain_text(reply.error.reason or "it failed")
                if reply.error.code == DISK_FAULT and self._simulation:  # It is our disk too.
                    raise RunError(f"site {site!r}: {errand.failed[site]}")
                if reply.error.code == USER_MISTAKE and self._simulation:
                    errand.mistakes += 1
                elif reply.error.code == USER_MISTAKE and self._ours:
                    self.directory.lose(node)  # Greeted again, a site that cannot work is refused.
            return
        self.bytes_received += flower.payload_bytes(reply.content)
        try:
            if errand.take(site, reply.content):
                errand.answered.add(site)
                errand.waiting.pop(site, None)
            else:
                errand.waiting[site] = None
        except MalformedError as error:
            errand.failed[site] = plain_text(f"its reply was dropped: {error}")

    def _greeted(self, errand: Errand, reply: Message) -> None:
        """A site that has come back as a new node is asked again, whatever became of the old."""
        self.directory.hear(reply)
        for site, node in errand.asked_at.items():
            if self.directory.nodes.get(site, node) != node and site not in errand.answered:
                errand.failed.pop(site, None)
                errand.waiting[site] = None

    def _why(self, errand: Errand, site: str) -> str:
        if site in self.directory.nodes:
            silent = f"it did not answer within {self._settings.round_timeout:g} s"
            return errand.failed.get(site, silent)
        return errand.failed.get(site) or self.directory.refused.get(site, "it is not connected")

    def _pull(self, ids: Iterable[str]) -> Iterable[Message]:
        return self._grid.pull_messages(wanted) if (wanted := list(ids)) else ()

    def _wait(self) -> None:
        if self._ours:
            self._ours.wait(_TICK_SECONDS)
        else:
            time.sleep(_TICK_SECONDS if self._simulation else _SUPERLINK_TICK_SECONDS)
