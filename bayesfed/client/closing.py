"""A site's part in the closing: it personalises, calibrates, saves its model and is evaluated."""

from __future__ import annotations

from dataclasses import dataclass

from flwr.app import RecordDict

from bayesfed.client.appraisal import appraisal, write_summary
from bayesfed.client.personal import Footing, personalise
from bayesfed.client.state import State
from bayesfed.client.workbench import Workbench
from bayesfed.evaluation import conformal
from bayesfed.evaluation.predictive import Readout, Sampler
from bayesfed.evaluation.saved import (
    GLOBAL,
    LOCAL,
    POSTERIOR,
    RESULT,
    Card,
    read_posterior,
    write_posterior,
)
from bayesfed.evaluation.scoring import calibrate, scale_curve
from bayesfed.posterior.weights import Weights
from bayesfed.storage import read_json, write_json
from bayesfed.wire.checks import document, read_document
from bayesfed.wire.plan import Closing, Plan, Result, Survey
from bayesfed.wire.records import decode


@dataclass(frozen=True, eq=False)
class Ending:
    """What a site has at each step of the closing. Under `local` there are no `shared` weights."""

    site: str
    bench: Workbench
    state: State
    plan: Plan
    closing: Closing
    shared: Weights | None
    content: RecordDict

    @classmethod
    def of(
        cls, site: str, bench: Workbench, state: State, plan: Plan, content: RecordDict
    ) -> Ending:
        arrays, shared = content.array_records.get("arrays"), None
        if arrays is not None:
            shared = Weights.from_named(decode(arrays), bench.network.layout)
        return cls(
            site, bench, state, plan, read_document(content, "closing", Closing), shared, content
        )

    def sampler(self, weights: Weights) -> Sampler:
        settings = self.bench.settings
        return Sampler(self.bench.network, weights, settings.samples, settings.seed)

    def footing(self) -> Footing:
        bench, closing, own = self.bench, self.closing, None
        readout = closing.readout
        if closing.private and closing.committed:
            own, noise_variance = self.state.own(closing.committed)
            if self.shared is None:
                readout = readout.model_copy(update={"noise_variance": noise_variance})
        rows = bench.rows(self.site)
        return Footing(
            self.site, bench.settings, bench.trainer, rows, self.shared, readout, closing.rows, own
        )

    def save(self, file: str, weights: Weights, card: Card) -> None:
        write_posterior(self.state.folder / file, weights, self.bench.network.layout, card)

    def card(self, readout: Readout, **fields: object) -> Card:
        return self.plan.card().model_copy(update={"readout": readout, **fields})


def survey(ending: Ending) -> RecordDict:
    curve, select = {}, ending.bench.rows(ending.site).select
    if ending.closing.fit_scale and ending.shared is not None:
        curve = scale_curve(ending.sampler(ending.shared), ending.closing.readout, select)
    return RecordDict({"survey": document(Survey(scale_curve=curve))})


def close(ending: Ending) -> RecordDict:
    """After this the state folder is a whole model, whatever becomes of the server."""
    held, coverage = ending.bench.rows(ending.site).calibrate, ending.bench.settings.coverage
    personal = personalise(ending.footing())

    def saved(file: str, weights: Weights, readout: Readout, name: str) -> None:
        scores = calibrate(ending.sampler(weights), readout, held)
        ending.save(
            file,
            weights,
            ending.card(readout, calibration=scores, site=ending.site, personalizer=name),
        )

    (ending.state.folder / LOCAL).unlink(missing_ok=True)
    if personal.alone is not None:
        saved(LOCAL, personal.alone.weights, personal.alone.readout, "local")
    calibration = {}
    if ending.shared is not None:
        calibration = calibrate(ending.sampler(ending.shared), ending.closing.readout, held)
        ending.save(GLOBAL, ending.shared, ending.card(ending.closing.readout))
    saved(POSTERIOR, personal.model.weights, personal.model.readout, personal.name)

    notes, needed = list(personal.notes), conformal.rows_needed(coverage)
    if len(held) < needed:
        notes.append(
            f"it has {len(held)} calibration rows, and coverage {coverage:g} needs {needed}: its"
            " sets and intervals carry no guarantee"
        )
    result = Result(
        calibration=calibration,
        personalizer=personal.name,
        margin=personal.margin,
        calibration_rows=len(held),
        notes=notes,
    )
    write_json(ending.state.folder / RESULT, result.model_dump(exclude={"calibration"}))
    return RecordDict({"result": document(result)})


def appraise(ending: Ending) -> RecordDict:
    folder, closing = ending.state.folder, ending.closing
    if ending.shared is not None:
        ending.save(
            GLOBAL, ending.shared, ending.card(closing.readout, calibration=closing.calibration)
        )
    files = {"shared": GLOBAL, "personal": POSTERIOR, "alone": LOCAL}
    models = {
        role: read_posterior(folder / f) for role, f in files.items() if (folder / f).exists()
    }
    counts = appraisal(ending.site, ending.bench, models, ending.plan.sites)
    result = Result.model_validate(read_json(folder / RESULT))
    rows = len(ending.bench.rows(ending.site).train)
    write_summary(folder, ending.site, ending.plan, rows, result, counts, closing)
    return RecordDict({"appraisal": document(counts)})
