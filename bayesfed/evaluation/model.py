"""A saved posterior, opened for prediction with no server."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bayesfed.errors import UserError
from bayesfed.evaluation import conformal
from bayesfed.evaluation.predictive import Normal, Sampler
from bayesfed.evaluation.saved import POSTERIOR, Card, read_posterior
from bayesfed.names import folder_name
from bayesfed.posterior.weights import Weights
from bayesfed.seeds import generator
from bayesfed.settings import parse
from bayesfed.settings.keys import OWN
from bayesfed.tasks.network import Network, choose_device
from bayesfed.tasks.rows import Inputs, parts, select

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Prediction:
    """One entry a row. `prediction["p_3"]` and the like give the columns of `bayesfed predict`.

    Classes fill `probabilities`, `entropy` and `sets`; `epistemic` is then in nats. A regression
    fills `std`, `low` and `high`, all in the target's own units, as `epistemic` then is.
    """

    prediction: NDArray[Any]
    epistemic: NDArray[np.float64]
    classes: list[str] = field(default_factory=list)
    probabilities: NDArray[np.float64] | None = None
    entropy: NDArray[np.float64] | None = None
    sets: NDArray[np.bool_] | None = None
    std: NDArray[np.float64] | None = None
    low: NDArray[np.float64] | None = None
    high: NDArray[np.float64] | None = None

    def __len__(self) -> int:
        return len(self.prediction)

    def __getitem__(self, column: str) -> NDArray[Any]:
        return self.columns()[column]

    def columns(self) -> dict[str, NDArray[Any]]:
        if self.probabilities is None or self.sets is None:
            return {n: getattr(self, n) for n in ("prediction", "std", "epistemic", "low", "high")}
        names = np.array(self.classes, dtype=object)
        return {
            "prediction": self.prediction,
            **{f"p_{name}": p for name, p in zip(names, self.probabilities.T, strict=True)},
            "entropy": np.asarray(self.entropy),
            "epistemic": self.epistemic,
            "set": np.array(["|".join(names[members]) for members in self.sets], dtype=object),
        }

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self.columns())


class Model:
    """A posterior with its preprocessing and calibration. Get one from `bayesfed.load`."""

    def __init__(self, network: Network, weights: Weights, card: Card) -> None:
        self._network, self._weights, self.card = network, weights, card
        self._settings = parse(card.settings)
        if self._settings.model_kind != OWN and network.device.type == "cpu":
            # Rounding differs with a batch's size, and float64 keeps it out of the printed digits.
            self._network = Network(network.module.double(), network.schema)

    @property
    def classes(self) -> list[str]:
        """The class names in the order of the probabilities; none for a regression."""
        return list(self.card.data.classes)

    def calibration_note(self, coverage: float | None = None) -> str | None:
        """Why sets or intervals at `coverage` carry no guarantee, if they do not."""
        coverage = self._coverage(coverage)
        if conformal.threshold(self.card.calibration, coverage) is not None:
            return None
        return (
            f"coverage {coverage:g} needs {conformal.rows_needed(coverage)} calibration rows, and"
            f" this model had {sum(self.card.calibration.values()):.0f}: its sets and intervals"
            " come from its own probabilities, with no guarantee"
        )

    def predict(self, x: Any, coverage: float | None = None) -> Prediction:
        """Predict from raw inputs: an array, a tensor, a dict of them, or a table's DataFrame."""
        return self.predict_encoded(self.encode(x), coverage)

    def encode(self, x: Any) -> Inputs:
        """Raw inputs as the module takes them."""
        schema = self.card.data
        if schema.table is not None:
            import pandas as pd

            return torch.from_numpy(schema.table.encode_frame(pd.DataFrame(x)))
        if isinstance(x, Mapping):
            return {name: _numbers(values) for name, values in x.items()}
        values, shape = _numbers(x), schema.input_shape
        bare = tuple(side for side in shape if side != 1)
        if values.shape[1:] not in (shape, bare, (torch.Size(shape).numel(),)) or not values.ndim:
            if values.shape not in (shape, bare):
                raise UserError(
                    f"the inputs are shaped {tuple(values.shape)}, and the model takes rows"
                    f" shaped {shape}"
                )
            values = values[None]
        values = values.reshape(len(values), *shape)
        wanted = schema.offset or self._settings.model_kind != OWN  # others may be token ids
        return schema.standardised(values.double() if wanted else values)

    def predict_encoded(self, inputs: Inputs, coverage: float | None = None) -> Prediction:
        """Predict from what `encode` gave, a bounded block at a time."""
        sampler = Sampler(self._network, self._weights, self._settings.samples, self._settings.seed)
        starts = range(0, len(parts(inputs)[0]), sampler.block_rows)
        if not starts:
            raise UserError("there are no rows to predict")
        blocks = [
            self._block(sampler, select(inputs, slice(at, at + sampler.block_rows)), coverage)
            for at in starts
        ]
        joined: dict[str, Any] = {
            f.name: np.concatenate([getattr(block, f.name) for block in blocks])
            for f in fields(Prediction)
            if isinstance(getattr(blocks[0], f.name), np.ndarray)
        }
        return Prediction(classes=self.classes, **joined)

    def _block(self, sampler: Sampler, inputs: Inputs, coverage: float | None) -> Prediction:
        schema, coverage = self.card.data, self._coverage(coverage)
        limit = conformal.threshold(self.card.calibration, coverage)
        result = sampler.draws(inputs).predictive(self.card.readout)
        if isinstance(result, Normal):
            scale = schema.target_scale
            mean = result.mean.numpy() * scale + schema.target_mean
            half = conformal.half_widths(result, limit, coverage).numpy() * scale
            epistemic, std = result.epistemic.numpy() * scale, result.std.numpy() * scale
            return Prediction(mean, epistemic, std=std, low=mean - half, high=mean + half)
        probabilities = result.log_probabilities.exp().numpy()
        return Prediction(
            _labels(schema.classes)[probabilities.argmax(1)],
            result.epistemic.numpy(),
            probabilities=probabilities,
            entropy=result.entropy.numpy(),
            sets=conformal.prediction_sets(result, limit, coverage).numpy(),
        )

    def _coverage(self, coverage: float | None) -> float:
        return (
            self._settings.coverage if coverage is None else parse({"coverage": coverage}).coverage
        )

    def module(self, sample: int | None = None) -> nn.Module:
        """A plain module at the posterior's mean, or at the draw numbered `sample`.

        It takes what `encode` gives, and its outputs come before `card.readout`.
        """
        gaussian = self._weights.gaussian
        source = generator(self._settings.seed, "module", sample or 0)
        values = gaussian.mean if sample is None else gaussian.sample(source)
        self._network.load(values, self._weights.buffers)
        module = copy.deepcopy(self._network.module).eval()
        own = self._settings.model_kind == OWN
        return module if own else module.float()

    def state_dict(self, sample: int | None = None) -> dict[str, Tensor]:
        """The state of `module(sample)`."""
        return dict(self.module(sample).state_dict())


