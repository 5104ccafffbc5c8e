"""Real processes of one release or another, which start without the seconds of importing torch."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support import free_address

ROOT = Path(__file__).parents[2]
_PATIENCE = 180


@dataclass
class Process:
    log: Path

    @property
    def output(self):
        return self.log.read_text(errors="replace") if self.log.exists() else ""

    @property
    def heard(self):
        """The messages that reached it as a site."""
        return list(map(json.loads, self.log.with_suffix(".heard").read_text().splitlines()))

    def wait(self):
        """Its exit code."""
        file, deadline = self.log.with_suffix(".code"), time.monotonic() + _PATIENCE
        while not file.exists():
            assert time.monotonic() < deadline, f"it has not ended:\n{self.output}"
            time.sleep(0.02)
        return int(file.read_text())

    def succeed(self):
        assert self.wait() == 0, self.output
        return self.output


class Release:
    """The bayesfed in `tree`. Its processes' logs go to `folder`."""

    def __init__(self, tree, folder):
        self.tree, self._folder, self._count = tree, folder, 0
        own = {"PYTHONPATH": str(tree), "CUDA_VISIBLE_DEVICES": "", "COLUMNS": "1000"}
        self._launcher = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("launcher.py")],
            stdin=subprocess.PIPE,
            cwd=folder,
            env=os.environ | own,
            text=True,
        )

    def start(self, *words, cwd=None, program="", path=()):
        """`bayesfed WORDS`, or else a Python `program`. `path` comes first on `sys.path`."""
        assert self._launcher.poll() is None
        self._count += 1
        log = self._folder / f"{self._count}.log"
        job = {"log": log, "cwd": cwd or self._folder, "program": program, "path": list(path)}
        job["words"] = list(map(str, words))
        print(json.dumps(job, default=str), file=self._launcher.stdin, flush=True)
        return Process(log)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._launcher.stdin.close()
        self._launcher.wait()


def words(keys):
    return [f"{key}={value}" for key, value in keys.items()]


def federate(folder, server, keys, sites, **options):
    """Start a server and its `sites`, each a release and its own keys, by name.

    The folder ends as that of `bayesfed run` does. Returns the server's process and the sites'.
    """
    address = free_address()
    keys = {"data.sites": len(sites), "quorum-wait": 60} | keys
    hub = server.start("server", *words(keys), "--listen", address, "--out", folder, **options)
    dial = "--server", address, "reconnect-timeout=1"
    return hub, {
        name: release.start(
            *("client", *words(own), *dial, "--name", name, "--state", folder / "sites" / name),
            **options,
        )
        for name, (release, own) in sites.items()
    }
