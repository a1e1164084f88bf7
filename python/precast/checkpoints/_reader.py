"""What each checkpoint format provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, TypeVar

from numpy.typing import NDArray

from precast._spec.errors import InputError, UnsupportedError
from precast._spec.quantization import Method, Settings
from precast._weights.parts import Parts
from precast.checkpoints._activation import Activation
from precast.checkpoints._names import names_of
from precast.checkpoints._tensors import FLOATS, Layer, TensorSource, WithoutCodes

# Writers keep the scales of the KV cache in the layers that make the keys and values.
_CACHE_SUFFIXES = (".k_scale", ".v_scale", ".kv_scale", ".k_bias", ".v_bias", ".output_scale")

M = TypeVar("M", bound=Method)


class Reader(ABC, Generic[M]):
    def __init__(self, method: M, tensors: TensorSource) -> None:
        self.method, self.settings, self.tensors = method, method.settings, tensors
        self.module_names: Mapping[str, str] = {}  # by layer, where a caller knows the model

    @abstractmethod
    def layer_names(self) -> set[str]:
        """The quantised layers. Tensors decide, because every tool reads skip lists its own way."""

    def check_settings(self) -> None:
        """Raises if the settings rule out every layer."""
        self.method.check()

    def read(self, layer: Layer) -> Parts:
        """A layer's weight. A tensor of the layer that its format does not explain is refused."""
        known = set(self.tensors_of(layer))
        for name in layer.all_tensors():
            if name not in known:
                raise UnsupportedError(
                    f"its tensor {name[len(layer.name) + 1 :]!r} is not supported, and the plain "
                    "product might be wrong: use a checkpoint without it"
                )
        return self._read(layer, self.scheme(layer))

    def tensors_of(self, layer: Layer) -> list[str]:
        """The stored tensors that a layer's weight, bias and activation account for."""
        suffixes = (*self._suffixes(layer), *_CACHE_SUFFIXES)
        names = [layer.name + suffix for suffix in suffixes]
        names += [stem + suffix for stem, suffix in _biases(layer)]
        return [name for name in names if name in layer.tensors]

    def bias(self, layer: Layer) -> NDArray[Any] | None:
        for stem, suffix in _biases(layer):
            if stem + suffix in self.tensors:
                return Layer(stem, self.tensors).read(suffix, FLOATS)
        return None

    def activation(self, layer: Layer) -> Activation | None:
        """How a layer's inputs are quantised, or None where they stay 16-bit floats."""
        return self._activation(layer, self._scheme_of(layer, self.method.inputs))

    def scheme(self, layer: Layer) -> Settings:
        """The settings that `read` goes by."""
        return self._scheme_of(layer, self.method.weights)

    @abstractmethod
    def _suffixes(self, layer: Layer) -> Collection[str]:
        """The tensors that a layer may have in this format, each applied or harmless."""

    @abstractmethod
    def _read(self, layer: Layer, scheme: Settings) -> Parts: ...

    def _activation(self, layer: Layer, scheme: Settings) -> Activation | None:
        inputs = self.method.inputs(scheme)
        return None if inputs is None else Activation(inputs.dtype, inputs.group_size)

    def _scheme_of(self, layer: Layer, subject: Callable[[Settings], object]) -> Settings:
        """The likeliest scheme that fits a layer's tensors. Its peers must agree on `subject`."""
        tiers = self.method.schemes_for(names_of(layer.name, self.module_names))
        schemes = tiers[0]
        if any(other.values != schemes[0].values for tier in tiers for other in tier):
            fitting = ([scheme for scheme in tier if self._fits(layer, scheme)] for tier in tiers)
            schemes = next(filter(None, fitting), schemes[:1])
        if any(subject(other) != subject(schemes[0]) for other in schemes[1:]):
            raise InputError(
                "several of the config's schemes may be this layer's, and they differ: "
                "name the layer in the targets of one"
            )
        return schemes[0]

    def _fits(self, layer: Layer, scheme: Settings) -> bool:
        try:
            self._read(Layer(layer.name, WithoutCodes(layer.tensors)), scheme)
        except InputError:
            return False
        except UnsupportedError:
            pass  # nothing rules the scheme out, so no other may stand in for it
        return True


def _biases(layer: Layer) -> list[tuple[str, str]]:
    """The stem and suffix of a module's bias, and of a bare parameter's, such as a stack's."""
    return [(layer.name, ".bias"), (layer.name.removesuffix("_weight"), "_bias")]
