"""posterior.safetensors: the weights, and in its header all else that a prediction needs."""

from __future__ import annotations

from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from bayesfed.errors import UserError
from bayesfed.evaluation.predictive import Readout
from bayesfed.posterior.weights import Layout, Weights
from bayesfed.settings import Scalar
from bayesfed.storage import read_tensors, write_tensors
from bayesfed.tasks.schema import Schema

POSTERIOR = "posterior.safetensors"


class Card(BaseModel):
    """It names no path, no code and, for the global model, no site."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    run_id: str
    settings: dict[str, Scalar]
    """The server's keys, resolved, as the sites were told them."""
    data: Schema
    fingerprint: str
    readout: Readout = Readout()
    calibration: dict[str, float] = {}
    """The histogram of conformal scores."""
    site: str | None = None
    personalizer: str = "none"


def write_posterior(path: Path, weights: Weights, layout: Layout, card: Card) -> None:
    about = {"card": card.model_dump(mode="json"), "parameters": list(layout.shapes)}
    write_tensors(path, weights.named(layout), about)


def read_posterior(path: Path) -> tuple[Weights, Layout, Card]:
    tensors, about = read_tensors(path)
    try:
        card = Card.model_validate(about["card"])
        layout = Layout({n: tuple(tensors[f"{n}.mean"].shape) for n in about["parameters"]})
        return Weights.from_named(tensors, layout), layout, card
    except (KeyError, TypeError, ValidationError):
        raise UserError(f"{path} is damaged, or is not a bayesfed posterior") from None
