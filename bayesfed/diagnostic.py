"""Whatever changed a user's data, or may have spoiled the result."""

from collections.abc import Iterable

from pydantic import BaseModel, ConfigDict, Field

MOST_CHARACTERS = 2000
"""Of a finding or its advice: what a peer of any release accepts."""


class Diagnostic(BaseModel):
    """`finding` and `advice` may leave a site, so they quote nothing that singles out a row."""

    model_config = ConfigDict(frozen=True)

    name: str = Field(max_length=40)
    finding: str = Field(max_length=MOST_CHARACTERS)
    advice: str = Field(max_length=MOST_CHARACTERS)
    serious: bool = False
    """Whether the result is not to be trusted until it is dealt with."""
    detail: str = Field("", exclude=True)
    """For the site's own eyes, such as the file and the rows. It is never sent."""

    def in_full(self) -> "Diagnostic":
        return self.model_copy(
            update={"finding": f"{self.finding} {self.detail}".strip()[:MOST_CHARACTERS]}
        )

    def __str__(self) -> str:
        return f"{self.finding} {self.advice}".strip()


def gravest(found: Iterable[Diagnostic], most: int | None = None) -> list[Diagnostic]:
    """The serious ones first, so that a limit drops none of them."""
    return sorted(found, key=lambda diagnostic: not diagnostic.serious)[:most]
