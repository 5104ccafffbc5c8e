"""A site's end of the `grpc` engine: dial the server, answer it, and dial again when it is lost."""

import os
import queue
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing

import grpc
from flwr.app import Error, Message, RecordDict

from bayesfed.errors import BayesfedError, RunError, UserError
from bayesfed.names import check_site_name
from bayesfed.storage.spool import Buffer
from bayesfed.transport.grpc import frames
from bayesfed.transport.tls.diagnosis import diagnose
from bayesfed.transport.tls.files import (
    TlsFiles,
    check_purpose,
    check_transport,
    is_loopback,
    read_file,
    split_address,
)
from bayesfed.wire import codec, flower
from bayesfed.wire.v1 import federation_pb2 as pb

MAX_INSTRUCTION_BYTES = 64 * 2**30
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 3.0
# One attempt gets what is left of the timeout, within these bounds. The lower one outlasts the
# server's check on an older connection under the same name.
_SHORTEST_ATTEMPT, _LONGEST_ATTEMPT = 5.0, 20.0
_DIAGNOSIS_SECONDS = 2.0

_Event = pb.Welcome | pb.Goodbye | Message | Exception


class UnreachableError(UserError):
    """No server answered at all."""


class _Lost(Exception):
    """The stream broke or never opened, in a way that another attempt may get past."""


def serve_site(
    handle: Callable[[Message], Message],
    *,
    server: str,
    name: str,
    tls: TlsFiles | None,
    insecure: bool = False,
    connect_timeout: float = 60,
    reconnect_timeout: float = 3600,
    notify: Callable[[str], None] = lambda line: None,
) -> None:
    """Answer the server's messages with `handle`, on this thread, until the run is over.

    Raises `UserError` if the site is refused, TLS is set up wrongly or the server is not reached
    within `connect_timeout` seconds; `RunError` if the run fails or the server, once reached,
    stays away for `reconnect_timeout` seconds.
    """
    check_site_name(name)
    if split_address(server)[1] == 0:
        raise UserError(f"{server} has no port to dial: give the one that the server reports")
    hello = pb.Hello(protocol=frames.PROTOCOL, name=name, instance=os.urandom(16))
    jitter = random.SystemRandom()  # Leaves the seeded global generator alone.
    deadline, pause = time.monotonic() + connect_timeout, _FIRST_PAUSE
    reached = announced = False
    while True:
        check_transport(server, tls, insecure)  # Each time: a certificate may expire meanwhile.
        if tls is not None:
            check_purpose(tls, server=False)
        patience = min(max(deadline - time.monotonic(), _SHORTEST_ATTEMPT), _LONGEST_ATTEMPT)
        joined = None
        try:
            with closing(_Stream(server, tls, hello)) as stream:
                event = stream.next(patience)
                if isinstance(event, pb.Welcome):
                    notify(f"{'reconnected' if reached else 'connected'} to {server} as {name!r}")
                    joined, reached = time.monotonic(), True
                    event = _work(stream, handle, notify)
            return _leave(event, server, name)
        except _Lost as lost:
            cause = str(lost)

        if joined is not None:
            notify(f"lost the server at {server}; dialling again for {reconnect_timeout:g} s")
            deadline, announced = time.monotonic() + reconnect_timeout, True
            if time.monotonic() - joined > _LONGEST_PAUSE:  # A flapping link keeps backing off.
                pause = _FIRST_PAUSE
        else:
            cause = diagnose(server, tls, _DIAGNOSIS_SECONDS) or cause
            if time.monotonic() >= deadline:
                if reached:
                    raise RunError(
                        f"lost the server at {server}, and it did not come back within "
                        f"{reconnect_timeout:g} s: {cause}"
                    )
                raise UnreachableError(
                    f"could not reach the server at {server} within {connect_timeout:g} s: {cause}"
                )
            if not announced and pause > 1:
                notify(f"waiting for the server at {server}: {cause}")
                announced = True
        time.sleep(max(0.0, min(pause * jitter.uniform(0.5, 1), deadline - time.monotonic())))
        pause = min(1.5 * pause, _LONGEST_PAUSE)


def _work(
    stream: "_Stream", handle: Callable[[Message], Message], notify: Callable[[str], None]
) -> _Event:
    """Answer instructions, and return the first event that is not one."""
    while isinstance(event := stream.next(), Message):
        asked = event.metadata
        try:
            body = codec.pack(handle(event))
        except Exception as error:
            known = isinstance(error, BayesfedError)
            reason = str(error) if known else f"{type(error).__name__}: {error}"
            notify(f"could not answer {asked.message_type!r}: {reason}")
            body = codec.pack(flower.reply(asked, Error(flower.HANDLER_RAISED, reason)))
        stream.send(frames.split(pb.Start(message_id=asked.message_id), body))
        del event, body  # Or both would stay in memory while the next instruction arrives.
    return event


