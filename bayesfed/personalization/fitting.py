"""The personalisers that train on the site's rows: going alone, `prior` and `finetune`."""

from __future__ import annotations

import math
from dataclasses import replace

from bayesfed.evaluation.sampler import Readout
from bayesfed.optim import newton
from bayesfed.personalization.context import Candidate, PersonalizationContext
from bayesfed.personalization.head import fit_head, head_positions
from bayesfed.posterior.gaussian import Gaussian, Natural
from bayesfed.posterior.weights import Weights
from bayesfed.seeds import derive
from bayesfed.training.recipes import Tuning
from bayesfed.training.recipes import derive as derive_tuning
from bayesfed.training.trainer import DivergedError, first_posterior
from bayesfed.wire.jobs import Job

_STAGES = 8
_ALONE_SHARE, _ALONE_STEPS = 0.15, 200
_TUNE_SHARE, _TUNE_STEPS, _TUNE_MOST_EPOCHS = 0.08, 50, 20
_TUNE_MOST_STEPS = 300
_TUNE_RATE, _BOLD_RATE, _BOLD_BATCHES = 0.2, 0.5, 100
"""IVON's fine-tuning rate for a network, as a share of the training's. The bold one is for the
tuned recipe at a site of few batches, which would otherwise not get far."""
_NOISE_STEPS = 8
_ADAM_RATE = 0.01
"""For the mean of a full covariance, whose training has no learning rate."""


def alone(context: PersonalizationContext) -> Candidate:
    """What `method=local` fits, from the same first weights, on a shorter schedule."""
    settings, rows = context.settings, len(context.train)
    readout = Readout(logit_scale=settings.logit_scale or 1.0)
    if not context.learns_noise:
        readout = readout.model_copy(
            update={"noise_variance": context.shared.readout.noise_variance}
        )
    if context.exact:
        return _alone_exactly(context, readout)
    whole = context.tuning.rounds * settings.local_epochs
    epochs = min(whole, _epochs(context, _ALONE_SHARE, _ALONE_STEPS))
    # The tuned recipe's values suit all the federation's rows, and not one site's.
    tuning = _as_local(context) if context.tuning.recipe == "tuned" else _tuning_alone(context)
    job = _job(context, tuning, "alone", epochs, readout, ess=rows / tuning.temperature)
    # A short run cannot average away a wide posterior's noise, so it is made as much colder.
    cold = 1 if context.network.linear else whole / epochs
    beta2 = tuning.beta2 ** (whole / epochs)
    job = job.model_copy(
        update={"ess": cold * job.ess, "beta2": beta2, "hess_init": tuning.hess_init}
    )
    start = Candidate("local", context.first, readout)
    if context.point and context.network.linear:
        return context.rescaled(_mode(context, start, job))
    if context.point:
        return context.rescaled(_descend(context, start, job, None, context.learns_noise))
    start = replace(start, weights=first_posterior(context.first, job))
    factor = Natural.prior(tuning.prior_precision, context.first.gaussian.mean, full=False)
    return context.rescaled(_descend(context, start, job, factor, context.learns_noise))


def local(context: PersonalizationContext, alone: Candidate) -> Candidate:
    """The site's local posterior: fitted to its rows under the base prior, with no consensus.

    A network's starts from the global weights. One trained apart numbers its hidden units
    differently, and half way to it is worse than either end.
    """
    if context.network.linear:
        return alone
    return context.rescaled(finetune(context, context.shared))


def _tuning_alone(context: PersonalizationContext) -> Tuning:
    """pFedBayes's own rate is Adam's, which means nothing to IVON."""
    return _as_local(context) if context.settings.method == "pfedbayes" else context.tuning


def _as_local(context: PersonalizationContext) -> Tuning:
    derived = {name: None for name in Tuning.model_fields if name not in ("family", "rounds")}
    settings, network = context.settings, context.network
    settings = settings.model_copy(update={**derived, "method": "local"})
    return derive_tuning(settings, [len(context.train)], network.layout.size, network.linear)


def _alone_exactly(context: PersonalizationContext, readout: Readout) -> Candidate:
    prior = _prior(context)
    for _ in range(_NOISE_STEPS if context.learns_noise else 0):
        weights = _newton(context, prior, prior.gaussian(), 1.0, readout)
        noise = context.noise_after(weights, readout.noise_variance)
        readout = readout.model_copy(update={"noise_variance": noise})
    return Candidate("local", _newton(context, prior, prior.gaussian(), 1.0, readout), readout)


def under(
    context: PersonalizationContext, start: Candidate, factor: Gaussian, weight: float = 1.0
) -> Candidate:
    """Minimise weight/τ·E_q[summed loss] + KL(q ‖ factor), from `start`."""
    natural, gaussian = factor.natural(), start.weights.gaussian
    if context.exact:
        return replace(start, weights=_newton(context, natural, gaussian, weight, start.readout))
    tuning, rows = _tuning_alone(context), len(context.train)
    # IVON learns curvature slowly, so it starts from this site's share of what all have seen.
    seen = context.shared.weights.gaussian.variance.reciprocal() - tuning.prior_precision
    precision = natural.precision + seen.clamp(min=0) * (weight * rows / context.total_rows)
    mean = gaussian.mean
    if context.network.head is not None:  # It may have far to go, and IVON's steps are short.
        at = head_positions(context.network)
        held = natural.precision[at] * (tuning.temperature / weight)
        mean = mean.index_copy(0, at, fit_head(context, factor.mean[at], held).mean)
    weights = Weights(Gaussian(mean, precision.reciprocal()), start.weights.buffers)
    ess = weight * rows / tuning.temperature
    job = _job(context, tuning, "prior", _tuning_epochs(context), start.readout, ess=ess)
    return _descend(context, replace(start, weights=weights), job, natural)


