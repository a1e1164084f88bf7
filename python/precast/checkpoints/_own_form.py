"""Precast's own form, in which a quantised layer has the tensors of its state dict."""

from precast._spec.quantization import Settings, own_form
from precast._weights.parts import Parts
from precast._weights.state import FORMAT, NAMES, REQUIRED, parts_from_state
from precast.checkpoints._activation import Activation
from precast.checkpoints._reader import Reader
from precast.checkpoints._tensors import Layer


class OwnForm(Reader[own_form.OwnForm]):
    def layer_names(self) -> set[str]:
        return self.tensors.layers_with(f".{FORMAT}")

    def _suffixes(self, layer: Layer) -> list[str]:
        return [f".{name}" for name in (*NAMES, "input_scale")]

    def _read(self, layer: Layer, scheme: Settings) -> Parts:
        names = [name for name in NAMES if name in REQUIRED or layer.has(f".{name}")]
        return parts_from_state({name: self.tensors.read(f"{layer.name}.{name}") for name in names})

    def _activation(self, layer: Layer, scheme: Settings) -> Activation | None:
        stated = scheme.section("activations").section(layer.name)
        if not stated.values:
            return None
        scale = layer.factor(".input_scale") if layer.has(".input_scale") else None
        return Activation(stated.text("dtype"), stated.get("group_size"), scale)
