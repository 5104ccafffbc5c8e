import pytest

import bayesfed
from bayesfed.inference.model import site_folder
from bayesfed.report.comparison import write_comparison
from bayesfed.report.entries import grouped
from bayesfed.report.results import Results
from tests.evaluation.browser import CHROMIUM, Browser
from tests.evaluation.cases import COLUMN, SITES
from tests.support import regression_sites

pytestmark = [pytest.mark.system, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]

CHARTS = """[...document.querySelectorAll("svg.chart")].map(chart => {
    const frame = chart.getBoundingClientRect();
    const marks = [...chart.querySelectorAll("g:not(.guide) path")];
    const inside = box => box.left > frame.left - 4 && box.right < frame.right + 4
        && box.top > frame.top - 4 && box.bottom < frame.bottom + 4;
    return [chart.ariaLabel, frame.width > 250
        && marks.some(mark => mark.getBoundingClientRect().width > frame.width / 10)
        && marks.every(mark => getComputedStyle(mark).stroke != "none")
        && [...chart.querySelectorAll("path, text")].every(e => inside(e.getBoundingClientRect()))];
})"""
EVERY_RUN = {"Reliability", "Error against the share of cases deferred", "NLL by round"}


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


def drawn(browser, file, width=1040):
    """The titles of a page's charts, each of which must be visible and within its frame."""
    assert browser.open(file, width) == ([], [])
    charts = dict(browser.evaluate(CHARTS))
    assert all(charts.values()), charts
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
    return set(charts)


def test_a_faulty_page_would_be_caught(browser, tmp_path):
    (page := tmp_path / "page.html").write_text('<img src="x.png"><svg><path d="MNaN 1"/></svg>')
    requests, console = browser.open(page)
    assert requests == [(tmp_path / "x.png").as_uri()] and "NaN" in str(console)


@pytest.mark.parametrize("width", [1040, 390])
def test_every_chart_is_drawn_with_no_error_and_no_request(width, browser, digits_run):
    assert drawn(browser, digits_run.path / "report.html", width) == EVERY_RUN | {
        *("Familiar against unfamiliar inputs", "Accuracy along the path", "NLL along the path"),
        *("Accuracy by round", "Training loss", "ADMM residuals"),
        *("Sites that answered", "Time of a round"),
    }


def test_names_stay_text(browser, clinic_run):
    assert drawn(browser, clinic_run.path / "report.html") > EVERY_RUN
    text = browser.evaluate("document.body.innerText")
    assert all(name in text for name in (*SITES, COLUMN))
    assert browser.evaluate("document.querySelectorAll('script, img, b').length") == 0
    assert drawn(browser, site_folder(clinic_run.path, SITES[0]) / "report.html") > EVERY_RUN
    assert browser.evaluate("document.title") == f"Was it worth joining for {SITES[0]}?"


def test_many_sites_are_folded_on_the_screen_and_whole_in_print(browser, tmp_path):
    keys, _ = regression_sites(tmp_path / "data", sizes=[40] * 13)
    keys |= {"data.test-fraction": 0.25, "personalize": "projection", "rounds": 2}
    page = bayesfed.run(keys, tmp_path / "run").path / "report.html"
    assert "Gain in RMSE over going alone" in drawn(browser, page)
    hidden = "[...document.querySelectorAll('tr')].filter(row => !row.checkVisibility()).length"
    assert browser.evaluate(hidden) > 20
    browser.ask("Emulation.setEmulatedMedia", media="print")
    in_print = browser.evaluate(hidden)
    browser.ask("Emulation.setEmulatedMedia", media="")
    assert in_print == 0


def test_a_comparison_is_drawn(browser, regression_run, tmp_path):
    entries = grouped([Results.of(regression_run.path), Results.of(regression_run.path)])
    page = write_comparison(entries, tmp_path / "both.html")
    assert {"Reliability", "Validation RMSE by round"} < drawn(browser, page)
