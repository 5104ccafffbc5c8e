"""What we rely on inside Flower. If an upgrade breaks these, fix `bayesfed/wire/flower.py`."""

import copy

import pytest
from flwr.app import ConfigRecord, Error, Message, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.supercore.task_identity import TaskIdentity

from bayesfed.wire import flower
from tests.wire.rig import blob, data_of


@pytest.fixture(autouse=True)
def no_identity(monkeypatch):
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, None)


def test_a_message_can_be_made_and_answered_outside_an_app():
    message = flower.instruction(RecordDict(), 7, "query.open", "3")
    message_id = flower.stamp(message)
    stock = Message(RecordDict(), reply_to=message).metadata
    ours = flower.reply(message.metadata, Error(5, "gone")).metadata
    assert (stock.reply_to_message_id, stock.src_node_id) == (message_id, 7)
    for field in "run_id src_node_id dst_node_id reply_to_message_id group_id message_type".split():  # noqa: SIM905
        assert getattr(ours, field) == getattr(stock, field)


def test_a_standalone_run_lets_stock_code_make_messages():
    with pytest.raises(RuntimeError):
        Message(RecordDict(), 7, "train")
    run = flower.standalone_run()
    assert Message(RecordDict(), 7, "train").metadata.run_id == run.run_id


def test_inside_flowers_runtime_its_identity_and_serialiser_apply():
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 11, 22, 1
    assert flower.standalone_run().run_id == 22
    message = flower.instruction(blob(memoryview(b"abc")), 7, "train")
    assert (message.metadata.src_task_id, message.metadata.run_id) == (11, 22)
    assert data_of(message_from_proto(message_to_proto(message))) == b"abc"


def test_an_array_shares_its_buffer_and_can_still_be_copied():
    data = bytearray(b"abc")
    array = flower.array("uint8", [3], "raw", memoryview(data))
    copied = copy.deepcopy(array)
    data[0] = ord("x")
    assert (bytes(array.data), copied.data, copied.shape) == (b"xbc", b"abc", (3,))


def test_payload_bytes_agrees_with_flower_and_takes_empty_values():
    content = blob(bytes(1000))
    content["c"] = ConfigRecord({"a": 1, "b": [0.5, 1.5], "c": "text", "d": True})
    expected = sum(len(name) + record.count_bytes() for name, record in content.items())
    assert flower.payload_bytes(content) == expected
    content["c"].update({"e": "", "f": []})
    assert flower.payload_bytes(content) == expected + 2
