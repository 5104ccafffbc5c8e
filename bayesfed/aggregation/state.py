"""What a method knows of its federation, apart from the tensors on its shelf."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pydantic import BaseModel

from bayesfed.posterior.weights import Layout

_EXTENSION_RATE = 0.5


class Member(BaseModel):
    rows: int
    description: str = ""
    """A digest of what the site said of its data, which must not change."""
    asked: int = 0
    answered: int = 0
    committed: int = 0
    """The last round in which its reply counted."""
    dual_version: str = ""
    distance: float = 0.0
    """The root mean square of its last move away from the global mean."""


class ServerState(BaseModel):
    round: int = 0
    segments: list[int]
    """The last round of each cosine: the first is the horizon, and the others extend the run."""
    noise_variance: float = 1.0
    """In the standardised target's units."""
    sites: dict[str, Member]

    @property
    def rows(self) -> int:
        return sum(member.rows for member in self.sites.values())

    def schedule(self, round_: int) -> float:
        """The share of `lr` that a round uses."""
        start = max((end for end in self.segments if end < round_), default=0)
        end = min(end for end in self.segments if end >= round_)
        top = _EXTENSION_RATE if start else 1.0
        return top * (1 + math.cos(math.pi * (round_ - 1 - start) / (end - start))) / 2


@dataclass(frozen=True)
class Task:
    """What is being trained."""

    layout: Layout
    regression: bool = False
    target_scale: float = 1.0
