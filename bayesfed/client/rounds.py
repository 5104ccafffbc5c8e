"""A site's part in a round: from a job to a local problem, and from its fit to a reply."""

from __future__ import annotations

from dataclasses import dataclass

from flwr.app import RecordDict

from bayesfed.client import pfedbayes
from bayesfed.client.runtime import ONLY_SIMULATED, RefusalError, SiteRuntime
from bayesfed.client.state import State
from bayesfed.data.rows import Rows
from bayesfed.evaluation.sampler import Readout, Sampler
from bayesfed.evaluation.scoring import CURVE_SAMPLES, score, squared_residual
from bayesfed.posterior.duals import Either, cavity, dual_step
from bayesfed.posterior.gaussian import Gaussian, Natural
from bayesfed.posterior.weights import Weights
from bayesfed.training.trainer import Fit, first_posterior
from bayesfed.wire.checks import document, read_document
from bayesfed.wire.jobs import LEAST_NOISE, Job, Outcome
from bayesfed.wire.records import decode, lend


@dataclass(frozen=True, eq=False)
class Turn:
    """One site's work on one job."""

    site: str
    runtime: SiteRuntime
    state: State
    job: Job

    def rows(self) -> Rows:
        runtime = self.runtime
        if self.job.scope != "pooled":
            return runtime.rows(self.site).train
        if not runtime.simulation:
            raise RefusalError(ONLY_SIMULATED)
        return Rows.join(
            [runtime.rows(s).train for s in runtime.source(runtime.settings).site_names()]
        )

    def sampler(self, weights: Weights) -> Sampler:
        return Sampler(self.runtime.network, weights, CURVE_SAMPLES, self.job.seed)

    def outcome(self, start: Weights, fit: Fit, dual_version: str = "") -> Outcome:
        """With the figures of `start`, unless that is still the seeded first weights."""
        job, sampler = self.job, self.sampler(start)
        trained = job.round > 1 and (job.scope != "private" or job.committed > 0)
        regression = self.runtime.network.schema.task == "regression"
        readout, held = (
            Readout(noise_variance=job.noise_variance),
            self.runtime.rows(self.site).select,
        )
        learns_noise = trained and regression and self.runtime.settings.noise_variance is None
        return Outcome(
            round=job.round,
            loss=fit.loss,
            clipped=fit.clipped,
            floored=fit.floored,
            retries=fit.retries,
            squared_residual=squared_residual(sampler, self.rows()) if learns_noise else None,
            validation=score(sampler, readout, held) if trained and job.evaluate else {},
            dual_version=dual_version,
        )


def train(site: str, runtime: SiteRuntime, state: State, content: RecordDict) -> RecordDict:
    turn = Turn(site, runtime, state, read_document(content, "job", Job))
    job, layout = turn.job, runtime.network.layout
    if job.scope == "private" and job.committed:
        start, noise_variance = state.own(job.committed)
        update = {"noise_variance": noise_variance, "hess_init": None}
        return _alone(Turn(site, runtime, state, job.model_copy(update=update)), start)
    start = Weights.from_named(decode(content.array_records["arrays"]), layout)
    if job.scope == "private":
        return _alone(turn, start)
    if job.kind == "pfedbayes":
        return _with_personal(turn, start)

    consensus, dual = _as_summed(turn, start.gaussian) if job.penalty else None, None
    if "dual" in content:
        dual = Natural(**decode(content.array_records["dual"]))
    elif job.dual_version:
        dual = state.dual.read(job.dual_version, start.gaussian)
        if dual is None:
            return RecordDict({"outcome": document(Outcome(round=job.round, needs_dual=True))})
    fit = _fit(turn, start, consensus, dual)
    local = fit.weights.gaussian
    record = lend(fit.weights.named(layout, not local.is_point), job.half)
    version = ""
    if consensus is not None:
        if job.half:
            local = Weights.from_named(decode(record), layout).gaussian
        own = "dual" not in content
        moved = dual_step(dual, _as_summed(turn, local), consensus, job.dual_step, reuse=own)
        version = state.dual.write(moved)
    return RecordDict({"arrays": record, "outcome": document(turn.outcome(start, fit, version))})


def _as_summed(turn: Turn, gaussian: Gaussian) -> Either:
    """As the server has it. Before the first round, the global posterior is the prior."""
    if turn.job.kind == "isotropic":
        return Natural.isotropic(gaussian.mean, turn.job.proximal)
    return _prior(turn, gaussian) if gaussian.is_point else gaussian


def _prior(turn: Turn, like: Gaussian) -> Natural:
    return Natural.prior(
        turn.job.prior_precision, like.mean, turn.runtime.settings.family == "full"
    )


def _fit(turn: Turn, start: Weights, consensus: Either | None, dual: Natural | None) -> Fit:
    job, trainer, rows = turn.job, turn.runtime.trainer, turn.rows()
    if job.kind == "point":
        return trainer.point(rows, job, start, start.gaussian.mean, job.proximal)
    factor = cavity(consensus or _prior(turn, start.gaussian), dual, job.penalty or 1.0)
    if job.kind == "isotropic":
        return trainer.point(rows, job, start, factor.eta / job.proximal, job.proximal / job.ess)
    if start.gaussian.is_point:
        start = first_posterior(start, job)
    return trainer.variational(rows, job, start, factor)


def _alone(turn: Turn, start: Weights) -> RecordDict:
    """Train private weights, which stay here with the site's own estimate of the noise."""
    job, fit = turn.job, _fit(turn, start, None, None)
    noise_variance = job.noise_variance
    if (
        turn.runtime.network.schema.task == "regression"
        and turn.runtime.settings.noise_variance is None
    ):
        noise_variance = max(squared_residual(turn.sampler(fit.weights), turn.rows()), LEAST_NOISE)
    turn.state.keep_own(job.round, job.committed, fit.weights, noise_variance)
    return RecordDict({"outcome": document(turn.outcome(start, fit))})


def _with_personal(turn: Turn, start: Weights) -> RecordDict:
    """Train a copy of the global distribution, and a personal posterior that stays here."""
    job, runtime = turn.job, turn.runtime
    own = turn.state.own(job.committed)[0] if job.committed else start
    fit, personal = pfedbayes.solve(runtime.trainer, turn.rows(), job, start, own)
    turn.state.keep_own(job.round, job.committed, personal, job.noise_variance)
    record = lend(fit.weights.named(runtime.network.layout), job.half)
    return RecordDict({"arrays": record, "outcome": document(turn.outcome(start, fit))})
