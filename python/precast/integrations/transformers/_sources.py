"""Where quantised layers come from: a quantised checkpoint, or a float one, a layer at a time."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from precast._spec.errors import InputError, UnsupportedError, blaming
from precast._spec.quantization import find_settings
from precast._spec.quantization.own_form import METHOD
from precast._weights import QuantizedWeight
from precast.checkpoints._activation import Activation
from precast.checkpoints._checkpoint import Checkpoint
from precast.checkpoints._tensors import FLOATS, Tensors
from precast.checkpoints._unclaimed import refuse_quantized
from precast.torch._blank import USUAL, quantize_with

log = logging.getLogger("precast")


class Source:
    """A checkpoint's layers. Those of a float checkpoint are rounded as they are read."""

    def __init__(self, folder: Path, path: Path, dtype: str | None, group_size: int | None) -> None:
        with blaming(str(path)):
            settings = find_settings(folder)
        self.method = None if settings is None else settings.method
        self.format = dtype or "int4", group_size
        self.has_lost_activations = self.has_rounded_floats = False
        self._checkpoint: Checkpoint | None = None
        if settings is None:
            self.tensors = Tensors(folder, path, None)
            self._check_floats()
        elif dtype is not None or group_size is not USUAL:
            raise InputError(
                f"{folder} is quantised already: leave weight_dtype and group_size out, "
                "or load the float model"
            )
        else:
            self._checkpoint = Checkpoint(path, settings)
            self.tensors = self._checkpoint._tensors
        self.quantized = dict.fromkeys(() if self._checkpoint is None else self._checkpoint)

    @property
    def is_quantized(self) -> bool:
        return self._checkpoint is not None

    @property
    def is_verbatim(self) -> bool:
        """Whether the tensors have the model's own names and shapes, and need no conversion."""
        return self.method == METHOD

    def float_layers(self) -> list[str]:
        """The matrices and the stacks that belong to no quantised layer."""
        claimed = {key for layer in self.quantized for key in self.tensors_of(layer)}
        entries = {key: self.tensors.entry(key) for key in self.tensors if key not in claimed}
        return [
            key.removesuffix(".weight")
            for key, entry in entries.items()
            if entry.dtype in (*FLOATS, "F64") and len(entry.shape) in (2, 3)
        ]

    def tensors_of(self, layer: str) -> list[str]:
        if self._checkpoint is not None and layer in self.quantized:
            return self._checkpoint._tensors_of(layer)
        return [self._weight_key(layer), *self.bias_keys(layer)]

    def name_modules(self, modules: dict[str, str]) -> None:
        """Tells the settings which module each stored layer is, since their rules name modules."""
        if self._checkpoint is not None:
            self._checkpoint._name_modules(modules)

    def weights(self, layer: str, transposed: bool) -> list[QuantizedWeight]:
        """One matrix, or each of a stack. Quantised layers are stored as [N, K] in any model."""
        if self._checkpoint is None:
            return [quantize_with(w, *self.format) for w in self.floats(layer, transposed)]
        weight = self._checkpoint[layer]
        return [weight] if len(weight.shape) == 2 else [weight[e] for e in range(weight.shape[0])]

    def floats(self, layer: str, transposed: bool) -> list[NDArray[Any]]:
        """The same for a layer that is stored as floats."""
        values = self.tensors.read(self._weight_key(layer))
        return [w.T if transposed else w for w in ([values] if values.ndim == 2 else values)]

    def bias(self, layer: str, is_stack: bool) -> NDArray[Any] | None:
        """Only a stack's is `NAME_bias`. Beside a linear layer, the model adds that one itself."""
        if not is_stack and f"{layer}.bias" not in self.tensors:
            return None
        if self._checkpoint is not None and layer in self.quantized:
            return self._checkpoint.bias(layer)
        keys = self.bias_keys(layer)
        return self.tensors.read(keys[0]) if keys else None

    def bias_keys(self, layer: str) -> list[str]:
        return [key for key in (f"{layer}.bias", f"{layer}_bias") if key in self.tensors]

    def activation(self, layer: str) -> Activation | None:
        try:
            return None if self._checkpoint is None else self._checkpoint.activation(layer)
        except UnsupportedError as error:
            self.keep_wide_activations(error)
            return None

    def keep_wide_activations(self, cause: object) -> None:
        if not self.has_lost_activations:
            log.warning("Keeping 16-bit activations where need be, as for %s", cause)
        self.has_lost_activations = True

    def _weight_key(self, layer: str) -> str:
        return layer if layer in self.tensors else f"{layer}.weight"

    def _check_floats(self) -> None:
        if layers := self.tensors.layers_with(".packed") & self.tensors.layers_with(".format"):
            raise InputError(
                f"the layer {min(layers)!r} is from a Precast state dict: load that with "
                "load_state_dict, and save it with save_pretrained of the model that "
                "quantize_model was given, which must be the whole one"
            )
        refuse_quantized(self.tensors)
