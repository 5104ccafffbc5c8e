"""The server's half of each method, as Flower strategies."""

from bayesfed.strategies.admm import BayesADMM
from bayesfed.strategies.fedivon import FedIvon

__all__ = ["BayesADMM", "FedIvon"]
