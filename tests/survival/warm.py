"""Imported once by the process that `processes.Command` forks from, so that each starts at once."""

import tempfile

import bayesfed
import bayesfed.cli.display
import bayesfed.client.process
from tests.support import QUICK

with tempfile.TemporaryDirectory() as _folder:
    bayesfed.run(QUICK | {"rounds": 1, "device": "cpu", "threads": 1}, _folder)
