"""The opening: wait for the sites, agree what their data means, and derive the settings."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path

from bayesfed.client.workbench import Workbench
from bayesfed.errors import RunError, UserError
from bayesfed.evaluation import unfamiliar
from bayesfed.posterior.weights import Weights
from bayesfed.server.checkpoint import Saved
from bayesfed.server.courier import Courier
from bayesfed.server.roll import Roll, read_roster
from bayesfed.settings import Scalar, Settings
from bayesfed.settings.keys import names_a_file
from bayesfed.settings.tuning import derive
from bayesfed.strategies.ledger import Ledger
from bayesfed.tasks.network import Network
from bayesfed.tasks.partitions import DEFAULT_SITES, read_split
from bayesfed.tasks.schema import agree

log = logging.getLogger("bayesfed")


@dataclass(frozen=True)
class Venue:
    """What an engine is told. `sites` are known beforehand only in a simulation."""

    given: dict[str, Scalar]
    settings: Settings
    folder: Path
    bench: Workbench
    sites: list[str] | None


def expected_sites(settings: Settings) -> int:
    """How many sites a server that has no data of its own waits for."""
    if names_a_file("data.split", settings.data_split):
        return len(read_split(settings, None))
    listed = len(read_roster(settings.roster))
    return settings.data_sites or listed or settings.min_sites or DEFAULT_SITES


def open_run(venue: Venue, courier: Courier, roll: Roll) -> tuple[Saved, Weights]:
    """A new run's state, and its seeded first weights."""
    _assemble(venue, courier, roll)
    settings = venue.settings
    schema = agree(roll.newcomers, settings)
    for note in schema.table.notes if schema.table else ():
        log.warning("%s", note)
    members, network = roll.admit(), Network.build(settings, schema)
    unfamiliar.check(settings, schema)
    rows, classifies = [m.rows for m in members.values()], schema.task != "regression"
    tuning = derive(settings, rows, network.layout.size, network.linear, classifies)
    if tuning.family == "full":
        network = Network.build(tuning.into(settings), schema)
    weights = network.weights()
    if tuning.family == "full":
        weights = Weights(weights.gaussian.point(weights.gaussian.mean.double()), weights.buffers)
    saved = Saved(
        run_id=courier.directory.plan.run_id,
        given=venue.given,
        tuning=tuning,
        data=schema,
        fingerprint=network.fingerprint(),
        ledger=Ledger(segments=[tuning.rounds], sites=members),
    )
    return saved, weights


def _assemble(venue: Venue, courier: Courier, roll: Roll) -> None:
    """Wait for all the sites. With `min-sites`, that many will do once the time is up."""
    settings, directory = venue.settings, courier.directory
    count = len(venue.sites) if venue.sites else expected_sites(settings)
    need = settings.min_sites or count
    if need > count:
        raise UserError(f"min-sites={need}, but the run has {count} sites")
    if venue.sites is None:
        log.info("waiting for %d sites", count)
    patience = settings.quorum_wait
    if need < count:
        courier.gather(lambda: len(roll.newcomers) >= need, patience)
        patience = min(patience, settings.round_timeout) if len(roll.newcomers) >= need else 0
    courier.gather(lambda: len(roll.newcomers) >= count, patience)
    outliers = roll.outliers() if len(roll.newcomers) >= need else {}
    for site, why in outliers.items():
        directory.send_away(site, directory.nodes.pop(site, None), why)
    if outliers:  # The others go on without them, unless `min-sites` says not to.
        need = settings.min_sites or 1
    if len(roll.newcomers) < need:
        missing = sorted(set(venue.sites or roll.roster) - set(roll.newcomers))
        parts = [f"here are {sorted(roll.newcomers)[:10]}"]
        parts += [f"missing are {missing[:10]}"] if missing else []
        parts += [f"{site!r} was refused: {why}" for site, why in directory.refused.items()]
        raise RunError(
            f"only {len(roll.newcomers)} of {need} sites came within quorum-wait="
            f"{settings.quorum_wait:g} s: {'; '.join(parts)}"
        )
