"""GPTQ, versions 1 and 2, as AutoGPTQ, GPTQModel and auto-round write it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._spec.errors import InputError
from precast._spec.quantization import Settings, Weights, integers
from precast._weights.formats import group_count, pack_bits, pack_rows
from precast._weights.parts import Parts, check_range
from precast.checkpoints._activation import Activation
from precast.checkpoints._arrangements import Arrangement
from precast.checkpoints._integers import integer_parts, stream_fields, word_count
from precast.checkpoints._reader import Reader
from precast.checkpoints._tensors import FLOATS, Layer

_ALL_ONES = np.uint32(0xFFFFFFFF)
_EMBEDDINGS = ("embed_tokens", "embed_in", "word_embeddings", "tok_embeddings", "embedding", "wte")

# The releases of GPTQModel that changed how version 1 stores its zero points.
_FIRST_LOSSLESS = (0, 9, 0)
_FIRST_WITH_3_BIT_FIELDS = (7, 0, 0)  # earlier ones subtract `_OLD_3_BIT_STEPS` from the words
_FIRST_WITH_LAYERS_BITS = (7, 3, 2)  # earlier ones go by the model's bits, whatever a rule says
_OLD_3_BIT_STEPS = np.array([0x24924924, 0x92492492, 0x49249249], np.uint32)


class Gptq(Reader[integers.Gptq]):
    def layer_names(self) -> set[str]:
        return self.tensors.layers_with(".qweight", ".qzeros")

    def _suffixes(self, layer: Layer) -> tuple[str, ...]:
        # The last belongs to NVFP4 activations, which `activation` refuses.
        return ".qweight", ".qzeros", ".scales", ".g_idx", ".activation_global_scale_bits"

    def _read(self, layer: Layer, scheme: Settings) -> Parts:
        weights = self.method.weights(scheme)
        bits, group_size = weights.bits, weights.group_size
        words, n = layer.shape(".qweight")
        g_idx = None
        if layer.has(".g_idx"):
            layer.shape(".g_idx", ranks=(1,))
            g_idx = layer.read(".g_idx", ("I32", "I64"))
        elif scheme.flag("desc_act") and group_size and not scheme.flag("static_groups"):
            raise InputError("the config has desc_act, but the tensor g_idx is missing")
        k = words * 32 // bits if g_idx is None else len(g_idx)
        groups = group_count(k, group_size)
        because = f"N={n}, K={k}, bits={bits} and group_size={group_size or -1}"
        layer.check(".qweight", ("I32",), (word_count(k, bits), n), because)
        scales = layer.read(".scales", FLOATS, (groups, n), because)
        qzeros = layer.read(".qzeros", ("I32",), (groups, word_count(n, bits)), because)
        zeros = self._zero_points(qzeros.view(np.uint32), n, bits, scheme)
        if self._is_embedding(layer.name, n, k):
            return _read_embedding(layer, scales, zeros, g_idx, k, weights)
        packed = layer.codes(".qweight", Arrangement.WORD_COLUMNS, k, bits)
        return integer_parts(
            packed, scales.T, zeros.T, bits=bits, k=k, group_size=group_size, g_idx=g_idx
        )

    def _activation(self, layer: Layer, scheme: Settings) -> Activation | None:
        if layer.name.rpartition(".")[2] in (*_EMBEDDINGS, "lm_head"):
            return None  # GPTQModel quantises activations only inside the decoder's blocks
        return super()._activation(layer, scheme)

    def _is_embedding(self, name: str, n: int, k: int) -> bool:
        """Whether K runs over the vocabulary, as it does in GPTQModel's embeddings."""
        last, vocab_size = name.rpartition(".")[2], self.settings.vocab_size
        if n != k and vocab_size in (n, k):
            return k == vocab_size and ("embed" in last or last in _EMBEDDINGS)
        return last in _EMBEDDINGS

    def _zero_points(
        self, words: NDArray[np.uint32], n: int, bits: int, scheme: Settings
    ) -> NDArray[np.uint8]:
        if len(words) > 1 and (words == words[0]).all():  # as in every symmetric layer
            return np.broadcast_to(self._zero_points(words[:1], n, bits, scheme), (len(words), n))
        version_1, middle = self.method.is_version_1(scheme), 2 ** (bits - 1)
        zeros = stream_fields(self._undo_offset(words, n, bits) if version_1 else words, n, bits)
        if scheme.flag("sym", default=True) and (zeros != middle).any():
            if (zeros == middle + (1 if version_1 else -1)).all():
                stated, likely = ("gptq", "gptq_v2") if version_1 else ("gptq_v2", "gptq")
                raise InputError(
                    f"the config says symmetric and {stated}, but every zero point is off by one: "
                    f"if the file is {likely}, set checkpoint_format to that"
                )
            if scheme.get("sym"):
                raise InputError(
                    f"the config says sym, but not all zero points are {middle}: "
                    "if the file is asymmetric, set sym to false"
                )
        return zeros

    def _undo_offset(self, words: NDArray[np.uint32], n: int, bits: int) -> NDArray[Any]:
        """Version 1's words of zero points, as they were before their writer subtracted."""
        release = self.method.gptqmodel_release
        if release is None or release < _FIRST_LOSSLESS:
            _check_not_overwritten(words, stream_fields(words, n, bits), bits)
            return _add_ones(words, bits)
        if release < _FIRST_WITH_LAYERS_BITS:
            bits = self.method.weights(self.settings).bits
        if bits == 3 and release < _FIRST_WITH_3_BIT_FIELDS:
            return words + np.resize(_OLD_3_BIT_STEPS, words.shape[1])
        return _add_ones(words, bits)


