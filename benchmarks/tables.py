"""Time and memory of reading a table, at one size and at ten times the rows.

    python benchmarks/tables.py [--formats csv parquet xlsx] [--repeats 5]

"train" reads, describes, agrees and encodes; "predict" reads and encodes. Each run has a fresh
process, and the sizes take turns, so that other load on the machine falls on both alike. Figures
are medians of CPU time and of the growth of peak resident size.
"""

import argparse
import resource
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from bayesfed.data import tables

ROWS = {"csv": 50_000, "parquet": 50_000, "xlsx": 3_000}
WARM_UP = 300
JOBS = ("train", "predict")
OPTIONS = tables.TableOptions(target="outcome", id_column="record")


def write(path: Path, rows: int) -> None:
    """Save 15 numeric columns with gaps, 3 categorical ones, an ID and a target."""
    rng = np.random.default_rng(0)
    numbers = rng.normal(50, 20, (rows, 15)).round(2)
    numbers[rng.random(numbers.shape) < 0.02] = np.nan
    frame = pd.DataFrame(numbers).add_prefix("x")
    for name in ("ward", "drug", "route"):
        frame[name] = rng.choice(list("abcde"), rows)
    frame["record"] = [f"r{row}" for row in range(rows)]
    frame["outcome"] = rng.choice(["no", "yes"], rows)
    save = {".csv": frame.to_csv, ".parquet": frame.to_parquet, ".xlsx": frame.to_excel}
    save[path.suffix](path, index=False)


def train(path: Path) -> tuple[tables.TableSchema, int]:
    table = tables.read_table(path, OPTIONS)
    rows = np.arange(len(table))
    schema = tables.agree({"site": tables.describe(table, OPTIONS, rows)}, OPTIONS)
    schema.encode_target(table)
    return schema, len(schema.encode(tables.conceal(table, OPTIONS, rows)))


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure(job: str, path: Path, rows: int, small: Path) -> tuple[float, float]:
    """The seconds and megabytes of one job, after a small file has loaded the libraries."""
    schema, _ = train(small)
    began, before = time.process_time(), peak_megabytes()
    if job == "train":
        _, read = train(path)
    else:
        read = sum(len(batch.features) for batch in tables.read_inputs(path, schema))
    assert read == rows
    return time.process_time() - began, peak_megabytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--formats", nargs="+", choices=list(ROWS), default=list(ROWS))
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    print("| Format | Rows | Train | Predict |\n|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, max_tasks_per_child=1) as pool,
    ):
        for kind in arguments.formats:
            sizes = (ROWS[kind], 10 * ROWS[kind])
            paths = {rows: Path(folder, f"{rows}.{kind}") for rows in (WARM_UP, *sizes)}
            for rows, path in paths.items():
                pool.submit(write, path, rows).result()
            runs = defaultdict(list)
            for _, job, rows in product(range(arguments.repeats), JOBS, sizes):
                run = pool.submit(measure, job, paths[rows], rows, paths[WARM_UP])
                runs[rows, job].append(run.result())
            for rows in sizes:
                medians = (np.median(runs[rows, job], axis=0) for job in JOBS)
                cells = (f"{seconds:.2f} s, {megabytes:.0f} MB" for seconds, megabytes in medians)
                print(f"| {kind} | {rows:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
