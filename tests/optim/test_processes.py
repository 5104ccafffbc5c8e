"""What only a fresh process can show: imports, the kernel cache, and averaging across processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import ivon
import torch

import bayesfed.optim
from bayesfed.optim.reference import read_posterior
from tests.optim.toys import network, train

WORKER = """
import os, sys, torch, torch.distributed as dist
from bayesfed.optim import FusedIVON
assert not {"numba", "ivon", "triton"} & set(sys.modules)

weights = torch.nn.Parameter(torch.ones(5, dtype=torch.float64))
def solve(sync):
    optimizer = FusedIVON([weights], lr=0.1, ess=10, beta2=0.9, sync=sync, seed=0)
    with optimizer.sampled_params(train=True):
        optimizer.zero_grad()
        (weights**4).sum().backward()
        drawn = weights.detach().clone()
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    return drawn, optimizer.posterior()

solve(sync=False)
assert "torch._dynamo" not in sys.modules
from bayesfed.optim.kernels_numba import _sample, _update
assert all(k.stats.cache_hits and not k.stats.cache_misses for k in (_sample, _update))
weights.data.fill_(1)
child = os.fork()
rank, folder = int(child == 0), sys.argv[1]
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
torch.save(solve(sync=True), f"{folder}/{rank}.pt")
dist.destroy_process_group()
if child:
    assert os.waitpid(child, 0)[1] == 0
"""


def run(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *arguments]
    subprocess.run(command, env={**os.environ, **environment}, check=True, timeout=120)


def test_light_imports_and_cached_kernels_then_fork_and_sync(tmp_path, monkeypatch):
    model = network("cpu")
    train(bayesfed.optim.FusedIVON(model.parameters(), lr=0.01, ess=300), model)  # Fills the cache.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    run(WORKER, tmp_path, GLOO_SOCKET_IFNAME=loopback, CUDA_VISIBLE_DEVICES="")
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    assert not torch.equal(results[0][0], results[1][0])

    # Two processes with one draw each take the step of one process with both.
    weights = torch.nn.Parameter(torch.ones(5, dtype=torch.float64))
    optimizer = ivon.IVON([weights], lr=0.1, ess=10, beta2=0.9)
    for drawn, _ in results:
        noise = (drawn - 1) * read_posterior(optimizer)[1].sqrt()
        monkeypatch.setattr(torch, "randn", lambda *_, noise=noise, **__: noise)
        with optimizer.sampled_params(train=True):
            weights.grad = 4 * weights.detach() ** 3
    optimizer.step()
    for _, posterior in results:
        torch.testing.assert_close(posterior, read_posterior(optimizer))


DRAW = """
import sys, torch, bayesfed.optim
assert bayesfed.optim.__file__.startswith(sys.argv[1])
weights = torch.nn.Parameter(torch.zeros(3))
with bayesfed.optim.FusedIVON([weights], lr=1, ess=1).sampled_params():
    assert weights.all()
"""


def test_runs_where_no_cache_can_be_written(tmp_path):
    # A file in a folder's place stops even root from writing there.
    package = tmp_path / "bayesfed" / "optim"
    source = Path(bayesfed.optim.__file__).parent
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package.parent / "__init__.py").touch()
    blocked = package / "__pycache__"
    blocked.touch()
    folders = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    run(DRAW, tmp_path, PYTHONPATH=str(tmp_path), PYTHONSAFEPATH="1", **folders)
