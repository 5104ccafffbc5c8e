"""The server's store and the files under it."""

import os

import pytest
import torch
from safetensors.torch import load_file

from bayesfed.errors import UserError
from bayesfed.storage.spool import Budget
from bayesfed.storage.store import TensorStore
from bayesfed.storage.tensors import digest, read_tensors, write_tensors

TYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"


def test_the_safetensors_library_reads_what_we_write(tmp_path):
    values = torch.arange(21).view(3, 7)
    tensors = {name: values.to(getattr(torch, name)).T for name in TYPES.split()}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3), "é/strided": values[:, 2]}
    tensors["flat"] = torch.arange(9.0, requires_grad=True)[::2]
    before = os.umask(0o027)
    try:
        write_tensors(tmp_path / "file", tensors, {"about": "ü"})
    finally:
        os.umask(before)
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors, rtol=0, atol=0)
    assert read_tensors(tmp_path / "file")[1]["about"] == "ü"
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o640


def test_a_type_that_the_format_lacks_is_named(tmp_path):
    with pytest.raises(UserError, match=r"'phase' cannot be saved.*complex128"):
        write_tensors(tmp_path / "file", {"phase": torch.zeros(1, dtype=torch.complex128)})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("budget", [0, 2**18, 2**30])
def test_a_settled_store_comes_back_whole(budget, tmp_path):
    sizes = [3] * 70 + [2**15] * 3 + [2**22 + 1]
    items = {f"dual/{k}": {"eta": torch.randn(size)} for k, size in enumerate(sizes)}
    store = TensorStore(tmp_path, Budget(budget), durable=True)
    for key, item in items.items():
        store.put("next", {"eta": -item["eta"]})
        assert store.put("next", item) == digest(item)
        store.move("next", key)
    stored = store.settle()
    assert {path.name for path in tmp_path.iterdir()} == {entry.file for entry in stored.values()}
    assert len(list(tmp_path.iterdir())) == (2 + 4 if budget else len(items))
    again = TensorStore(tmp_path, Budget(0), stored)
    again.drop("dual/1")  # It may share its file.
    del items["dual/1"]
    torch.testing.assert_close({key: again[key] for key in items}, items, rtol=0, atol=0)
