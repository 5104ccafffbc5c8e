"""What a site adds to its own results: how training went, and its check on unfamiliar inputs."""

from __future__ import annotations

import logging
from typing import Any

from bayesfed.client.runtime import SiteRuntime
from bayesfed.errors import UserError
from bayesfed.evaluation import ood
from bayesfed.evaluation.metrics import Tally
from bayesfed.evaluation.sampler import Readout, Sampler
from bayesfed.wire.plan import Closing, Evaluation

log = logging.getLogger("bayesfed")

_SIMULATED_ROWS = 2000
"""Unfamiliar rows that a simulation's sites score between them; each takes at least 100."""


def count_unfamiliar(runtime: SiteRuntime, sampler: Sampler, readout: Readout, sites: int) -> Tally:
    """Empty without `data.ood`. A file that has changed since its check costs only this count."""
    if not runtime.settings.data_ood:
        return {}
    limit = (max(100, _SIMULATED_ROWS // sites),) if runtime.simulation else ()
    try:
        return ood.count(sampler, readout, runtime.settings, *limit)
    except UserError as error:
        log.warning("%s", error)
        return {}


def add_findings(
    closing: Closing, counts: Evaluation, summary: dict[str, Any], details: dict[str, Any]
) -> None:
    """Add `diagnostics` and `ood` to the summary, and what the report needs to the details."""
    if closing.diagnostics is not None:
        summary["diagnostics"] = [diagnostic.model_dump() for diagnostic in closing.diagnostics]
    details["validation"] = closing.validation
    if figures := ood.figures(counts.unfamiliar, counts.personal):
        summary["ood"] = figures | {"model": "personal"}
        details["unfamiliar"] = counts.unfamiliar
