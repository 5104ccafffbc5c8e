"""BayesADMM (Möllenhoff, Swaroop, Doshi-Velez and Khan; arXiv 2506.13150).

In natural parameters, with the global λ̄ (`consensus`), a dual u_k and a penalty ρ_k a site:

    site:    λ_k = argmin N_k/(τ·ρ_k)·E_q[mean loss] + KL(q ‖ λ̄ − u_k/ρ_k)
    server:  u_k ← u_k + damping·ρ_k·(λ_k − λ̄)
             λ̄  ← (λ0 + Σu_k + Σρ_k·λ_k) / (1 + R),   R = Σρ_k

The paper has equal penalties and every site in every round. Here ρ_k follows a site's size by
default, and a site never heard from is left out. Under `recipe=paper` an absent site keeps its last
λ_k in the sum. Under `tuned` no stale λ_k holds λ̄ back: the sum is R·λ̄ plus the present sites'
moves, enlarged to make up for some of the absent ones.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence

import torch
from flwr.app import RecordDict

from bayesfed.errors import RunError
from bayesfed.posterior.gaussian import Gaussian, Natural, dual_step, is_positive
from bayesfed.posterior.weights import Weights
from bayesfed.storage import digest
from bayesfed.strategies.shelf import Item
from bayesfed.strategies.stock import Stock
from bayesfed.wire.checks import read_document
from bayesfed.wire.jobs import Job, Outcome
from bayesfed.wire.records import MalformedError, lend

log = logging.getLogger("bayesfed")

_MAKE_UP = 0.6
"""The present sites' moves are divided by their share of R to this power. At 1 they would stand
for everyone, and λ̄ would lurch towards whoever was drawn."""
_HALVINGS = 4
_FLOOR = 0.1
"""The least global precision, as a share of the prior's, once smaller steps have failed."""


