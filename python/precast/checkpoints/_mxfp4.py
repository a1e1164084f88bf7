"""MXFP4 as gpt-oss stores it."""

from precast._spec.errors import InputError
from precast._spec.quantization import Settings, methods
from precast._weights.parts import Parts
from precast.checkpoints._floats import fp4_parts
from precast.checkpoints._reader import Reader
from precast.checkpoints._tensors import Layer

_SUFFIXES = ("_blocks", ".blocks", "_scales", ".scales")


class Mxfp4(Reader[methods.Mxfp4]):
    def layer_names(self) -> set[str]:
        return self.tensors.layers_with(*_SUFFIXES)

    def _suffixes(self, layer: Layer) -> tuple[str, ...]:
        return _SUFFIXES

    def _read(self, layer: Layer, scheme: Settings) -> Parts:
        codes, scale = layer.one_of("_blocks", ".blocks"), layer.one_of("_scales", ".scales")
        *rows, _, block_bytes = layer.shape(codes, ranks=(3, 4))
        if block_bytes != 16:
            raise InputError(f"its blocks have {block_bytes} bytes, but MXFP4's have 16")
        return fp4_parts(layer, layer.read(codes, ("U8",)).reshape(*rows, -1), scale, "mxfp4")
