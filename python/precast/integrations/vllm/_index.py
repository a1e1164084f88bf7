"""What a checkpoint's config and headers say of its layers, before any tensor has arrived."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from precast._arrays.host import to_numpy, untouched_zeros
from precast._arrays.safetensors import DTYPES, Entry
from precast._spec.errors import InputError, UnsupportedError, blaming_layer
from precast._spec.quantization import Inputs, Settings, Weights, own_form
from precast._spec.weight_types import INTEGER_BITS
from precast.checkpoints._arrangements import Arrangement
from precast.checkpoints._floats import read_mxfp4
from precast.checkpoints._readers import reader_of
from precast.checkpoints._tensors import Layer, TensorSource
from precast.integrations.vllm._fusing import Shard
from precast.integrations.vllm._unpacking import portable_rows
from precast.torch._device_weight import DeviceWeight, upload

METHODS = ("awq", "compressed-tensors", "fp8", "gptq", "modelopt", "mxfp4")

CODES = ("qweight", "weight", "weight_packed")
INPUT_TENSORS = ("input_scale", "input_zero_point", "activation_scale")
# The tensors that a quantised layer may have, each with the axis that can run over its outputs.
OUTPUT_AXES: dict[str, int | None] = {
    **dict.fromkeys(("qweight", "qzeros", "scales"), 1),
    **dict.fromkeys(("weight", "weight_packed", "weight_zero_point"), 0),
    **dict.fromkeys(("weight_scale", "weight_scale_inv", "scale"), 0),
    **dict.fromkeys(("g_idx", "weight_g_idx", "weight_shape")),
    **dict.fromkeys(("weight_global_scale", "weight_scale_2")),
    **dict.fromkeys(INPUT_TENSORS),
}

_TYPE_NAMES = {dtype.name: name for name, dtype in DTYPES.items()}


class Form(NamedTuple):
    """How a layer is quantised. Layers of one form can be read together."""

    weights: Weights
    inputs: Inputs | None
    tensors: tuple[tuple[str, str, tuple[int, ...]], ...]  # each one's name, type and shape
    scheme: str


class _NotArrived(Exception):
    pass


class _Headers(TensorSource):
    def __init__(self, entries: Mapping[str, Entry]) -> None:
        super().__init__(entries)
        self.entries = entries

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise InputError(f"the tensor {name} is missing: check that the config fits the files")
        return self.entries[name]

    def read(self, name: str) -> NDArray[Any]:
        raise _NotArrived


class _Undecided(_Headers):
    """To a reader that tries a scheme, an unsupported layer is one that nothing rules out."""

    def read(self, name: str) -> NDArray[Any]:
        raise UnsupportedError(f"{name} has not arrived")


class _Arrived(_Headers):
    """One layer's tensors. Its codes are unpacked where they lie, and stay in `unpacked`."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__({name: _entry_of(tensor) for name, tensor in tensors.items()})
        self._tensors = tensors
        self.unpacked: torch.Tensor | None = None

    def read(self, name: str) -> NDArray[Any]:
        return to_numpy(self._tensors[name], name)

    def codes(self, name: str, arrangement: Arrangement, k: int, bits: int) -> NDArray[np.uint8]:
        is_plain = arrangement is Arrangement.BYTE_ROWS or self._tensors[name].ndim == 2
        if bits not in INTEGER_BITS or not is_plain:
            return super().codes(name, arrangement, k, bits)  # the reader goes on to widen these
        self.unpacked = portable_rows(self._tensors[name], arrangement, k, bits)
        return untouched_zeros(self.unpacked.shape)


def _entry_of(tensor: torch.Tensor) -> Entry:
    type_name = str(tensor.dtype).removeprefix("torch.")
    return Entry(_TYPE_NAMES.get(type_name, type_name), tuple(tensor.shape), 0, 0)


