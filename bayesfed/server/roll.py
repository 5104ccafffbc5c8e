"""Who may take part: the roster, and the checks on a site that comes or comes back."""

from __future__ import annotations

import hashlib
import statistics
from collections.abc import Collection

from bayesfed.errors import UserError
from bayesfed.names import check_site_name
from bayesfed.server.checkpoint import Saved
from bayesfed.settings import Settings
from bayesfed.strategies.ledger import Member
from bayesfed.tasks.schema import Description

_PLAUSIBLE = 1000
"""How many times the other sites' median a site's rows may be, unless the roster allows more."""


def read_roster(text: str) -> dict[str, int | None]:
    """Each site of `a=500,b`, with its row limit."""
    roster: dict[str, int | None] = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        name, equals, limit = (part.strip() for part in entry.partition("="))
        if equals and not (limit.isdecimal() and len(limit) < 19 and int(limit)):
            raise UserError(f"roster: the row limit in {entry!r} is not a positive whole number")
        if name in roster:
            raise UserError(f"roster: {name!r} is listed twice")
        roster[check_site_name(name)] = int(limit) if equals else None
    return roster


class Roll:
    """`newcomers` have been welcomed, and join the ledger when the next round begins."""

    def __init__(self, settings: Settings, saved: Saved | None, trusted: bool) -> None:
        self.roster, self.saved = read_roster(settings.roster), saved
        self._screens = not trusted and bool(settings.max_influence)
        self.newcomers: dict[str, Description] = {}

    def welcome(self, site: str, description: Description) -> None:
        """Raise `UserError` with the reason if the site may not take part."""
        if self.roster and site not in self.roster:
            raise UserError("it is not on the roster")
        if description.rows > (limit := self.roster.get(site) or description.rows):
            raise UserError(f"it claims {description.rows:,} rows, and the roster allows {limit:,}")
        if self.saved is not None:
            members = self.saved.ledger.sites
            if site in self.saved.withdrawn:
                raise UserError("it has been withdrawn from this run")
            if site in members:
                if _digest(description) != members[site].description:
                    raise UserError("its data is not what it was when the site joined")
                return
            if description.array and description.array.input_shape != self.saved.data.input_shape:
                raise UserError(f"its inputs are not shaped {self.saved.data.input_shape}")
            self.check_size(site, description.rows, [member.rows for member in members.values()])
        self.newcomers[site] = description

    def check_size(self, site: str, rows: int, others: Collection[int]) -> None:
        """A site's weight is its row count, which nobody else can see."""
        unvouched = self._screens and others and not self.roster.get(site)
        if unvouched and rows > _PLAUSIBLE * statistics.median(others):
            raise UserError(
                f"it claims {rows:,} rows, over {_PLAUSIBLE:,} times the other sites' median; if"
                " that is true, give it a row limit in `roster`"
            )

    def admit(self) -> dict[str, Member]:
        members = {
            site: Member(rows=description.rows, description=_digest(description))
            for site, description in sorted(self.newcomers.items())
        }
        self.newcomers = {}
        return members


def _digest(description: Description) -> str:
    return hashlib.sha256(description.model_dump_json(exclude_defaults=True).encode()).hexdigest()
