"""Opens the state dicts of release 0.1.0, which quantised another set of a model's layers.

Each layer that the releases treat differently takes the form that its stored tensors have.
"""

from __future__ import annotations

import copy
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from precast._weights.state import FORMAT, REQUIRED
from precast.torch._expert_matrices import DOWN, GATE, UP, Matrix
from precast.torch._float_experts import has_gate, is_interleaved
from precast.torch._float_layers import HOOK_TABLES
from precast.torch._linear import Linear
from precast.torch._module import PreparedModule

log = logging.getLogger("precast")

_STORED_EXPERT = re.compile(
    r"(?P<stack>up|down)\.(?P<expert>\d+)\.(?P<position>[01])\.(?P<key>\w+)"
)


def accept_stored_floats(model: nn.Module, name: str, original: nn.Module) -> None:
    """For a quantised module, whose `original` 0.1.0 left as floats."""
    outline = _blank_copy(original, torch.device("meta"))
    _add_hook(model, name, _ToFloats(name.rpartition(".")[2], outline))


def accept_stored_codes(model: nn.Module, name: str, arguments: dict[str, Any]) -> None:
    """For a float layer, which 0.1.0 converted with these `arguments` of `from_linear`."""
    _add_hook(model, name, _ToCodes(name.rpartition(".")[2], arguments))


def accept_stored_biases(model: nn.Module) -> None:
    """For layers with a bias beside them, as "dense_bias", which 0.1.0 also gave to the layer."""
    for name, layer in model.named_modules():
        parent, _, child = name.rpartition(".")
        if isinstance(layer, Linear) and f"{child}_bias" in model.get_submodule(parent)._parameters:
            _add_hook(model, name, _WithOneBias(child))


def rename_stored_experts(state: dict[str, Any], prefix: str, original: nn.Module) -> None:
    """0.1.0 had "up.3.0" and perhaps "up.3.1" for expert 3's first layers, and "down.3.0"."""
    layers: dict[tuple[str, ...], dict[str, Any]] = {}
    for key in [key for key in state if key.startswith(prefix)]:
        if match := _STORED_EXPERT.fullmatch(key.removeprefix(prefix)):
            place = match.group("stack", "expert", "position")
            layers.setdefault(place, {})[match["key"]] = state.pop(key)
    for (stack, expert, position), entries in layers.items():
        if stack == "down":
            renamed = {DOWN: entries}
        elif position == "1" or not has_gate(original):
            renamed = {UP: entries}
        elif (stack, expert, "1") in layers or not entries.keys() >= set(REQUIRED):
            renamed = {GATE: entries}
        else:
            gate, up = Matrix.from_state(entries).split(is_interleaved(original))
            device = entries[FORMAT].device
            renamed = {GATE: gate.to_state(device), UP: up.to_state(device)}
        for role, tensors in renamed.items():
            state |= {f"{prefix}{expert}.{role}.{key}": t for key, t in tensors.items()}


@dataclass
class _WithOneBias:
    child: str

    def __call__(self, parent: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        name = prefix + self.child
        inside, beside = state.get(f"{name}.bias"), state.get(f"{name}_bias")
        if inside is None or beside is None or parent.get_submodule(self.child).bias is not None:
            return
        if inside.is_meta or torch.equal(inside, beside):
            log.warning("The state dict holds the bias of %s twice, and it is added once", name)
            del state[f"{name}.bias"]  # from torch's own copy of the caller's dict


@dataclass
class _ToFloats:
    child: str
    outline: nn.Module | None

    def __call__(self, parent: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        name = prefix + self.child
        if self.outline is None or any(
            f"{name}.{k}" not in state for k in self.outline.state_dict()
        ):
            return
        modules = parent.get_submodule(self.child).modules()
        layer = next((module for module in modules if isinstance(module, PreparedModule)), None)
        if layer is None:
            return
        log.warning("The state dict holds %s as floats, so it is no longer quantised", name)
        device = layer.prepared.device
        restored = _blank_copy(self.outline, device).to(device, layer._dtype)
        setattr(parent, self.child, restored.train(layer.training))

    def __deepcopy__(self, memo: dict[int, Any]) -> _ToFloats:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """torch refuses to pickle a parametrized module."""
        is_refused = self.outline is not None and is_parametrized(self.outline)
        return {"child": self.child, "outline": None if is_refused else self.outline}


@dataclass
class _ToCodes:
    child: str
    arguments: dict[str, Any]

    def __call__(self, parent: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        name, layer = prefix + self.child, parent.get_submodule(self.child)
        if f"{name}.{FORMAT}" in state and isinstance(layer, nn.Linear):
            setattr(parent, self.child, Linear.from_linear(layer, **self.arguments))


def _add_hook(model: nn.Module, name: str, hook: Callable[..., None]) -> None:
    """A parent's hook runs before torch looks at its children."""
    parent = model.get_submodule(name.rpartition(".")[0])
    parent._register_load_state_dict_pre_hook(hook, with_module=True)


def _blank_copy(module: nn.Module, device: torch.device) -> nn.Module:
    """A copy with the same forward hooks, and with zeros for all that a state dict holds."""

    def blank(tensor: Tensor) -> Tensor:
        zeros = torch.zeros_like(tensor, device=device)
        is_parameter = isinstance(tensor, nn.Parameter)
        return nn.Parameter(zeros, tensor.requires_grad) if is_parameter else zeros

    memo: dict[int, Any] = {id(t): blank(t) for t in module.state_dict(keep_vars=True).values()}
    memo |= {id(getattr(module, table)): getattr(module, table) for table in HOOK_TABLES}
    return copy.deepcopy(module, memo)
