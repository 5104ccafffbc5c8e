"""The documents of a training round: what a site is asked to do, and what it says it did."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

PROTOCOL = 1
"""The version of the documents that server and sites exchange, on every engine."""

USER_MISTAKE = 1000
"""The code of an error reply whose cause is in the settings, the data or the model."""
DISK_FAULT = 1001
"""The code of one whose cause is that the site could not write to its folder."""
LEAST_NOISE = 1e-10
"""The floor under a learned noise variance, in the standardised target's units."""

Count = Annotated[float, Field(ge=-1e100, le=1e100)]
Counts = Annotated[dict[Annotated[str, Field(max_length=40)], Count], Field(max_length=50_000)]
Share = Annotated[float, Field(ge=0, le=1)]


class Document(BaseModel):
    """Unknown fields are ignored, so that a later release can add some.

    Fields at their default are not sent: a default is part of the protocol and never changes.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Job(Document):
    """From the start in `arrays`, minimise ess·E_q[mean loss] + KL(q ‖ factor)."""

    kind: Literal["variational", "isotropic", "point", "pfedbayes"]
    round: int
    seed: int
    epochs: int
    batch_size: int
    lr: float
    ess: float = 1.0
    beta1: float = 0.9
    beta2: float = 1.0
    fisher: float = 0.0
    """Above 0, the mean loss's curvature is this times a batch's squared gradient."""
    clip: float = 0.0
    prior_precision: float = 1.0
    noise_variance: float = 1.0
    hess_init: float | None = None
    """Set in the first round: the start's precision is then δ + ess·hess_init."""
    penalty: float | None = None
    """ρ_k. If set, the factor is the global posterior less dual/ρ_k; if not, it is the prior."""
    dual_version: str = ""
    """The dual to use, from the `dual` record or else the site's own copy; empty means zero."""
    dual_step: float = 0.0
    """damping·ρ_k, with which the site can advance its copy just as the server will."""
    proximal: float = 0.0
    weight_decay: float = 0.0
    zeta: float = 1.0
    """pFedBayes's weight on the KL divergence."""
    rho: float = 0.0
    """pFedBayes's first deviations are softplus(rho)."""
    scope: Literal["shared", "private", "pooled"] = "shared"
    """`private` weights stay at the site; `pooled` ones are trained on every site's rows."""
    committed: int = 0
    """The last round in which this site's reply counted, which names the state to start from."""
    half: bool = False
    evaluate: bool = False


class Outcome(Document):
    """What a site reports beside its weights."""

    round: int
    loss: Count = 0.0
    clipped: Share = 0.0
    floored: Share = 0.0
    retries: int = Field(0, ge=0, le=100)
    squared_residual: float | None = Field(None, ge=0, le=1e100)
    """The mean of E_q[residual²] under the incoming posterior, for a regression's noise."""
    validation: Counts = {}
    """The incoming posterior's counts on the rows that the site holds back."""
    dual_version: str = Field("", max_length=64)
    """The version of the site's copy of its dual after this round."""
    needs_dual: bool = False
    """The site has lost its copy, did nothing, and asks for the whole."""


class Census(Document):
    """A site's answer when a strategy runs in the user's own ServerApp and asks who is there."""

    protocol: int
    name: str
    rows: int = Field(ge=1)
    parameters: list[str]
    """The names of the trainable parameters, which tells them from buffers and frozen ones."""
    buffers: list[str] = []
    aliases: dict[str, str] = {}
    """Each further name of a tied parameter, and the name under which it travels."""
    frozen: str = ""
    """A digest of the rest of the `state_dict`, which never travels."""
