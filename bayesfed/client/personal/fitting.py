"""The personalisers that train on the site's rows: going alone, `prior` and `finetune`."""

from __future__ import annotations

import math
from dataclasses import replace

from bayesfed.client.personal.footing import Candidate, Footing
from bayesfed.client.personal.head import fit_head, head_positions
from bayesfed.client.training import DivergedError, first_posterior
from bayesfed.evaluation.predictive import Readout
from bayesfed.optim import newton
from bayesfed.posterior.gaussian import Gaussian, Natural
from bayesfed.posterior.weights import Weights
from bayesfed.seeds import derive
from bayesfed.settings.tuning import Tuning
from bayesfed.settings.tuning import derive as derive_tuning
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


def alone(footing: Footing) -> Candidate:
    """What `method=local` fits, from the same first weights, on a shorter schedule."""
    settings, rows = footing.settings, len(footing.train)
    readout = Readout(logit_scale=settings.logit_scale or 1.0)
    if not footing.learns_noise:
        readout = readout.model_copy(
            update={"noise_variance": footing.shared.readout.noise_variance}
        )
    if footing.exact:
        return _alone_exactly(footing, readout)
    whole = footing.tuning.rounds * settings.local_epochs
    epochs = min(whole, _epochs(footing, _ALONE_SHARE, _ALONE_STEPS))
    # The tuned recipe's values suit all the federation's rows, and not one site's.
    tuning = _as_local(footing) if footing.tuning.recipe == "tuned" else _tuning_alone(footing)
    job = _job(footing, tuning, "alone", epochs, readout, ess=rows / tuning.temperature)
    # A short run cannot average away a wide posterior's noise, so it is made as much colder.
    cold = 1 if footing.network.linear else whole / epochs
    beta2 = tuning.beta2 ** (whole / epochs)
    job = job.model_copy(
        update={"ess": cold * job.ess, "beta2": beta2, "hess_init": tuning.hess_init}
    )
    start = Candidate("local", footing.first, readout)
    if footing.point and footing.network.linear:
        return footing.rescaled(_mode(footing, start, job))
    if footing.point:
        return footing.rescaled(_descend(footing, start, job, None, footing.learns_noise))
    start = replace(start, weights=first_posterior(footing.first, job))
    factor = Natural.prior(tuning.prior_precision, footing.first.gaussian.mean, full=False)
    return footing.rescaled(_descend(footing, start, job, factor, footing.learns_noise))


def local(footing: Footing, alone: Candidate) -> Candidate:
    """The site's local posterior: fitted to its rows under the base prior, with no consensus.

    A network's starts from the global weights. One trained apart numbers its hidden units
    differently, and half way to it is worse than either end.
    """
    if footing.network.linear:
        return alone
    return footing.rescaled(finetune(footing, footing.shared))


def _tuning_alone(footing: Footing) -> Tuning:
    """pFedBayes's own rate is Adam's, which means nothing to IVON."""
    return _as_local(footing) if footing.settings.method == "pfedbayes" else footing.tuning


def _as_local(footing: Footing) -> Tuning:
    derived = {name: None for name in Tuning.model_fields if name not in ("family", "rounds")}
    settings, network = footing.settings, footing.network
    settings = settings.model_copy(update={**derived, "method": "local"})
    return derive_tuning(settings, [len(footing.train)], network.layout.size, network.linear)


def _alone_exactly(footing: Footing, readout: Readout) -> Candidate:
    prior = _prior(footing)
    for _ in range(_NOISE_STEPS if footing.learns_noise else 0):
        weights = _newton(footing, prior, prior.gaussian(), 1.0, readout)
        noise = footing.noise_after(weights, readout.noise_variance)
        readout = readout.model_copy(update={"noise_variance": noise})
    return Candidate("local", _newton(footing, prior, prior.gaussian(), 1.0, readout), readout)


def under(footing: Footing, start: Candidate, factor: Gaussian, weight: float = 1.0) -> Candidate:
    """Minimise weight/τ·E_q[summed loss] + KL(q ‖ factor), from `start`."""
    natural, gaussian = factor.natural(), start.weights.gaussian
    if footing.exact:
        return replace(start, weights=_newton(footing, natural, gaussian, weight, start.readout))
    tuning, rows = _tuning_alone(footing), len(footing.train)
    # IVON learns curvature slowly, so it starts from this site's share of what all have seen.
    seen = footing.shared.weights.gaussian.variance.reciprocal() - tuning.prior_precision
    precision = natural.precision + seen.clamp(min=0) * (weight * rows / footing.total_rows)
    mean = gaussian.mean
    if footing.network.head is not None:  # It may have far to go, and IVON's steps are short.
        at = head_positions(footing.network)
        held = natural.precision[at] * (tuning.temperature / weight)
        mean = mean.index_copy(0, at, fit_head(footing, factor.mean[at], held).mean)
    weights = Weights(Gaussian(mean, precision.reciprocal()), start.weights.buffers)
    ess = weight * rows / tuning.temperature
    job = _job(footing, tuning, "prior", _tuning_epochs(footing), start.readout, ess=ess)
    return _descend(footing, replace(start, weights=weights), job, natural)


