"""Fitting the global posterior to one site."""

from __future__ import annotations

from dataclasses import replace

from bayesfed.personalization import fitting, hierarchical, label_prior
from bayesfed.personalization.auto import choose
from bayesfed.personalization.context import Candidate, Personal, PersonalizationContext
from bayesfed.personalization.head import own_head, with_head
from bayesfed.personalization.projection import projection
from bayesfed.posterior.gaussian import Gaussian
from bayesfed.posterior.spread import offset_variances
from bayesfed.training.trainer import DivergedError

__all__ = ["Candidate", "Personal", "PersonalizationContext", "can_train", "personalise"]


def can_train(context: PersonalizationContext) -> bool:
    """Running statistics, such as BatchNorm's, cannot be taken from one row."""
    return len(context.train) > bool(context.first.buffers)


def personalise(context: PersonalizationContext, own: Candidate | None = None) -> Personal:
    """Apply `personalize`. `own` is a personal model that the method itself has trained.

    A personaliser that cannot work at this site gives way to the global model, with a note.
    """
    name, alone, local = context.settings.personalize, None, None
    notes: list[str] = []
    if context.exact:  # Nothing is chosen on the select rows here, so they may as well train.
        context = context.with_select_rows()
    if name != "none":
        try:
            if not can_train(context):
                raise DivergedError("one row is too few for a model with running statistics")
            alone = fitting.alone(context)
            local = fitting.local(context, alone)
        except DivergedError as error:
            notes.append(f"it has no local posterior: {error}")

    if own is not None and name in ("none", "auto"):
        return Personal(context.rescaled(own), alone, local, notes=notes)
    if name == "auto":
        return replace(choose(context, alone, local), notes=notes)
    try:
        model = _named(context, alone, local, notes)
    except DivergedError as error:
        model = context.shared
        notes.append(f"it keeps the global model, since {name} cannot work here: {error}")
    return Personal(model, alone, local, notes=notes)


def _named(
    context: PersonalizationContext,
    alone: Candidate | None,
    local: Candidate | None,
    notes: list[str],
) -> Candidate:
    settings, shared = context.settings, context.shared
    name = settings.personalize
    if name == "none":
        return shared
    if name == "label-prior":
        if context.regression:
            raise DivergedError("a regression has no labels")
        return label_prior.label_prior(context)
    if alone is None or local is None:
        raise DivergedError("it cannot train on its own rows")
    if name == "projection":
        return projection(shared, local, settings)
    if name == local.name:  # A network's local posterior is its fine-tuned one.
        return local
    if name == "prior" and not settings.prior_beta:
        return replace(alone, name=name, strength=0.0)

    if name == "prior":
        model = fitting.prior(context, shared, settings.prior_beta)
    elif name == "finetune":
        model = fitting.finetune(context, shared)
    elif name == "hierarchical":
        variances = context.offset_variances
        if not variances:
            notes.append("the offsets' variances come from this site only, not from a federation")
            variances = offset_variances(*hierarchical.spread(context)).tolist()
        model = hierarchical.hierarchical(context, variances)
    else:
        model = _vaneb(context, notes)
    return context.rescaled(model)


def _vaneb(context: PersonalizationContext, notes: list[str]) -> Candidate:
    if context.network.head is None:
        raise DivergedError("the model does not end in a trainable nn.Linear")
    head = context.pooled_head
    if head is None:
        notes.append("its last layer is fitted but not shrunk, for want of other sites' estimates")
        head = Gaussian.point(own_head(context).mean)
    model = with_head(context, "vaneb-head", head)
    if context.settings.personalize == "vaneb-ft":
        model = replace(fitting.finetune(context, model), name="vaneb-ft")
    return model
