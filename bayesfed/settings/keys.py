"""Every key, with its default, its range, its owner and the text that documents it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Scalar = bool | int | float | str

Owner = Literal["server", "site", "process"]
"""Who sets a key.

server:  the server, which tells the sites. It is frozen when the run opens.
site:    each party for itself. It shapes the data, so it is frozen too.
process: each party for itself, and it may change when a run is resumed.
"""

OWN = "(the site's own)"
"""Stands in for a path or a factory in what the server sends: it never names those for a site."""

BUILT_IN_DATA = ("digits", "fashion-mnist", "table")
BUILT_IN_MODELS = ("linear", "mlp", "cnn", "resnet20")

CLOSING_KEYS = (
    *("personalize", "projection.", "prior.", "finetune."),
    *("coverage", "samples", "logit-scale", "data.ood"),
)
"""Keys that begin so act only at the closing, and may change once the training is over."""


def _key(name: str, default: Any, text: str, owner: Owner = "server", **limits: Any) -> Any:
    return Field(
        default, alias=name, description=text, json_schema_extra={"owner": owner}, **limits
    )


class Settings(BaseModel):
    """A run's settings as the user gave them. `None` is what the user spells "auto"."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
    )

    # fmt: off
    method: Literal[
        "bayes-admm", "fedivon", "pvi", "pfedbayes", "fedavg", "fedprox", "local", "pooled"
    ] = _key("method", "bayes-admm", "How the sites train together.")
    family: Literal["diagonal", "full", "isotropic"] | None = _key(
        "family", None, "The posterior's covariance; `full` for a linear model that fits.")
    aggregate: Literal["rkl", "w2", "eaa"] = _key(
        "aggregate", "rkl", "The barycentre that `fedivon` takes.")
    rounds: int | None = _key(
        "rounds", None, "Rounds of training; 20 under `family=full`, else 50.", ge=1, le=10**6)
    local_epochs: int = _key(
        "local-epochs", 2, "Passes over a site's rows in a round.", ge=1, le=10**5)
    batch_size: int = _key("batch-size", 32, "Rows in a step.", ge=1, le=10**9)
    fraction_train: float = _key(
        "fraction-train", 1.0, "The share of sites that train in a round.", gt=0, le=1)
    seed: int = _key("seed", 0, "Every random choice derives from it.", ge=0, lt=2**63)

    recipe: Literal["tuned", "paper"] | None = _key(
        "recipe", None,
        "The papers' updates, or ours: `tuned` for `bayes-admm` on a network that classifies,"
        " unless `lr`, `hess-init` and `beta2` are all given.")
    lr: float | None = _key("lr", None, "The learning rate at the top of its cosine.", gt=0)
    temperature: float | None = _key(
        "temperature", None, "τ: each row counts 1/τ times.", gt=0)
    prior_precision: float | None = _key(
        "prior-precision", None, "δ: the precision of the zero-mean prior.", gt=0)
    penalty: float | None = _key("penalty", None, "R: the sum of BayesADMM's penalties.", gt=0)
    penalty_weights: Literal["size", "equal"] = _key(
        "penalty-weights", "size", "How R is shared among the sites.")
    damping: float | None = _key("damping", None, "The step of the dual update.", gt=0, le=2)
    hess_init: float | None = _key(
        "hess-init", None, "The curvature of the mean loss assumed at the start.", gt=0)
    beta2: float | None = _key(
        "beta2", None, "How slowly IVON's precision follows the curvature.", ge=0, le=1)
    clip: float | None = _key(
        "clip", None, "The largest move of a weight in a step, before `lr`; 0 is none.", ge=0)
    noise_variance: float | None = _key(
        "noise-variance", None, "A regression's noise in the target's units; else learned.", gt=0)
    solver: Literal["fused", "reference"] = _key(
        "solver", "fused", "IVON as `FusedIVON`, or on the ivon-opt package.")
    weight_decay: float = _key(
        "weight-decay", 0.0, "AdamW's weight decay in `fedavg` and `fedprox`.", ge=0)
    fedprox_mu: float = _key("fedprox.mu", 0.01, "The weight of FedProx's proximal term.", ge=0)
    pfedbayes_zeta: float = _key(
        "pfedbayes.zeta", 10.0, "ζ: how firmly a personal posterior is tied to the global.", gt=0)
    pfedbayes_beta: float = _key(
        "pfedbayes.beta", 1.0, "β: the server's step towards the sites' mean.", gt=0, le=2)
    pfedbayes_rho: float = _key(
        "pfedbayes.rho", -2.5, "Each weight's first deviation is softplus(ρ).", ge=-15, le=15)
    isotropic_precision: float | None = _key(
        "isotropic.precision", None, "c: the fixed precision under `family=isotropic`.", gt=0)

    personalize: Literal[
        "auto", "none", "projection", "prior", "hierarchical", "vaneb-head", "vaneb-ft",
        "label-prior", "finetune",
    ] = _key("personalize", "auto", "How each site fits the global posterior to itself.")
    projection_metric: Literal["w2", "rkl"] = _key(
        "projection.metric", "w2", "The geometry of `projection`.")
    projection_lambda: float | None = _key(
        "projection.lambda", None, "λ: the local posterior's weight is λ/(1+λ); 1 by default.",
        ge=0)
    projection_radius: float | None = _key(
        "projection.radius", None, "In place of λ: the greatest distance from the local posterior.",
        ge=0)
    prior_beta: float = _key(
        "prior.beta", 1.0, "β: how firmly `prior` holds to the global posterior; 0 is not at all.",
        ge=0, le=1e6)
    finetune_epochs: int | None = _key(
        "finetune.epochs", None, "Passes over a site's rows when a personaliser trains.",
        ge=1, le=10**5)

    coverage: float = _key(
        "coverage", 0.9, "How often a prediction set or interval holds the truth.", gt=0, lt=1)
    samples: int = _key(
        "samples", 32, "Draws of the weights in a prediction.", ge=1, le=10**4)
    logit_scale: float | None = _key(
        "logit-scale", None, "Multiplies the logits; else fitted on held-back rows.", gt=0)
    eval_every: int = _key(
        "eval-every", 1, "Rounds between points of the learning curves; 0 is none.", "process",
        ge=0)
    eval_rows: int = _key(
        "eval-rows", 2000, "Test rows behind a point of the learning curve.", "process", ge=1)
    tensorboard: bool = _key(
        "tensorboard", False, "Also log each round to the run's `tensorboard` folder.", "process")

    data_source: str = _key(
        "data.source", "digits",
        "`digits`, `fashion-mnist`, `table`, `hf:NAME`, `module:function` or `file.py:function`.")
    data_path: str = _key("data.path", "", "Where the data is: a file or a folder.", "site")
    data_sites: int | None = _key(
        "data.sites", None, "The number of sites; 4 unless the data or a roster says.",
        ge=1, le=10**5)
    data_split: str = _key(
        "data.split", "iid",
        "`iid`, `dirichlet:0.5`, `classes:2`, or a JSON file of site to row numbers.")
    data_rows: int = _key("data.rows", 0, "Rows to share among the sites; 0 is all.", ge=0)
    data_size_skew: float = _key(
        "data.size-skew", 0.0, "Draws site sizes from Dirichlet(1/skew); 0 is equal.", ge=0, le=20)
    data_shift: str = _key(
        "data.shift", "none",
        "`concept:G` permutes labels and `rotate:G` turns images, in G groups of sites.",
        pattern=r"^(none|(concept|rotate):[1-9][0-9]{0,3})$")
    data_test_fraction: float = _key(
        "data.test-fraction", 0.25, "Rows a site holds out where there is no test file.",
        ge=0, lt=1)
    data_validation_fraction: float | None = _key(
        "data.validation-fraction", None,
        "Training rows a site holds back for choices and calibration.", ge=0, lt=1)
    data_standardize: bool = _key(
        "data.standardize", True, "Scale inputs and targets by the federation's statistics.")
    data_ood: str = _key("data.ood", "", "A file or folder of unfamiliar inputs.", "process")
    data_target: str = _key("data.target", "", "The column to predict.")
    data_task: Literal["classification", "regression"] | None = _key(
        "data.task", None, "Inferred where that is clear.")
    data_site_column: str = _key("data.site-column", "", "The column that names a row's site.")
    data_columns: str = _key("data.columns", "", "Column names for a file with no header.")
    data_drop: str = _key("data.drop", "", "Columns to leave out.")
    data_categorical: str = _key("data.categorical", "", "Columns whose numbers are codes.")
    data_missing: str = _key("data.missing", "", "Missing-value marks by column: `chol=0`.")
    data_positive: str = _key("data.positive", "", "Target values that count as positive.")
    data_group: str = _key("data.group", "", "A column whose rows stay together in every split.")
    data_id_column: str = _key("data.id-column", "", "A column that `predict` passes through.")
    data_delimiter: str = _key("data.delimiter", "auto", "The file's field separator.", "site")
    data_decimal: str = _key("data.decimal", "auto", "The file's decimal mark.", "site")
    data_encoding: str = _key("data.encoding", "auto", "The file's text encoding.", "site")
    data_sheet: str = _key("data.sheet", "auto", "The sheet of a workbook.", "site")
    data_min_rows: int = _key(
        "data.min-rows", 10, "A site with a smaller table refuses to take part.", "site", ge=1)
    data_min_category_count: int = _key(
        "data.min-category-count", 5, "A site merges categories with fewer rows.", "site", ge=1)

    model_kind: str = _key(
        "model.kind", "auto",
        "`linear` (for tables), `mlp` (otherwise), `cnn`, `resnet20` or a factory.")
    model_hidden: str = _key(
        "model.hidden", "200,100", "The widths of the MLP's hidden layers.",
        pattern=r"^ *[1-9][0-9]{0,5} *(, *[1-9][0-9]{0,5} *)*$")
    model_activation: Literal["relu", "sigmoid", "tanh", "gelu"] = _key(
        "model.activation", "relu", "The activation of the MLP and the CNN.")
    model_loss: str = _key(
        "model.loss", "", "Your own `function(outputs, targets)` that gives the mean loss.")

    min_sites: int | None = _key(
        "min-sites", None, "Replies that a round needs; half of those asked.", "process", ge=1)
    round_timeout: float = _key(
        "round-timeout", 3600.0, "Seconds that a site has to answer.", "process", gt=0)
    quorum_wait: float = _key(
        "quorum-wait", 600.0, "Seconds to wait for enough sites before stopping.", "process", ge=0)
    connect_timeout: float = _key(
        "connect-timeout", 60.0, "Seconds that a site tries to reach its server.", "process", gt=0)
    reconnect_timeout: float = _key(
        "reconnect-timeout", 3600.0, "Seconds that a site waits for a lost server.", "process",
        gt=0)
    roster: str = _key(
        "roster", "", "The sites allowed, each with an optional row limit: `a=500,b`.", "process")
    max_influence: float = _key(
        "max-influence", 20.0, "Drops a reply this many times surer than its peers; 0 is off.",
        "process", ge=0)
    encoding: Literal["exact", "half"] = _key(
        "encoding", "exact", "`half` sends 16 bits a number.")
    tls_ca: str = _key("tls.ca", "", "The federation's CA certificate.", "process")
    tls_cert: str = _key("tls.cert", "", "This party's certificate.", "process")
    tls_key: str = _key("tls.key", "", "This party's private key.", "process")
    tls_revoked: str = _key("tls.revoked", "", "The server's revocation list.", "process")

    device: str = _key(
        "device", "auto", "`auto`, `cpu`, `cuda` or `cuda:N`.", "process",
        pattern=r"^(auto|cpu|cuda(:[0-9]{1,3})?)$")
    autocast: bool = _key(
        "autocast", False, "Train in bfloat16; the posterior stays float32.", "process")
    workers: int | None = _key(
        "workers", None, "Processes of the `local` engine.", "process", ge=1, le=1024)
    threads: int | None = _key(
        "threads", None, "Threads a process; 1 for a small model.", "process", ge=1, le=1024)
    memory_budget: int | None = _key(
        "memory-budget", None,
        "MiB of replies and small duals kept off the disk: 128, but room for two checked replies.",
        "process", ge=0)
    # fmt: on

    @property
    def budget_bytes(self) -> int:
        """Before the size of a reply is known."""
        return 2**20 * (128 if self.memory_budget is None else self.memory_budget)

    def keyed(self) -> dict[str, Scalar]:
        """Every setting, under the key and in the spelling that users write."""
        dumped = self.model_dump(by_alias=True)
        return {key: "auto" if value is None else value for key, value in dumped.items()}

    def for_sites(self) -> dict[str, Scalar]:
        """The server's keys, with every path and factory blanked out."""
        shared = {key: value for key, value in self.keyed().items() if KEYS[key].owner == "server"}
        return {key: OWN if names_a_file(key, value) else value for key, value in shared.items()}


def names_a_file(key: str, value: Scalar) -> bool:
    """Whether a server's key holds a path, a factory or a download, rather than a built-in."""
    match key:
        case "data.source":
            return value not in BUILT_IN_DATA
        case "model.kind":
            return value not in ("auto", *BUILT_IN_MODELS)
        case "model.loss":
            return bool(value)
        case "data.split":
            return str(value).partition(":")[0] not in ("iid", "dirichlet", "classes")
    return False


@dataclass(frozen=True)
class Key:
    """What is known of one key."""

    default: Scalar
    text: str
    owner: Owner


def _keys() -> dict[str, Key]:
    keys = {}
    for field in Settings.model_fields.values():
        extra: Any = field.json_schema_extra
        default = "auto" if field.default is None else field.default
        keys[str(field.alias)] = Key(default, str(field.description), extra["owner"])
    return keys


KEYS = _keys()
