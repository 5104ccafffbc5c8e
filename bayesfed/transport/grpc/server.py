"""The server's end of the stream. Sites dial in and stay on a stream for the whole run.

Each stream has two threads: gRPC's worker sends what its `Session` yields, and one of ours reads.
Neither waits for the caller or for another site.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import grpc
from cryptography import x509
from flwr.app import Error, Message

from bayesfed.transport.base import FIRST_NODE_ID, Transport
from bayesfed.transport.grpc import frames
from bayesfed.transport.grpc.auth import CertificateCheck, hello_problem, listen_on
from bayesfed.transport.grpc.mailbox import Mailbox
from bayesfed.transport.grpc.session import Session
from bayesfed.transport.tls.files import TlsFiles, check_purpose, check_transport
from bayesfed.wire import codec, flower
from bayesfed.wire.v1 import federation_pb2 as pb

MAX_CONNECTIONS = 1024
# How long a connection has to prove itself alive when another process claims its name.
PROBE_SECONDS = 3.0
# Longer than a site's longest pause between two attempts to dial.
_GOODBYE_SECONDS = 5.0
_RECHECK_SECONDS = 1.0


class GrpcTransport(Transport):
    """The server's end of the `grpc` engine. It listens from the moment it is made.

    Each connection is a new node. Replies that have not been pulled take at most
    `memory_budget` bytes of memory; the rest wait in `spool` (default: the temporary folder).
    `notify` is called from background threads with a line for the operator.
    """

    def __init__(
        self,
        listen: str,
        tls: TlsFiles | None,
        insecure: bool = False,
        memory_budget: int = 256 * 2**20,
        spool: Path | None = None,
        notify: Callable[[str], None] = lambda line: None,
    ) -> None:
        super().__init__()
        check_transport(listen, tls, insecure)
        if tls is not None:
            check_purpose(tls, server=True)
        self._notify = notify
        self._certificates = None if tls is None else CertificateCheck(tls, notify)
        self._mailbox = Mailbox(memory_budget, spool)
        self._lock = threading.RLock()
        self._sessions: dict[int, Session] = {}
        self._names: dict[int, str] = {}
        self._node_ids = itertools.count(FIRST_NODE_ID)
        self._farewell: tuple[pb.Goodbye.Reason, str] | None = None
        self._closed = threading.Event()

        self._workers = ThreadPoolExecutor(MAX_CONNECTIONS, "bayesfed-send")
        methods = {frames.METHOD: grpc.stream_stream_rpc_method_handler(self._join)}
        self._server = grpc.server(
            self._workers,
            handlers=[grpc.method_handlers_generic_handler(frames.SERVICE, methods)],
            options=[
                *frames.GRPC_OPTIONS,
                ("grpc.so_reuseport", 0),
                ("grpc.max_allowed_incoming_connections", MAX_CONNECTIONS),
                ("grpc.max_concurrent_streams", 1),
                ("grpc.server_handshake_timeout_ms", 20_000),
                ("grpc.max_connection_idle_ms", 20_000),
            ],
            maximum_concurrent_rpcs=MAX_CONNECTIONS,
        )
        self.address = listen_on(self._server, listen, tls)
        self._server.start()
        threading.Thread(target=self._watch, name="bayesfed-watch", daemon=True).start()

    def get_node_ids(self) -> list[int]:
        with self._lock:
            return list(self._sessions)

    def site_name(self, node_id: int) -> str | None:
        """The name in the site's certificate or, in plain text, the one that it gave."""
        return self._names.get(node_id)

    def submit(self, message: Message) -> str:
        """Start sending. Arrays are read as they go out, so do not change them until answered."""
        body, message_id = codec.pack(message), flower.stamp(message)
        with self._lock:
            self._mailbox.expect(message.metadata)
            if session := self._sessions.get(message.metadata.dst_node_id):
                session.send(message.metadata, body)
            else:
                gone = Error(flower.NODE_UNAVAILABLE, "the site is not connected")
                self._mailbox.fail(message_id, gone)
        return message_id

    def poll(self, message_ids: Iterable[str]) -> Iterator[Message]:
        """The replies that are ready now. Memory stays flat if they are used one at a time."""
        return self._mailbox.take(message_ids)

    def wait(self, timeout: float) -> None:
        self._mailbox.wait(timeout)

    def cancel(self, message_ids: Iterable[str]) -> None:
        if ids := set(message_ids):
            self._mailbox.cancel(ids)
            for session in self._connected():
                session.withdraw(ids)

    def limit_replies(self, max_bytes: int) -> None:
        self._mailbox.reply_limit = max_bytes

    def dismiss(self, node_id: int, reason: str) -> None:
        with self._lock:
            if session := self._sessions.get(node_id):
                session.goodbye(pb.Goodbye.REASON_REFUSED, reason)
                self._remove(session, f"the site was refused: {reason}")

    def finish(self, error: str | None = None) -> None:
        """Say goodbye to the connected sites, and to any that dial in before `close`."""
        reason = pb.Goodbye.REASON_FINISHED if error is None else pb.Goodbye.REASON_STOPPED
        with self._lock:
            self._farewell = self._farewell or (reason, error or "")
            sessions = self._connected()
            for session in sessions:
                session.goodbye(*self._farewell)
                self._remove(session, "the run is over")
        deadline = time.monotonic() + _GOODBYE_SECONDS
        for session in sessions:
            session.ended.wait(max(0.0, deadline - time.monotonic()))

    def linger(self) -> None:
        time.sleep(_GOODBYE_SECONDS)

    def close(self) -> None:
        """Stop listening. Without `finish` first, sites take it for a crash and keep dialling."""
        with self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
            for session in self._connected():
                session.cut()
                self._remove(session, "the server has closed")
        # The grace lets the last goodbyes leave the socket.
        self._server.stop(grace=1.0).wait()
        self._workers.shutdown(wait=False)
        self._mailbox.clear()

    def _connected(self) -> list[Session]:
        with self._lock:
            return list(self._sessions.values())

    def _join(self, incoming: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        session = Session(unquote(context.peer()).partition(":")[2], context.cancel)
        for pem in context.auth_context().get("x509_pem_cert", ()):
            session.certificate = x509.load_pem_x509_certificate(pem)
        if not context.add_callback(session.end):
            return
        threading.Thread(
            target=self._read, args=(session, incoming), name="bayesfed-receive", daemon=True
        ).start()
        for raw in session.outgoing():
            with self._lock:
                self.bytes_sent += len(raw)
            yield raw

    def _read(self, session: Session, incoming: Iterator[bytes]) -> None:
        assembler = None
        try:
            for raw in incoming:
                with self._lock:
                    self.bytes_received += len(raw)
                session.heard()
                frame = frames.parse(raw)
                if assembler is None:
                    if not self._admit(session, frame):
                        return
                    assembler = frames.Assembler(partial(self._mailbox.open, session.node_id))
                elif raw != frames.PING and (complete := assembler.feed(frame)):
                    start, upload = complete
                    if upload is not None:
                        self._mailbox.complete(start.message_id)
                    session.answered(start.message_id)
        except codec.WireError as error:
            self._refuse(session, f"it broke the protocol: {error}")
        except grpc.RpcError:
            pass  # The connection is gone, which `finally` reports.
        finally:
            if self._remove(session, "the site's connection was lost"):
                self._notify(f"site {session.name!r} disconnected")
            session.close()

    def _admit(self, session: Session, frame: pb.Frame | memoryview) -> bool:
        if isinstance(frame, memoryview) or not frame.HasField("hello"):
            raise codec.WireError("its first frame was not a greeting")
        session.name, session.instance = frame.hello.name, frame.hello.instance
        problem = hello_problem(frame.hello)
        if problem is None and self._certificates is not None:
            self._certificates.refresh()
            problem = self._certificates.problem(session.name, session.certificate)
        while problem is None:
            with self._lock:
                if self._farewell is not None:
                    session.goodbye(*self._farewell)
                    return False
                if self._closed.is_set() or session.ended.is_set():
                    session.cut()
                    return False
                holder = next((old for old in self._connected() if old.name == session.name), None)
                if holder is None:
                    self._add(session)
                    return True
            if holder.instance != session.instance and holder.responds(PROBE_SECONDS):
                problem = f"another process is already connected under that name ({holder.peer})"
            else:
                holder.cut()
                self._remove(holder, "the site has connected again")
        self._refuse(session, problem)
        return False

    def _add(self, session: Session) -> None:
        session.welcome(next(self._node_ids))
        self._sessions[session.node_id] = session
        self._names[session.node_id] = session.name
        # A node's name outlives it, for the sake of replies not yet pulled, but not for ever.
        if len(self._names) > 4 * MAX_CONNECTIONS:
            del self._names[next(node for node in self._names if node not in self._sessions)]
        self._mailbox.rouse()

    def _remove(self, session: Session, why: str) -> bool:
        """Take the node out and fail what it was asked. False if it was not in."""
        with self._lock:
            if self._sessions.pop(session.node_id, None) is None:
                return False
            self._mailbox.fail_node(session.node_id, Error(flower.NODE_UNAVAILABLE, why))
            self._mailbox.rouse()
            return True

    def _refuse(self, session: Session, reason: str) -> None:
        who = f"site {session.name[:200]!r}" if session.name else "a peer"
        self._notify(f"refused {who} from {session.peer}: {reason}")
        session.goodbye(pb.Goodbye.REASON_REFUSED, reason)
        self._remove(session, f"the site was refused: {reason}")

    def _watch(self) -> None:
        """Turn out sites whose certificates are revoked or expire while they are connected."""
        while self._certificates is not None and not self._closed.wait(_RECHECK_SECONDS):
            self._certificates.refresh()
            for session in self._connected():
                if problem := self._certificates.problem(session.name, session.certificate):
                    self._refuse(session, problem)