def prior(context: PersonalizationContext, start: Candidate, beta: float) -> Candidate:
    """FedIvon's personalisation: minimise E_q[site loss] + β·KL(q ‖ start)."""
    fitted = under(context, start, start.weights.gaussian, 1 / beta)
    return replace(fitted, name=after(start, "prior"), strength=beta)


def finetune(context: PersonalizationContext, start: Candidate) -> Candidate:
    """Go on training on the site's rows, with nothing to hold the weights near `start`."""
    tuning, gaussian = _tuning_alone(context), start.weights.gaussian
    ess = context.total_rows / tuning.temperature
    job = _job(context, tuning, "finetune", _tuning_epochs(context), start.readout, ess=ess)
    if context.exact:
        fitted = _descend(context, start, job.model_copy(update={"lr": _ADAM_RATE}), None)
        moved = Gaussian(fitted.weights.gaussian.mean.double(), gaussian.variance)
        fitted = replace(fitted, weights=Weights(moved, start.weights.buffers))
    else:
        few = len(context.train) <= _BOLD_BATCHES * job.batch_size
        share = _BOLD_RATE if few and tuning.recipe == "tuned" else _TUNE_RATE
        share = 1 if context.network.linear or context.point else share
        job = job.model_copy(update={"lr": share * job.lr})
        fitted = _descend(context, start, job, None if context.point else _prior(context))
    return replace(fitted, name=after(start, "finetune"))


def after(start: Candidate, name: str) -> str:
    """The name of a personaliser that began from the result of another."""
    return name if start.name == "none" else f"{start.name}+{name}"


def _prior(context: PersonalizationContext) -> Natural:
    like = context.shared.weights.gaussian.mean
    return Natural.prior(_tuning_alone(context).prior_precision, like, context.exact)


def _epochs(context: PersonalizationContext, share: float, steps: int) -> int:
    """A `share` of the passes that the training made, but at least so many `steps`."""
    settings = context.settings
    made = context.tuning.rounds * settings.local_epochs * settings.fraction_train
    return math.ceil(max(share * made, steps / math.ceil(len(context.train) / settings.batch_size)))


def _tuning_epochs(context: PersonalizationContext) -> int:
    whole = context.tuning.rounds * context.settings.local_epochs
    derived = min(_epochs(context, _TUNE_SHARE, _TUNE_STEPS), _TUNE_MOST_EPOCHS, whole)
    enough = max(1, _TUNE_MOST_STEPS * context.settings.batch_size // len(context.train))
    return context.settings.finetune_epochs or min(derived, enough)


def _job(
    context: PersonalizationContext,
    tuning: Tuning,
    purpose: str,
    epochs: int,
    readout: Readout,
    ess: float,
) -> Job:
    settings = context.settings
    return Job(
        kind="variational",
        round=0,
        seed=derive(settings.seed, purpose, context.site),
        epochs=epochs,
        batch_size=settings.batch_size,
        lr=tuning.lr,
        ess=ess,
        beta1=tuning.beta1,
        beta2=tuning.beta2,
        fisher=tuning.fisher(min(settings.batch_size, len(context.train))),
        clip=tuning.clip,
        prior_precision=tuning.prior_precision,
        noise_variance=readout.noise_variance,
        weight_decay=settings.weight_decay,
    )


def _descend(
    context: PersonalizationContext,
    start: Candidate,
    job: Job,
    factor: Natural | None,
    em: bool = False,
) -> Candidate:
    """Do `job` in stages down a cosine; with no `factor`, to a point. `em` learns the noise."""
    weights, noise, stages = start.weights, job.noise_variance, min(_STAGES, job.epochs)
    trainer, rows = context.trainer, context.train
    for stage in range(stages):
        update = {
            "seed": derive(job.seed, stage),
            "epochs": (job.epochs + stages - 1 - stage) // stages,
            "lr": job.lr * (1 + math.cos(math.pi * stage / stages)) / 2,
            "noise_variance": noise,
        }
        part = job.model_copy(update=update)
        if factor is None:
            weights = trainer.point(rows, part, weights, weights.gaussian.mean).weights
        else:
            weights = trainer.variational(rows, part, weights, factor).weights
        noise = context.noise_after(weights, noise) if em else noise
    readout = start.readout.model_copy(update={"noise_variance": noise})
    return replace(start, weights=weights, readout=readout)


def _mode(context: PersonalizationContext, start: Candidate, job: Job) -> Candidate:
    """A linear model's mode under the prior, which L-BFGS finds with no schedule."""
    job, zero = job.model_copy(update={"kind": "isotropic"}), 0 * start.weights.gaussian.mean
    strength = job.prior_precision / job.ess
    fit = context.trainer.point(context.train, job, start.weights, zero, strength)
    return replace(start, weights=fit.weights)


def _newton(
    context: PersonalizationContext,
    factor: Natural,
    start: Gaussian,
    weight: float,
    readout: Readout,
) -> Weights:
    head = context.network.head
    assert head is not None
    likelihood: newton.Likelihood = "logistic" if head.out_features == 1 else "softmax"
    try:
        solved = newton.solve(
            context.features,
            context.train.targets,
            "gaussian" if context.regression else likelihood,
            outputs=head.out_features,
            bias=head.bias is not None,
            ess=weight * len(context.train) / context.tuning.temperature,
            factor=factor,
            start=start,
            noise_variance=readout.noise_variance,
            seed=derive(context.settings.seed, "newton"),
            iterations=20,
            tolerance=0.02,
        )
    except FloatingPointError:
        raise DivergedError("no Gaussian solves its personal problem") from None
    return Weights(solved)
