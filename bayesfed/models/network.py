"""A user's or a built-in module, seen as a flat vector of trainable weights and some buffers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bayesfed.data.rows import Inputs, Rows, each, parts
from bayesfed.data.schema import Schema
from bayesfed.errors import BayesfedError, UserError
from bayesfed.models import builtin
from bayesfed.posterior.gaussian import Gaussian
from bayesfed.posterior.weights import Layout, Weights
from bayesfed.seeds import derive, seeded
from bayesfed.settings import Settings
from bayesfed.settings.code import resolve
from bayesfed.settings.keys import BUILT_IN_MODELS
from bayesfed.storage.files import digest

CPU = torch.device("cpu")


def model_kind(settings: Settings, schema: Schema) -> str:
    if settings.model_kind != "auto":
        return settings.model_kind
    return "linear" if schema.table else "mlp"


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return CPU
    device = torch.device("cuda" if name == "auto" else name)
    if (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"device={name}, but torch sees {torch.cuda.device_count()} CUDA devices")
    return device


class Network:
    """Frozen parts of the module stay in evaluation mode, and their tensors never travel."""

    def __init__(
        self,
        module: nn.Module,
        schema: Schema,
        own_loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        device: torch.device = CPU,
    ) -> None:
        self.schema, self.device, self._own_loss = schema, device, own_loss
        named = {name: p for name, p in module.named_parameters() if p.requires_grad}
        if not named:
            raise UserError("the model has no trainable parameter")
        wide = all(p.dtype == torch.float64 for p in named.values())
        self.dtype = torch.float64 if wide else torch.float32
        if any(p.dtype != self.dtype for p in named.values()):
            module.float()  # a 16-bit weight cannot hold a posterior's small steps
        self.module = module.to(device)
        self.parameters = [module.get_parameter(name) for name in named]
        self.layout = Layout({name: tuple(p.shape) for name, p in named.items()})
        self._frozen = _frozen_modules(module)
        saved = module.state_dict().keys()
        self._buffers = [
            name
            for name, _ in module.named_buffers()
            if name in saved and not any(name.startswith(f"{path}.") for path in self._frozen)
        ]
        self._keywords: dict[tuple[str, ...], bool] = {}

    @classmethod
    def build(cls, settings: Settings, schema: Schema, device: torch.device = CPU) -> Network:
        """The model that `settings` name, with the same seeded weights wherever it is built."""
        kind = model_kind(settings, schema)
        with seeded(derive(settings.seed, "model")):
            if kind not in BUILT_IN_MODELS:
                module = _from_factory(kind, schema)
            else:
                # One logit for two classes: a logistic regression, with its usual coefficients.
                outputs = 1 if kind == "linear" and schema.outputs == 2 else schema.outputs
                module = builtin.build(
                    kind,
                    schema.input_shape,
                    outputs,
                    settings.model_hidden,
                    settings.model_activation,
                )
                if kind == "linear" and settings.family == "full":
                    module.double()
        loss = resolve("model.loss", settings.model_loss) if settings.model_loss else None
        return cls(module, schema, loss, device)

    def weights(self) -> Weights:
        """The module's present values, as a point."""
        mean = torch.cat([p.detach().reshape(-1) for p in self.parameters]).cpu()
        return Weights(Gaussian.point(mean), self.buffers())

    def buffers(self) -> dict[str, Tensor]:
        return {name: self.module.get_buffer(name).to(CPU, copy=True) for name in self._buffers}

    @torch.no_grad()
    def load(self, mean: Tensor, buffers: Mapping[str, Tensor] | None = None) -> None:
        for parameter, values in zip(
            self.parameters, self.layout.split(mean).values(), strict=True
        ):
            parameter.copy_(values)
        self.load_buffers(buffers or {})

    def load_buffers(self, buffers: Mapping[str, Tensor]) -> None:
        for name, values in buffers.items():
            self.module.get_buffer(name).copy_(values)

    def fingerprint(self) -> str:
        """Changes with the trainable shapes and with any frozen parameter's value."""
        frozen = {n: p.data for n, p in self.module.named_parameters() if not p.requires_grad}
        shapes = {
            n: torch.tensor(shape, dtype=torch.int64) for n, shape in self.layout.shapes.items()
        }
        return digest(frozen | shapes)

    def train(self) -> None:
        self.module.train()
        for path in self._frozen:
            self.module.get_submodule(path).eval()

    def move(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)

    def __call__(self, inputs: Inputs) -> Tensor:
        """Outputs as [rows, outputs], for inputs that went through `move`."""
        if isinstance(inputs, Tensor):
            result = self.module(inputs)
        elif self._takes_keywords(tuple(inputs)):
            result = self.module(**inputs)
        elif type(self.module) is nn.Sequential and len(inputs) == 1:
            result = self.module(parts(inputs)[0])
        else:
            result = self.module(inputs)
        outputs = result if isinstance(result, Tensor) else _logits(result)
        if outputs.ndim == 1:
            outputs = outputs[:, None]
        wanted = self.schema.outputs
        if outputs.shape[1:] != (wanted,) and (outputs.shape[1:], wanted) != ((1,), 2):
            raise UserError(
                f"the model gives outputs shaped {tuple(outputs.shape[1:])}, and the task needs"
                f" {wanted} a row"
            )
        return outputs

    def _takes_keywords(self, keys: tuple[str, ...]) -> bool:
        if keys not in self._keywords:
            try:
                inspect.signature(self.module.forward).bind(**dict.fromkeys(keys))
                self._keywords[keys] = type(self.module) is not nn.Sequential
            except TypeError:
                self._keywords[keys] = False
        return self._keywords[keys]

    def loss(self, inputs: Inputs, targets: Tensor, noise_variance: float) -> Tensor:
        """The mean negative log likelihood, up to a constant, or the user's own loss."""
        return self.criterion(self(inputs).to(self.dtype), targets, noise_variance)

    def criterion(self, outputs: Tensor, targets: Tensor, noise_variance: float) -> Tensor:
        if self.schema.task == "regression":
            if self._own_loss:
                return self._own_loss(outputs[:, 0], targets)
            return functional.mse_loss(outputs[:, 0], targets) / (2 * noise_variance)
        return (self._own_loss or functional.cross_entropy)(two_sided(outputs), targets)

    @cached_property
    def head(self) -> nn.Linear | None:
        """The last `nn.Linear`, if it is trainable and is the end of the model."""
        layers = [layer for layer in self.module.modules() if type(layer) is nn.Linear]
        trained = [layer for layer in layers if all(p.requires_grad for p in layer.parameters())]
        fits = trained and trained[-1].out_features in (self.schema.outputs, 1)
        return trained[-1] if fits and self._ends_in(trained[-1]) else None

    @property
    def linear(self) -> bool:
        """Whether the head is all that trains, so that outputs are linear in the weights."""
        one_layer = len(self.parameters) <= 2 and not self._buffers and not self._own_loss
        head = self.head if one_layer else None
        return head is not None and list(map(id, head.parameters())) == list(
            map(id, self.parameters)
        )

    @torch.no_grad()
    def _ends_in(self, layer: nn.Linear) -> bool:
        """Tried on a made-up input. A model that refuses one is not taken to have a head."""
        seen: list[Tensor] = []
        shape = (2, *self.schema.input_shape)
        probe = torch.linspace(-9, 9, torch.Size(shape).numel()).view(shape)
        self.module.eval()
        with layer.register_forward_hook(lambda _layer, _inputs, out: seen.append(out.clone())):
            for inputs in (self.move(probe), self.move(torch.ones(shape, dtype=torch.int64))):
                seen.clear()
                try:
                    outputs = self(inputs)
                except Exception:
                    continue
                return len(seen) == 1 and torch.equal(seen[0], outputs)
        return False

    @torch.no_grad()
    def features(self, inputs: Inputs) -> Tensor:
        """What the head is given for `inputs`, in float64 on the CPU."""
        assert self.head is not None
        seen: list[Tensor] = []
        self.module.eval()
        with self.head.register_forward_pre_hook(lambda _layer, given: seen.append(given[0])):
            self(each(inputs, self.move))
        return seen[0].to(CPU, torch.float64)

    def head_rows(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The head's inputs for all `rows`, and their targets."""
        assert self.head is not None
        none = torch.zeros(0, self.head.in_features, dtype=torch.float64)
        blocks = [self.features(inputs) for inputs, _ in rows.blocks(most=self.block_rows)]
        return torch.cat([none, *blocks]), rows.targets

    @property
    def block_rows(self) -> int:
        """Rows to evaluate at once: dense layers like many, and others need the memory."""
        dense = all(p.ndim <= 2 for p in self.module.parameters()) and not self._frozen
        return 2048 if dense and self.layout.size < 5e6 else 256


def two_sided(logits: Tensor) -> Tensor:
    """A single logit as the second of two."""
    return functional.pad(logits, (1, 0)) if logits.shape[-1] == 1 else logits


def _logits(result: Any) -> Tensor:
    """The scores within a tuple, a dict or a Hugging Face output."""
    if isinstance(result, Mapping):
        result = result.get("logits")
    elif isinstance(result, tuple | list):
        result = result[0]
    if not isinstance(result, Tensor):
        raise UserError("the model must return a tensor, or a mapping with `logits`")
    return result


def _frozen_modules(module: nn.Module) -> list[str]:
    def frozen(child: nn.Module) -> bool:
        return {p.requires_grad for p in child.parameters()} == {False}

    return [path for path, child in module.named_modules() if frozen(child)]


def _from_factory(name: str, schema: Schema) -> nn.Module:
    try:
        module = resolve("model.kind", name)(schema.input_shape, schema.outputs)
    except BayesfedError:
        raise
    except Exception as error:
        raise UserError(
            f"model.kind={name} failed on ({schema.input_shape}, {schema.outputs}):"
            f" {type(error).__name__}: {error}"
        ) from error
    if not isinstance(module, nn.Module):
        raise UserError(f"model.kind={name} gave a {type(module).__name__}, not an nn.Module")
    return module
