"""Fitting the global posterior to one site."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from bayesfed.client.training import Trainer
from bayesfed.errors import RunError
from bayesfed.evaluation.predictive import Readout
from bayesfed.posterior.weights import Weights
from bayesfed.settings import Settings
from bayesfed.tasks.sources import SiteRows


@dataclass(frozen=True, eq=False)
class Footing:
    """All that a personaliser may use. `own` are the weights that a method keeps at the site."""

    site: str
    settings: Settings
    trainer: Trainer
    rows: SiteRows
    shared: Weights | None
    readout: Readout
    total_rows: int
    own: Weights | None = None


@dataclass(frozen=True, eq=False)
class Candidate:
    weights: Weights
    readout: Readout


@dataclass(frozen=True, eq=False)
class Personal:
    """`alone` is the model that the site would have had from its own rows only."""

    name: str
    model: Candidate
    margin: float | None = None
    alone: Candidate | None = None
    notes: list[str] = field(default_factory=list)


def personalise(footing: Footing) -> Personal:
    if footing.own is not None:
        return Personal(footing.settings.method, Candidate(footing.own, footing.readout))
    if footing.shared is None:
        raise RunError("it never trained, and this method has no global model")
    schema = footing.trainer.network.schema
    if footing.settings.personalize == "none" or schema.task == "regression":
        return Personal("none", Candidate(footing.shared, footing.readout))
    own = torch.bincount(footing.rows.train.targets, minlength=schema.outputs) + 0.5
    offset = (own / (torch.tensor(schema.class_counts) + 0.5)).log()
    readout = footing.readout.model_copy(update={"logit_offset": offset.tolist()})
    return Personal("label-prior", Candidate(footing.shared, readout))
