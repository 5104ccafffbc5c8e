"""The closing: deliver the final posterior, gather the sites' counts, and write the results."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from typing import Any, TypeVar

from flwr.app import RecordDict

from bayesfed.evaluation import conformal, metrics
from bayesfed.evaluation.scoring import best_readout, examine, fits_scale
from bayesfed.inference.saved import DETAILS, POSTERIOR, SUMMARY, write_posterior
from bayesfed.server import pooling, review
from bayesfed.server.dispatcher import Dispatcher
from bayesfed.server.federation import Federation, plan_of
from bayesfed.storage.files import write_json
from bayesfed.wire.checks import document, read_document
from bayesfed.wire.jobs import Document
from bayesfed.wire.plan import CLOSE, EVALUATE, SURVEY, Closing, Evaluation, Result, Survey
from bayesfed.wire.records import encode
from bayesfed.wire.summary import pooled_figures, site_entry
from bayesfed.wire.tallies import validate

log = logging.getLogger("bayesfed")

Answer = TypeVar("Answer", bound=Document)


def _unread(site: str, content: RecordDict) -> None:
    """For a reply that holds nothing but its document."""


class Closer:
    """Every step can be repeated, so a resumed run simply closes again."""

    def __init__(self, federation: Federation, dispatcher: Dispatcher) -> None:
        self._federation, self._dispatcher = federation, dispatcher
        method, settings = federation.method, federation.settings
        self._shared = method.shares_weights
        named = method.weights.named(
            federation.network.layout, not method.weights.gaussian.is_point
        )
        self._arrays = {"arrays": encode(named)} if self._shared else {}
        self._closing = Closing(
            readout=federation.readout,
            rows=federation.ledger.rows,
            private=method.keeps_private,
            fit_scale=self._shared and fits_scale(settings, federation.network),
            pool=pooling.wanted(settings, federation.network),
        )
        self._sites = sorted(federation.ledger.sites)
        self._absent: dict[str, str] = {}

    def close(self) -> None:
        self._save()  # uncalibrated, in case the sites never answer
        size, folder = pooling.head_size(self._federation.network), self._federation.folder.path
        with contextlib.closing(pooling.Heads(size, folder)) as heads:
            self._survey(heads)
            results = self._ask(CLOSE, "result", Result, more=heads.records)
        self._learn(calibration=metrics.add(result.calibration for result in results.values()))
        self._sites = list(results)
        self._learn(**review.training(self._federation))
        evaluations = self._ask(EVALUATE, "appraisal", Evaluation)
        self._save()
        self._summarise(results, evaluations)

    def _survey(self, heads: pooling.Heads) -> None:
        """Fit what the sites share before they personalise."""
        federation, closing = self._federation, self._closing
        if not closing.fit_scale and closing.pool == "nothing":
            return
        full = federation.settings.family == "full"
        spreads = pooling.Spreads(len(federation.network.parameters), full)
        read = {"spread": spreads.read, "head": heads.read}.get(closing.pool, _unread)
        surveys = self._ask(SURVEY, "survey", Survey, read=read)
        heads.shrink()
        self._learn(offset_variances=spreads.variances())
        if closing.fit_scale:
            curve = metrics.add(federation.believed({s: v.scale_curve for s, v in surveys.items()}))
            regression = federation.saved.data.task == "regression"
            self._learn(readout=best_readout(curve, closing.readout, regression))

    def _learn(self, **fields: object) -> None:
        self._closing = self._closing.model_copy(update=fields)

    def _ask(
        self,
        kind: str,
        name: str,
        answer: type[Answer],
        more: Callable[[str], dict[str, Any]] = lambda site: {},
        read: Callable[[str, RecordDict], None] = _unread,
    ) -> dict[str, Answer]:
        """Each site's document `name`. `more` adds records, and `read` takes them."""
        answers, members = {}, self._federation.ledger.sites

        def make(site: str) -> RecordDict:
            closing = self._closing.model_copy(update={"committed": members[site].committed})
            return RecordDict({"closing": document(closing), **self._arrays, **more(site)})

        def take(site: str, content: RecordDict) -> bool:
            found = read_document(content, name, answer)
            method = self._federation.method
            validate(found, members[site].rows, method.settings, method.task.regression)
            read(site, content)
            answers[site] = found
            return True

        largest_first = sorted(self._sites, key=lambda site: -members[site].rows)
        absent = self._dispatcher.exchange(kind, "the closing", largest_first, make, take)
        for site in absent.keys() - self._absent.keys():
            log.warning("the closing went on without site %r: %s", site, absent[site])
        self._absent |= absent
        return dict(sorted(answers.items()))

    def _save(self) -> None:
        federation = self._federation
        if self._shared:
            card = plan_of(federation.saved).card(self._closing)
            path = federation.folder.path / POSTERIOR
            write_posterior(path, federation.method.weights, federation.network.layout, card)

    def _global_counts(self, evaluations: dict[str, Evaluation]) -> metrics.Tally:
        """Under `local` there is no global model, and each site's own stands in for it."""
        federation, closing = self._federation, self._closing
        if (test := federation.common_test) is not None:
            sampler, coverage = (
                federation.sampler(federation.settings.samples),
                federation.settings.coverage,
            )
            return examine(sampler, closing.readout, test, closing.calibration, coverage)
        return metrics.add(
            a.shared if self._shared else a.common or a.personal for a in evaluations.values()
        )

    def _summarise(self, results: dict[str, Result], evaluations: dict[str, Evaluation]) -> None:
        federation, settings = self._federation, self._federation.settings
        shared, sites = self._global_counts(evaluations), {}
        for site, member in sorted(federation.ledger.sites.items()):
            entry: dict[str, Any] = {"rows": member.rows}
            if site in results:
                entry = site_entry(member.rows, results[site], evaluations.get(site, Evaluation()))
            entry |= {"rounds_asked": member.asked, "rounds_answered": member.answered}
            sites[site] = entry | ({} if site in evaluations else {"absent": self._absent[site]})
        summary: dict[str, Any] = {
            "method": settings.method,
            "family": settings.family,
            "rounds": federation.ledger.round,
            "global": metrics.figures(shared),
            "personal": pooled_figures(a.personal for a in evaluations.values()),
        }
        for name, role in (
            ("global_at_sites", "shared"),
            ("alone", "alone"),
            ("personal_on_common", "common"),
        ):
            if figures := pooled_figures(getattr(a, role) for a in evaluations.values()):
                summary[name] = figures
        summary |= {"logit_scale": self._closing.readout.logit_scale, "notes": self._notes()}
        details = {
            "card": plan_of(federation.saved).card().model_dump(mode="json"),
            "global": shared,
            "sites": {site: appraisal.model_dump() for site, appraisal in evaluations.items()},
        }
        review.add_findings(federation, self._closing, evaluations, summary, details)
        write_json(federation.folder.path / DETAILS, details)
        write_json(federation.folder.path / SUMMARY, summary | {"sites": sites})

    def _notes(self) -> list[str]:
        settings = self._federation.settings
        if settings.data_validation_fraction == 0:
            return [
                "data.validation-fraction=0 holds no rows back, which turns off the validation"
                " curve, the fitted logit scale, the choice among personalisers by held-back"
                " rows, and the guarantee on prediction sets and intervals"
            ]
        if (
            self._shared
            and conformal.threshold(self._closing.calibration, settings.coverage) is None
        ):
            return ["the sites hold too few calibration rows for a guarantee on the global model"]
        return []
