"""Data for the tests of predictions and reports."""

import html
import re
from pathlib import Path

import numpy as np
import pandas as pd

from tests.support import QUICK

DIGITS = QUICK | {"data.rows": 900, "rounds": 10}
SITES = ["<script>console.error(1)</script>", 'St. "Mary" & <b>Co</b>', "=1+1", "Zürich {{ 7*7 }}"]
COLUMN = "<img src=x onerror=console.error(2)>"
CLASSES = ["=ill()", "well"]


def patients(rows, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "record": [f"@p{row}" for row in range(rows)],
            "age": rng.normal(55, 12, rows).round(1),
            COLUMN: rng.normal(0.004, 0.001, rows).round(6),
            "ward": rng.choice(["east", "north", "west"], rows, p=[0.25, 0.5, 0.25]),
            "smoker": rng.choice(["no", "yes"], rows),
        }
    )
    logit = 0.08 * (frame.age - 55) - 700 * (frame[COLUMN] - 0.004) + (frame.ward == "east")
    well = rng.random(rows) < 1 / (1 + np.exp(-logit))
    return frame.assign(outcome=np.take(CLASSES, well.astype(int)))


def clinics(file, rows=600):
    """Four sites of a logistic regression, in which every name is a trap for a page or a sheet."""
    patients(rows).assign(site=np.resize(SITES, rows)).to_csv(file, index=False)
    return {
        "data.source": "table",
        "data.path": str(file),
        "data.target": "outcome",
        "data.site-column": "site",
        "data.id-column": "record",
        "rounds": 6,
        "workers": 1,
    }


def page_text(folder):
    """What a reader of report.html sees."""
    page = (Path(folder) / "report.html").read_text(encoding="utf-8").partition("<body>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())