def _leave(event: _Event, server: str, name: str) -> None:
    if not isinstance(event, pb.Goodbye):
        raise RunError(f"the server at {server} broke the protocol: a frame came out of turn")
    text = codec.plain_text(event.text)
    if event.reason == pb.Goodbye.REASON_REFUSED:
        raise UserError(f"the server at {server} refused the site {name!r}: {text}")
    if event.reason != pb.Goodbye.REASON_FINISHED:
        raise RunError(f"the server at {server} stopped the run: {text}")


class _Stream:
    """One connection. A thread reads it, so that pings are answered while the site trains."""

    def __init__(self, server: str, tls: TlsFiles | None, hello: pb.Hello) -> None:
        self._server = server
        self._node_id = 0
        self._events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        self.send([pb.Frame(hello=hello).SerializeToString()])
        self._channel = _dial(server, tls)
        join = self._channel.stream_stream(f"/{frames.SERVICE}/{frames.METHOD}")
        self._call = join(self._outgoing())
        self._reader = threading.Thread(target=self._read, name="bayesfed-receive", daemon=True)
        self._reader.start()

    def send(self, raw_frames: Iterable[bytes]) -> None:
        self._outbox.put(raw_frames)

    def next(self, timeout: float | None = None) -> _Event:
        try:
            event = self._events.get(timeout=timeout)
        except queue.Empty:
            raise _Lost("it does not answer as a bayesfed server would") from None
        if isinstance(event, Exception):
            raise event
        return event

    def close(self) -> None:
        self._call.cancel()
        self._outbox.put(None)
        self._channel.close()
        self._reader.join()

    def _outgoing(self) -> Iterator[bytes]:
        for raw_frames in iter(self._outbox.get, None):
            yield from raw_frames

    def _read(self) -> None:
        assembler = frames.Assembler(self._allocate)
        try:
            for raw in self._call:
                self._take(frames.parse(raw), assembler)
            self._events.put(_Lost("the server hung up"))
        except grpc.RpcError as error:
            self._events.put(self._explain(error.code()))
        except codec.WireError as error:
            self._events.put(RunError(f"the server at {self._server} broke the protocol: {error}"))
        except Exception as error:  # Such as MemoryError: it belongs on the caller's thread.
            self._events.put(error)

    def _take(self, frame: pb.Frame | memoryview, assembler: frames.Assembler[Buffer]) -> None:
        if isinstance(frame, pb.Frame) and frame.HasField("ping"):
            self.send([frames.PING])
        elif isinstance(frame, pb.Frame) and frame.HasField("goodbye"):
            self._events.put(frame.goodbye)
        elif isinstance(frame, pb.Frame) and frame.HasField("welcome"):
            self._node_id = frame.welcome.node_id
            self._events.put(frame.welcome)
        elif complete := assembler.feed(frame):
            start, sink = complete
            assert sink is not None
            self._events.put(
                self._instruction(start, codec.unpack(sink.read(), start.manifest_size))
            )

    def _instruction(self, start: pb.Start, content: RecordDict | Error) -> Message:
        if isinstance(content, Error):
            raise codec.WireError("an instruction carries an error")
        try:
            message = flower.instruction(content, self._node_id, start.message_type, start.group_id)
        except ValueError as error:
            raise codec.WireError(f"{start.message_type[:80]!r} is no type of message") from error
        flower.stamp(message, start.message_id)
        message.metadata.ttl = start.ttl
        return message

    @staticmethod
    def _allocate(start: pb.Start) -> Buffer:
        if start.size > MAX_INSTRUCTION_BYTES:
            raise codec.WireError(f"it announced a message of {start.size:,} bytes")
        return Buffer(start.size)

    def _explain(self, code: grpc.StatusCode) -> Exception:
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return UserError(
                f"the gRPC server at {self._server} is not a bayesfed server that speaks "
                f"protocol version {frames.PROTOCOL}"
            )
        if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
            return _Lost("the server has no room for another site")
        return _Lost("the connection closes at once; it may be full, or not a bayesfed server")


def _dial(server: str, tls: TlsFiles | None) -> grpc.Channel:
    options = [
        *frames.GRPC_OPTIONS,
        # Sites that share a process must not share a connection, or its backoff.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_retries", 0),
        ("grpc.service_config_disable_resolution", 1),
        ("grpc.enable_http_proxy", int(not is_loopback(split_address(server)[0]))),
    ]
    target = f"dns:///{server}"  # Spelled out, or a host called `unix` would be read as a scheme.
    if tls is None:
        return grpc.insecure_channel(target, options)
    credentials = grpc.ssl_channel_credentials(
        read_file(tls.ca, "tls.ca"), read_file(tls.key, "tls.key"), read_file(tls.cert, "tls.cert")
    )
    return grpc.secure_channel(target, credentials, options)
