"""Fitting the global posterior to one site."""

from __future__ import annotations

from dataclasses import replace

from bayesfed.client.personal import fitting, hierarchy, labels
from bayesfed.client.personal.blending import projection
from bayesfed.client.personal.choice import choose
from bayesfed.client.personal.footing import Candidate, Footing, Personal
from bayesfed.client.personal.head import own_head, with_head
from bayesfed.client.training import DivergedError
from bayesfed.posterior.gaussian import Gaussian
from bayesfed.posterior.spread import offset_variances

__all__ = ["Candidate", "Footing", "Personal", "can_train", "personalise"]


def can_train(footing: Footing) -> bool:
    """Running statistics, such as BatchNorm's, cannot be taken from one row."""
    return len(footing.train) > bool(footing.first.buffers)


def personalise(footing: Footing, own: Candidate | None = None) -> Personal:
    """Apply `personalize`. `own` is a personal model that the method itself has trained.

    A personaliser that cannot work at this site gives way to the global model, with a note.
    """
    name, alone, local = footing.settings.personalize, None, None
    notes: list[str] = []
    if footing.exact:  # Nothing is chosen on the select rows here, so they may as well train.
        footing = footing.with_select_rows()
    if name != "none":
        try:
            if not can_train(footing):
                raise DivergedError("one row is too few for a model with running statistics")
            alone = fitting.alone(footing)
            local = fitting.local(footing, alone)
        except DivergedError as error:
            notes.append(f"it has no local posterior: {error}")

    if own is not None and name in ("none", "auto"):
        return Personal(footing.rescaled(own), alone, local, notes=notes)
    if name == "auto":
        return replace(choose(footing, alone, local), notes=notes)
    try:
        model = _named(footing, alone, local, notes)
    except DivergedError as error:
        model = footing.shared
        notes.append(f"it keeps the global model, since {name} cannot work here: {error}")
    return Personal(model, alone, local, notes=notes)


def _named(
    footing: Footing, alone: Candidate | None, local: Candidate | None, notes: list[str]
) -> Candidate:
    settings, shared = footing.settings, footing.shared
    name = settings.personalize
    if name == "none":
        return shared
    if name == "label-prior":
        if footing.regression:
            raise DivergedError("a regression has no labels")
        return labels.label_prior(footing)
    if alone is None or local is None:
        raise DivergedError("it cannot train on its own rows")
    if name == "projection":
        return projection(shared, local, settings)
    if name == local.name:  # A network's local posterior is its fine-tuned one.
        return local
    if name == "prior" and not settings.prior_beta:
        return replace(alone, name=name, strength=0.0)

    if name == "prior":
        model = fitting.prior(footing, shared, settings.prior_beta)
    elif name == "finetune":
        model = fitting.finetune(footing, shared)
    elif name == "hierarchical":
        variances = footing.offset_variances
        if not variances:
            notes.append("the offsets' variances come from this site only, not from a federation")
            variances = offset_variances(*hierarchy.spread(footing)).tolist()
        model = hierarchy.hierarchical(footing, variances)
    else:
        model = _vaneb(footing, notes)
    return footing.rescaled(model)


def _vaneb(footing: Footing, notes: list[str]) -> Candidate:
    if footing.network.head is None:
        raise DivergedError("the model does not end in a trainable nn.Linear")
    head = footing.pooled_head
    if head is None:
        notes.append("its last layer is fitted but not shrunk, for want of other sites' estimates")
        head = Gaussian.point(own_head(footing).mean)
    model = with_head(footing, "vaneb-head", head)
    if footing.settings.personalize == "vaneb-ft":
        model = replace(fitting.finetune(footing, model), name="vaneb-ft")
    return model
