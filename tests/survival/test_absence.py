"""Sites that are slow, away, new or answering the wrong question."""

import threading
import time
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from flwr.app import Error

import bayesfed
from bayesfed.client.site import Site
from bayesfed.engines.local import local_engine
from bayesfed.errors import RunError
from bayesfed.server import dispatcher
from bayesfed.server.checkpoint import Checkpoint
from bayesfed.server.loop import run_server
from bayesfed.wire import flower
from bayesfed.wire.plan import CLOSE
from bayesfed.wire.records import decode
from tests.support import (
    QUICK,
    assert_same_posterior,
    linear_posterior,
    pooled_regression,
    posterior,
    regression_sites,
)
from tests.survival.rig import (
    Deployment,
    Stop,
    deploy,
    losing,
    round_of,
    site_names,
    stopping_after,
)
from tests.wire.rig import PATIENCE

NAMES = site_names(3)
LAST = NAMES[-1]


def absences(run):
    return {line["round"]: line["absent"] for line in run.metrics if "absent" in line}


def attendance(run):
    return [(e["rounds_asked"], e["rounds_answered"]) for e in run.summary["sites"].values()]


@pytest.mark.parametrize("method", ["fedavg", "fedivon"])
def test_a_round_without_a_site_is_the_mean_of_the_others_by_their_rows(method, tmp_path):
    keys, sites = regression_sites(tmp_path / "data")
    own, sent = {"data.path": keys.pop("data.path")}, {}

    def overheard(site, message, honest):
        reply = honest(message)
        if round_of(message) == 2:
            sent[site] = decode(reply.content["arrays"])
        return reply

    faults = {site: partial(overheard, site) for site in sites} | {"s2": losing(lambda n: n == 2)}
    keys |= {"method": method, "data.sites": 3, "rounds": 2}
    run = deploy(tmp_path, keys, sites, faults, own)
    assert absences(run) == {2: {"s2": "lost"}}
    for name in ("1.weight", "1.bias"):
        shares = [
            rows / 230 / sent[site].get(f"{name}.variance", 1)
            for site, rows in (("s0", 30), ("s1", 200))
        ]
        truth = sum(w * sent[s][f"{name}.mean"] for w, s in zip(shares, ("s0", "s1"), strict=True))
        torch.testing.assert_close(posterior(run)[f"{name}.mean"], truth / sum(shares))


@pytest.mark.parametrize("method", ["bayes-admm", "local"])
def test_a_late_reply_changes_nothing_at_the_server_or_the_site(method, tmp_path, monkeypatch):
    """The truth is a run in which the site never hears of round 2. The clock jumps the wait."""
    keys, over = QUICK | {"method": method}, threading.Event()

    def deaf(message, honest):
        skipped = Error(flower.HANDLER_RAISED, "deaf")
        return (
            flower.reply(message.metadata, skipped) if round_of(message) == 2 else honest(message)
        )

    def late(message, honest):
        reply = honest(message)
        if round_of(message) == 2:
            monkeypatch.setattr(dispatcher, "time", Mock(monotonic=lambda: time.monotonic() + 4000))
            assert over.wait(PATIENCE)
        return reply

    deploy(tmp_path / "deaf", keys, NAMES, {LAST: deaf})
    with Deployment(tmp_path / "late") as deployment:
        for name in NAMES:
            deployment.site(name, late if name == LAST else None)
        run = deployment.serve(keys, watch=lambda line: line["round"] == 2 and over.set())
    assert absences(run) == {2: {LAST: "it did not answer within 3600 s"}}
    assert [line["sites"] for line in run.metrics] == [3, 2, 3]
    assert attendance(run) == [(3, 3), (3, 3), (3, 2)]
    for name in NAMES:
        assert_same_posterior(tmp_path / "deaf/sites" / name, deployment.state(name))


def test_a_reply_to_an_earlier_round_is_not_counted_again(tmp_path):
    kept = {}

    def repeating(message, honest):
        if round_of(message) == 2:
            return flower.reply(message.metadata, kept[1])
        reply = honest(message)
        kept[round_of(message)] = reply.content
        return reply

    run = deploy(tmp_path / "stale", QUICK, NAMES, {LAST: repeating})
    assert absences(run) == {2: {LAST: "its reply was dropped: it answers round 1, not 2"}}
    lost = deploy(tmp_path / "lost", QUICK, NAMES, {LAST: losing(lambda number: number == 2)})
    assert absences(lost) == {2: {LAST: "lost"}}
    assert_same_posterior(run, lost)


