"""FedAvg as a careful user would run it: tuned, and stopped early, on validation rows."""

import json
import shutil
from collections.abc import Mapping
from typing import Any

import bayesfed
from bayesfed.server.checkpoint import Checkpoint
from benchmarks import harness
from benchmarks.harness import Keys

DECAYS = (0.1, 1.0)
RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3)


def stopped_early(keys: Keys) -> dict[str, Any]:
    """The round with the least validation NLL, and its test figures `plain` and `scaled`."""
    keys = keys | {"method": "fedavg", "personalize": "none", "eval-rows": 1, "logit-scale": 1}
    folder = harness.folder_for([keys, "stopped early"])
    result = folder / "result.json"
    if not result.exists():
        shutil.rmtree(folder, ignore_errors=True)
        best = {"nll": float("inf"), "round": 0}

        def keep_best(line: Mapping[str, Any], rounds: int) -> None:
            """Sites score the model that they receive, whose round the checkpoint still holds."""
            if line.get("validation", best)["nll"] < best["nll"]:
                best.update(nll=line["validation"]["nll"], round=line["round"] - 1)
                shutil.rmtree(folder / "best", ignore_errors=True)
                shutil.copytree(folder / "run" / "checkpoint", folder / "best" / "checkpoint")

        bayesfed.run(harness.WORKERS | keys, folder / "run", on_round=keep_best)
        _end_at(Checkpoint(folder / "best"), int(best["round"]))
        figures = {
            name: bayesfed.run({"logit-scale": scale}, folder / "best", resume=True).summary[
                "global"
            ]
            for name, scale in (("plain", 1), ("scaled", "auto"))
        }
        for bulky in ("run", "best"):
            shutil.rmtree(folder / bulky)
        result.write_text(json.dumps(best | figures))
    return dict(json.loads(result.read_text()))


def _end_at(checkpoint: Checkpoint, number: int) -> None:
    (checkpoint.folder / f"round-{number + 1:06d}.json").unlink()
    saved = checkpoint.latest()
    assert saved is not None and saved.ledger.round == number
    saved.ledger.segments = [number]
    checkpoint.commit(saved, checkpoint.shelf(0, saved))


def tuned(keys: Keys, lr: float) -> Keys:
    """Move the learning rate from `lr` for as long as that helps, and then try weight decay."""

    def nll(choice: Keys) -> float:
        return float(stopped_early(keys | choice)["nll"])

    best: Keys = {"lr": lr}
    while True:
        at = RATES.index(best["lr"])
        found = min([best, *({"lr": rate} for rate in RATES[max(at - 1, 0) : at + 2])], key=nll)
        if found == best:
            break
        best = found
    return min([best, *(best | {"weight-decay": decay} for decay in DECAYS)], key=nll)
