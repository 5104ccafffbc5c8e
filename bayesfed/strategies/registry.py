"""Every value of `method`."""

from bayesfed.strategies.admm import BayesADMM
from bayesfed.strategies.fedavg import FedAvg, FedProx
from bayesfed.strategies.fedivon import FedIvon
from bayesfed.strategies.local import Local
from bayesfed.strategies.method import Method
from bayesfed.strategies.pfedbayes import PFedBayes
from bayesfed.strategies.pooled import Pooled
from bayesfed.strategies.pvi import PVI

METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (BayesADMM, FedIvon, PVI, PFedBayes, FedAvg, FedProx, Local, Pooled)
}
