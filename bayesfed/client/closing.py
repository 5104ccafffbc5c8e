"""A site's part in the closing: it personalises, calibrates, saves its model and is evaluated."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from flwr.app import RecordDict

from bayesfed.client.evaluation import appraisal, write_summary
from bayesfed.client.runtime import SiteRuntime
from bayesfed.client.state import State
from bayesfed.errors import RunError
from bayesfed.evaluation.sampler import Readout, Sampler
from bayesfed.evaluation.scoring import calibrate, scale_curve
from bayesfed.inference.saved import (
    GLOBAL,
    RESULT,
    write_posterior,
)
from bayesfed.personalization import (
    Candidate,
    Personal,
    PersonalizationContext,
    can_train,
    hierarchical,
    personalise,
)
from bayesfed.personalization.head import own_head
from bayesfed.personalization.keeping import keep
from bayesfed.posterior.gaussian import Gaussian
from bayesfed.posterior.weights import Weights
from bayesfed.storage.files import read_json
from bayesfed.training.trainer import DivergedError
from bayesfed.wire.checks import document, read_document
from bayesfed.wire.plan import Closing, Plan, Result, Survey
from bayesfed.wire.records import decode, encode


@dataclass(frozen=True, eq=False)
class Ending:
    """What a site has at each step of the closing. Under `local` there are no `shared` weights."""

    site: str
    runtime: SiteRuntime
    state: State
    plan: Plan
    closing: Closing
    shared: Weights | None
    content: RecordDict

    @classmethod
    def of(
        cls, site: str, runtime: SiteRuntime, state: State, plan: Plan, content: RecordDict
    ) -> Ending:
        arrays, shared = content.array_records.get("arrays"), None
        if arrays is not None:
            shared = Weights.from_named(decode(arrays), runtime.network.layout)
        return cls(
            site, runtime, state, plan, read_document(content, "closing", Closing), shared, content
        )

    def sampler(self, weights: Weights) -> Sampler:
        settings = self.runtime.settings
        return Sampler(self.runtime.network, weights, settings.samples, settings.seed)

    def own(self) -> Candidate | None:
        """The model that the method has trained at this site, if it is one that does."""
        settings, closing = self.runtime.settings, self.closing
        if not (closing.private and closing.committed):
            return None
        weights, noise_variance = self.state.own(closing.committed)
        readout = Readout(logit_scale=settings.logit_scale or 1.0, noise_variance=noise_variance)
        return Candidate(settings.method, weights, readout)

    def context(self, shared: Candidate | None = None) -> PersonalizationContext:
        runtime, closing, rows = self.runtime, self.closing, self.runtime.rows(self.site)
        if shared is None:
            if self.shared is None:
                raise RunError("it never trained, and this method has no global model")
            shared = Candidate("none", self.shared, closing.readout)
        head = self.content.array_records.get("head")
        return PersonalizationContext(
            *(self.site, runtime.settings, runtime.trainer, rows.train, rows.select, runtime.first),
            shared=shared,
            total_rows=closing.rows,
            contributed=self.contributed,
            offset_variances=closing.offset_variances,
            pooled_head=None if head is None else Gaussian(**decode(head)),
        )

    @property
    def contributed(self) -> int:
        heard = self.closing.committed or self.runtime.settings.method == "pooled"
        return len(self.runtime.rows(self.site).train) if heard else 0

    def save_shared(self) -> None:
        if self.shared is not None:
            card, layout = self.plan.card(self.closing), self.runtime.network.layout
            write_posterior(self.state.folder / GLOBAL, self.shared, layout, card)


def survey(ending: Ending) -> RecordDict:
    """A site whose fit diverges tells nothing of it, and the others' reports must do."""
    closing, context, reply = ending.closing, ending.context(), RecordDict()
    told: dict[str, Any] = {}
    if closing.fit_scale:
        sampler = ending.sampler(context.shared.weights)
        told["scale_curve"] = scale_curve(sampler, closing.readout, context.select)
    with suppress(DivergedError):
        if closing.pool == "spread" and can_train(context):
            sums = hierarchical.spread(context.with_select_rows() if context.exact else context)
            told["spread"], told["information"] = (part.flatten().tolist() for part in sums)
        elif closing.pool == "head":
            reply["head"] = encode({n: v.float() for n, v in vars(own_head(context)).items()})
    reply["survey"] = document(Survey(**told))
    return reply


def close(ending: Ending) -> RecordDict:
    """After this the state folder is a whole model, whatever becomes of the server."""
    runtime, own, calibration = ending.runtime, ending.own(), {}
    held = runtime.rows(ending.site).calibrate
    if ending.shared is None:
        context = ending.context(own)
        personal = Personal(context.rescaled(context.shared))
    else:
        personal = personalise(ending.context(), own)
        calibration = calibrate(ending.sampler(ending.shared), ending.closing.readout, held)
    ending.save_shared()
    mine = {"site": ending.site, "contributed": ending.contributed}
    card = ending.plan.card(ending.closing).model_copy(update=mine)
    result = keep(ending.state.folder, personal, card, runtime.network, runtime.settings, held)
    return RecordDict({"result": document(result.model_copy(update={"calibration": calibration}))})


def appraise(ending: Ending) -> RecordDict:
    folder, closing = ending.state.folder, ending.closing
    ending.save_shared()  # now with the calibration of all sites together
    counts = appraisal(ending.site, ending.runtime, folder, ending.plan.sites)
    result = Result.model_validate(read_json(folder / RESULT))
    rows = len(ending.runtime.rows(ending.site).train)
    write_summary(folder, ending.site, ending.plan, rows, result, counts, closing)
    return RecordDict({"appraisal": document(counts)})
