"""`auto`: choose a personaliser by predictive NLL on rows that it was not fitted to.

Few rows judge, and the best of many on few rows is mostly luck. So a site keeps a safe choice
unless others beat it by a standard error, and then it takes the best of those.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from bayesfed.client.personal import fitting, labels
from bayesfed.client.personal.blending import STEPS, blend, readout_between
from bayesfed.client.personal.cavity import Terms, in_shared
from bayesfed.client.personal.footing import Candidate, Footing, Personal
from bayesfed.client.personal.hierarchy import hierarchical
from bayesfed.client.training import DivergedError
from bayesfed.evaluation.predictive import Draws, Readout
from bayesfed.tasks.network import two_sided

_FEWEST_ROWS = 5
"""With fewer, a standard error says nothing."""
_MOST_LEFT_OUT = 4000

Recipe = Callable[[Footing], Candidate]


@dataclass(frozen=True, eq=False)
class Entry:
    """A candidate's NLL on each row that judges, and how to make it from all the site's rows."""

    nll: Tensor
    make: Recipe

    def lead(self, other: Entry) -> tuple[float, float]:
        """How much lower its mean NLL is than `other`'s, and the standard error of that."""
        gap = other.nll - self.nll
        return float(gap.mean()), float(gap.std()) / math.sqrt(len(gap))

    def beats(self, other: Entry, errors: float = 1) -> bool:
        """A few easy rows flatter a bold model, so the error allows for one nat not yet seen."""
        lead, error = self.lead(other)
        return lead > errors * math.hypot(error, 1 / len(self.nll))


@dataclass(frozen=True, eq=False)
class Field:
    """`rivals` must beat the `safe` choice. `outsiders` seldom win, so they need far more."""

    shared: Entry
    safe: Entry
    rivals: Sequence[Entry]
    outsiders: Sequence[Entry] = ()

    def winner(self) -> Entry:
        best = self.safe
        for entries, errors in ((self.rivals, 1), (self.outsiders, 2)):
            ahead = [entry for entry in entries if entry.beats(best, errors)]
            best = min(ahead, key=lambda entry: float(entry.nll.mean()), default=best)
        return best


def choose(footing: Footing, alone: Candidate | None, local: Candidate | None) -> Personal:
    """`alone` and `local` are None at a site that cannot train."""
    if len(footing.train if footing.exact else footing.select) < _FEWEST_ROWS:
        footing = footing.with_select_rows()
        safe = labels.label_prior(footing) if labels.is_skewed(footing) else footing.shared
        return Personal(safe, alone, local)
    field = (
        _by_leaving_out(footing, alone) if footing.exact else _by_select_rows(footing, alone, local)
    )
    best = field.winner()
    return Personal(best.make(footing.with_select_rows()), alone, local, *best.lead(field.shared))


def _by_select_rows(footing: Footing, alone: Candidate | None, local: Candidate | None) -> Field:
    def entry(model: Candidate, make: Recipe | None = None) -> Entry:
        blocks = footing.sampler(model.weights).over(footing.select)
        nll = torch.cat([draws.predictive(model.readout).nll(y) for draws, y in blocks])
        return Entry(nll, make or (lambda _: model))

    def refitted(model: Candidate, recipe: Recipe) -> Entry:
        """It keeps the readout that was fitted while the select rows were still new to it."""

        def make(everything: Footing) -> Candidate:
            with suppress(DivergedError):
                return replace(model, weights=recipe(everything).weights)
            return model

        return entry(model, make)

    skewed = labels.is_skewed(footing)
    start = labels.label_prior(footing) if skewed else footing.shared
    shared = safe = entry(footing.shared)
    if skewed:
        safe = entry(start, labels.label_prior)
    if alone is None or local is None:
        return Field(shared, safe, [shared])

    def projected(strength: float) -> Entry:
        def make(everything: Footing) -> Candidate:
            near = labels.label_prior(everything) if skewed else start
            return blend(near, far.make(everything), footing.settings, strength)

        return entry(blend(start, local, footing.settings, strength), make)

    finetune = partial(fitting.finetune, start=footing.shared)
    far = entry(alone) if local is alone else refitted(local, finetune)
    hedge, *between = map(projected, STEPS[1:-1])
    rivals = [shared, safe, hedge, *between, far]
    # A short way towards the site's own fit risks little, and few rows cannot show its gain.
    if skewed and not safe.beats(hedge):
        safe = hedge
    outsiders = [] if local is alone else [entry(alone)]
    if not footing.point:
        recipe = partial(fitting.prior, start=labels.in_the_bias(footing, start), beta=1.0)
        with suppress(DivergedError):
            outsiders.append(refitted(footing.rescaled(recipe(footing)), recipe))
    return Field(shared, safe, rivals, outsiders)


def _by_leaving_out(footing: Footing, alone: Candidate | None) -> Field:
    """Under a full covariance every row can judge in its turn: K-fold, with one row a fold."""
    targets, start = footing.train.targets[:_MOST_LEFT_OUT], footing.shared
    once = torch.ones(len(footing.train), dtype=torch.float64)

    def left_out(model: Candidate, counts: Tensor) -> Draws:
        terms = Terms(footing, model.weights.gaussian, model.readout.noise_variance)
        return terms.left_out(counts, len(targets))

    def entry(draws: Draws, readout: Readout, make: Recipe) -> Entry:
        return Entry(draws.predictive(readout).nll(targets), make)

    def fitted(model: Candidate) -> Entry:
        return entry(left_out(model, once), model.readout, lambda _: footing.rescaled(model))

    near = left_out(start, in_shared(footing))
    shared = safe = entry(near, start.readout, lambda _: start)
    if labels.is_skewed(footing):
        logits = two_sided(near.outputs) * start.readout.logit_scale
        logits = logits + labels.offsets_left_out(footing, len(targets))
        safe = entry(replace(near, outputs=logits), Readout(), labels.label_prior)

    field = [shared, safe]
    with suppress(DivergedError):
        if footing.offset_variances:
            field.append(fitted(hierarchical(footing, footing.offset_variances)))
        if not footing.contributed:  # Bayes's rule, which counts no row twice.
            field.append(fitted(fitting.prior(footing, start, 1.0)))
    if alone is None:
        return Field(shared, safe, field)

    far = left_out(alone, once)
    field.append(entry(far, alone.readout, lambda _: alone))
    settings = footing.settings.model_copy(update={"projection_metric": "w2"})
    for strength in STEPS[1:-1]:
        # Under w2 a logit's mean moves in a straight line, and its deviation nearly so.
        share = strength / (1 + strength)
        draws = replace(near, outputs=near.outputs.lerp(far.outputs, share))
        make = partial(lambda at, _: blend(start, alone, settings, at), strength)
        field.append(entry(draws, readout_between(start.readout, alone.readout, share), make))
        # Half way is a hedge: by convexity it is no worse than the mean of the two ends.
        enough = len(footing.train) >= footing.network.layout.size
        if strength == 1 and enough and field[-1].nll.mean() < safe.nll.mean():
            safe = field[-1]
    return Field(shared, safe, field)