def _numbers(x: Any) -> Tensor:
    try:
        values = x.detach().cpu() if isinstance(x, Tensor) else torch.tensor(_native(x))
    except (TypeError, ValueError) as error:
        raise UserError(f"the inputs are not an array of numbers: {error}") from None
    if values.is_complex() or not values.isfinite().all():
        raise UserError("the inputs hold a NaN, an infinity or a complex number")
    return values


def _native(x: Any) -> NDArray[Any]:
    array = np.asarray(x)
    return np.array(array, dtype=array.dtype.newbyteorder("="), order="C")


def _labels(classes: list[str]) -> NDArray[Any]:
    """Whole numbers if every class is one, so that predictions compare with the labels."""
    whole = all(
        c.removeprefix("-").isdecimal() and len(c) < 18 and str(int(c)) == c for c in classes
    )
    return np.array([int(c) for c in classes]) if whole else np.array(classes, dtype=object)


def site_folder(folder: Path, site: str) -> Path:
    """Where a site's model is: under a run's folder, or the site's own state folder."""
    inside = folder / "sites" / folder_name(site)
    if (inside / POSTERIOR).exists():
        return inside
    if (folder / POSTERIOR).exists() and read_posterior(folder / POSTERIOR)[2].site == site:
        return folder
    known = sorted(path.parent.name for path in folder.glob(f"sites/*/{POSTERIOR}"))
    hint = f"it has {', '.join(known[:12])}" if known else "give that site's --state folder"
    raise UserError(f"{folder} has no model for the site {site!r}; {hint}")


def load(
    path: str | os.PathLike[str],
    site: str | None = None,
    *,
    factory: str | None = None,
    device: str = "cpu",
) -> Model:
    """Open a run's folder, a site's state folder or an exported posterior.

    `factory` is the `model.kind` of a model of your own. No code is imported unless you name it.
    """
    given = Path(path)
    if not given.exists():
        raise UserError(f"{given} does not exist")
    file = given if site is None else site_folder(given, site)
    if file.is_dir():
        file = file / POSTERIOR
    if not file.exists():
        hint = "finish the run with --resume, or name a site if the method was `local`"
        raise UserError(f"{given} holds no {POSTERIOR}: {hint}")
    weights, _, card = read_posterior(file)
    return Model(network_for(card, factory, device), weights, card)


def network_for(card: Card, factory: str | None, device: str = "cpu") -> Network:
    """Build the model that a posterior belongs to, and check that it is that one."""
    keys = card.settings | {"model.loss": "", "device": device}
    if card.settings["model.kind"] == OWN:
        if factory is None:
            raise UserError(
                "this model came from a factory, which is never imported unasked: name it with"
                " --factory, or factory= in Python"
            )
        keys["model.kind"] = factory
    settings = parse(keys)
    network = Network.build(settings, card.data, choose_device(settings.device))
    if network.fingerprint() != card.fingerprint:
        raise UserError(
            "the factory's model differs from the trained one, in shape or frozen weights"
        )
    return network
