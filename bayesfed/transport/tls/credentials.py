"""The `tls.*` keys as files."""

from pathlib import Path

from bayesfed.errors import UserError
from bayesfed.settings import Settings
from bayesfed.transport.tls.files import TlsFiles


def tls_files(settings: Settings) -> TlsFiles | None:
    """None for plain text."""
    given = {"tls.ca": settings.tls_ca, "tls.cert": settings.tls_cert, "tls.key": settings.tls_key}
    if not any(given.values()):
        return None
    if missing := [key for key, value in given.items() if not value]:
        raise UserError(f"TLS needs tls.ca, tls.cert and tls.key, and {missing[0]} is not set")
    ca, cert, key = map(Path, given.values())
    return TlsFiles(ca, cert, key, Path(settings.tls_revoked) if settings.tls_revoked else None)
