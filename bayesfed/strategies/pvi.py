"""Partitioned variational inference (Ashman et al. 2022; arXiv 2202.12275), in parallel form.

It is BayesADMM with every ρ_k = 1 and λ̄ = λ0 + Σu_k: a site refits its own factor u_k against the
cavity λ̄ − u_k. All sites move at once, so it needs a damping of about 1/K.
"""

from __future__ import annotations

from bayesfed.strategies.admm import BayesADMM


class PVI(BayesADMM):
    name = "pvi"

    def penalty(self, site: str) -> float:
        return 1.0

    @property
    def pull(self) -> float:
        return 0.0
