"""FP8 as transformers, vLLM, DeepSeek and GPTQModel write it."""

from precast._spec.errors import InputError
from precast._spec.quantization import Settings, floats
from precast._weights.parts import Parts
from precast.checkpoints._activation import Activation, static_scale
from precast.checkpoints._floats import read_fp8, read_mxfp4
from precast.checkpoints._reader import Reader
from precast.checkpoints._tensors import FP8, Layer

_SCALES = (".weight_scale_inv", ".weight_scale", ".scale")
_INPUT_SCALES = (".input_scale", ".activation_scale")
# Stacked experts are bare parameters, with no ".weight".
_STACKED_SCALE, _STACKED_INPUT_SCALE = "_scale_inv", "_activation_scale"
_PACKED = ("U8", "I8")


class Fp8(Reader[floats.Fp8]):
    def layer_names(self) -> set[str]:
        tensors = self.tensors
        stacks = {name for name in tensors.layers_with(_STACKED_SCALE) if name in tensors}
        return (
            {name for name, _ in tensors.layers_with_weight((*FP8, *_PACKED))}
            | tensors.layers_with(".weight_scale_inv", ".weight_scale")
            | {name for name in stacks if not name.endswith(".weight")}
        )

    def _suffixes(self, layer: Layer) -> tuple[str, ...]:
        if layer.has(""):
            return "", _STACKED_SCALE, _STACKED_INPUT_SCALE
        return ".weight", *_SCALES, *_INPUT_SCALES

    def _read(self, layer: Layer, scheme: Settings) -> Parts:
        codes, scale = (
            ("", _STACKED_SCALE) if layer.has("") else (".weight", layer.one_of(*_SCALES))
        )
        stored = layer.entry(codes)
        if stored.dtype in _PACKED and self.settings.text("expert_dtype", default="") == "fp4":
            return read_mxfp4(layer, codes, scale)
        stated = (self.method.stated_type(scheme) or "").removeprefix("fp8_")
        if stated and stored.dtype != f"F8_{stated.upper()}":
            raise InputError(f"the config has fmt {stated}, but the weight is {stored.dtype}")
        weights = self.method.weights(scheme)
        block_rows = weights.block_rows
        if weights.group_size is None:
            rows = stored.shape[:-1]
            block_rows = 1 if layer.entry(scale).shape in (rows, (*rows, 1)) else None
        divides = self.method.scales_divide(scheme)
        return read_fp8(layer, codes, scale, block_rows, weights.group_size, divides=divides)

    def _activation(self, layer: Layer, scheme: Settings) -> Activation | None:
        codes = "" if layer.has("") else ".weight"
        is_fp8 = layer.entry(codes).dtype in FP8
        inputs = self.method.inputs(scheme if is_fp8 else self.method.fp4_experts)
        if inputs is None:
            return None
        suffix = layer.one_of(*_INPUT_SCALES) if codes else _STACKED_INPUT_SCALE
        is_static = layer.has(suffix) if inputs.is_static is None else inputs.is_static
        scale = static_scale(layer, suffix, codes) if is_static else None
        return Activation(inputs.dtype, inputs.group_size, scale)
