"""compressed-tensors: packed and plain integers, FP8, MXFP4 and NVFP4."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._arrays.safetensors import DTYPES
from precast._spec.errors import InputError, UnsupportedError
from precast._spec.quantization import Settings, Weights, compressed_tensors
from precast._spec.quantization.floats import MXFP4, NVFP4
from precast._spec.quantization.values import release
from precast._spec.weight_types import INTEGER_BITS
from precast._weights.formats import group_count, pack_rows
from precast._weights.parts import Parts
from precast.checkpoints._activation import Activation, static_scale
from precast.checkpoints._arrangements import Arrangement
from precast.checkpoints._floats import read_fp8, read_mxfp4, read_nvfp4
from precast.checkpoints._frozen import fp4_scales, round_weight
from precast.checkpoints._integers import integer_parts, stream_bytes, stream_fields, word_count
from precast.checkpoints._reader import Reader
from precast.checkpoints._tensors import FLOATS, FP8, Layer

_FIRST_WITH_BIT_STREAM = (0, 18)
_GLOBAL_SCALE, _ZEROS = ".weight_global_scale", ".weight_zero_point"
_WEIGHT_SUFFIXES = (".weight_scale", ".weight_shape", ".weight_g_idx", _GLOBAL_SCALE, _ZEROS)
_INPUT_SUFFIXES = (".input_scale", ".input_zero_point", ".input_global_scale")


class CompressedTensors(Reader[compressed_tensors.CompressedTensors]):
    def layer_names(self) -> set[str]:
        unpacked = {name for name, _ in self.tensors.layers_with_weight(("I8", *FP8))}
        return unpacked | self.tensors.layers_with(".weight_packed", ".weight_scale")

    def _suffixes(self, layer: Layer) -> tuple[str, ...]:
        fused = [f".{transform}.weight" for transform in self.method.fused_transforms]
        return _codes_suffix(layer), *_WEIGHT_SUFFIXES, *_INPUT_SUFFIXES, *fused

    def _read(self, layer: Layer, scheme: Settings) -> Parts:
        weights, numbers = self.method.weights(scheme), scheme.section("weights")
        if weights != NVFP4:
            layer.check_absent(_GLOBAL_SCALE, weights.kind)
        if weights.kind != "int":
            _check_no_zeros(layer, _ZEROS)
            if _read_g_idx(layer, numbers) is not None:
                raise UnsupportedError("float weights with act-order are not supported")
        is_float = layer.entry(_codes_suffix(layer)).dtype in FLOATS
        if is_float and self.method.may_hold_floats(scheme):
            return _read_frozen(layer, numbers, weights)
        if weights.kind == "int":
            return self._read_integers(layer, numbers, weights)
        if weights == MXFP4:
            return read_mxfp4(layer, ".weight_packed", ".weight_scale")
        if weights == NVFP4:
            return read_nvfp4(layer, ".weight_packed", _GLOBAL_SCALE, divides=True)
        return read_fp8(layer, ".weight", ".weight_scale", weights.block_rows, weights.group_size)

    def _activation(self, layer: Layer, scheme: Settings) -> Activation | None:
        inputs = self.method.inputs(scheme)
        if inputs is None:
            return None
        if not inputs.is_static:
            return Activation(inputs.dtype, inputs.group_size)
        _check_no_zeros(layer, ".input_zero_point")
        scale = static_scale(layer, ".input_scale", _codes_suffix(layer))
        return Activation(inputs.dtype, scale=scale)

    def _read_integers(self, layer: Layer, numbers: Settings, weights: Weights) -> Parts:
        bits, padded = weights.bits, False
        if layer.has(".weight_packed"):
            layer.shape(".weight_packed")
            n, k = map(int, layer.read(".weight_shape", ("I64", "I32"), (2,)))
            if min(n, k) < 1:
                raise InputError(f"weight_shape is {[n, k]}, but both must be positive")
            padded = self._has_padded_words(layer, n, k, bits)
            because = f"weight_shape {[n, k]} and num_bits={bits}"
            layer.check(".weight_packed", ("I32",), (n, _words(k, bits, padded)), because)
            packed = _read_packed_codes(layer, n, k, bits, padded)
        else:
            n, k = layer.shape(".weight")
            layer.check(".weight", ("I8",))
            packed = _read_plain_codes(layer, n, k, bits)
        scales = _read_scales(layer, n, k, weights, FLOATS)
        zeros = _read_zeros(layer, weights, scales.shape, padded)
        return _integer_parts(packed, scales, zeros, k, weights, _read_g_idx(layer, numbers, k))

    def _has_padded_words(self, layer: Layer, n: int, k: int, bits: int) -> bool:
        """Before 0.18 no code crossed a word, under the same format name."""
        if 32 % bits == 0:
            return False
        old_width, new_width = _words(k, bits, True), _words(k, bits, False)
        if old_width != new_width:
            return layer.shape(".weight_packed")[1] == old_width
        version = release(self.settings.get("version"))
        if version is None:
            raise InputError(
                f"{bits}-bit packing changed in compressed-tensors 0.18.0, and a weight {[n, k]} "
                "has the same size in both layouts: add the writer's version to the config"
            )
        return version < _FIRST_WITH_BIT_STREAM


def _read_packed_codes(layer: Layer, n: int, k: int, bits: int, padded: bool) -> NDArray[np.uint8]:
    if bits in INTEGER_BITS and not padded:
        return layer.codes(".weight_packed", Arrangement.WORD_ROWS, k, bits)
    words = layer.read(".weight_packed", ("I32",))
    if padded:
        return pack_rows((n, k), bits, lambda rows: _padded_fields(words[rows], k, bits))
    return stream_bytes(words, k, bits)


def _read_plain_codes(layer: Layer, n: int, k: int, bits: int) -> NDArray[np.uint8]:
    if bits == 8:
        return layer.codes(".weight", Arrangement.SIGNED_BYTES, k, bits)
    codes = layer.read(".weight", ("I8",))
    return pack_rows((n, k), bits, lambda rows: _offset(codes[rows], bits, "weight"))


def _read_frozen(layer: Layer, numbers: Settings, weights: Weights) -> Parts:
    n, k = layer.shape(".weight")
    scales = _read_scales(layer, n, k, weights, (*FLOATS, "F8_E4M3"))
    w = layer.read(".weight", FLOATS)
    if weights.kind == "int":
        zeros = _read_zeros(layer, weights, scales.shape, padded=False)
        g_idx = _read_g_idx(layer, numbers, k)
        packed = round_weight(w, scales, zeros, weights, g_idx)
        return _integer_parts(packed, scales, zeros, k, weights, g_idx)
    steps, global_scale = scales, None
    if weights == NVFP4:
        global_scale = layer.factor(_GLOBAL_SCALE, divides=True)
        steps = scales.astype(np.float32) / layer.factor(_GLOBAL_SCALE)
    packed = round_weight(w, steps, None, weights)
    if weights in (MXFP4, NVFP4):
        scales = fp4_scales(scales, weights)
    elif weights.block_rows is None:
        scales = scales.repeat(n, 0)
    return Parts(
        packed,
        scales,
        None,
        weights.kind,
        k,
        weights.group_size,
        block_rows=weights.block_rows or 1,
        global_scale=global_scale,
    )


def _integer_parts(
    packed: NDArray[np.uint8],
    scales: NDArray[Any],
    zeros: NDArray[np.uint8] | None,
    k: int,
    weights: Weights,
    g_idx: NDArray[Any] | None,
) -> Parts:
    if weights.block_rows is None:
        scales = scales.repeat(len(packed), 0)
        zeros = None if zeros is None else zeros.repeat(len(packed), 0)
    return integer_parts(
        packed,
        scales,
        zeros,
        bits=weights.bits,
        k=k,
        group_size=weights.group_size,
        block_rows=weights.block_rows or 1,
        g_idx=g_idx,
    )


def _codes_suffix(layer: Layer) -> str:
    return layer.one_of(".weight_packed", ".weight")


def _read_scales(
    layer: Layer, n: int, k: int, weights: Weights, dtypes: tuple[str, ...]
) -> NDArray[Any]:
    block_rows, group_size = weights.block_rows, weights.group_size
    shape = group_count(n, block_rows), group_count(k, group_size)
    because = f"a weight {[n, k]} and blocks of {block_rows or n} x {group_size or k}"
    return layer.read(".weight_scale", dtypes, shape, because)


def _check_no_zeros(layer: Layer, suffix: str) -> None:
    if layer.has(suffix) and layer.read(suffix, DTYPES).astype(np.float32).any():
        raise InputError(f"the config says symmetric, but {suffix[1:]} is not all zero")


def _read_g_idx(layer: Layer, numbers: Settings, k: int | None = None) -> NDArray[Any] | None:
    is_required = str(numbers.get("actorder")).lower() in ("group", "dynamic", "true")
    if not is_required and not layer.has(".weight_g_idx"):
        return None
    g_idx = layer.read(".weight_g_idx", ("I32", "I64"), None if k is None else (k,))
    is_placeholder = not is_required and (g_idx == -1).all()
    return None if is_placeholder else g_idx


def _read_zeros(
    layer: Layer, weights: Weights, shape: tuple[int, ...], padded: bool
) -> NDArray[np.uint8] | None:
    suffix, bits, symmetric = _ZEROS, weights.bits, weights.is_symmetric
    if symmetric and not layer.has(suffix):
        return None
    rows, groups = shape
    if layer.entry(suffix).dtype == "I32" and layer.has(".weight_packed"):
        words = layer.read(suffix, ("I32",), (_words(rows, bits, padded), groups))
        zeros = (_padded_fields if padded else stream_fields)(words.T, rows, bits).T
    else:
        zeros = _offset(layer.read(suffix, ("I8", "I32"), shape), bits, "weight_zero_point")
    if symmetric and (zeros != 2 ** (bits - 1)).any():
        raise InputError("the config says symmetric, but weight_zero_point is not all zero")
    return zeros


def _words(count: int, bits: int, padded: bool) -> int:
    return -(-count // (32 // bits)) if padded else word_count(count, bits)


def _padded_fields(words: NDArray[Any], count: int, bits: int) -> NDArray[np.uint8]:
    fields = stream_fields(words.reshape(-1, 1), 32 // bits, bits)
    return fields.reshape(len(words), -1)[:, :count]


def _offset(signed: NDArray[Any], bits: int, name: str) -> NDArray[np.uint8]:
    middle = 2 ** (bits - 1)
    if int(signed.min()) < -middle or int(signed.max()) >= middle:
        raise InputError(f"{name} has values that the config's num_bits={bits} cannot hold")
    return np.asarray(signed.astype(np.int16) + middle, np.uint8)
