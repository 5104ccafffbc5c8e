"""Why a server cannot be reached.

gRPC reports a closed port, a wrong certificate and a server that expects TLS alike, as
UNAVAILABLE. A site must wait out the first and give up on the others, so it looks for itself.
"""

import socket
import ssl

from bayesfed.errors import UserError
from bayesfed.transport.tls.files import TlsFiles, split_address

_HOST_MISMATCH = (62, 64)  # OpenSSL's verification codes for a host name and an IP address.


def diagnose(server: str, tls: TlsFiles | None, timeout: float) -> str | None:
    """The likely cause if it may pass, or None if nothing shows. A lasting one is a `UserError`."""
    host, port = split_address(server)
    try:
        with socket.create_connection((host, port), timeout) as connection:
            if tls is None:
                _check_plain(connection, server)
                return None
            return _check_tls(connection, server, tls)
    except socket.gaierror:
        return f"the host name {host!r} is unknown"
    except ConnectionRefusedError:
        return "nothing is listening there; is the server running, and on that port?"
    except TimeoutError:
        return "there is no answer; a firewall may be dropping the connection"
    except OSError as error:
        return error.strerror


def _check_plain(connection: socket.socket, server: str) -> None:
    context = _context()
    # Nothing is sent or believed over this connection: the question is whether it speaks TLS.
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    try:
        context.wrap_socket(connection).close()
    except OSError:
        return
    raise UserError(f"the server at {server} uses TLS: set tls.ca, tls.cert and tls.key")


def _check_tls(connection: socket.socket, server: str, tls: TlsFiles) -> str | None:
    host, _ = split_address(server)
    context = _context()
    context.load_verify_locations(tls.ca)
    context.load_cert_chain(tls.cert, tls.key)
    try:
        secured = context.wrap_socket(connection, server_hostname=host)
    except ssl.SSLCertVerificationError as error:
        if error.verify_code in _HOST_MISMATCH:
            raise UserError(
                f"the certificate of the server at {server} is not for {host!r}: dial a name that "
                "it lists, or add this one with `bayesfed certs init --host`"
            ) from error
        raise UserError(
            f"the server at {server} is not trusted by tls.ca ({tls.ca}): {error.verify_message}"
        ) from error
    except OSError as error:
        if getattr(error, "reason", None) == "WRONG_VERSION_NUMBER":
            raise UserError(
                f"the server at {server} does not use TLS, but tls.* is set here"
            ) from error
        return "the TLS handshake broke off; does the server use TLS?"
    # Under TLS 1.3 a server judges our certificate only after our side of the handshake is over.
    with secured:
        try:
            if secured.recv(1):
                return None
        except OSError:
            pass
    return f"the server hangs up after the TLS handshake; it may not trust tls.cert ({tls.cert})"


def _context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    return context
