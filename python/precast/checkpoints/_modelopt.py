"""FP8 and FP4 as NVIDIA's ModelOpt writes them."""

from precast._spec.errors import UnsupportedError
from precast._spec.quantization import Settings, floats
from precast._weights.parts import Parts
from precast.checkpoints._activation import Activation, static_scale
from precast.checkpoints._floats import read_fp8, read_mxfp4, read_nvfp4
from precast.checkpoints._reader import Reader
from precast.checkpoints._tensors import FP8, Layer

_GLOBAL_SCALE, _STACKED_SCALE = ".weight_scale_2", "_weight_scale"
_CALIBRATION = (".weight_quantizer._amax", ".input_quantizer._amax")  # the scales hold them


class ModelOpt(Reader[floats.ModelOpt]):
    def layer_names(self) -> set[str]:
        unscaled = {name for name, _ in self.tensors.layers_with_weight(("U8", *FP8))}
        return unscaled | self.tensors.layers_with(".weight_scale", _GLOBAL_SCALE, _STACKED_SCALE)

    def read(self, layer: Layer) -> Parts:
        if layer.has(_STACKED_SCALE):
            raise UnsupportedError(
                "ModelOpt's stacks of experts are not supported, only experts that are stored apart"
            )
        return super().read(layer)

    def _suffixes(self, layer: Layer) -> tuple[str, ...]:
        return ".weight", ".weight_scale", _GLOBAL_SCALE, ".input_scale", *_CALIBRATION

    def _read(self, layer: Layer, scheme: Settings) -> Parts:
        weights = self.method.weights(scheme)
        if weights == floats.NVFP4:
            return read_nvfp4(layer, ".weight", _GLOBAL_SCALE, divides=False)
        layer.check_absent(_GLOBAL_SCALE, weights.kind)
        if weights == floats.MXFP4:
            return read_mxfp4(layer, ".weight", ".weight_scale")
        return read_fp8(layer, ".weight", ".weight_scale", weights.block_rows, weights.group_size)

    def _activation(self, layer: Layer, scheme: Settings) -> Activation | None:
        is_calibrated = scheme.text("quant_algo") in ("fp8", "nvfp4")
        if is_calibrated and not layer.has(".input_scale"):
            return None  # the same names serve layers whose inputs stay floats
        inputs = self.method.inputs(scheme)
        if inputs is None:
            return None
        scale = static_scale(layer, ".input_scale") if inputs.is_static else None
        return Activation(inputs.dtype, scale=scale)
