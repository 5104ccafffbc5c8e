"""Bayesian federated learning on Flower.

run = bayesfed.run({"method": "bayes-admm", "data.source": "digits"}, out="runs/a")
bayesfed.load("runs/a").predict(x)
"""

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bayesfed.errors import BayesfedError, RunError, UserError

if TYPE_CHECKING:
    from bayesfed.api import Run, run
    from bayesfed.inference.model import Model, Prediction, load

__all__ = ["BayesfedError", "Model", "Prediction", "Run", "RunError", "UserError", "load", "run"]
__version__ = "0.1.0"

os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# Huge pages for torch's large tensors, which are otherwise slower to allocate than to fill.
if Path("/sys/kernel/mm/transparent_hugepage").exists():
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def __getattr__(name: str) -> Any:
    """Import torch only once something needs it, so that `bayesfed --help` is instant."""
    if name not in __all__:
        raise AttributeError(f"module 'bayesfed' has no attribute {name!r}")
    module = "api" if name in ("Run", "run") else "inference.model"
    return getattr(importlib.import_module(f"bayesfed.{module}"), name)
