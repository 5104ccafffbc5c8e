import os
import signal
import sys

import pytest
from hypothesis import settings

from bayesfed.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture
def call(monkeypatch, capsys):
    """The command line in this process: its exit code, output and errors."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["bayesfed", *map(str, words)])
        before = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as end:
            main()
        signal.signal(signal.SIGTERM, before)
        return end.value.code, *capsys.readouterr()

    return run


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """CI installs what the `system` tests need, so there a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("BAYESFED_NO_SKIP") and item.get_closest_marker("system"):
        report.outcome, report.longrepr = "failed", f"it must not skip here: {report.longrepr}"
    return report