class Index:
    """`headers` has each tensor's dtype and shape, as a safetensors file gives them."""

    def __init__(self, settings: Settings, headers: Mapping[str, Mapping[str, Any]]) -> None:
        if settings.method == own_form.METHOD:
            raise UnsupportedError(
                "this model is in Precast's own form, which vLLM cannot load: serve the float "
                'model with quantization="precast" and name the weight type in additional_config, '
                "or save the model in a type that compressed-tensors holds, such as int4"
            )
        if settings.method not in METHODS:
            raise UnsupportedError(
                f'quantization="precast" serves {", ".join(METHODS)} checkpoints, but this one is '
                f"{settings.method}: leave quantization unset"
            )
        entries = {
            name: Entry(header["dtype"], tuple(header["shape"]), 0, 0)
            for name, header in headers.items()
            if name != "__metadata__"
        }
        self.settings, self._headers = settings, _Headers(entries)
        self._reader = reader_of(settings, self._headers)
        self._undecided = _Undecided(entries)
        self._forms: dict[object, Form] = {}
        self.quantised = self._reader.layer_names()
        self.unquantised = self._headers.layers_with(".weight") - self.quantised
        if not self.quantised:
            raise InputError(
                f"the config says {settings.method}, but no safetensors file has that format's "
                "tensors: check that the config belongs to these files, and convert any .bin files"
            )

    def entries(self, layer: str) -> dict[str, Entry]:
        """A quantised layer's tensors, by the last part of their names."""
        found = {name: self._headers.entries.get(f"{layer}.{name}") for name in OUTPUT_AXES}
        return {name: entry for name, entry in found.items() if entry}

    def stack_entries(self, layer: str) -> dict[str, Entry]:
        """The tensors of a stack of experts, by what follows its name in theirs."""
        names = Layer(layer, self._headers).all_tensors()
        names += [layer] if layer in self._headers else []
        return {name.removeprefix(layer): self._headers.entries[name] for name in names}

    def form(self, layer: str) -> Form:
        """Raises if Precast cannot run the layer. It is quick for a form that it has met."""
        entries = self.entries(layer) or self.stack_entries(layer)
        tensors = tuple((name, entry.dtype, entry.shape) for name, entry in entries.items())
        method, scheme = self._reader.method, None
        if self._has_several_schemes:
            with blaming_layer(layer):
                scheme = self._reader.scheme(Layer(layer, self._undecided))
        key = tensors, repr(scheme and scheme.values)
        if key not in self._forms:
            if reason := self.obstacle(layer):
                raise UnsupportedError(reason)
            scheme = scheme or self._reader.scheme(Layer(layer, self._undecided))
            inputs = method.inputs(scheme) if self._has_activation(layer) else None
            self._forms[key] = Form(method.weights(scheme), inputs, *key)
        return self._forms[key]

    @cached_property
    def _has_several_schemes(self) -> bool:
        return len(self._reader.method.schemes()) > 1

    def _has_activation(self, layer: str) -> bool:
        try:
            return self._reader.activation(Layer(layer, self._headers)) is not None
        except _NotArrived:  # its static scale
            return True

    def tensor_names(self, layer: str) -> set[str]:
        return set(self.entries(layer))

    def obstacle(self, layer: str) -> str | None:
        """Why Precast cannot run a layer, as far as that shows without its values."""
        try:
            self._reader.check_settings()
            for step in (self._reader.read, self._reader.activation) * (layer in self.quantised):
                with suppress(_NotArrived):
                    step(Layer(layer, self._headers))
        except UnsupportedError as error:
            return str(error).partition(": ")[0]  # without the fix, which is for other callers
        except InputError as error:
            raise InputError(f"layer {layer!r}: {error}") from error
        return None

    def keep(self, name: str, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        """A copy, since a loader may reuse its buffer. Only the codes go to the device."""
        return upload(tensor, device if name in CODES else torch.device("cpu"))

    def read(self, layer: str, tensors: Mapping[str, Any], device: torch.device) -> Shard:
        """From what `keep` gave for each of `tensor_names`, which is used up."""
        arrived = _Arrived({f"{layer}.{name}": tensor for name, tensor in tensors.items()})
        with blaming_layer(layer):
            weight = self._weight_of(layer, arrived, device)
            return Shard(weight, self._reader.activation(Layer(layer, arrived)))

    def read_weight(
        self, layer: str, tensors: Mapping[str, Any], device: torch.device
    ) -> DeviceWeight:
        """As `read`, for a matrix or a stack. It needs none of `INPUT_TENSORS`."""
        arrived = _Arrived({f"{layer}.{name}": tensor for name, tensor in tensors.items()})
        with blaming_layer(layer):
            return self._weight_of(layer, arrived, device)

    def _weight_of(self, layer: str, arrived: _Arrived, device: torch.device) -> DeviceWeight:
        if self.settings.method == "mxfp4":  # whose tensors vLLM has flattened and renamed
            parts = read_mxfp4(Layer(layer, arrived), ".weight", ".weight_scale")
        else:
            parts = self._reader.read(Layer(layer, arrived))
        if arrived.unpacked is None:
            weight = DeviceWeight.of(parts, device)
        else:
            weight = DeviceWeight(parts, arrived.unpacked)
        weight.check_values()
        return weight
