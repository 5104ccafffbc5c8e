import pytest

from bayesfed import report


@pytest.fixture(autouse=True)
def reports(monkeypatch):
    """Drawing would take most of these tests' time. Call the fixture to have reports after all."""
    write = report.write_report
    monkeypatch.setattr(report, "write_report", lambda folder: None)
    return lambda: monkeypatch.setattr(report, "write_report", write)
