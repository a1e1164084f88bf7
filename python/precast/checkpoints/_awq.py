"""AWQ in its GEMM layout."""

from precast._spec.errors import InputError
from precast._spec.quantization import Settings, integers
from precast._weights.formats import group_count
from precast._weights.parts import Parts
from precast.checkpoints._arrangements import Arrangement, awq_fields
from precast.checkpoints._integers import integer_parts
from precast.checkpoints._reader import Reader
from precast.checkpoints._tensors import FLOATS, Layer


class Awq(Reader[integers.Awq]):
    def layer_names(self) -> set[str]:
        return self.tensors.layers_with(".qweight", ".qzeros")

    def _suffixes(self, layer: Layer) -> tuple[str, ...]:
        return ".qweight", ".qzeros", ".scales", ".g_idx"

    def _read(self, layer: Layer, scheme: Settings) -> Parts:
        weights = self.method.weights(scheme)
        group_size = weights.group_size
        k, words = layer.shape(".qweight")
        n, groups = 8 * words, group_count(k, group_size)
        because = f"N={n}, K={k} and group_size={group_size or -1}"
        scales = layer.read(".scales", FLOATS, (groups, n), because)
        zeros = awq_fields(layer.read(".qzeros", ("I32",), (groups, words), because))
        if weights.is_symmetric and (zeros != 8).any():
            raise InputError("the config has zero_point false, but not all zero points are 8")
        g_idx = layer.read(".g_idx", ("I32", "I64"), (k,)) if layer.has(".g_idx") else None
        layer.check(".qweight", ("I32",))
        packed = layer.codes(".qweight", Arrangement.AWQ, k, 4)
        return integer_parts(
            packed, scales.T, zeros, bits=4, k=k, group_size=group_size, g_idx=g_idx
        )
