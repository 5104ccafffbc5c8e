"""Judging a site's models on its held-out rows. Only counts leave this file."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from bayesfed.client import review
from bayesfed.client.workbench import Workbench
from bayesfed.evaluation import conformal, metrics
from bayesfed.evaluation.metrics import Tally
from bayesfed.evaluation.predictive import Normal, Predictive, Sampler
from bayesfed.evaluation.saved import DETAILS, SUMMARY, Card
from bayesfed.evaluation.scoring import glance
from bayesfed.posterior.weights import Layout, Weights
from bayesfed.storage import write_json
from bayesfed.tasks.sources import Partitioned
from bayesfed.wire.plan import Appraisal, Closing, Plan, Result
from bayesfed.wire.summary import site_entry

_COMMON_ROWS = 20_000
"""Rows of the common test set that all sites score between them; each takes 200 to 2,000."""


def appraisal(
    site: str, bench: Workbench, models: Mapping[str, tuple[Weights, Layout, Card]], sites: int
) -> Appraisal:
    """`models` are by role: `personal`, and where there are such, `shared` and `alone`."""
    settings, network = bench.settings, bench.network
    samplers = {
        r: Sampler(network, m[0], settings.samples, settings.seed) for r, m in models.items()
    }
    cards = {role: model[2] for role, model in models.items()}
    tallies: dict[str, list[Tally]] = {role: [] for role in (*models, "differences")}
    scale = network.schema.target_scale
    for inputs, targets in bench.rows(site).test.blocks(most=samplers["personal"].block_rows):
        by_row = {}
        for role, card in cards.items():
            predictive = samplers[role].draws(inputs).predictive(card.readout)
            limit = conformal.threshold(card.calibration, settings.coverage)
            tallies[role].append(
                metrics.count_in_detail(predictive, targets, scale, limit, settings.coverage)
            )
            by_row[role] = _by_row(predictive, targets, scale)
        tallies["differences"].append(_differences(by_row))
    counts = {role: metrics.add(blocks) for role, blocks in tallies.items()}

    source = bench.source(settings)
    if isinstance(source, Partitioned) and (common := source.common_test(network.schema)):
        common = common.take(torch.arange(min(len(common), 2000, max(200, _COMMON_ROWS // sites))))
        counts["common"] = glance(samplers["personal"], cards["personal"].readout, common)
    readout = cards["personal"].readout
    counts["unfamiliar"] = review.count_unfamiliar(bench, samplers["personal"], readout, sites)
    return Appraisal(**counts)


def _by_row(predictive: Predictive, targets: Tensor, scale: float) -> dict[str, Tensor]:
    nll = predictive.nll(targets)
    if isinstance(predictive, Normal):
        return {"nll": nll, "squared-error": ((predictive.mean - targets) * scale).square()}
    return {"nll": nll, "accuracy": (predictive.log_probabilities.argmax(1) == targets).double()}


def _differences(by_row: Mapping[str, Mapping[str, Tensor]]) -> Tally:
    """Two models on the same rows err together, so a difference is far surer than either figure."""
    roles = [role for role in ("personal", "shared", "alone") if role in by_row]
    tally: Tally = {}
    for first, second in itertools.combinations(roles, 2):
        for figure, values in by_row[first].items():
            gap, key = values - by_row[second][figure], f"{first}-{second}.{figure}"
            tally |= {key: float(gap.sum()), f"{key}-2": float(gap.square().sum())}
        tally[f"{first}-{second}.rows"] = float(len(gap))
    return tally


def write_summary(
    folder: Path,
    site: str,
    plan: Plan,
    rows: int,
    result: Result,
    counts: Appraisal,
    closing: Closing,
) -> None:
    """The site's own summary, in the shape of a run's with one site."""
    entry = site_entry(rows, result, counts)
    summary = {
        "method": plan.settings["method"],
        "rounds": plan.settings["rounds"],
        "site": site,
        "global": entry["global"],
        "personal": entry["personal"],
        "sites": {site: entry},
    }
    details = {"card": plan.card().model_dump(mode="json"), "sites": {site: counts.model_dump()}}
    review.add_findings(closing, counts, summary, details)
    write_json(folder / DETAILS, details)
    write_json(folder / SUMMARY, summary)
