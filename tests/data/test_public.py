import functools
import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest
from sklearn.datasets import load_digits

import bayesfed
from bayesfed.data import public
from bayesfed.errors import UserError
from tests.support import QUICK

IDX = b"\0\0\x08\x02" + (2).to_bytes(4) + (3).to_bytes(4) + bytes(range(6))


def test_digits_are_scikit_learns():
    images, labels = public.digits()
    assert np.array_equal(images[:, 0], load_digits().images)
    assert np.array_equal(labels, load_digits().target)


@pytest.mark.skipif(not public.FASHION_DEBIAN.exists(), reason="needs dataset-fashion-mnist")
def test_debians_fashion_mnist_has_the_checksums_of_the_download():
    for name, checksum in public.FASHION_SHA256.items():
        packed = (public.FASHION_DEBIAN / f"{name}.gz").read_bytes()
        assert hashlib.sha256(gzip.decompress(packed)).hexdigest() == checksum
    (images, labels), _ = public.fashion_mnist("")
    assert images.shape == (60000, 1, 28, 28)
    assert np.bincount(labels).tolist() == [6000] * 10


@pytest.mark.parametrize(
    "content", [b"", IDX[:-1], IDX + b"x", gzip.compress(IDX, mtime=0)[:-5], b"a,b\n"]
)
def test_a_broken_idx_file_is_refused(content, tmp_path):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(UserError, match="file"):
        public.read_idx(tmp_path / "file")


def test_a_download_is_kept_only_if_its_checksum_matches(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    (tmp_path / "served.gz").write_bytes(gzip.compress(IDX))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url, file = f"http://127.0.0.1:{server.server_port}/served.gz", tmp_path / "cache" / "f.gz"
        with pytest.raises(UserError, match="checksum"):
            public.download(url, file, "0" * 64)
        assert not file.exists()
        public.download(url, file, hashlib.sha256(IDX).hexdigest())
        server.shutdown()
    assert public.read_idx(file).tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_data_set_in_the_hubs_format_trains(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    pytest.importorskip("flwr_datasets")
    import datasets
    from PIL import Image

    images, labels = public.digits()
    pictures = [Image.fromarray(np.uint8(15 * image[0])).convert("RGB") for image in images[:500]]
    features = datasets.Features(img=datasets.Image(), fine_label=datasets.ClassLabel(10))
    whole = datasets.Dataset.from_dict({"img": pictures, "fine_label": labels[:500]}, features)
    for split, rows in (("train", range(400)), ("test", range(400, 500))):
        whole.select(rows).to_parquet(tmp_path / "hub" / "data" / f"{split}-00000-of-00001.parquet")

    keys = QUICK | {"data.source": f"hf:{tmp_path / 'hub'}", "rounds": 8, "batch-size": 8}
    run = bayesfed.run(keys, tmp_path / "run")
    assert run.summary["global"]["rows"] == 100
    assert run.summary["global"]["accuracy"] > 0.6
    assert bayesfed.load(run).card.data.input_shape == (3, 8, 8)
    with pytest.raises(UserError, match="fine_label"):
        bayesfed.run(keys | {"data.target": "coarse"}, tmp_path / "other")
