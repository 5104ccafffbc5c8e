"""What is believed of the weights before any row is seen."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from bayesfed.posterior.gaussian import Natural


@dataclass(frozen=True)
class Prior(ABC):
    """A Gaussian with a mean, and the same `precision` δ for every weight."""

    precision: float

    @abstractmethod
    def mean(self, like: Tensor) -> Tensor:
        """In the size and dtype of the flat vector `like`."""

    def natural(self, like: Tensor, full: bool = False) -> Natural:
        """λ0, in memory of its own. If `full`, its precision is a matrix."""
        diagonal = torch.full_like(like, self.precision)
        return Natural(self.mean(like) * self.precision, diagonal.diag() if full else diagonal)


class ZeroPrior(Prior):
    def mean(self, like: Tensor) -> Tensor:
        return like.new_zeros(1).expand_as(like)
