"""Whatever changed a user's data, or may have spoiled the result."""

from pydantic import BaseModel, ConfigDict, Field


class Diagnostic(BaseModel):
    """`finding` and `advice` may leave a site, so they quote nothing that singles out a row."""

    model_config = ConfigDict(frozen=True)

    name: str = Field(max_length=40)
    finding: str = Field(max_length=2000)
    advice: str = Field(max_length=2000)
    serious: bool = False
    """Whether the result is not to be trusted until it is dealt with."""
    detail: str = Field("", exclude=True)
    """For the site's own eyes, such as the file and the rows. It is never sent."""

    def at(self, site: str) -> "Diagnostic":
        return self.model_copy(update={"finding": f"Site {site!r}: {self.finding}"[:2000]})

    def in_full(self) -> "Diagnostic":
        return self.model_copy(update={"finding": f"{self.finding} {self.detail}".strip()[:2000]})

    def __str__(self) -> str:
        return f"{self.finding} {self.advice}".strip()
