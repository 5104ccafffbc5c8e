"""The server's side of one site's stream: what is still to be said, and whether it is alive."""

import threading
from collections.abc import Callable, Iterator

from cryptography import x509
from flwr.app import Metadata

from bayesfed.transport.grpc import frames
from bayesfed.wire import codec
from bayesfed.wire.v1 import federation_pb2 as pb

HELLO_SECONDS = 10.0


class Session:
    """One connection. Instructions go out one at a time, each after the reply to the last.

    So a slow site builds up no backlog: what is cancelled while it works is never sent.
    """

    def __init__(self, peer: str, cancel_call: Callable[[], object]) -> None:
        self.peer = peer
        self.node_id = 0
        self.name = ""
        self.instance = b""
        self.certificate: x509.Certificate | None = None
        self.ended = threading.Event()
        self._cancel_call = cancel_call
        self._changed = threading.Condition()
        self._control: list[bytes] = []
        self._queue: dict[str, Iterator[bytes]] = {}
        self._sending: Iterator[bytes] | None = None
        self._awaited: str | None = None
        self._greeted = False
        self._closing = False
        self._silent = False

    def welcome(self, node_id: int) -> None:
        self.node_id = node_id
        self._say(pb.Frame(welcome=pb.Welcome(node_id=node_id)).SerializeToString())

    def send(self, metadata: Metadata, body: codec.Body) -> None:
        start = pb.Start(
            message_id=metadata.message_id,
            message_type=metadata.message_type,
            group_id=metadata.group_id,
            ttl=metadata.ttl,
        )
        with self._changed:
            self._queue[metadata.message_id] = frames.split(start, body)
            self._changed.notify_all()

    def withdraw(self, message_ids: set[str]) -> None:
        """Drop those of these instructions that have not begun to go out."""
        with self._changed:
            for message_id in message_ids.intersection(self._queue):
                del self._queue[message_id]

    def answered(self, message_id: str) -> None:
        with self._changed:
            if message_id == self._awaited:
                self._awaited = None
                if self._queue:
                    self._changed.notify_all()

    def heard(self) -> None:
        """Note that a frame came from the site."""
        with self._changed:
            if self._silent:
                self._silent = False
                self._changed.notify_all()

    def responds(self, timeout: float) -> bool:
        """Ping the site, and wait to hear anything from it."""
        with self._changed:
            self._silent = True
            self._say(frames.PING)
            self._changed.wait_for(lambda: self._closing or not self._silent, timeout)
            return not (self._closing or self._silent)

    def goodbye(self, reason: pb.Goodbye.Reason, text: str = "") -> None:
        """End the stream with a last word, even in the middle of an instruction."""
        frame = pb.Frame(goodbye=pb.Goodbye(reason=reason, text=codec.plain_text(text)))
        with self._changed:
            self._say(frame.SerializeToString())
            self.close()

    def cut(self) -> None:
        """End the stream without a word, which makes a live site dial again."""
        self.close()
        self._cancel_call()

    def end(self) -> None:
        """Called when gRPC is done with the stream, for whatever reason."""
        self.close()
        self.ended.set()

    def _say(self, frame: bytes) -> None:
        with self._changed:
            if not self._closing:
                self._greeted = True
                self._control.append(frame)
                self._changed.notify_all()

    def close(self) -> None:
        """Send no more instructions, and end the stream after any last word."""
        with self._changed:
            self._closing, self._sending = True, None
            self._queue.clear()
            self._changed.notify_all()

    def outgoing(self) -> Iterator[bytes]:
        """The frames to send, blocking between them, until the session closes."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._greeted or self._closing, HELLO_SECONDS):
                return
        yield from iter(self._next_frame, None)

    def _next_frame(self) -> bytes | None:
        with self._changed:
            while not self._control:
                if self._closing:
                    return None
                if self._sending is not None:
                    if (frame := next(self._sending, None)) is not None:
                        return frame
                    self._sending = None
                if self._queue and self._awaited is None:
                    self._awaited = next(iter(self._queue))
                    self._sending = self._queue.pop(self._awaited)
                else:
                    self._changed.wait()
            return self._control.pop(0)
