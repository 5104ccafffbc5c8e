"""Four real hospitals fit one logistic regression, each in a process of its own.

    python examples/heart/run.py FOLDER --out runs/heart

FOLDER holds the four processed.*.data files of the UCI Heart Disease data (Janosi, Steinbrunn,
Pfisterer and Detrano; CC BY 4.0), from https://archive.ics.uci.edu/dataset/45/heart+disease.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
KEYS = {
    "data.source": "table",
    "data.columns": "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num",
    "data.target": "num",
    "data.positive": "1,2,3,4",
    "data.categorical": "cp,restecg,slope,thal",
    "data.missing": "chol=0",
}


def prepare(source: Path, folder: Path) -> dict[str, str]:
    """Copy the files into `folder` under the hospitals' names, and return the keys for them."""
    folder.mkdir(parents=True, exist_ok=True)
    for hospital in HOSPITALS:
        file = source / f"processed.{hospital}.data"
        if not file.is_file():
            sys.exit(f"{source} lacks {file.name}\n\n{__doc__}")
        shutil.copyfile(file, folder / f"{hospital}.csv")
    return {**KEYS, "data.path": str(folder)}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", default="runs/heart")
    given, more = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as sites:
        keys = [f"{key}={value}" for key, value in prepare(given.folder, Path(sites)).items()]
        command = ["bayesfed", "run", *keys, *more, "--engine", "grpc", "--out", given.out]
        sys.exit(subprocess.call([sys.executable, "-m", *command]))


if __name__ == "__main__":
    main()
