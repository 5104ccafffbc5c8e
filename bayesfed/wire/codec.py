"""A Flower message's content as one run of bytes, and back, without copying its tensors.

The body is a protobuf manifest followed by the tensors' bytes. Tensors stay out of protobuf,
which would copy each of them twice and cannot hold more than 2 GiB.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from google.protobuf.message import DecodeError

from bayesfed.errors import RunError
from bayesfed.wire import flower
from bayesfed.wire.v1 import federation_pb2 as pb

MAX_MANIFEST_BYTES = 8 * 2**20
MAX_ENTRIES = 100_000
MAX_LABEL_LENGTH = 256
MAX_DIMENSIONS = 64
MAX_TEXT_LENGTH = 4000
_ALIGNMENT = 16


class WireError(RunError):
    """A message that the protocol cannot carry, or bytes that do not follow it."""


@dataclass(frozen=True)
class Body:
    """A packed message. Its pieces are views of the sender's own arrays."""

    pieces: tuple[memoryview, ...]
    manifest_size: int
    size: int


def plain_text(text: str) -> str:
    """A peer's words, cut to length and with nothing that a terminal would act on."""
    if len(text) > MAX_TEXT_LENGTH:
        half = MAX_TEXT_LENGTH // 2 - 3
        text = f"{text[:half]} ... {text[-half:]}"
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)


def pack(message: Message) -> Body:
    """Lay out the content or error of `message` for sending."""
    manifest = pb.Manifest()
    tensors: list[memoryview] = []
    try:
        if message.has_error():
            manifest.failure.code = message.error.code
            if message.error.reason is not None:
                manifest.failure.reason = plain_text(message.error.reason)
        else:
            for name, record in message.content.items():
                tensors += _pack_record(manifest.records.add(name=name), record)
    except (TypeError, ValueError) as error:
        raise WireError(f"the message holds a value that cannot be sent: {error}") from error
    head = manifest.SerializeToString()
    _check_manifest_size(len(head))
    _check_entries(manifest)
    pieces, size = [memoryview(head)], len(head)
    for data in tensors:
        if padding := -size % _ALIGNMENT:
            pieces.append(memoryview(bytes(padding)))
        pieces.append(data)
        size += padding + len(data)
    return Body(tuple(pieces), len(head), size)


def _pack_record(
    out: pb.Record, record: ArrayRecord | ConfigRecord | MetricRecord
) -> list[memoryview]:
    if not isinstance(record, ArrayRecord):
        is_config = isinstance(record, ConfigRecord)
        out.kind = pb.Record.KIND_CONFIG if is_config else pb.Record.KIND_METRIC
        for name, value in record.items():
            _pack_value(out.values.add(name=name), value)
        return []
    out.kind = pb.Record.KIND_ARRAY
    tensors = []
    for name, array in record.items():
        view = memoryview(array.data)
        data = view.cast("B") if view.nbytes else memoryview(b"")
        out.tensors.add(
            name=name, dtype=array.dtype, shape=array.shape, stype=array.stype, size=len(data)
        )
        tensors.append(data)
    return tensors


def _pack_value(out: pb.Value, value: object) -> None:
    out.is_list = isinstance(value, list)
    items: list[Any] = value if isinstance(value, list) else [value]
    match items[:1]:
        case [bool()]:
            out.bools.extend(items)
        case [int()]:
            (out.large_ints if max(items) >= 2**63 else out.ints).extend(items)
        case [float()]:
            out.floats.extend(items)
        case [str()]:
            out.strings.extend(items)
        case [bytes()]:
            out.blobs.extend(items)


def unpack(body: memoryview, manifest_size: int) -> RecordDict | Error:
    """The content or error in `body`, with arrays that are views of it.

    Any bytes may be given: what does not follow the protocol raises `WireError`.
    """
    _check_manifest_size(manifest_size)
    if manifest_size > len(body):
        raise WireError("the manifest is longer than the message")
    try:
        manifest = pb.Manifest.FromString(bytes(body[:manifest_size]))
    except DecodeError as error:
        raise WireError("the manifest is not valid protobuf") from error
    if manifest.HasField("failure"):
        if manifest.records or len(body) != manifest_size:
            raise WireError("the message has both an error and content")
        failure = manifest.failure
        reason = plain_text(failure.reason) if failure.HasField("reason") else None
        return Error(failure.code, reason)

    _check_entries(manifest)
    _check_unique(record.name for record in manifest.records)
    content, end = RecordDict(), manifest_size
    for record in manifest.records:
        if record.kind != pb.Record.KIND_ARRAY or record.values:
            content[record.name] = _unpack_values(record)
            continue
        _check_unique(tensor.name for tensor in record.tensors)
        content[record.name] = arrays = ArrayRecord()
        for tensor in record.tensors:
            start = end + -end % _ALIGNMENT
            end = start + tensor.size
            data = body[start:end]
            arrays[tensor.name] = flower.array(tensor.dtype, tensor.shape, tensor.stype, data)
    if end != len(body):
        raise WireError(f"the manifest describes {end:,} bytes, but the message has {len(body):,}")
    return content


def _unpack_values(record: pb.Record) -> ConfigRecord | MetricRecord:
    if record.tensors or record.kind not in (pb.Record.KIND_CONFIG, pb.Record.KIND_METRIC):
        raise WireError(f"the record {record.name[:80]!r} is of no known kind")
    _check_unique(value.name for value in record.values)
    values = {value.name: _unpack_value(value) for value in record.values}
    if record.kind == pb.Record.KIND_CONFIG:
        return ConfigRecord(values)
    try:
        return MetricRecord(values)
    except TypeError as error:
        raise WireError(f"the metrics {record.name[:80]!r} are not all numbers") from error


def _unpack_value(value: pb.Value) -> Any:
    lists = (value.floats, value.ints, value.large_ints, value.bools, value.strings, value.blobs)
    filled = [list(items) for items in lists if items]
    items = filled[0] if filled else []
    if len(filled) > 1 or (not value.is_list and len(items) != 1):
        raise WireError(f"the value {value.name[:80]!r} is neither a scalar nor a list of one type")
    return items if value.is_list else items[0]


def _check_manifest_size(size: int) -> None:
    if size > MAX_MANIFEST_BYTES:
        raise WireError(
            f"the message's names, settings and metrics take {size:,} bytes, over the limit of "
            f"{MAX_MANIFEST_BYTES:,}; only arrays may be larger"
        )


def _check_entries(manifest: pb.Manifest) -> None:
    """Bound the Python objects that a manifest turns into, which far outweigh its bytes."""
    records = manifest.records
    if len(records) > MAX_ENTRIES or (
        sum(1 + len(record.tensors) + len(record.values) for record in records) > MAX_ENTRIES
    ):
        raise WireError(f"the message has more than {MAX_ENTRIES:,} entries")
    for record in records:
        for tensor in record.tensors:
            label = max(len(tensor.dtype), len(tensor.stype))
            if label > MAX_LABEL_LENGTH or len(tensor.shape) > MAX_DIMENSIONS:
                raise WireError(f"the array {tensor.name[:80]!r} has an overlong type or shape")


def _check_unique(names: Iterable[str]) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise WireError(f"the name {name[:80]!r} appears twice")
        seen.add(name)
