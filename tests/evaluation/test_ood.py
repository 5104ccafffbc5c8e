import gzip
import json

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import bayesfed
from bayesfed import UserError
from bayesfed.data.sources import open_source
from bayesfed.likelihoods import likelihood_of
from bayesfed.settings import parse
from tests.evaluation.cases import DIGITS, clinics, page_text, patients
from tests.support import QUICK
from tests.survival.rig import Deployment, site_names

ONE_ROUND = QUICK | {"rounds": 1}
PIXELS = np.random.default_rng(0).integers(17, size=(50, 8, 8), dtype=np.uint8)


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def test_a_posterior_is_judged_by_mutual_information(digits_run, noise):
    model, ood = bayesfed.load(digits_run), digits_run.summary["ood"]
    schema = model.card.data
    test = open_source(parse(DIGITS)).common_test(schema, likelihood_of(parse(DIGITS), schema))
    familiar = test.fetch(torch.arange(len(test)))[:, 0] * schema.scale[0] + schema.offset[0]
    found = model.predict(np.concatenate([familiar, np.load(noise)]))
    strange = np.arange(len(found)) >= len(test)
    assert ood["auroc"] == pytest.approx(roc_auc_score(strange, found.epistemic), abs=0.003)
    assert ood["auroc_entropy"] == pytest.approx(roc_auc_score(strange, found.entropy), abs=0.003)
    assert (ood["score"], ood["rows"], ood["model"]) == ("mutual_information", 300, "global")


def test_a_point_estimate_is_judged_by_entropy(noise, tmp_path):
    ood = bayesfed.run(QUICK | {"method": "fedavg", "data.ood": noise}, tmp_path).summary["ood"]
    assert ood["score"] == "entropy" and ood["auroc"] == ood["auroc_entropy"] != 0.5
    assert ood["auroc_mutual_information"] == 0.5


def test_every_kind_of_file_gives_the_same_and_a_finished_run_can_take_one(tmp_path):
    folder = tmp_path / "folder"
    folder.mkdir()
    (folder / "a-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(PIXELS[:20])))
    (folder / "a-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(PIXELS[:20, 0, 0])))
    (folder / "README.txt").write_text("Not data.")
    np.save(folder / "b.npy", PIXELS[20:])
    (tmp_path / "images.idx3-ubyte").write_bytes(idx(PIXELS))
    np.savetxt(tmp_path / "pixels.csv", PIXELS.reshape(50, 64), "%d", ",")
    assert "ood" not in bayesfed.run(ONE_ROUND, tmp_path / "run").summary
    found = [
        bayesfed.run({"data.ood": tmp_path / name}, tmp_path / "run", resume=True).summary["ood"]
        for name in ("folder", "images.idx3-ubyte", "pixels.csv")
    ]
    assert found[0]["rows"] == 50 and found[0] == found[1] == found[2]


@pytest.mark.parametrize("method", ["bayes-admm", "local"])
def test_patients_far_from_those_seen_are_flagged(method, tmp_path):
    strange = patients(60).assign(age=lambda rows: rows.age + 120)
    strange.iloc[:, 2] += 0.014  # The two shifts cancel in the prediction, and not in its doubt.
    strange.drop(columns="outcome").to_csv(tmp_path / "old.csv", index=False)
    keys = clinics(tmp_path / "clinics.csv") | {"data.ood": tmp_path / "old.csv", "rounds": 2}
    ood = bayesfed.run(keys | {"method": method, "personalize": "none"}, tmp_path / "run").summary[
        "ood"
    ]
    assert ood["auroc"] > 0.8 and ood["model"] == ("personal" if method == "local" else "global")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.npy", None, "does not exist"),
        ("folder/notes.md", b"", "holds no .npy"),
        ("x.npy", np.zeros((5, 28, 28)), r"x.npy: the inputs are shaped \(5, 28, 28\)"),
        ("x.npy", np.zeros((0, 64)), "holds no rows"),
        ("x.npy", np.r_[np.zeros((9000, 64)), np.full((1, 64), np.inf)], "input 9,001 holds"),
        ("x.npy", np.array([None]), "not a whole .npy"),
        ("x-idx3-ubyte", idx(PIXELS)[:-1], "not a whole IDX"),
        ("x.csv", b"a,b\n1,2\n", "2 columns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_before_training(name, content, message, tmp_path):
    file, rounds = tmp_path / name, []
    file.parent.mkdir(exist_ok=True)
    if isinstance(content, bytes):
        file.write_bytes(content)
    elif content is not None:
        np.save(file, content)
    keys = ONE_ROUND | {"data.ood": tmp_path / name.partition("/")[0]}
    with pytest.raises(UserError, match=f"^data.ood: .*{message}"):
        bayesfed.run(keys, tmp_path / "run", on_round=lambda *told: rounds.append(told))
    assert not rounds


def test_a_file_that_goes_during_training_costs_only_its_figure(tmp_path):
    np.save(file := tmp_path / "x.npy", PIXELS)
    keys = ONE_ROUND | {"data.ood": file}
    run = bayesfed.run(keys, tmp_path / "run", on_round=lambda *told: file.unlink())
    assert "ood" not in run.summary and "does not exist" in page_text(run)


def test_a_real_site_checks_and_scores_its_own_file(noise, tmp_path):
    with Deployment(tmp_path) as deployment:
        first, *others = site_names(3)
        refused = deployment.site(first, own={"data.ood": str(tmp_path / "absent")})

        def try_again(_outcome):
            deployment.site(first, own={"data.ood": str(noise)})

        refused.add_done_callback(try_again)
        for name in others:
            deployment.site(name)
        run = deployment.serve(ONE_ROUND)
    assert refused.exception() is not None
    own = json.loads((deployment.state(first) / "summary.json").read_text())["ood"]
    assert own == run.summary["ood"] and own["rows"] == 300
    assert "unfamiliar" in page_text(deployment.state(first))
    assert "unfamiliar" not in page_text(deployment.state(others[0]))
