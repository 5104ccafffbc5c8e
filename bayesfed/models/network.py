"""A user's or a built-in module, seen as a flat vector of trainable weights and some buffers."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from bayesfed.data.rows import Inputs, Rows, each, parts
from bayesfed.data.schema import Schema
from bayesfed.errors import BayesfedError, UserError
from bayesfed.likelihoods import Likelihood, likelihood_of
from bayesfed.models import builtin
from bayesfed.models.devices import CPU
from bayesfed.posterior.gaussian import Gaussian
from bayesfed.posterior.weights import Layout, Weights
from bayesfed.seeds import derive, seeded
from bayesfed.settings import Settings
from bayesfed.settings.code import BUILT_IN_MODELS, MODEL_ARGS, arguments, resolve
from bayesfed.storage.tensors import digest


def model_kind(settings: Settings, schema: Schema) -> str:
    if settings.model_kind != "auto":
        return settings.model_kind
    return "linear" if schema.table else "mlp"


class Network:
    """Frozen parts of the module stay in evaluation mode, and their tensors never travel."""

    def __init__(
        self,
        module: nn.Module,
        schema: Schema,
        likelihood: Likelihood,
        own_loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        device: torch.device = CPU,
    ) -> None:
        self.schema, self.likelihood = schema, likelihood
        self.device, self._own_loss = device, own_loss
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
        kind, likelihood = model_kind(settings, schema), likelihood_of(settings, schema)
        with seeded(derive(settings.seed, "model")):
            if kind not in BUILT_IN_MODELS:
                module = _own_module(settings, schema.input_shape, likelihood.outputs)
            else:
                # One logit for two classes: a logistic regression, with its usual coefficients.
                outputs = 1 if kind == "linear" and len(schema.classes) == 2 else likelihood.outputs
                module = builtin.build(
                    kind,
                    schema.input_shape,
                    outputs,
                    settings.model_hidden,
                    settings.model_activation,
                )
                if kind == "linear" and settings.family == "full":
                    module.double()
        loss = resolve(settings, "model.loss") if settings.model_loss else None
        return cls(module, schema, likelihood, loss, device)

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
        wanted = self.likelihood.outputs
        if outputs.shape[1:] != (wanted,) and (outputs.shape[1:], len(self.schema.classes)) != (
            (1,),
            2,
        ):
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

    def loss(self, inputs: Inputs, targets: Tensor, dispersion: float) -> Tensor:
        """The mean negative log likelihood, up to a constant, or the user's own loss."""
        return self.criterion(self(inputs).to(self.dtype), targets, dispersion)

    def gradient(self, loss: Tensor) -> Tensor:
        """As a flat vector, with zeros for the parameters that `loss` does not use."""
        found = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        return torch.cat([part.to_dense().reshape(-1) for part in found])

    def criterion(self, outputs: Tensor, targets: Tensor, dispersion: float) -> Tensor:
        if self._own_loss:
            return self._own_loss(self.likelihood.for_own_loss(outputs), targets)
        return self.likelihood.loss(outputs, targets, dispersion)

    @cached_property
    def head(self) -> nn.Linear | None:
        """The last `nn.Linear`, if it is trainable and is the end of the model."""
        layers = [layer for layer in self.module.modules() if type(layer) is nn.Linear]
        trained = [layer for layer in layers if all(p.requires_grad for p in layer.parameters())]
        fits = trained and trained[-1].out_features in (self.likelihood.outputs, 1)
        return trained[-1] if fits and self._ends_in(trained[-1]) else None

    @cached_property
    def linear(self) -> bool:
        """Whether the head is all that trains, under a loss that Newton's method knows."""
        one_layer = len(self.parameters) <= 2 and not self._buffers and not self._own_loss
        if not one_layer or (head := self.head) is None:
            return False
        whole = list(map(id, head.parameters())) == list(map(id, self.parameters))
        return whole and self.likelihood.newton_rule(head.out_features, 1.0, 0) is not None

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


def _own_module(settings: Settings, input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    """From the user's factory, or a copy of their module, which is never changed."""
    name, own = settings.model_kind, resolve(settings, "model.kind")
    given = arguments(settings, MODEL_ARGS)
    if isinstance(own, nn.Module) and given:
        raise UserError(f"{MODEL_ARGS}* are a factory's arguments, and this model is a module")
    try:
        module = (
            copy.deepcopy(own) if isinstance(own, nn.Module) else own(input_shape, outputs, **given)
        )
    except BayesfedError:
        raise
    except Exception as error:
        raise UserError(
            f"model.kind={name} failed on ({input_shape}, {outputs}):"
            f" {type(error).__name__}: {error}"
        ) from error
    if not isinstance(module, nn.Module):
        raise UserError(f"model.kind={name} gave a {type(module).__name__}, not an nn.Module")
    return module