class BayesADMM(Stock):
    """`BayesADMM(penalty=2, fraction_train=0.3)`; every key has a default."""

    name = "bayes-admm"

    def penalty(self, site: str) -> float:
        """ρ_k."""
        if self.settings.penalty_weights == "equal":
            return self.tuning.penalty / len(self.ledger.sites)
        return self.tuning.penalty * self.ledger.sites[site].rows / self._rows

    @property
    def pull(self) -> float:
        """The weight of the sites' own λ_k in the global posterior."""
        return self.tuning.penalty

    @property
    def bayesian(self) -> bool:
        return self.tuning.family != "isotropic"

    def job(self, site: str) -> Job:
        member, penalty = self.ledger.sites[site], self.penalty(site)
        return self.standard_job(
            site,
            kind="variational" if self.bayesian else "isotropic",
            proximal=0.0 if self.bayesian else self.tuning.isotropic_precision,
            ess=member.rows / (self.tuning.temperature * penalty),
            penalty=penalty,
            dual_version=member.dual_version,
            dual_step=self.tuning.damping * penalty,
        )

    def combine(self, sites: Sequence[str]) -> Gaussian:
        consensus = self._consensus()
        for halvings in range(_HALVINGS + 1):
            total = self._step(sites, consensus, self.tuning.damping / 2**halvings)
            if is_positive(total.precision):
                break
        if halvings:
            self.round.figures["damping"] = self.tuning.damping / 2**halvings
            log.warning(
                "round %d: the precision turned negative; taking a smaller step", self.round.number
            )
        for site in sites:
            self.shelf.move(f"next/{site}", f"dual/{site}")
            if self.tuning.recipe == "paper":
                self.shelf.move(f"reply/{site}", f"last/{site}")
            self.ledger.sites[site].dual_version = self._versions.pop(site)
            self._copies[site] = self.round.outcomes[site].dual_version
        del consensus
        result = self._proper(total)
        distances = [
            self.round.bearings[site].distance ** 2 * w for site, w in self.shares(sites).items()
        ]
        moved = float(torch.dist(result.mean, self.round.start.gaussian.mean))
        self.round.figures["primal_residual"] = math.sqrt(sum(distances))
        self.round.figures["dual_residual"] = moved / math.sqrt(len(result.mean))
        return result

    def _step(self, sites: Sequence[str], consensus: Natural, damping: float) -> Natural:
        """Shelve the new duals under `next/`, and return λ̄. Sums are in place, to spare memory."""
        replied, self._versions = set(sites), dict[str, str]()
        heard = [s for s in sorted(self.ledger.sites) if s in replied or f"dual/{s}" in self.shelf]
        counted = [site for site in heard if site in replied or f"last/{site}" in self.shelf]
        share = self.pull / sum(map(self.penalty, counted))
        total = self._prior()
        for site in (absent := sorted(set(heard) - set(counted))):
            total.add_(Natural(**self.shelf[f"dual/{site}"]))
        if absent and share:
            total.add_(consensus, self.pull * (1 - share ** (_MAKE_UP - 1)))
            share **= _MAKE_UP
        for site in counted:
            local = Natural(**self.shelf[f"{'reply' if site in replied else 'last'}/{site}"])
            dual = Natural(**self.shelf[f"dual/{site}"]) if f"dual/{site}" in self.shelf else None
            if site in replied:
                dual = dual_step(dual, local, consensus, damping * self.penalty(site))
                self.shelf[f"next/{site}"] = vars(dual)
                self._versions[site] = digest(vars(dual))
            assert dual is not None
            total.add_(dual)
            total.add_(local, share * self.penalty(site))
            del local, dual
        total.eta.div_(1 + self.pull)
        total.precision.div_(1 + self.pull)
        return total

    def _consensus(self) -> Natural:
        start = self.round.start.gaussian
        if self.bayesian and start.is_point:  # before the first round, λ̄ is the prior
            return self._prior()
        return Natural(**self.kept(start))

    def _prior(self) -> Natural:
        like, full = self.weights.gaussian.mean, self.tuning.family == "full"
        return Natural.prior(self.tuning.prior_precision, like, full)

    def _proper(self, natural: Natural) -> Gaussian:
        """λ̄ by its moments. Where it has no positive precision, the old mean stays."""
        if not is_positive(natural.precision):
            before, floor = self.weights.gaussian.mean, _FLOOR * self.tuning.prior_precision
            if natural.precision.ndim == 2:
                raise RunError("the global precision is not positive definite: lower `damping`")
            low = natural.precision < floor
            natural = Natural(
                natural.eta.where(~low, floor * before), natural.precision.clamp(min=floor)
            )
        result = natural.gaussian()
        if not (is_positive(result.variance) and result.mean.sum().isfinite()):
            raise RunError("the global posterior is no longer finite: lower `lr` or `damping`")
        return result if self.bayesian else Gaussian.point(result.mean)

    def kept(self, local: Gaussian) -> Item:
        if self.bayesian:
            return vars(local.natural())
        return vars(Natural.isotropic(local.mean, self.tuning.isotropic_precision))

    # A site keeps a copy of its dual, which travels only when that copy is not the server's.

    def begin(self) -> None:
        super().begin()
        self._copies: dict[str, str] = getattr(self, "_copies", {})
        self._sent_whole: set[str] = set()

    def instruction(self, site: str) -> RecordDict:
        content, version = super().instruction(site), self.ledger.sites[site].dual_version
        if self._copies.pop(site, "") != version and version:
            content["dual"] = lend(self.shelf[f"dual/{site}"])
            self._sent_whole.add(site)
        return content

    def accept(self, site: str, content: RecordDict) -> bool:
        if not read_document(content, "outcome", Outcome).needs_dual:
            return super().accept(site, content)
        if site in self._sent_whole or not self.ledger.sites[site].dual_version:
            raise MalformedError("it asks for a dual that it was given")
        return False

    def noise_changed(self, ratio: float) -> None:
        """All that a linear regression has learned from its rows scales with 1/noise."""
        if self.tuning.family == "full":
            prior = self._prior()
            self._rewrite(lambda dual: ratio * dual, lambda local: prior + ratio * (local - prior))

    def withdraw(self, site: str) -> None:
        """Take a site's dual out of λ̄, and out of every other λ_j, which holds it too."""
        del self.ledger.sites[site]
        if f"dual/{site}" in self.shelf:
            gone = Natural(**self.shelf[f"dual/{site}"])
            self._rewrite(lambda dual: dual, lambda local: local - gone)
            self.shelf.drop(f"dual/{site}")
            self.shelf.drop(f"last/{site}")

    def _rewrite(
        self, duals: Callable[[Natural], Natural], posteriors: Callable[[Natural], Natural]
    ) -> None:
        for site, member in self.ledger.sites.items():
            if member.dual_version:
                dual = vars(duals(Natural(**self.shelf[f"dual/{site}"])))
                self.shelf[f"dual/{site}"], member.dual_version = dual, digest(dual)
            if f"last/{site}" in self.shelf:
                self.shelf[f"last/{site}"] = vars(posteriors(Natural(**self.shelf[f"last/{site}"])))
        changed = posteriors(Natural(**self.kept(self.weights.gaussian)))
        self.set_global(Weights(self._proper(changed), self.weights.buffers))
