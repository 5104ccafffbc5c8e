"""What a site adds to its own results: how training went, and its check on unfamiliar inputs."""

from __future__ import annotations

import logging
from typing import Any

from bayesfed.client.workbench import Workbench
from bayesfed.errors import UserError
from bayesfed.evaluation import unfamiliar
from bayesfed.evaluation.metrics import Tally
from bayesfed.evaluation.predictive import Readout, Sampler
from bayesfed.wire.plan import Appraisal, Closing

log = logging.getLogger("bayesfed")

_SIMULATED_ROWS = 2000
"""Unfamiliar rows that a simulation's sites score between them; each takes at least 100."""


def count_unfamiliar(bench: Workbench, sampler: Sampler, readout: Readout, sites: int) -> Tally:
    """Empty without `data.ood`. A file that has changed since its check costs only this count."""
    if not bench.settings.data_ood:
        return {}
    limit = (max(100, _SIMULATED_ROWS // sites),) if bench.simulation else ()
    try:
        return unfamiliar.count(sampler, readout, bench.settings, *limit)
    except UserError as error:
        log.warning("%s", error)
        return {}


def add_findings(
    closing: Closing, counts: Appraisal, summary: dict[str, Any], details: dict[str, Any]
) -> None:
    """Add `diagnostics` and `ood` to the summary, and what the report needs to the details."""
    if closing.diagnostics is not None:
        summary["diagnostics"] = [diagnostic.model_dump() for diagnostic in closing.diagnostics]
    details["validation"] = closing.validation
    if figures := unfamiliar.figures(counts.unfamiliar, counts.personal):
        summary["ood"] = figures | {"model": "personal"}
        details["unfamiliar"] = counts.unfamiliar
