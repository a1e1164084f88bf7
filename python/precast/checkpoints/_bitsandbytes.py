"""bitsandbytes' 4-bit layers, with single or double quantisation."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._arrays.safetensors import DTYPES
from precast._spec.errors import InputError
from precast._spec.quantization import Settings, methods
from precast._spec.quantization.values import parse_json
from precast._weights.formats import NF4_VALUES, group_count, pack_rows, packed_bytes
from precast._weights.parts import Parts
from precast.checkpoints._reader import Reader
from precast.checkpoints._tensors import FLOATS, Layer

_STATES = tuple(f".weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))


class Bitsandbytes(Reader[methods.Bitsandbytes]):
    def layer_names(self) -> set[str]:
        return self.tensors.layers_with(*_STATES, ".weight.absmax", ".SCB")

    def _suffixes(self, layer: Layer) -> tuple[str, ...]:
        tables = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
        return ".weight", *_STATES, *(f".weight.{table}" for table in tables)

    def _read(self, layer: Layer, scheme: Settings) -> Parts:
        state = self._read_state(layer)
        (n, k), block = state.block("shape"), _positive(state, "blocksize")
        # Whatever type the tensor is labelled with, it holds bytes.
        stream = layer.read(".weight", DTYPES).reshape(-1).view(np.uint8)
        if len(stream) != packed_bytes(n * k, 4):
            raise InputError(
                f"weight has {len(stream)} bytes, but the quant_state's shape {[n, k]} "
                f"calls for {packed_bytes(n * k, 4)}"
            )
        packed = pack_rows((n, k), 4, lambda rows: _codes(stream, rows, k))

        # Blocks may cross rows, but a run of this many columns never crosses a block.
        group_size = math.gcd(k, block)
        absmax = _read_absmax(layer, state, group_count(n * k, block))
        scales = absmax.repeat(min(block, n * k) // group_size)[: n * k // group_size].reshape(
            n, -1
        )
        table = layer.read(".weight.quant_map", FLOATS, (16,)).astype(np.float32)
        if tuple(table.tolist()) == NF4_VALUES:
            return Parts(packed, scales, None, "nf4", k, group_size)
        return Parts(packed, scales, None, "table4", k, group_size, table=table)

    def _read_state(self, layer: Layer) -> Settings:
        text = layer.read(layer.one_of(*_STATES), ("U8",)).tobytes()
        state = Settings(parse_json(text, "the quant_state"))
        stored = state.text("quant_type")
        if (stated := self.settings.text("bnb_4bit_quant_type", default=stored)) != stored:
            raise InputError(f"the config has bnb_4bit_quant_type {stated}, but it is {stored}")
        return state


def _codes(stream: NDArray[np.uint8], rows: slice, k: int) -> NDArray[np.uint8]:
    """Some rows of a matrix that is stored flat, high nibble first."""
    first, count = rows.start * k, (rows.stop - rows.start) * k
    pairs = stream[first // 2 : packed_bytes(first + count, 4)]
    nibbles: NDArray[np.uint8] = np.stack([pairs >> 4, pairs & 15], axis=1).reshape(-1)
    return nibbles[first % 2 :][:count].reshape(-1, k)


def _read_absmax(layer: Layer, state: Settings, blocks: int) -> NDArray[Any]:
    because = "the quant_state's shape and blocksize"
    if state.get("nested_blocksize") is None:
        return layer.read(".weight.absmax", FLOATS, (blocks,), because)
    run, offset = _positive(state, "nested_blocksize"), state.get("nested_offset")
    if type(offset) not in (int, float):
        raise InputError(f"the quant_state's nested_offset is {offset!r}, but must be a number")
    codes = layer.read(".weight.absmax", ("U8",), (blocks,), because)
    table = layer.read(".weight.nested_quant_map", ("F32",), (256,))
    scales = layer.read(".weight.nested_absmax", ("F32",), (group_count(blocks, run),), because)
    return np.asarray(table[codes] * scales[np.arange(blocks) // run] + np.float32(offset))


def _positive(state: Settings, key: str) -> int:
    if (size := state.integer(key)) < 1:
        raise InputError(f"the quant_state's {key} is {size}, but must be positive")
    return size