def prior(footing: Footing, start: Candidate, beta: float) -> Candidate:
    """FedIvon's personalisation: minimise E_q[site loss] + β·KL(q ‖ start)."""
    fitted = under(footing, start, start.weights.gaussian, 1 / beta)
    return replace(fitted, name=after(start, "prior"), strength=beta)


def finetune(footing: Footing, start: Candidate) -> Candidate:
    """Go on training on the site's rows, with nothing to hold the weights near `start`."""
    tuning, gaussian = _tuning_alone(footing), start.weights.gaussian
    ess = footing.total_rows / tuning.temperature
    job = _job(footing, tuning, "finetune", _tuning_epochs(footing), start.readout, ess=ess)
    if footing.exact:
        fitted = _descend(footing, start, job.model_copy(update={"lr": _ADAM_RATE}), None)
        moved = Gaussian(fitted.weights.gaussian.mean.double(), gaussian.variance)
        fitted = replace(fitted, weights=Weights(moved, start.weights.buffers))
    else:
        few = len(footing.train) <= _BOLD_BATCHES * job.batch_size
        share = _BOLD_RATE if few and tuning.recipe == "tuned" else _TUNE_RATE
        share = 1 if footing.network.linear or footing.point else share
        job = job.model_copy(update={"lr": share * job.lr})
        fitted = _descend(footing, start, job, None if footing.point else _prior(footing))
    return replace(fitted, name=after(start, "finetune"))


def after(start: Candidate, name: str) -> str:
    """The name of a personaliser that began from the result of another."""
    return name if start.name == "none" else f"{start.name}+{name}"


def _prior(footing: Footing) -> Natural:
    like = footing.shared.weights.gaussian.mean
    return Natural.prior(_tuning_alone(footing).prior_precision, like, footing.exact)


def _epochs(footing: Footing, share: float, steps: int) -> int:
    """A `share` of the passes that the training made, but at least so many `steps`."""
    settings = footing.settings
    made = footing.tuning.rounds * settings.local_epochs * settings.fraction_train
    return math.ceil(max(share * made, steps / math.ceil(len(footing.train) / settings.batch_size)))


def _tuning_epochs(footing: Footing) -> int:
    whole = footing.tuning.rounds * footing.settings.local_epochs
    derived = min(_epochs(footing, _TUNE_SHARE, _TUNE_STEPS), _TUNE_MOST_EPOCHS, whole)
    enough = max(1, _TUNE_MOST_STEPS * footing.settings.batch_size // len(footing.train))
    return footing.settings.finetune_epochs or min(derived, enough)


def _job(
    footing: Footing, tuning: Tuning, purpose: str, epochs: int, readout: Readout, ess: float
) -> Job:
    settings = footing.settings
    return Job(
        kind="variational",
        round=0,
        seed=derive(settings.seed, purpose, footing.site),
        epochs=epochs,
        batch_size=settings.batch_size,
        lr=tuning.lr,
        ess=ess,
        beta1=tuning.beta1,
        beta2=tuning.beta2,
        fisher=tuning.fisher(min(settings.batch_size, len(footing.train))),
        clip=tuning.clip,
        prior_precision=tuning.prior_precision,
        noise_variance=readout.noise_variance,
        weight_decay=settings.weight_decay,
    )


def _descend(
    footing: Footing, start: Candidate, job: Job, factor: Natural | None, em: bool = False
) -> Candidate:
    """Do `job` in stages down a cosine; with no `factor`, to a point. `em` learns the noise."""
    weights, noise, stages = start.weights, job.noise_variance, min(_STAGES, job.epochs)
    trainer, rows = footing.trainer, footing.train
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
        noise = footing.noise_after(weights, noise) if em else noise
    readout = start.readout.model_copy(update={"noise_variance": noise})
    return replace(start, weights=weights, readout=readout)


def _mode(footing: Footing, start: Candidate, job: Job) -> Candidate:
    """A linear model's mode under the prior, which L-BFGS finds with no schedule."""
    job, zero = job.model_copy(update={"kind": "isotropic"}), 0 * start.weights.gaussian.mean
    strength = job.prior_precision / job.ess
    fit = footing.trainer.point(footing.train, job, start.weights, zero, strength)
    return replace(start, weights=fit.weights)


def _newton(
    footing: Footing, factor: Natural, start: Gaussian, weight: float, readout: Readout
) -> Weights:
    head = footing.network.head
    assert head is not None
    likelihood: newton.Likelihood = "logistic" if head.out_features == 1 else "softmax"
    try:
        solved = newton.solve(
            footing.features,
            footing.train.targets,
            "gaussian" if footing.regression else likelihood,
            outputs=head.out_features,
            bias=head.bias is not None,
            ess=weight * len(footing.train) / footing.tuning.temperature,
            factor=factor,
            start=start,
            noise_variance=readout.noise_variance,
            seed=derive(footing.settings.seed, "newton"),
            iterations=20,
            tolerance=0.02,
        )
    except FloatingPointError:
        raise DivergedError("no Gaussian solves its personal problem") from None
    return Weights(solved)
