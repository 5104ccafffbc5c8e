"""Fixtures that repeat a test on each set of kernels and each solver."""

import pytest

from bayesfed.optim import FusedIVON, block
from bayesfed.optim.kernels import TorchKernels
from bayesfed.optim.reference import ReferenceIVON
from tests.optim.toys import needs_gpu


@pytest.fixture(
    params=["cpu", "cpu-torch", *(pytest.param(k, marks=needs_gpu) for k in ("cuda", "cuda-torch"))]
)
def device(request, monkeypatch):
    name, _, plain = request.param.partition("-")
    if plain:
        monkeypatch.setattr(block, "choose_kernels", TorchKernels)
    return name


@pytest.fixture(params=["fused", "reference"])
def solver(request):
    if request.param == "fused":
        return lambda params: FusedIVON(params, lr=1, ess=1)
    return ReferenceIVON
