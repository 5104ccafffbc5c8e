"""The codec and the framing, without sockets."""

import math
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Error, MetricRecord, RecordDict
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bayesfed.transport.grpc import frames
from bayesfed.wire import codec, flower
from bayesfed.wire.v1 import federation_pb2 as pb
from tests.wire.fuzz import fuzz, receive
from tests.wire.rig import blob

quick = settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
text = st.text("a.é北\0 ", max_size=5)
numbers = [st.integers(-(2**63), 2**63 - 1), st.integers(0, 2**64 - 1), st.floats()]


def values(kinds):
    either = st.one_of(*kinds, *(st.lists(kind, max_size=3) for kind in kinds))
    return st.dictionaries(text, either, max_size=4)


def array_record(arrays):
    record = ArrayRecord()
    record.update(arrays)
    return record


arrays = st.builds(flower.array, text, st.lists(numbers[1], max_size=3), text, st.binary())
records = st.one_of(
    st.dictionaries(text, arrays, max_size=4).map(array_record),
    values(numbers).map(MetricRecord),
    values([*numbers, st.booleans(), text, st.binary()]).map(ConfigRecord),
)


def pack(content):
    return codec.pack(flower.instruction(content, 2, "train"))


def spelled(content):
    """Tells True from 1 and 1 from 1.0, keeps order, and equates NaNs."""

    def spell(v):
        return (v.dtype, v.shape, v.stype, bytes(v.data)) if hasattr(v, "stype") else repr(v)

    return [(n, type(r), [(k, spell(v)) for k, v in r.items()]) for n, r in content.items()]


@quick
@given(st.dictionaries(text, records, max_size=4).map(RecordDict))
def test_any_content_comes_back_the_same(content):
    assert spelled(receive(frames.split(pb.Start(), pack(content)))) == spelled(content)


@quick
@given(st.binary(max_size=40), st.integers(0, 50))
def test_any_bytes_are_a_message_or_a_wire_error(data, manifest_size):
    try:
        body = codec.unpack(memoryview(data), manifest_size)
    except codec.WireError:
        return
    assert isinstance(body, RecordDict | Error)


def test_mutated_streams_never_raise_anything_else():
    outcomes = fuzz(10_000, seed=0)
    assert min(outcomes["accepted"], outcomes["refused"], outcomes["malformed"]) > 500


@pytest.mark.parametrize("size", [2**16, 2**20 - 49, 2**20 - 48, 2**20 - 47, 2**21 + 200])
def test_hand_made_chunks_are_what_protobuf_would_write(size):
    body = pack(blob(random.Random(size).randbytes(size)))
    _, *chunks = frames.split(pb.Start(), body)
    assert len(chunks) == math.ceil(body.size / frames.CHUNK_BYTES)
    assert b"".join(pb.Frame.FromString(raw).chunk for raw in chunks) == b"".join(body.pieces)
    for raw in chunks:
        assert pb.Frame.FromString(raw).SerializeToString() == raw
        assert frames.parse(raw).obj is raw


def test_tensors_are_not_copied_and_arrive_aligned_and_writable():
    data = np.arange(6, dtype=np.float64).reshape(2, 3)
    content = blob(b"odd")
    content["arrays"]["w.variance"] = flower.array("float64", data.shape, "raw", data.data)
    body = pack(content)
    assert np.shares_memory(np.asarray(body.pieces[-1]), data)
    back = np.frombuffer(receive(frames.split(pb.Start(), body))["arrays"]["w.variance"].data)
    assert back.tolist() == data.ravel().tolist()
    assert back.flags.aligned
    assert back.flags.writeable


def test_an_errors_text_is_bounded_and_harmless_to_print():
    manifest = pb.Manifest(failure=pb.Failure(code=2, reason="\x1b[2J" + "x" * 10**5 + "end"))
    raw = manifest.SerializeToString()
    reason = codec.unpack(memoryview(raw), len(raw)).reason
    assert len(reason) <= codec.MAX_TEXT_LENGTH
    assert reason.isprintable()
    assert reason.endswith("end")


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"kind": 1, "tensors": [{"size": 2**64 - 1}]}], "the manifest describes"),
        ([{"kind": 1, "tensors": [{}, {}]}], "appears twice"),
        ([{"kind": 1, "tensors": [{"shape": [1] * 65}]}], "overlong"),
        ([{"kind": 2}, {"kind": 3}], "appears twice"),
        ([{"kind": 9}], "no known kind"),
        ([{"kind": 2, "values": [{}]}], "neither a scalar nor a list"),
        ([{"kind": 3, "values": [{"strings": ["x"]}]}], "not all numbers"),
        ([{}] * 100_001, "more than 100,000 entries"),
    ],
)
def test_a_lying_manifest_is_refused(records, message):
    raw = pb.Manifest(records=records).SerializeToString()
    with pytest.raises(codec.WireError, match=message):
        codec.unpack(memoryview(raw), len(raw))


@pytest.mark.parametrize("value", [2**64, "\ud800", bytes(2**23)], ids=["int", "text", "size"])
def test_what_cannot_be_sent_fails_at_the_sender(value):
    with pytest.raises(codec.WireError):
        pack(RecordDict({"config": ConfigRecord({"key": value})}))


def test_the_generated_code_is_current():
    script = Path(__file__).parents[2] / "proto" / "generate.py"
    assert subprocess.run([sys.executable, script, "--check"]).returncode == 0