def test_a_transport_that_delivers_every_reply_again_changes_nothing(tmp_path):
    earlier = []

    def echoing(context):
        transport = local_engine(context)
        honest = transport.poll

        def poll(message_ids):
            fresh = list(honest(message_ids))
            earlier[:] = [*earlier[-3:], *fresh]
            return [*fresh, *earlier]

        transport.poll = poll
        return transport

    run_server(QUICK, tmp_path / "echo", echoing, resume=False, simulation=True)
    assert earlier
    assert_same_posterior(tmp_path / "echo", bayesfed.run(QUICK, tmp_path / "plain"))


def test_sites_that_queue_for_a_worker_are_not_late(tmp_path, monkeypatch):
    """Each site takes 0.4 of the timeout on a clock that only training advances."""
    clock, train = [0.0], Site._train

    def slow(*arguments):
        clock[0] += 40
        return train(*arguments)

    monkeypatch.setattr(Site, "_train", slow)
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    keys = QUICK | {"data.sites": 6, "data.split": "iid", "round-timeout": 100, "rounds": 1}
    assert bayesfed.run(keys, tmp_path).metrics[0]["sites"] == 6
    assert clock == [240]


def test_below_the_quorum_a_run_waits_and_stops_where_it_can_be_resumed(tmp_path, caplog):
    broken = {2}
    with Deployment(tmp_path) as deployment:
        for name in NAMES:
            deployment.site(name, losing(broken.__contains__) if name == LAST else None)
        with pytest.raises(Stop):
            deployment.serve(QUICK | {"min-sites": 3}, watch=stopping_after(1))
        with pytest.raises(RunError, match=f"round 2 needs 3 sites and has 2 .'{LAST}': lost"):
            deployment.serve({"quorum-wait": 0.2}, resume=True)
        assert "waiting up to 0.2 s" in caplog.text
        assert Checkpoint(deployment.out).latest().state.round == 1
        broken.clear()
        run = deployment.serve(QUICK | {"data.sites": "auto", "quorum-wait": 600}, resume=True)
    assert_same_posterior(run, bayesfed.run(QUICK, tmp_path / "calm"))


def test_an_opening_that_lacks_sites_names_them(tmp_path):
    with (
        Deployment(tmp_path) as deployment,
        pytest.raises(RunError, match=r"^only 0 of 2 sites.*missing are \['a', 'b'\]"),
    ):
        deployment.serve({"roster": "a,b", "quorum-wait": 0})


def test_a_site_that_joins_late_ends_in_the_pooled_posterior(tmp_path):
    keys, sites = regression_sites(tmp_path / "data")
    own = {"data.path": keys.pop("data.path")}
    with Deployment(tmp_path, own) as deployment:

        def arrive(line):
            if line["round"] == 2:
                deployment.site("s2")
                deployment.await_connection("s2")

        deployment.site("s0")
        deployment.site("s1")
        run = deployment.serve(keys | {"data.sites": 2, "rounds": 25}, watch=arrive)
    assert (rounds := attendance(run)[-1][0]) in range(1, 24)  # Its greeting takes a round or more.
    assert [line["sites"] for line in run.metrics] == [2] * (25 - rounds) + [3] * rounds
    assert attendance(run) == [(25, 25), (25, 25), (rounds, rounds)]
    for found, truth in zip(linear_posterior(run), pooled_regression(sites), strict=True):
        np.testing.assert_allclose(found, truth, rtol=0, atol=1e-5)
    assert (deployment.state("s2") / "posterior.safetensors").exists()


def test_a_site_that_misses_the_closing_gets_its_model_from_a_resume(tmp_path, caplog):
    away = {CLOSE}

    def fault(message, honest):
        if message.metadata.message_type in away:
            return flower.reply(message.metadata, Error(flower.HANDLER_RAISED, "away"))
        return honest(message)

    for resume in (False, True):
        with Deployment(tmp_path) as deployment:
            for name in NAMES:
                deployment.site(name, fault if name == LAST else None)
            run = deployment.serve(QUICK, resume=resume)
        assert (deployment.state(LAST) / "posterior.safetensors").exists() == resume
        reasons = [entry.get("absent") for entry in run.summary["sites"].values()]
        assert reasons == [None, None, None if resume else "away"]
        assert (f"to give ['{LAST}'] a model" in caplog.text) != resume
        away.clear()
        caplog.clear()
    assert_same_posterior(deployment.state(LAST), bayesfed.run(QUICK, tmp_path / "calm"))
