"""A regression with honest intervals: three clinics, each with one CSV file.

    python examples/diabetes/run.py --out runs/diabetes

The rows are scikit-learn's diabetes data (Efron, Hastie, Johnstone and Tibshirani, 2004), shared
out by age so that the clinics differ.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
from sklearn.datasets import load_diabetes

import bayesfed


def patients() -> pd.DataFrame:
    return load_diabetes(as_frame=True, scaled=False).frame


def prepare(folder: Path) -> dict[str, str]:
    """Write one file a clinic into `folder`, and return the keys for them."""
    folder.mkdir(parents=True, exist_ok=True)
    table = patients()
    clinics = pd.cut(table["age"], [0, 40, 55, 100], labels=["young", "middle", "old"])
    for clinic, rows in table.groupby(clinics, observed=True):
        rows.to_csv(folder / f"{clinic}.csv", index=False)
    return {
        "data.source": "table",
        "data.path": str(folder),
        "data.target": "target",
        "data.task": "regression",
    }


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--out", default="runs/diabetes")
    out = parser.parse_args().out
    with tempfile.TemporaryDirectory() as folder:
        run = bayesfed.run(prepare(Path(folder)), out=out)
    figures = run.summary["global"]
    print(f"RMSE {figures['rmse']:.1f}; 90% intervals cover {figures['coverage']:.0%} of test rows")
    print(bayesfed.load(run).predict(patients().head()).to_frame().round(1))


if __name__ == "__main__":
    main()
