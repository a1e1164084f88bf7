"""The mapping that `load_checkpoint` returns."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from precast._arrays.safetensors import as_path
from precast._spec.errors import InputError, blaming, blaming_layer
from precast._spec.quantization import KV_CACHE, Settings, find_settings, own_form
from precast._weights import QuantizedWeight
from precast.checkpoints._activation import Activation
from precast.checkpoints._mapping import LayerMapping
from precast.checkpoints._reader import Reader
from precast.checkpoints._readers import reader_of
from precast.checkpoints._tensors import Layer, Tensors, TensorSource
from precast.checkpoints._unclaimed import refuse_quantized


class Checkpoint(LayerMapping):
    """The quantised layers of a model, by name. Each lookup reads its layer from disk."""

    def __init__(self, path: str | os.PathLike[str], settings: Settings | None = None) -> None:
        """`settings` is for a caller that has read them already."""
        self._path = as_path(path)
        if not os.path.exists(self._path):  # noqa: PTH110 (never raises)
            raise InputError(f"{self._path} does not exist: pass the folder of a downloaded model")
        folder = self._path if self._path.is_dir() else self._path.parent
        if settings is None:
            with blaming(str(self._path)):
                # No layer's product depends on how attention keeps its keys and values.
                settings = find_settings(folder, applies=(KV_CACHE,))
        base_name = settings.get("model_file_base_name") if settings else None
        if settings is not None and settings.method == own_form.METHOD:
            base_name = own_form.FILE_STEM
        self._tensors = Tensors(folder, self._path, base_name)
        with blaming(str(self._path)):
            self._reader = self._choose_reader(settings)
        self._layers = dict.fromkeys(sorted(self._reader.layer_names()))
        first = next(iter(self._layers), None)
        with blaming(f"{self._path}, from layer {first!r} on" if first else str(self._path)):
            self._reader.check_settings()
            if first is None:
                raise InputError(
                    f"the config says {self._reader.settings.method}, but no layer has that "
                    "format's tensors: check that the config belongs to these files"
                )

    def _choose_reader(self, settings: Settings | None) -> Reader[Any]:
        if settings is None:
            # gpt-oss's original files have no settings, and only they use such names.
            if not self._tensors.layers_with("_weight.blocks"):
                refuse_quantized(self._tensors)
                raise InputError(
                    "it has no quantisation settings, in config.json or a side file: "
                    "for a model that is not quantised, use precast.quantize"
                )
            settings = Settings({"quant_method": "mxfp4"})
        return reader_of(settings, self._tensors)

    def __getitem__(self, name: str) -> QuantizedWeight:
        return self._read_from(self._tensors, name)

    def _read_from(self, tensors: TensorSource, name: str) -> QuantizedWeight:
        """`tensors` stands in for the checkpoint's own."""
        with self._reading(name):
            parts = self._reader.read(Layer(name, tensors))
            parts.check_values()
        return QuantizedWeight._of(parts)

    def bias(self, name: str) -> NDArray[Any] | None:
        """What a layer adds to its product, [N] or [E, N], or None if it has no bias."""
        with self._reading(name) as layer:
            return self._reader.bias(layer)

    def activation(self, name: str) -> Activation | None:
        """How the maker quantises a layer's inputs, or None if they stay 16-bit floats."""
        with self._reading(name) as layer:
            return self._reader.activation(layer)

    def _tensors_of(self, name: str) -> list[str]:
        """The stored tensors that a layer accounts for. Reading it refuses any other of its own."""
        with self._reading(name) as layer:
            return self._reader.tensors_of(layer)

    def _name_modules(self, module_names: Mapping[str, str]) -> None:
        """Gives each layer's name in the model, which the config's rules and targets may use."""
        self._reader.module_names = module_names

    @contextmanager
    def _reading(self, name: str) -> Iterator[Layer]:
        if name not in self._layers:
            if f"{name}.weight" in self._tensors:
                raise KeyError(f"{name} is not quantised in {self._path}")
            raise KeyError(name)
        with blaming_layer(name):
            yield Layer(name, self._tensors)

    def __repr__(self) -> str:
        method = self._reader.settings.method
        return f"<{method} checkpoint of {len(self)} layers at {str(self._path)!r}>"
