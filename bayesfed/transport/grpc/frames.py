"""The stream between a site and the server: bodies cut into frames, and put together again."""

from collections.abc import Callable, Iterator
from typing import Generic, Protocol, TypeVar

from google.protobuf.message import DecodeError

from bayesfed.wire.codec import Body, WireError
from bayesfed.wire.v1 import federation_pb2 as pb

PROTOCOL = 1
SERVICE: str = pb.DESCRIPTOR.services_by_name["Federation"].full_name
METHOD = "Join"

CHUNK_BYTES = 2**20
MAX_FRAME_BYTES = CHUNK_BYTES + 2**12
# Up to here a body rides in its Start frame: protobuf's copies cost less than a second frame.
_INLINE_BYTES = 2**16
_CHUNK_TAG = b"\x0a"  # Field 1 of Frame, length-delimited.

GRPC_OPTIONS: tuple[tuple[str, int], ...] = (
    ("grpc.max_receive_message_length", MAX_FRAME_BYTES),
    # No compression, so that a frame cannot grow after its size was checked.
    ("grpc.compression_enabled_algorithms_bitset", 1),
    # A silent peer is pinged after 8 s and given up 20 s later.
    ("grpc.keepalive_time_ms", 8_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 4_000),
)

PING: bytes = pb.Frame(ping=pb.Ping()).SerializeToString()


def split(start: pb.Start, body: Body) -> Iterator[bytes]:
    """The serialised frames that carry `body`, made one at a time with a single copy each."""
    frame = pb.Frame(start=start)
    frame.start.size, frame.start.manifest_size = body.size, body.manifest_size
    if body.size <= _INLINE_BYTES:
        frame.start.chunk = b"".join(body.pieces)
        yield frame.SerializeToString()
        return
    yield frame.SerializeToString()
    parts: list[memoryview] = []
    filled = 0
    for piece in body.pieces:
        while len(piece):
            part, piece = piece[: CHUNK_BYTES - filled], piece[CHUNK_BYTES - filled :]
            parts.append(part)
            filled += len(part)
            if filled == CHUNK_BYTES:
                yield b"".join([_chunk_prefix(filled), *parts])
                parts, filled = [], 0
    if filled:
        yield b"".join([_chunk_prefix(filled), *parts])


def _chunk_prefix(size: int) -> bytes:
    """What protobuf writes before a chunk of `size` bytes: its tag, and the size as a varint."""
    prefix = bytearray(_CHUNK_TAG)
    while size >= 0x80:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return bytes(prefix)


def parse(raw: bytes) -> pb.Frame | memoryview:
    """A frame, or the bytes of a chunk. A chunk in its usual encoding is not copied."""
    if raw.startswith(_CHUNK_TAG):
        for length in (4, 3, 2):
            if len(raw) >= length and raw[:length] == _chunk_prefix(len(raw) - length):
                return memoryview(raw)[length:]
    try:
        frame = pb.Frame.FromString(raw)
    except DecodeError as error:
        raise WireError("a frame is not valid protobuf") from error
    return memoryview(frame.chunk) if frame.WhichOneof("kind") == "chunk" else frame


class Sink(Protocol):
    """Where a body goes as it arrives."""

    def write(self, chunk: memoryview, /) -> None: ...


S = TypeVar("S", bound=Sink)


class Assembler(Generic[S]):
    """Follows Start and chunk frames, and holds a sender to the size that it announced.

    `open_sink` sees each Start before anything is allocated. If it returns None, the body is
    read and thrown away.
    """

    def __init__(self, open_sink: Callable[[pb.Start], S | None]) -> None:
        self._open_sink = open_sink
        self._current: tuple[pb.Start, S | None] | None = None
        self._missing = 0

    def feed(self, frame: pb.Frame | memoryview) -> tuple[pb.Start, S | None] | None:
        """Take the next frame. If that completes a body, return its Start and its sink."""
        if isinstance(frame, memoryview):
            chunk = frame
        elif not frame.HasField("start"):
            raise WireError(f"a frame of kind {frame.WhichOneof('kind')} came out of turn")
        elif self._current is not None:
            raise WireError("a message began before the last one ended")
        else:
            self._current = frame.start, self._open_sink(frame.start)
            self._missing = frame.start.size
            chunk = memoryview(frame.start.chunk)
        if self._current is None or len(chunk) > self._missing:
            raise WireError("more bytes came than were announced")
        if (sink := self._current[1]) is not None:
            sink.write(chunk)
        self._missing -= len(chunk)
        if self._missing:
            return None
        complete, self._current = self._current, None
        return complete
