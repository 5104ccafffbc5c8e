"""The opening: wait for the sites, agree what their data means, and derive the settings."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path

from bayesfed.aggregation.admission import Admission, read_roster
from bayesfed.aggregation.state import ServerState
from bayesfed.client.runtime import SiteRuntime
from bayesfed.data.partitions import DEFAULT_SITES, read_split
from bayesfed.data.schema import agree
from bayesfed.errors import RunError, UserError
from bayesfed.evaluation import ood
from bayesfed.models.network import Network
from bayesfed.posterior.weights import Weights
from bayesfed.server.checkpoint import Manifest
from bayesfed.server.dispatcher import Dispatcher
from bayesfed.settings import Scalar, Settings
from bayesfed.settings.keys import names_a_file
from bayesfed.training.recipes import derive

log = logging.getLogger("bayesfed")


@dataclass(frozen=True)
class RunContext:
    """What an engine is told. `sites` are known beforehand only in a simulation."""

    given: dict[str, Scalar]
    settings: Settings
    folder: Path
    runtime: SiteRuntime
    sites: list[str] | None


def expected_sites(settings: Settings) -> int:
    """How many sites a server that has no data of its own waits for."""
    if names_a_file("data.split", settings.data_split):
        return len(read_split(settings, None))
    listed = len(read_roster(settings.roster))
    return settings.data_sites or listed or settings.min_sites or DEFAULT_SITES


def open_run(
    context: RunContext, dispatcher: Dispatcher, admission: Admission
) -> tuple[Manifest, Weights]:
    """A new run's state, and its seeded first weights."""
    _assemble(context, dispatcher, admission)
    settings = context.settings
    schema = agree(admission.newcomers, settings)
    for note in schema.table.notes if schema.table else ():
        log.warning("%s", note)
    members, network = admission.admit(), Network.build(settings, schema)
    ood.check(settings, schema)
    rows, classifies = [m.rows for m in members.values()], schema.task != "regression"
    tuning = derive(settings, rows, network.layout.size, network.linear, classifies)
    if tuning.family == "full":
        network = Network.build(tuning.into(settings), schema)
    weights = network.weights()
    if tuning.family == "full":
        weights = Weights(weights.gaussian.point(weights.gaussian.mean.double()), weights.buffers)
    saved = Manifest(
        run_id=dispatcher.registry.plan.run_id,
        given=context.given,
        tuning=tuning,
        data=schema,
        fingerprint=network.fingerprint(),
        ledger=ServerState(segments=[tuning.rounds], sites=members),
    )
    return saved, weights


def _assemble(context: RunContext, dispatcher: Dispatcher, admission: Admission) -> None:
    """Wait for all the sites. With `min-sites`, that many will do once the time is up."""
    settings, registry = context.settings, dispatcher.registry
    count = len(context.sites) if context.sites else expected_sites(settings)
    need = settings.min_sites or count
    if need > count:
        raise UserError(f"min-sites={need}, but the run has {count} sites")
    if context.sites is None:
        log.info("waiting for %d sites", count)
    patience = settings.quorum_wait
    if need < count:
        dispatcher.gather(lambda: len(admission.newcomers) >= need, patience)
        patience = min(patience, settings.round_timeout) if len(admission.newcomers) >= need else 0
    dispatcher.gather(lambda: len(admission.newcomers) >= count, patience)
    outliers = admission.outliers() if len(admission.newcomers) >= need else {}
    for site, why in outliers.items():
        registry.send_away(site, registry.nodes.pop(site, None), why)
    if outliers:  # The others go on without them, unless `min-sites` says not to.
        need = settings.min_sites or 1
    if len(admission.newcomers) < need:
        missing = sorted(set(context.sites or admission.roster) - set(admission.newcomers))
        parts = [f"here are {sorted(admission.newcomers)[:10]}"]
        parts += [f"missing are {missing[:10]}"] if missing else []
        parts += [f"{site!r} was refused: {why}" for site, why in registry.refused.items()]
        raise RunError(
            f"only {len(admission.newcomers)} of {need} sites came within quorum-wait="
            f"{settings.quorum_wait:g} s: {'; '.join(parts)}"
        )
