"""The sums of BayesADMM against their equations, whole and piece by piece."""

import pytest
import torch

from bayesfed.posterior.duals import cavity, dual_step
from bayesfed.posterior.gaussian import CHUNK, Gaussian, Natural


def stacked(natural):
    return torch.stack([natural.eta, natural.precision])


@pytest.mark.parametrize("size", [5, 2 * CHUNK + 5])
def test_either_form_gives_the_same_bits(size):
    source = torch.Generator().manual_seed(0)
    means, variances, old = 0.5 + torch.rand(3, 2, size, generator=source)
    local, consensus = map(Gaussian, means, variances)
    exact = [torch.stack([m / v, 1 / v]).double() for m, v in zip(means, variances, strict=True)]

    server = dual_step(Natural(*old), local.natural(), consensus.natural(), 0.3)
    site = dual_step(Natural(*old.clone()), local, consensus, 0.3, reuse=True)
    assert torch.equal(stacked(server), stacked(site))
    torch.testing.assert_close(stacked(site), (old + 0.3 * (exact[0] - exact[1])).float())
    factor = cavity(consensus, Natural(*old), 0.25)
    torch.testing.assert_close(stacked(factor), (exact[1] - 4 * old).float())
