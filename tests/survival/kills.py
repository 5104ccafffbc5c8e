"""Runs whose processes are killed again and again, and must end as if they had not been."""

import json
import random
import signal
import time
from collections import Counter

import bayesfed
from bayesfed.inference.saved import read_metrics
from tests.support import QUICK, arguments, assert_same_posterior, free_address
from tests.survival.processes import Commands
from tests.survival.rig import site_names

KEYS = QUICK | {"rounds": 8, "min-sites": 3, "threads": 1, "device": "cpu"}
_UNREPEATABLE = ("seconds", "bytes_sent", "bytes_received")
_LONGEST_SECONDS = 600


def survive(folder, keys, kills, seed, engine="server"):
    """Kill up to `kills` times, check the result, and count the kills by victim and kind.

    `engine` is `server`, for a server and its clients, or else that of `bayesfed run`.
    """
    keys, rng, out = KEYS | keys, random.Random(seed), folder / "killed"
    calm = bayesfed.run(keys | {"workers": 1}, folder / "calm")
    with Commands(folder) as commands:
        if engine == "server":
            address = free_address()
            commands.start("server", *arguments(keys), "--out", out, "--listen", address)
            for name in site_names(3):
                state = out / "sites" / name
                commands.start("client", "--server", address, "--name", name, "--state", state)
        else:
            commands.start("run", *arguments(keys), "--out", out, "--engine", engine)
        moments = sorted(rng.randrange(keys["rounds"] + 1) for _ in range(kills))
        landed = _torment(commands, out, moments, rng)
        assert commands[0].code == 0, commands[0].output
        assert not any("Traceback" in command.output for command in commands)
    assert_same_run(calm.path, out)
    return landed


def _torment(commands, out, moments, rng):
    """After each of the rounds `moments`, kill at a random instant or at a file operation."""
    server, landed, deadline = commands[0], Counter(), time.monotonic() + _LONGEST_SECONDS

    def running(done):
        while server.code != 0 and not done():
            assert time.monotonic() < deadline, server.output
            assert server.code in (None, -signal.SIGKILL), server.output
            time.sleep(0.003)
        return server.code != 0

    for moment in moments:
        victim = server if rng.random() < 0.5 else rng.choice(commands)
        kind = rng.choice(["instant", "write"])
        if not running(lambda: len(read_metrics(out)) >= moment):  # noqa: B023
            break
        if kind == "instant":
            time.sleep(rng.uniform(0, 0.1))
            victim.kill()
        else:
            victim.die_at(rng.randint(1, 40 if victim is server else 8))
            running(lambda: victim.code is not None)  # noqa: B023
        if victim.code == -signal.SIGKILL:
            landed["server" if victim is server else "site", kind] += 1
            victim.start(*["--resume"] * (victim is server))
        elif victim.code == 1 and "a worker process died" in victim.output.splitlines()[-1]:
            landed["site", kind] += 1  # Workers are forked, and so share their server's fuse.
            victim.start("--resume")
    running(lambda: False)
    return landed


def assert_same_run(first, second):
    """Every saved model to the bit, every line of metrics and the summary."""
    models = sorted(p.parent.relative_to(first) for p in first.rglob("posterior.safetensors"))
    assert len(models) >= 3
    for model in models:
        assert_same_posterior(first / model, second / model)
    assert _lines(first) == _lines(second)
    summaries = [json.loads((folder / "summary.json").read_text()) for folder in (first, second)]
    assert summaries[0] == summaries[1]


def _lines(folder):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [{k: v for k, v in json.loads(t).items() if k not in _UNREPEATABLE} for t in lines]