def _add_ones(words: NDArray[np.uint32], bits: int) -> NDArray[Any]:
    """Rows of words with 1 added to each field."""
    if bits != 3:
        # The writer subtracted from the whole word, so a zero borrowed from its neighbour.
        return words + _ALL_ONES // np.uint32(2**bits - 1)
    whole_runs = np.pad(words, ((0, 0), (0, -words.shape[1] % 3)))  # 3 words hold 32 fields
    fields = stream_fields(whole_runs, whole_runs.shape[1] // 3 * 32, bits)
    return pack_bits((fields + np.uint8(1)) & np.uint8(7), bits)


def _check_not_overwritten(words: NDArray[Any], fields: NDArray[np.uint8], bits: int) -> None:
    """AutoGPTQ stores a zero point of 0 as -1, whose sign bits cover the rest of the word."""
    minus_one = fields == 2**bits - 1
    if not minus_one.any():
        return
    word, shift = np.divmod(np.arange(fields.shape[1], dtype=np.uint32) * np.uint32(bits), 32)
    fills_word = words[:, word] >> shift == _ALL_ONES >> shift
    if (minus_one & ~fills_word).any():
        return  # AutoGPTQ cannot have written this
    if (minus_one & (shift + bits < 32))[:, :-1].any():
        raise InputError(
            "qzeros has zero points of 0 in GPTQ v1, where AutoGPTQ overwrites their neighbours "
            "beyond repair, and meta.quantizer does not name gptqmodel 0.9.0 or later: "
            "quantise the model again, symmetric or as gptq_v2"
        )


def _read_embedding(
    layer: Layer,
    scales: NDArray[Any],
    zeros: NDArray[np.uint8],
    g_idx: NDArray[Any] | None,
    tokens: int,
    weights: Weights,
) -> Parts:
    """The weight [vocabulary, hidden], in which a group is a run of rows in one column."""
    bits, block_rows = weights.bits, weights.group_size or tokens
    if g_idx is not None and not np.array_equal(g_idx, np.arange(tokens) // block_rows):
        check_range(g_idx, "g_idx", len(scales))
        scales, zeros, block_rows = scales[g_idx], zeros[g_idx], 1
    columns = stream_fields(layer.read(".qweight", ("I32",)).T, tokens, bits)
    packed = pack_rows((tokens, len(columns)), bits, lambda rows: columns[:, rows].T)
    return integer_parts(
        packed, scales, zeros, bits=bits, k=len(columns), group_size=1, block_rows=block_rows
    )
