"""Site names: free text that is checked once and never used as a path as it stands."""

import hashlib
import re
import unicodedata

from bayesfed.errors import UserError

MAX_NAME_BYTES = 200
_PLAIN = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._ -]{0,78}[A-Za-z0-9])?")


def check_site_name(name: str) -> str:
    """Return `name` if a site may carry it, and raise `UserError` if not."""
    if not name.strip():
        raise UserError("a site's name cannot be empty")
    if any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name):
        raise UserError(f"the site name {name[:80]!r} contains a control character")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise UserError(f"the site name {name[:40]!r}... is longer than {MAX_NAME_BYTES} bytes")
    return name


def folder_name(site: str) -> str:
    """One path component for `site`: the name itself if plain, else a slug and a hash."""
    if _PLAIN.fullmatch(site):
        return site
    slug = re.sub(r"[^A-Za-z0-9]+", "-", site).strip("-")[:40]
    return f"{slug}+{hashlib.sha256(site.encode()).hexdigest()[:12]}"
