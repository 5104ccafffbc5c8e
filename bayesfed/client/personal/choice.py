"""`auto`: choose a personaliser by predictive NLL on rows that it was not fitted to."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bayesfed.client.personal import fitting, labels
from bayesfed.client.personal.blending import STEPS, blend
from bayesfed.client.personal.cavity import Terms, in_shared
from bayesfed.client.personal.footing import Candidate, Footing, Personal
from bayesfed.client.personal.head import with_head
from bayesfed.client.personal.hierarchy import hierarchical
from bayesfed.client.training import DivergedError
from bayesfed.evaluation.predictive import Readout
from bayesfed.tasks.network import two_sided

_FEWEST_ROWS = 5
"""With fewer, a standard error says nothing."""
_MOST_LEFT_OUT = 4000

Recipe = Callable[[Footing], Candidate]


@dataclass(frozen=True, eq=False)
class Entry:
    """A candidate with its NLL on each row that judges. `again` fits it to other rows."""

    model: Candidate
    nll: Tensor
    again: Recipe | None = None

    def lead(self, other: Entry) -> tuple[float, float]:
        """How much lower its mean NLL is than `other`'s, and the standard error of that."""
        gap = other.nll - self.nll
        return float(gap.mean()), float(gap.std()) / math.sqrt(len(gap))

    def beats(self, other: Entry) -> bool:
        lead, error = self.lead(other)
        return lead > error


def choose(footing: Footing, alone: Candidate | None) -> Personal:
    """The safe choice, unless others beat it by a standard error; then the best of those."""
    if len(footing.train if footing.exact else footing.select) < _FEWEST_ROWS:
        safe = labels.label_prior(footing) if labels.is_skewed(footing) else footing.shared
        return Personal(safe, alone)
    shared, safe, others = (_by_leaving_out if footing.exact else _by_select_rows)(footing, alone)
    best = safe
    for entry in others:
        if entry.beats(safe) and entry.nll.mean() < best.nll.mean():
            best = entry
    model = best.model
    if model.weights is not footing.shared.weights and model is not alone:
        model = footing.rescaled(model)
    if best.again is not None:
        with suppress(DivergedError):
            refitted = best.again(footing.with_select_rows())
            offset = {"logit_offset": refitted.readout.logit_offset}
            model = replace(refitted, readout=model.readout.model_copy(update=offset))
    return Personal(model, alone, *best.lead(shared))


def _by_select_rows(
    footing: Footing, alone: Candidate | None
) -> tuple[Entry, Entry, Iterator[Entry]]:
    """The global model, the safe choice, and the others one at a time, to spare memory."""

    def entry(model: Candidate, again: Recipe | None = None) -> Entry:
        blocks = footing.sampler(model.weights).over(footing.select)
        nll = torch.cat([draws.predictive(model.readout).nll(y) for draws, y in blocks])
        return Entry(model, nll, again)

    shared = safe = entry(footing.shared)
    if labels.is_skewed(footing):
        safe = entry(labels.label_prior(footing), labels.label_prior)

    def others() -> Iterator[Entry]:
        yield shared
        if alone is None:  # Its rows cannot be trained on.
            return
        for strength in STEPS[1:-1]:
            yield entry(blend(safe.model, alone, footing.settings, strength))
        yield entry(alone)
        for recipe in _recipes(footing, labels.in_the_bias(footing, safe.model)):
            try:
                yield entry(recipe(footing), recipe)
            except DivergedError:
                continue

    return shared, safe, others()


def _recipes(footing: Footing, start: Candidate) -> Iterator[Recipe]:
    if not footing.point:
        yield lambda rows: fitting.prior(rows, start, 1.0)
    yield lambda rows: fitting.finetune(rows, start)
    if footing.pooled_head is not None:
        head = with_head(footing, "vaneb-head", footing.pooled_head)
        yield lambda rows: head
        yield lambda rows: replace(fitting.finetune(rows, head), name="vaneb-ft")


def _by_leaving_out(
    footing: Footing, alone: Candidate | None
) -> tuple[Entry, Entry, Iterator[Entry]]:
    """The same for a full covariance, where every training row can judge in its turn."""
    targets, counted = footing.train.targets[:_MOST_LEFT_OUT], in_shared(footing)
    once, noise = torch.ones_like(counted), footing.shared.readout.noise_variance

    def entry(model: Candidate, counts: Tensor) -> Entry:
        readout = model.readout
        terms = Terms(footing, model.weights.gaussian, readout.noise_variance)
        draws = terms.left_out(counts, len(targets))
        if readout.logit_offset:
            offsets = labels.offsets_left_out(footing, len(targets))
            draws = replace(draws, outputs=two_sided(draws.outputs) * readout.logit_scale + offsets)
            readout = Readout()
        return Entry(model, draws.predictive(readout).nll(targets))

    shared = safe = entry(footing.shared, counted)
    if labels.is_skewed(footing):
        safe = entry(labels.label_prior(footing), counted)

    def others() -> Iterator[Entry]:
        yield shared
        with suppress(DivergedError):
            if footing.offset_variances:
                yield entry(hierarchical(footing, footing.offset_variances), once)
            if not footing.contributed:  # Bayes's rule, which counts no row twice.
                yield entry(fitting.prior(footing, footing.shared, 1.0), once)
        if alone is None:
            return
        # Only this metric adds natural parameters, so that rows can be taken out again.
        natural = footing.settings.model_copy(update={"projection_metric": "rkl"})
        for strength in STEPS[1:-1]:
            model = blend(footing.shared, alone, natural, strength)
            local = strength / (1 + strength)
            counts = (1 - local) * counted / noise + local / alone.readout.noise_variance
            yield entry(model, counts * model.readout.noise_variance)
        yield entry(alone, once)

    return shared, safe, others()
