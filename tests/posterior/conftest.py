import numpy as np
import pytest
import torch

from bayesfed.posterior.gaussian import Gaussian


class Family:
    """Three-dimensional Gaussians, diagonal or full, as free vectors for scipy's optimisers."""

    def __init__(self, full):
        self.full = full
        self.size = 9 if full else 6

    def unpack(self, vector):
        vector = torch.tensor(vector)
        if not self.full:
            return Gaussian(vector[:3], (2 * vector[3:]).exp())
        root = vector[3:6].exp().diag()
        root[[1, 2, 2], [0, 0, 1]] = vector[6:]
        return Gaussian(vector[:3], root @ root.T)

    def draw(self, seed):
        return self.unpack(np.random.default_rng(seed).normal(0, 0.6, self.size))


@pytest.fixture(params=["diagonal", "full"])
def family(request):
    return Family(request.param == "full")
