"""Defaults derived from what a run knows when it opens. No rule looks at a data set's name."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from bayesfed.errors import UserError
from bayesfed.settings.keys import Settings

MAX_FULL_DIMENSION = 2048
"""A full covariance of this side is 32 MiB a message, and a Newton step takes about a second."""

_FISHER = 2.0


class Tuning(BaseModel):
    """The value of every derived setting, under the name it has in `Settings`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    family: Literal["diagonal", "full", "isotropic"]
    recipe: Literal["tuned", "paper"] = "paper"
    rounds: int
    lr: float
    temperature: float
    prior_precision: float
    penalty: float
    damping: float
    hess_init: float
    beta2: float
    clip: float
    isotropic_precision: float

    @property
    def beta1(self) -> float:
        return 0.96 if self.recipe == "tuned" else 0.9

    def fisher(self, batch: int) -> float:
        """What turns a batch's squared gradient into curvature; 0 keeps IVON's own estimate."""
        return _FISHER * batch if self.recipe == "tuned" else 0.0

    def into(self, settings: Settings) -> Settings:
        return settings.model_copy(update=self.model_dump())


def choose_family(settings: Settings, dimension: int, linear: bool) -> str:
    """The posterior's family, for a model that is `linear` in its trainable weights or not."""
    if settings.family == "full":
        if not linear:
            raise UserError(
                "family=full needs a linear model, or one trainable nn.Linear as the last layer"
                " of a frozen model, with the built-in loss"
            )
        if dimension > MAX_FULL_DIMENSION:
            raise UserError(
                f"family=full holds at most {MAX_FULL_DIMENSION:,} weights, and this model has"
                f" {dimension:,}: use family=diagonal"
            )
    newton = settings.method in ("bayes-admm", "pvi", "local", "pooled")
    fits = linear and dimension <= MAX_FULL_DIMENSION
    return settings.family or ("full" if newton and fits else "diagonal")


def derive(
    settings: Settings,
    rows: Collection[int],
    dimension: int,
    linear: bool,
    classifies: bool = False,
) -> Tuning:
    """Fill each "auto" from the sites' `rows` and the model.

    `classifies` says that the task is known to be classification.
    """
    family = choose_family(settings, dimension, linear)
    exact = family == "full" or (linear and family == "isotropic")
    rounds = settings.rounds or (20 if family == "full" else 50)
    total = sum(rows)
    if settings.method == "pooled":
        rows = [total]
    # Steps that the site of an average row takes in the whole run.
    steps = sum(n * math.ceil(n / settings.batch_size) for n in rows) / total
    steps *= settings.local_epochs * rounds
    adam = settings.method in ("fedavg", "fedprox", "pfedbayes") or family == "isotropic"
    temperature = settings.temperature or (1.0 if exact or linear else 0.3)

    derived: dict[str, Any] = {
        "family": family,
        "recipe": _recipe(settings, family == "diagonal" and not adam, classifies and not linear),
        "rounds": rounds,
        "lr": (0.01 if linear else 0.001) if adam else 0.05,
        "temperature": temperature,
        "prior_precision": 1.0 if linear else 10.0,
        "penalty": 1.0 if exact else 2.0,
        "damping": 1 / len(rows) if settings.method == "pvi" else 1.0,
        "hess_init": 0.1,
        "beta2": 1 - min(0.01, 1.5 / steps),
        "clip": 0.1,
        "isotropic_precision": (0.02 if linear else 0.1) * total / temperature,
    }
    if derived["recipe"] == "tuned":
        derived |= _tuned(settings, total, len(rows), steps, rounds)
    elif not (adam or linear):
        seen = total / len(rows) if settings.method == "local" else total
        hess_init = settings.hess_init or max(0.1, _least_precision(steps) * temperature / seen)
        lr = settings.lr or hess_init / 2
        derived |= {"hess_init": hess_init, "lr": lr, "clip": _reach(0.005, steps) / lr}
    chosen = {name: getattr(settings, name) for name in derived}
    return Tuning(**derived | {name: v for name, v in chosen.items() if v is not None})


def _recipe(settings: Settings, ivon: bool, classifier: bool) -> str:
    """A squared gradient measures curvature for cross-entropy, but not for any loss."""
    if settings.recipe == "tuned" and not ivon:
        raise UserError("recipe=tuned is for the methods that train with IVON, at family=diagonal")
    # Whoever gives all of these has taken them from a paper, or searched for them under its update.
    by_hand = None not in (settings.lr, settings.hess_init, settings.beta2)
    suits = ivon and classifier and settings.method == "bayes-admm" and not settings.model_loss
    return settings.recipe or ("tuned" if suits and not by_hand else "paper")


def _least_precision(steps: float) -> float:
    """Of a network's first weights, however few the rows.

    Wider noise drowns the small signal of a new network, and a short run never gets it back.
    """
    return min(6000.0, max(400.0, 6e5 / steps))


def _reach(usual: float, steps: float) -> float:
    """The farthest that a weight moves in a step. A short run must still be able to get far."""
    return max(usual, min(0.02, 1.3 / steps))


def _tuned(
    settings: Settings, total: int, sites: int, steps: float, rounds: int
) -> dict[str, float]:
    """The constants come from a search on validation rows.

    Each value follows those before it, so that one given by hand leaves the rest in proportion.
    """
    admm = settings.method == "bayes-admm"
    # R is also the server's gain on the sites' mean move, and a mean over more sites is steadier.
    penalty = settings.penalty or min(16.0, 3 * (sites / 10) ** 0.4)
    gain, present = (penalty, settings.fraction_train) if admm else (1.0, 1.0)
    temperature = settings.temperature or 0.04
    # Only the duals of the first round's sites hold `hess-init`.
    least = _least_precision(steps) / total
    hess_init = settings.hess_init or temperature * max(0.075 / present, least)
    lr = settings.lr or 0.4 * gain * hess_init * math.sqrt(present) * (sites / 10) ** 0.1
    reach = _reach(min(0.006, 0.014 / math.sqrt(steps / rounds)), steps)
    values = {
        "lr": lr,
        "temperature": temperature,
        "prior_precision": max(1.0, total / 3000),
        "penalty": penalty,
        "hess_init": hess_init,
        "beta2": 1 - min(0.01, (20 / gain if admm else 5) / steps),
        "clip": reach / lr,
    }
    return values | {"damping": min(1.6, present**-0.25)} if admm else values
