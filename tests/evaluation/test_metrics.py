"""The summed counts against scikit-learn and SciPy, and conformal coverage against its theorem."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats
from sklearn import metrics as reference
from torch import nn

from bayesfed.data.schema import Schema
from bayesfed.evaluation import conformal, metrics, ood
from bayesfed.evaluation.sampler import Sampler
from bayesfed.likelihoods import Readout, likelihood_of
from bayesfed.likelihoods.categorical import Categorical
from bayesfed.likelihoods.gaussian import Numeric
from bayesfed.likelihoods.predictive import UNCERTAINTY_BINS_PER_NAT, Draws
from bayesfed.models.network import Network
from bayesfed.posterior.gaussian import Gaussian
from bayesfed.posterior.weights import Weights
from bayesfed.report import trust
from bayesfed.report.results import Difference, student
from bayesfed.settings import parse
from bayesfed.tallies import add, bins_of


def classified(rows, classes, seed=0, sharpness=1.5):
    """Logits of 8 draws, and labels from their mean. `sharpness` makes the model too sure."""
    source = torch.Generator().manual_seed(seed)
    logits = 1.5 * torch.randn(rows, classes, generator=source)
    spread = torch.rand(rows, 1, generator=source) * torch.randn(8, rows, classes, generator=source)
    return sharpness * logits + spread, torch.multinomial(logits.softmax(1), 1, generator=source)[
        :, 0
    ]


def schema_of(classes):
    return Schema(task="classification", input_shape=(2,), classes=list("abcde"[:classes]))


def mixed(outputs):
    likelihood = likelihood_of(parse({}), schema_of(outputs.shape[-1]))
    return likelihood.predictive(Draws(outputs, torch.full((8,), 1 / 8).double()), Readout())


def regressed(rows, seed=0):
    """The truth has heavier tails than the model believes."""
    rng = np.random.default_rng(seed)
    mean, std = rng.normal(size=rows), rng.uniform(0.5, 2, rows)
    targets = mean + std * rng.standard_t(3, rows)
    return Numeric(*map(torch.from_numpy, (mean, std, std / 3))), torch.from_numpy(targets)


@pytest.mark.parametrize("classes", [2, 5])
def test_figures_summed_over_unequal_sites_are_those_of_all_rows(classes):
    outputs, targets = classified(3000, classes)
    sites = zip(outputs.split([7, 2000, 993], 1), targets.split([7, 2000, 993]), strict=True)
    found = metrics.figures(add(mixed(o).count_in_detail(t, None, 0.9) for o, t in sites))
    p, y = outputs.double().softmax(-1).mean(0).numpy(), targets.numpy()
    confidence, right = p.max(1), p.argmax(1) == y
    bins = np.digitize(confidence, np.linspace(0, 1, 16), right=True)
    assert found["accuracy"] == pytest.approx(reference.accuracy_score(y, p.argmax(1)))
    assert found["nll"] == pytest.approx(reference.log_loss(y, p))
    assert found["brier"] == pytest.approx(
        sum(reference.brier_score_loss(y == c, p[:, c]) for c in range(classes))
    )
    gaps = [abs((confidence - right)[bins == b].sum()) for b in set(bins)]
    assert found["ece"] == pytest.approx(sum(gaps) / len(y))
    if classes == 2:
        assert found["auroc"] == pytest.approx(reference.roc_auc_score(y, p[:, 1]), abs=1e-4)
        assert found["sensitivity"] == pytest.approx(reference.recall_score(y, p.argmax(1)))
        assert found["specificity"] == pytest.approx(reference.recall_score(1 - y, p.argmin(1)))


def test_a_regressions_figures_are_in_the_targets_units():
    predictive, targets = regressed(500)
    tally = replace(predictive, scale=30.0).count_in_detail(targets, None, 0.8)
    found = metrics.figures(tally)
    y, mean, std = (30 * t.numpy() for t in (targets, predictive.mean, predictive.std))
    low, high = stats.norm.interval(0.8, mean, std)
    assert found["rmse"] == pytest.approx(reference.root_mean_squared_error(y, mean))
    assert found["nll"] == pytest.approx(-stats.norm.logpdf(y, mean, std).mean())
    assert found["coverage"] == pytest.approx(np.mean((low <= y) & (y <= high)))
    assert found["width"] == pytest.approx(np.mean(high - low))
    assert dict(trust.levels(tally)[0])[0.8] == pytest.approx(found["coverage"])


@pytest.mark.parametrize("scale", [1, 0.05])  # The entropies of the second crowd at log 4.
def test_both_scores_and_their_aurocs(scale):
    familiar = scale * classified(2000, 4)[0]
    strange = scale * classified(1500, 4, seed=1, sharpness=0.7)[0]
    p = torch.cat([familiar, strange], 1).double().softmax(-1).numpy()
    entropy = stats.entropy(p.mean(0), axis=-1)
    information = entropy - stats.entropy(p, axis=-1).mean(0)
    np.testing.assert_allclose(mixed(familiar).entropy, entropy[:2000], atol=1e-12)
    np.testing.assert_allclose(mixed(familiar).epistemic, information[:2000], atol=1e-12)
    counts = [mixed(outputs).count_uncertainty() for outputs in (strange, familiar)]
    bins = bins_of(counts[1], "entropy")
    middles = math.log(4) * special.expit((np.array([*bins]) + 0.5) / UNCERTAINTY_BINS_PER_NAT)
    assert np.average(middles, weights=[*bins.values()]) == pytest.approx(
        entropy[:2000].mean(), 1e-3
    )
    drawn = np.floor(np.log(middles) * UNCERTAINTY_BINS_PER_NAT)
    assert trust._by_logarithm(bins, 4) == Counter(np.repeat(drawn, [*map(int, bins.values())]))
    found = ood.figures(counts[0] | {"rows": 1500}, counts[1])
    for name, score in (("entropy", entropy), ("mutual_information", information)):
        exact = reference.roc_auc_score(np.arange(3500) >= 2000, score)
        assert found[f"auroc_{name}"] == pytest.approx(exact, abs=2e-3)


def test_the_deferral_curve_is_that_of_sorting_the_rows():
    outputs, targets = classified(2000, 3)
    predictive = mixed(outputs)
    curve = trust.deferral(predictive.count_in_detail(targets, None, 0.9))
    confidence, predicted = predictive.log_probabilities.max(1)
    wrong = (predicted != targets)[confidence.argsort(descending=True)].numpy()
    assert curve[0][0] == 0 and curve[-1][0] > 0.85
    for deferred, error in curve:
        assert error == pytest.approx(wrong[: round(2000 * (1 - deferred))].mean())


def test_a_logistic_predictive_is_the_integral():
    module, schema = nn.Sequential(nn.Flatten(), nn.Linear(2, 1)).double(), schema_of(2)
    network = Network(module, schema, likelihood_of(parse({}), schema))
    mean, root = np.array([1.0, -2, 0.5]), np.array([[1.0, 0, 0], [0.5, 0.6, 0], [0, 0.3, 0.4]])
    weights = Weights(Gaussian(torch.tensor(mean), torch.tensor(root @ root.T)))
    x = np.array([0.7, 1.1, 1.0])
    found = Sampler(network, weights, 4, 0).predictive(torch.tensor(x[None, :2]), Readout())
    density = stats.norm(x @ mean, np.linalg.norm(x @ root)).pdf
    exact = integrate.quad(lambda z: special.expit(z) * density(z), -20, 20)[0]
    assert found.log_probabilities[0, 1].exp() == pytest.approx(exact, 1e-6)


@pytest.mark.parametrize("rows", [9, 14, 60])
@pytest.mark.parametrize("task", ["classes", "numbers"])
def test_coverage_is_the_rank_over_rows_plus_one_even_for_a_wrong_model(task, rows):
    trials, tested = 400, 3000
    if task == "classes":
        outputs, targets = classified(tested + trials * rows, 4, sharpness=3)
        whole = mixed(outputs)
    else:
        whole, targets = regressed(tested + trials * rows)

    def part(at):
        cut = {name: v[at] for name, v in vars(whole).items() if isinstance(v, torch.Tensor)}
        return replace(whole, **cut), targets[at]

    (predictive, truth), covered = part(slice(tested)), []
    for start in range(tested, len(targets), rows):
        sites = slice(start, start + 4), slice(start + 4, start + rows)
        scores = (own.scores(labels) for own, labels in map(part, sites))
        limit = conformal.threshold(add(map(conformal.histogram, scores)), 0.9)
        if isinstance(predictive, Categorical):
            inside = predictive.sets(limit, 0.9).gather(1, truth[:, None])
        else:
            inside = (truth - predictive.mean).abs() <= predictive.half_widths(limit, 0.9)
        covered.append(inside.double().mean())
    assert np.mean(covered) == pytest.approx(math.ceil(0.9 * (rows + 1)) / (rows + 1), abs=0.015)


@pytest.mark.parametrize(("coverage", "rows"), [(0.5, 1), (0.8, 4), (0.9, 9), (0.95, 19)])
def test_too_few_rows_give_no_threshold(coverage, rows):
    assert conformal.rows_needed(coverage) == rows
    assert conformal.threshold({"0": rows}, coverage) == 1
    assert conformal.threshold({"0": rows - 1}, coverage) is None


def test_a_difference_has_the_paired_t_interval():
    for freedom in (1, 2, 3, 5, 30, 1000):
        assert student(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=0.01)
    gaps = np.random.default_rng(0).normal(-0.3, 0.5, 25)
    sums = {"rows": 25, "nll": gaps.sum(), "nll-2": gaps @ gaps}
    counts = {"differences": {f"personal-alone.{key}": value for key, value in sums.items()}}
    found = Difference.of(counts, "alone", "nll")
    interval = found.mean - found.margin, found.mean + found.margin
    assert interval == pytest.approx(stats.ttest_1samp(gaps, 0).confidence_interval(), rel=1e-4)
    assert found.tone == "good"
