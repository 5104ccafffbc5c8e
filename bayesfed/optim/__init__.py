"""IVON with a Gaussian factor. Nothing here knows of sites, rounds or methods."""

from bayesfed.optim.fused import FusedIVON
from bayesfed.optim.problem import LocalProblem

__all__ = ["FusedIVON", "LocalProblem"]
