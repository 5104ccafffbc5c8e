"""How the replies of a round become a total.

A reply is a `mean`, a `variance` unless it is a point, buffers, and what else the method `sends`.
Totals are taken in name order, so the order of arrival changes no bit.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar

import torch
from torch import Tensor

from bayesfed.posterior.barycentre import Kind, barycentre
from bayesfed.posterior.gaussian import Gaussian
from bayesfed.posterior.weights import Weights, buffers_in
from bayesfed.storage.spool import Spool
from bayesfed.storage.tensors import Tensors, spooled

Shares = Mapping[str, float]
"""The weight of each site that counts."""


class Aggregator(ABC):
    reveals_replies: ClassVar[bool]
    """Whether `reply` works. A method that needs it says so in `needs_each_reply`."""

    @abstractmethod
    def add(self, site: str, reply: Tensors) -> None:
        """Take a reply as it arrives. Nothing else writes to its tensors."""

    @abstractmethod
    def clear(self) -> None:
        """Forget the round's replies."""

    @abstractmethod
    def reply(self, site: str) -> Tensors: ...

    @abstractmethod
    def sum(
        self, term: str | Callable[[Tensors], Tensor], shares: Shares, into: Tensor | None = None
    ) -> Tensor:
        """Σ share·term, added to `into`. A `term` is a tensor's name or a function of a reply."""

    @abstractmethod
    def barycentre(self, kind: Kind, shares: Shares) -> Gaussian: ...

    @abstractmethod
    def buffers(self, shares: Shares, like: Tensors) -> dict[str, Tensor]:
        """Statistics are averaged, and counters take their largest value."""


class PlainAggregator(Aggregator):
    """It holds each reply, in memory or in the spool."""

    reveals_replies = True

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._replies: dict[str, Callable[[], Tensors]] = {}

    def add(self, site: str, reply: Tensors) -> None:
        self._replies[site] = spooled(reply, self._spool)

    def clear(self) -> None:
        self._replies.clear()

    def reply(self, site: str) -> Tensors:
        return self._replies[site]()

    def sum(
        self, term: str | Callable[[Tensors], Tensor], shares: Shares, into: Tensor | None = None
    ) -> Tensor:
        for site, share in sorted(shares.items()):
            values = self.reply(site)[term] if isinstance(term, str) else term(self.reply(site))
            into = (torch.zeros_like(values) if into is None else into).add_(values, alpha=share)
        assert into is not None
        return into

    def barycentre(self, kind: Kind, shares: Shares) -> Gaussian:
        replies = ((share, self.reply(site)) for site, share in sorted(shares.items()))
        return barycentre(kind, ((w, Weights.from_packed(own).gaussian) for w, own in replies))

    def buffers(self, shares: Shares, like: Tensors) -> dict[str, Tensor]:
        total: dict[str, Tensor] = {}
        for site, share in sorted(shares.items()) if like else ():
            for name, values in buffers_in(self.reply(site)).items():
                if values.is_floating_point():
                    total[name] = total.get(name, 0.0) + share * values.double()
                else:
                    total[name] = torch.maximum(total.get(name, values), values)
        return {name: total[name].to(values.dtype) for name, values in like.items()}
