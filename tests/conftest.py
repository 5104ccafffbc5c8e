import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """CI installs what the `system` tests need, so there a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("BAYESFED_NO_SKIP") and item.get_closest_marker("system"):
        report.outcome, report.longrepr = "failed", f"it must not skip here: {report.longrepr}"
    return report
