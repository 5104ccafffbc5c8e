"""Calibrating a site's models and writing them into its folder."""

from __future__ import annotations

from pathlib import Path

from bayesfed.data.rows import Rows
from bayesfed.evaluation import conformal
from bayesfed.evaluation.sampler import Sampler
from bayesfed.evaluation.scoring import calibrate
from bayesfed.inference.saved import ALONE, LOCAL, POSTERIOR, RESULT, Card, write_posterior
from bayesfed.models.network import Network
from bayesfed.personalization.context import Candidate, Personal
from bayesfed.settings import Settings
from bayesfed.storage.files import write_json
from bayesfed.wire.plan import Result


def keep(
    folder: Path, personal: Personal, card: Card, network: Network, settings: Settings, held: Rows
) -> Result:
    """Save the site's models. Those that are used for prediction are calibrated on `held`."""

    def save(file: str, model: Candidate | None, rows: Rows | None) -> None:
        if model is None:
            (folder / file).unlink(missing_ok=True)
            return
        sampler = Sampler(network, model.weights, settings.samples, settings.seed)
        own = {
            "readout": model.readout,
            "calibration": calibrate(sampler, model.readout, rows) if rows else {},
            "personalizer": model.name,
        }
        write_posterior(folder / file, model.weights, network.layout, card.model_copy(update=own))

    save(ALONE, personal.alone, held)
    save(LOCAL, personal.local, None)
    save(POSTERIOR, personal.model, held)

    notes, needed = list(personal.notes), conformal.rows_needed(settings.coverage)
    if len(held) < needed:
        notes.append(
            f"it has {len(held)} calibration rows, and coverage {settings.coverage:g} needs"
            f" {needed}: its sets and intervals carry no guarantee"
        )
    result = Result(
        personalizer=personal.model.name,
        strength=personal.model.strength,
        margin=personal.margin,
        margin_error=personal.margin_error,
        calibration_rows=len(held),
        notes=notes,
    )
    write_json(folder / RESULT, result.model_dump(exclude={"calibration"}))
    return result
