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

from bayesfed.aggregation.screening import rms_distance
from bayesfed.errors import RunError
from bayesfed.posterior.duals import Either, dual_step, natural_form
from bayesfed.posterior.gaussian import Gaussian, Natural, is_positive
from bayesfed.posterior.weights import Weights
from bayesfed.strategies.flower import FlowerStrategy
from bayesfed.wire.checks import read_document
from bayesfed.wire.jobs import Job, Outcome
from bayesfed.wire.records import MalformedError, lend

log = logging.getLogger("bayesfed")

_MAKE_UP = 0.6
"""The present sites' moves are divided by their share of R to this power. At 1 they would stand
for everyone, and λ̄ would lurch towards whoever was drawn."""
_ALL_DUALS, _FEW = "duals", 3
"""The shelf holds the sum of all duals for as long as under one site in so many replies."""
_HALVINGS = 4
_FLOOR = 0.1
"""The least global precision, as a share of the prior's, once smaller steps have failed."""


class BayesADMM(FlowerStrategy):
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

    def set_aside(self, site: str, local: Gaussian) -> None:
        """Move the site's dual now, while the others still train. `combine` makes it count.

        The move holds all that `tuned` needs of a reply, so that recipe keeps none.
        """
        reply = self._natural(local, reuse=True)
        if self.tuning.recipe == "paper":
            self.store.keep(f"reply/{site}", vars(reply))
        step = self.tuning.damping * self.penalty(site)
        self._propose(site, dual_step(self._dual(site), reply, self._consensus(), step))

    def _propose(self, site: str, dual: Natural) -> None:
        self._versions[site] = self.store.keep(f"next/{site}", vars(dual))

    def combine(self, sites: Sequence[str]) -> Gaussian:
        others, damping = self._absent_duals(sites), self.tuning.damping
        total = self._sum(sites, others, damping)
        for _ in range(_HALVINGS):
            if is_positive(total.precision):
                break
            self.round.figures["damping"] = damping = damping / 2
            for site in sites:
                moved, dual = self._get(f"next/{site}"), self._dual(site)
                self._propose(site, (moved if dual is None else moved + dual) / 2)
            total = self._sum(sites, others, damping)
        if damping != self.tuning.damping:
            log.warning(
                "round %d: the precision turned negative; taking a smaller step", self.round.number
            )
        self._advance(sites, others)
        result = self._proper(total)
        distances = [
            self.round.stats[site].distance ** 2 * w for site, w in self.shares(sites).items()
        ]
        self.round.figures["primal_residual"] = math.sqrt(sum(distances))
        self.round.figures["dual_residual"] = rms_distance(
            result.mean, self.round.start.gaussian.mean
        )
        return result

    def _absent_duals(self, sites: Sequence[str]) -> Natural | None:
        """Σu_k over the sites that did not reply, in float64.

        Where most are absent a running sum is kept, so that a round reads only its own sites.
        """
        duals = {site for site in self.ledger.sites if f"dual/{site}" in self.store}
        absent, present = duals.difference(sites), duals.intersection(sites)
        if not absent:
            return None
        running = _ALL_DUALS in self.store
        total = self._get(_ALL_DUALS) if running else 0 * self._prior()
        total = Natural(*(part.to(torch.float64, copy=True) for part in vars(total).values()))
        for site in sorted(present if running else absent):
            total.add_(self._get(f"dual/{site}"), -1 if running else 1)
        return total

    def _sum(self, sites: Sequence[str], absent_duals: Natural | None, damping: float) -> Natural:
        """λ̄ from the duals under `next/`. Sums are in place, to spare memory."""
        total = self._prior()
        if absent_duals is not None:
            total.add_(absent_duals)
        if self.tuning.recipe == "paper":
            for site in sites:
                total.add_(self._get(f"next/{site}"))
            self._add_posteriors(total, sites)
        else:
            self._add_duals_and_moves(total, sites, damping, everyone=absent_duals is None)
        total.eta.div_(1 + self.pull)
        total.precision.div_(1 + self.pull)
        return total

    def _add_posteriors(self, total: Natural, sites: Sequence[str]) -> None:
        """Σρ_k·λ_k, with each site's last λ_k, scaled up for those never heard from."""
        keys = {site: f"last/{site}" for site in self.ledger.sites if f"last/{site}" in self.store}
        keys |= {site: f"reply/{site}" for site in sites}
        share = self.pull / sum(map(self.penalty, sorted(keys)))
        for site in sorted(keys) if share else ():
            total.add_(self._get(keys[site]), share * self.penalty(site))

    def _add_duals_and_moves(
        self, total: Natural, sites: Sequence[str], damping: float, everyone: bool
    ) -> None:
        """Σu_k + R·λ̄ + gain·Σρ_k·(λ_k − λ̄), in which ρ_k·(λ_k − λ̄) is u_k's move / damping."""
        share = self.pull / sum(map(self.penalty, sites))
        gain = (share if everyone else share**_MAKE_UP) / damping
        total.add_(natural_form(self._consensus()), self.pull)
        for site in sites:
            total.add_(self._get(f"next/{site}"), 1 + gain)
            if (dual := self._dual(site)) is not None:
                total.add_(dual, -gain)

    def _advance(self, sites: Sequence[str], absent_duals: Natural | None) -> None:
        for site in sites:
            self.store.move(f"next/{site}", f"dual/{site}")
            if self.tuning.recipe == "paper":
                self.store.move(f"reply/{site}", f"last/{site}")
            self.ledger.sites[site].dual_version = self._versions[site]
            self._copies[site] = self.round.outcomes[site].dual_version
        self.store.drop(_ALL_DUALS)
        if absent_duals is not None and _FEW * len(sites) < len(self.ledger.sites):
            for site in sites:
                absent_duals.add_(self._get(f"dual/{site}"))
            self.store.keep(_ALL_DUALS, vars(absent_duals))

    def _get(self, key: str) -> Natural:
        return Natural(**self.store[key])

    def _dual(self, site: str) -> Natural | None:
        return self._get(f"dual/{site}") if f"dual/{site}" in self.store else None

    def _consensus(self) -> Either:
        """λ̄ as this round's sites have it. Before the first round it is the prior."""
        start = self.round.start.gaussian
        if not self.bayesian:
            return self._natural(start)
        return self._prior() if start.is_point else start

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
        result = natural.gaussian(reuse=True)
        if not (is_positive(result.variance) and result.mean.sum().isfinite()):
            raise RunError("the global posterior is no longer finite: lower `lr` or `damping`")
        return result if self.bayesian else Gaussian.point(result.mean)

    def _natural(self, gaussian: Gaussian, reuse: bool = False) -> Natural:
        if self.bayesian:
            return gaussian.natural(reuse)
        return Natural.isotropic(gaussian.mean, self.tuning.isotropic_precision)

    # A site keeps a copy of its dual, which travels only when that copy is not the server's.

    def begin(self) -> None:
        super().begin()
        self._copies: dict[str, str] = getattr(self, "_copies", {})
        self._sent_whole: set[str] = set()
        self._versions: dict[str, str] = {}

    def instruction(self, site: str) -> RecordDict:
        content, version = super().instruction(site), self.ledger.sites[site].dual_version
        if self._copies.pop(site, "") != version and version:
            content["dual"] = lend(self.store[f"dual/{site}"])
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
        if (gone := self._dual(site)) is not None:
            self._rewrite(lambda dual: dual, lambda local: local - gone)
            self.store.drop(f"dual/{site}")
            self.store.drop(f"last/{site}")

    def _rewrite(
        self, duals: Callable[[Natural], Natural], posteriors: Callable[[Natural], Natural]
    ) -> None:
        self.store.drop(_ALL_DUALS)
        for site, member in self.ledger.sites.items():
            if member.dual_version:
                dual = duals(self._get(f"dual/{site}"))
                member.dual_version = self.store.keep(f"dual/{site}", vars(dual))
            if f"last/{site}" in self.store:
                self.store[f"last/{site}"] = vars(posteriors(self._get(f"last/{site}")))
        changed = posteriors(self._natural(self.weights.gaussian))
        self.set_global(Weights(self._proper(changed), self.weights.buffers))
