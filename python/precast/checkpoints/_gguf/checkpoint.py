"""The mapping that `load_checkpoint` returns for a GGUF file."""

from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFType, Keys
from numpy.typing import NDArray

from precast._arrays.host import BFLOAT16
from precast._spec.errors import InputError, UnsupportedError, blaming_layer
from precast._weights import QuantizedWeight
from precast._weights.parts import Parts
from precast.checkpoints._gguf.blocks import BLOCK_TYPES, parts_of
from precast.checkpoints._gguf.files import open_parts
from precast.checkpoints._gguf.header import Tensor
from precast.checkpoints._mapping import LayerMapping

_DENSE: dict[str, np.dtype[Any]] = {"F16": np.dtype("<f2"), "BF16": BFLOAT16}
# No weight type holds these exactly, so their tensors are not layers.
_ONLY_ARRAYS: dict[str, np.dtype[Any]] = {
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
}
_ARRAYS = _DENSE | _ONLY_ARRAYS


class GgufCheckpoint(LayerMapping):
    """The matrices and stacks of a GGUF model, with the file's own names and order of rows.

    `metadata` has the file's numbers and strings by key, without its arrays.
    """

    def __init__(self, path: Path) -> None:
        parts = open_parts(path)
        self._path, self._first_part = path, parts[0]
        self.metadata = parts[0].header.metadata
        if self.metadata.get(Keys.General.TYPE) == GGUFType.ADAPTER:
            raise UnsupportedError(
                f"{path} is an adapter, not a model: merge the two with llama-export-lora"
            )
        self._homes = {name: part for part in parts for name in part.header.tensors}
        self._suffixes: dict[str, list[str]] = {}
        self._weights: dict[str, Tensor] = {}
        for name, part in self._homes.items():
            stem, _, suffix = name.rpartition(".")
            self._suffixes.setdefault(stem, []).append(suffix)
            if _is_weight(tensor := part.header.tensors[name]):
                has_free_stem = suffix == "weight" and stem not in self._homes
                self._weights[stem if has_free_stem else name] = tensor
        self._layers = dict.fromkeys(sorted(self._weights))
        if not self._layers:
            raise InputError(
                f"{path} has no quantised or 16-bit matrix: if its weights are float32, quantise "
                "them with llama-quantize, or pass their arrays to precast.quantize"
            )

    def __getitem__(self, name: str) -> QuantizedWeight:
        tensor = self._weight_of(name)
        with blaming_layer(name):
            self._check_supported(name, tensor)
            home = self._homes[tensor.name]
            parts = _parts_of(tensor, home.read(tensor.name))
            try:
                parts.check_values()
            except InputError as error:
                raise InputError(
                    f"{error}. {home.path} is damaged: download or quantise it again"
                ) from None
        return QuantizedWeight._of(parts)

    def bias(self, name: str) -> NDArray[Any] | None:
        """What a layer adds to its product, [N] or [E, N], or None if it has no bias."""
        self._weight_of(name)
        if f"{name}.bias" not in self._homes:
            return None
        with blaming_layer(name):
            return self.array(f"{name}.bias")

    def activation(self, name: str) -> None:
        """None, since a GGUF file does not say how to quantise a layer's inputs."""
        self._weight_of(name)

    def array(self, name: str) -> NDArray[Any]:
        """A tensor that is not quantised, such as "output_norm.weight", in its stored type."""
        home = self._homes[name]
        tensor = home.header.tensors[name]
        if tensor.type_name not in _ARRAYS:
            raise UnsupportedError(
                f"{name} has the type {tensor.type_name}, so it is no plain array: "
                "if it is a layer's weight, look the layer up and call its dequantize"
            )
        return home.read(name).view(_ARRAYS[tensor.type_name]).reshape(tensor.shape)

    def _tensors(self) -> dict[str, Tensor]:
        return {name: part.header.tensors[name] for name, part in self._homes.items()}

    def _list(self, key: str) -> list[Any]:
        """One of the arrays that `metadata` leaves out. It is empty if the file has none."""
        return self._first_part.read_list(key)

    def _weight_of(self, name: str) -> Tensor:
        if name in self._weights:
            return self._weights[name]
        for stored in (name, f"{name}.weight"):
            if stored not in self._homes:
                continue
            if (layer := stored.removesuffix(".weight")) in self._weights:
                raise KeyError(f"{name} is a tensor: its layer is {layer!r}")
            raise KeyError(f"{name} is not a quantised or 16-bit matrix: use array({stored!r})")
        raise KeyError(
            f"{name} is not in {self._path}, whose layers have names such as {next(iter(self))!r}"
        )

    def _check_supported(self, name: str, tensor: Tensor) -> None:
        if tensor.type_name not in BLOCK_TYPES and tensor.type_name not in _DENSE:
            raise UnsupportedError(
                f"its type {tensor.type_name} is not supported: use another file of this model, "
                f"such as its Q4_K_M. The supported types are {', '.join([*BLOCK_TYPES, *_DENSE])}"
            )
        for suffix in self._suffixes.get(name, ()):
            if suffix not in ("weight", "bias"):
                raise UnsupportedError(
                    f"its tensor {suffix!r} is not supported, and the plain product might be "
                    "wrong: use a file without it"
                )

    def __repr__(self) -> str:
        return f"<gguf checkpoint of {len(self)} layers at {str(self._path)!r}>"


def _is_weight(tensor: Tensor) -> bool:
    has_matrices = len(tensor.shape) in (2, 3) and 0 not in tensor.shape
    return has_matrices and tensor.type_name not in _ONLY_ARRAYS


def _parts_of(tensor: Tensor, data: NDArray[np.uint8]) -> Parts:
    if tensor.type_name in BLOCK_TYPES:
        return parts_of(data, BLOCK_TYPES[tensor.type_name], tensor.shape, tensor.block_bytes)
    *rows, k = tensor.shape
    return Parts(
        data.reshape(*rows, -1),
        scales=np.ones((*rows, 1), np.float16),
        zeros=None,
        dtype=_DENSE[tensor.type_name].name,
        k=k,
        group_size=None,
    )
