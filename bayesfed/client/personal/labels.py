"""`label-prior`: reweight the global prediction by the site's own label frequencies.

The site's frequencies have a Dirichlet prior about the federation's, whose concentration is
averaged out. A site like all others therefore hardly moves, and a class that a skewed site has
never seen becomes rare but not impossible.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from bayesfed.client.personal.footing import Candidate, Footing
from bayesfed.client.personal.head import head_positions
from bayesfed.posterior.gaussian import Gaussian

_CONCENTRATIONS = 2.0 ** torch.arange(-1, 11, dtype=torch.float64)[:, None]
_STRONG = math.log(20)


def _counts(footing: Footing) -> Tensor:
    return torch.bincount(footing.train.targets, minlength=footing.network.schema.outputs).double()


def _overall(footing: Footing) -> Tensor:
    counts = torch.tensor(footing.network.schema.class_counts, dtype=torch.float64) + 0.5
    return counts / counts.sum()


def _evidence(counts: Tensor, overall: Tensor) -> Tensor:
    """The log probability of the labels under each concentration."""
    prior, total = _CONCENTRATIONS * overall, _CONCENTRATIONS[:, 0]
    classes = ((prior + counts).lgamma() - prior.lgamma()).sum(1)
    return classes + total.lgamma() - (total + counts.sum()).lgamma()


def _offset(counts: Tensor, overall: Tensor) -> Tensor:
    frequencies = (counts + _CONCENTRATIONS * overall) / (counts.sum() + _CONCENTRATIONS)
    return (_evidence(counts, overall).softmax(0) @ frequencies / overall).log()


def is_skewed(footing: Footing) -> bool:
    """Whether the training labels favour frequencies of the site's own by 20 to 1."""
    if footing.regression:
        return False
    counts, overall = _counts(footing), _overall(footing)
    own = _evidence(counts, overall).logsumexp(0) - math.log(len(_CONCENTRATIONS))
    return float(own - counts @ overall.log()) > _STRONG


def label_prior(footing: Footing) -> Candidate:
    offset = _offset(_counts(footing), _overall(footing)).tolist()
    readout = footing.shared.readout.model_copy(update={"logit_offset": offset})
    return Candidate("label-prior", footing.shared.weights, readout)


def offsets_left_out(footing: Footing, rows: int) -> Tensor:
    """For each of the first training rows, the offset that the other rows' labels give."""
    counts, overall = _counts(footing), _overall(footing)
    present, which = footing.train.targets[:rows].unique(return_inverse=True)
    others = counts - torch.nn.functional.one_hot(present, len(counts))
    return torch.stack([_offset(row, overall) for row in others])[which]


def in_the_bias(footing: Footing, model: Candidate) -> Candidate:
    """The same model with its offset in the last layer's bias, where training sees it.

    A model with no such bias gives up the offset, and learns the frequencies for itself.
    """
    head, offset = footing.network.head, model.readout.logit_offset
    if head is None or head.bias is None or not offset:
        return footing.shared
    gaussian = model.weights.gaussian
    shift = gaussian.mean.new_tensor(offset) / model.readout.logit_scale
    bias = head_positions(footing.network)[-head.out_features :]
    mean = gaussian.mean.index_add(0, bias, shift.diff() if head.out_features == 1 else shift)
    weights = replace(model.weights, gaussian=Gaussian(mean, gaussian.variance))
    return Candidate(model.name, weights, footing.shared.readout)
