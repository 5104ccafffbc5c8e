"""The methods: Flower strategies, each with its site's half beside it."""

from bayesfed.strategies.admm import BayesADMM
from bayesfed.strategies.fedavg import FedAvg
from bayesfed.strategies.fedivon import FedIvon
from bayesfed.strategies.method import Method
from bayesfed.strategies.site import SiteRound

__all__ = ["BayesADMM", "FedAvg", "FedIvon", "Method", "SiteRound"]
