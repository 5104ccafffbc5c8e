"""The defaults against tuned FedAvg, on the global test set.

    python -m benchmarks.accuracy [CASE ...] [--only ours|fedavg] [--heart FOLDER]

Ours is the last round with no tuning key given: once holding back the default share of rows, and
once training on all. FedAvg is tuned on validation rows; see baseline.py.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks import baseline, harness
from benchmarks.harness import Keys
from examples.diabetes.run import prepare as diabetes

IMAGES = ("skew10", "skew10-short", "two-class10", "two-class10-partial", "skew100", "cnn200")
SMALL = ("digits", "heart", "diabetes")
ALL_ROWS = {"data.validation-fraction": 0}


def keys_of(name: str, given: Any) -> Keys:
    match name:
        case "skew10-short":
            return harness.case("skew10", given.splits) | {"rounds": 15}
        case "two-class10-partial":
            partial = {"fraction-train": 0.3, "rounds": 100}
            return harness.case("two-class10", given.splits) | partial
        case "cnn200":
            sites = {"data.sites": 200, "data.rows": 10_000, "data.split": "dirichlet:0.5"}
            run = {"model.kind": "cnn", "fraction-train": 0.05, "rounds": 300}
            return {"data.source": "fashion-mnist", **sites, **run}
        case "digits":
            return {"data.sites": 4, "data.split": "dirichlet:0.5"}
        case "heart":
            return harness.heart(given.heart)
        case "diabetes":
            return diabetes(harness.RESULTS / "diabetes")
    return harness.case(name, given.splits)


def cells(results: Sequence[dict[str, float]]) -> list[str]:
    """A regression has its RMSE in the accuracy's place."""
    if "rmse" in results[0]:
        error = f"RMSE {harness.spread((r['rmse'] / 100 for r in results), percent=True)}"
        return [error, harness.spread(r["nll"] for r in results), ""]
    accuracy = harness.spread((r["accuracy"] for r in results), percent=True)
    return [accuracy, *(harness.spread(r[name] for r in results) for name in ("nll", "ece"))]


def rows(name: str, given: Any) -> Iterator[list[str]]:
    keys = keys_of(name, given) | ({"rounds": 4} if given.quick else {})
    count = 1 if given.quick else given.seeds or (10 if name in SMALL else 3)
    seeds = [{"seed": seed} for seed in range(count)]
    if given.only != "fedavg":
        methods = ("bayes-admm", "fedivon") if name == "cnn200" else ("bayes-admm",)
        for method in methods:
            for label, held in (("", {}), (", all rows", ALL_ROWS)):
                own = {"method": method, "personalize": "none", "eval-every": 0} | held
                runs = [harness.run(keys | own | seed) for seed in seeds]
                yield [name, f"`{method}`{label}", *cells([run.summary["global"] for run in runs])]
    if given.only != "ours":
        first_lr = 0.01 if name in ("heart", "diabetes") else 0.001
        choice, results = baseline.tuned(keys, seeds, first_lr)
        label = f"FedAvg, lr {choice['lr']:g}, decay {choice.get('weight-decay', 0):g}"
        yield [name, label, *cells([result["plain"] for result in results])]
        scaled = "noise fitted" if "rmse" in results[0]["plain"] else "temperature-scaled"
        yield [name, f"the same, {scaled}", *cells([result["scaled"] for result in results])]


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(IMAGES + SMALL))
    parser.add_argument("--only", choices=("ours", "fedavg"))
    parser.add_argument("--seeds", type=int)
    given = parser.parse_args()
    names = given.cases or [name for name in IMAGES + SMALL if name != "heart" or given.heart]
    header = ("Case", "Method", "Accuracy, %", "NLL", "ECE")
    harness.print_table(header, (row for name in names for row in rows(name, given)))


if __name__ == "__main__":
    main()
