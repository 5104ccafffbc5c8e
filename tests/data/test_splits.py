import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bayesfed.data.partitions import assign, matching_draw, partition
from bayesfed.data.rows import Rows
from bayesfed.data.sources import open_source
from bayesfed.errors import UserError
from bayesfed.settings import parse

LABELS = np.arange(2000) % 10


def shares(**keys):
    settings = parse({f"data.{key}".replace("_", "-"): value for key, value in keys.items()})
    return list(partition(settings, LABELS).values())


@given(
    st.sampled_from(["iid", "dirichlet:0.05", "dirichlet:5", "classes:3", "classes:10"]),
    st.integers(4, 60),
    st.sampled_from([0, 1]),
)
def test_every_row_goes_to_one_site_and_no_site_is_empty(split, sites, skew):
    found = shares(split=split, sites=sites, size_skew=skew)
    assert sorted(np.concatenate(found)) == list(range(2000))
    assert min(map(len, found)) >= 1


def test_each_split_has_its_shape():
    def commonest(found):
        return np.mean([np.bincount(LABELS[rows]).max() / len(rows) for rows in found])

    assert set(map(len, shares(sites=10))) == {200}
    assert (
        commonest(shares(sites=10))
        < 0.16
        < 0.4
        < commonest(shares(sites=10, split="dirichlet:0.1"))
    )
    assert {len(set(LABELS[rows])) for rows in shares(sites=10, split="classes:2")} == {2}


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"a": [1], "b": [1]}, "row 1 is in both"),
        ({"a": [2000]}, "rows are 0 to 1999"),
        ({"a": []}, "needs a list"),
        ([1, 2], "must map"),
    ],
)
def test_a_bad_split_file_is_named(split, message, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(split))
    with pytest.raises(UserError, match=message):
        shares(split=str(tmp_path / "s.json"))


@given(st.lists(st.integers(0, 30), min_size=1, max_size=200), st.booleans())
def test_no_group_of_rows_has_two_uses(groups, tested):
    groups = np.array(groups)
    uses = vars(assign(parse({}), "a", len(groups), groups, tested))
    assert sorted(np.concatenate(list(uses.values()))) == list(range(len(groups)))
    assert sum(len(set(groups[rows])) for rows in uses.values()) == len(set(groups))
    assert len(uses["train"])


def test_a_sites_test_rows_follow_its_labels():
    drawn = matching_draw(LABELS, np.array([3] * 30 + [7] * 10), 100, seed=0)
    assert np.bincount(LABELS[drawn]).tolist() == [0, 0, 0, 75, 0, 0, 0, 25]


def test_shifts_change_one_group_of_sites():
    def own(shift, site):
        samples = open_source(parse({"data.shift": shift})).samples(site)[0]
        return samples.fetch(torch.arange(len(samples))), samples.labels

    images, labels = own("none", "site-001")
    torch.testing.assert_close(own("rotate:2", "site-001")[0], images.flip(2, 3), atol=1e-3, rtol=0)
    renamed = own("concept:2", "site-001")[1]
    assert len(set(zip(labels, renamed, strict=True))) == len(set(renamed)) == 10
    assert (renamed != labels).mean() > 0.5
    assert np.array_equal(own("concept:2", "site-002")[1], own("none", "site-002")[1])


def test_each_epoch_sees_every_row_in_whole_batches():
    rows = Rows.of(torch.arange(10.0)[:, None], torch.arange(10))
    batches = list(rows.shuffled_batches(4, 2, torch.Generator(), lambda tensor: tensor))
    assert [len(targets) for _, targets in batches] == [4] * 6
    assert all(torch.equal(inputs[:, 0].long(), targets) for inputs, targets in batches)
    assert set(torch.cat([targets for _, targets in batches[3:]]).tolist()) == set(range(10))
