"""The documents of a run's opening and closing."""

from __future__ import annotations

from pydantic import Field

from bayesfed.evaluation.predictive import Readout
from bayesfed.evaluation.saved import Card
from bayesfed.settings import Scalar
from bayesfed.tasks.schema import Description, Schema
from bayesfed.wire.jobs import Counts, Document

HELLO = "query.hello"
TRAIN = "train"
SURVEY = "evaluate.survey"
CLOSE = "evaluate.close"
APPRAISE = "evaluate.appraise"


class Plan(Document):
    """Sent with every message, so that a site that has just restarted needs nothing else.

    Until the opening is over it has no `data`, and its derived settings are still "auto".
    """

    protocol: int
    run_id: str = Field(pattern=r"^[0-9a-f]{8,32}$")
    settings: dict[str, Scalar]
    data: Schema | None = None
    fingerprint: str = ""
    sites: int = 1

    def card(self) -> Card:
        assert self.data is not None
        return Card(
            run_id=self.run_id, settings=self.settings, data=self.data, fingerprint=self.fingerprint
        )


class Hello(Document):
    """A site's answer to the plan. With a `refusal` it says why it cannot take part."""

    protocol: int
    name: str = ""
    description: Description | None = None
    refusal: str = Field("", max_length=4000)


class Closing(Document):
    """What comes with the final posterior."""

    readout: Readout = Readout()
    rows: int
    """The training rows of all sites together."""
    committed: int = 0
    """As in `Job`: the round whose state is this site's own."""
    fit_scale: bool = False
    calibration: Counts = {}
    """The summed histogram of the global model's conformal scores, once it is known."""


class Survey(Document):
    """A site's part in what the server fits before the sites personalise."""

    scale_curve: Counts = {}


class Result(Document):
    """A site's counts at the closing; `personal` and `alone` are on its held-out rows."""

    calibration: Counts = {}
    """The histogram of the global model's conformal scores."""
    personal: Counts = {}
    personalizer: str = Field("none", max_length=200)
    margin: float | None = None
    """How much lower the chosen model's NLL was than the global one's, on the rows that chose."""
    calibration_rows: int = Field(0, ge=0)
    notes: list[str] = Field([], max_length=20)


class Appraisal(Document):
    """The calibrated global model's counts on a site's held-out rows."""

    shared: Counts = {}
