"""Every personaliser on every kind of model: it works, gives way with a note, or is refused."""

import math
from dataclasses import replace

import pytest
import torch

import bayesfed
from bayesfed.personalization.site import personalize
from bayesfed.posterior.gaussian import is_positive
from bayesfed.settings import parse
from bayesfed.settings.parts import PERSONALIZERS
from tests.personal.cases import HERE, SMALL, context, saved

WAVE, LINEAR = {"data.source": f"{HERE}:wave"}, {"model.kind": "linear"}
KINDS = {
    "network": {},
    "regression": WAVE,
    "softmax": LINEAR,
    "linear regression": WAVE | LINEAR,
    "isotropic": LINEAR | {"family": "isotropic"},
    "point BatchNorm": {"method": "fedavg", "model.kind": f"{HERE}:normed"},
    "frozen body": {"model.kind": f"{HERE}:frozen"},
    "no head": {"model.kind": f"{HERE}:headless", "method": "fedivon"},
    "tiny sites": {"data.source": f"{HERE}:uneven", "method": "pfedbayes"},
}


def gives_way(kind, name):
    return ("regression" in kind and name == "label-prior") or (
        kind == "no head" and name.startswith("vaneb")
    )


@pytest.mark.parametrize("kind", KINDS)
def test_each_personaliser(kind, tmp_path):
    keys = SMALL | KINDS[kind] | {"data.sites": 2, "personalize": "vaneb-ft"}
    summary = bayesfed.run(keys, tmp_path).summary
    assert math.isfinite(summary["personal"]["nll"] + summary["alone"]["nll"])
    given = context(tmp_path, min(summary["sites"]), keys)
    shared = given.shared.weights.gaussian
    for name in PERSONALIZERS.built_in:
        if given.point and name in ("prior", "hierarchical"):
            with pytest.raises(bayesfed.UserError, match="needs variances"):
                parse(keys | {"personalize": name})
            continue
        settings = given.settings.model_copy(update={"personalize": name})
        personal, after = personalize(replace(given, settings=settings, notes=[]))
        own = personal.model.weights.gaussian
        assert (after.alone is None) == (name == "none")
        assert (own.variance.shape, own.is_point) == (shared.variance.shape, shared.is_point)
        assert own.mean.isfinite().all()
        assert own.is_point or is_positive(own.variance)
        if name not in ("auto", "none"):
            same = torch.equal(own.mean, shared.mean) and not personal.model.readout.logit_offset
            assert same == gives_way(kind, name), name
            assert personal.model.name == ("none" if same else name)
            assert any("cannot work" in note for note in after.notes) == same


@pytest.mark.parametrize("name", ["auto", "hierarchical"])
def test_closing_again_gives_the_bits_of_a_fresh_run(name, tmp_path):
    keys = SMALL | {"model.kind": f"{HERE}:normed"}
    bayesfed.run(keys | {"personalize": name}, tmp_path / "fresh")
    bayesfed.run(keys | {"personalize": "finetune"}, tmp_path / "again")
    bayesfed.run({"personalize": name}, tmp_path / "again", resume=True)
    for file in ("posterior", "alone"):
        first, second = (saved(tmp_path / run, "site-001", file)[0] for run in ("fresh", "again"))
        torch.testing.assert_close(first.packed(), second.packed(), rtol=0, atol=0)


def test_one_row_cannot_train_batchnorm_but_still_gets_a_model(tmp_path):
    keys = SMALL | {"data.source": f"{HERE}:uneven", "model.kind": f"{HERE}:normed"}
    for name in ("auto", "hierarchical"):
        run = bayesfed.run(keys | {"personalize": name}, tmp_path, resume=True)
        entry = run.summary["sites"]["one"]
        assert entry["personalizer"] == "none"
        assert any("running statistics" in note for note in entry["notes"])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"method": "local", "personalize": "finetune"}, "needs a global model"),
        ({"method": "fedprox", "projection.metric": "rkl"}, "needs variances"),
        ({"projection.lambda": 1, "projection.radius": 1}, "lambda or projection.radius"),
        ({"prior.beta": 1e-30}, "at least 1e-6"),
    ],
)
def test_what_cannot_work_is_refused_before_training(keys, cause, tmp_path):
    with pytest.raises(bayesfed.UserError, match=cause):
        bayesfed.run(SMALL | keys, tmp_path / "run")
    assert not (tmp_path / "run").exists()
