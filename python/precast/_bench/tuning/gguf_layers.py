"""The layers of a GGUF file, each as it is stored and as `precast.llm` joins it to others."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from precast._bench.tuning.wanted import Layer, dense, kind_of
from precast._packs.pack import WeightKind
from precast._spec.decoders import Experts
from precast._spec.errors import InputError, UnsupportedError
from precast._spec.weight_types import WEIGHT_TYPES, kernel_type_name
from precast.checkpoints import _open_gguf

if TYPE_CHECKING:
    from precast.checkpoints._gguf.checkpoint import GgufCheckpoint
    from precast.checkpoints._gguf.header import Tensor

_FLOATS = ("F16", "BF16", "F32", "F64")
_JOINED = (("attn_q", "attn_k", "attn_v"), ("ffn_gate", "ffn_up"))


def layers_in_gguf(path: Path, dtype: str) -> list[Layer]:
    file = _open_gguf(path)
    tensors = {name.removesuffix(".weight"): item for name, item in file._tensors().items()}
    blocks: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if name.startswith("blk.") and tensor.name != name and all(tensor.shape):
            block, _, part = name.rpartition(".")
            blocks.setdefault(block, {})[part] = tensor
    layers: list[Layer] = []
    for parts in blocks.values():
        layers += _matrices({k: v for k, v in parts.items() if len(v.shape) == 2}, dtype)
        layers += _experts({k: v for k, v in parts.items() if len(v.shape) == 3}, file, dtype)
    head = tensors.get("output", tensors.get("token_embd"))
    if head is not None and len(head.shape) == 2 and all(head.shape):
        vocabulary, hidden = head.shape
        layers.append(Layer((_kind(head, dtype),), (vocabulary, hidden), dtype, is_head=True))
    if not layers:
        raise InputError(f"{path} has no layers of a language model: pass the file of one")
    return layers


def _matrices(parts: dict[str, Tensor], dtype: str) -> Iterator[Layer]:
    """Neighbours are joined where they are quantised alike."""
    runs = [[tensor] for tensor in parts.values()]
    for names in _JOINED:
        present = (parts[name] for name in names if name in parts)
        runs += [list(run) for _, run in itertools.groupby(present, lambda t: _kind(t, dtype))]
    for run in runs:
        shape = sum(tensor.shape[0] for tensor in run), run[0].shape[1]
        yield Layer((_kind(run[0], dtype),), shape, dtype)


def _experts(stacks: dict[str, Tensor], file: GgufCheckpoint, dtype: str) -> Iterator[Layer]:
    """One set of kernels serves all of a layer's stacks, so it must hold the finest of them."""
    top_k = file.metadata.get(f"{file.metadata.get('general.architecture')}.expert_used_count")
    names = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
    if type(top_k) is not int or top_k < 1 or not stacks.keys() >= set(names):
        return
    kinds = [_kind(stacks[name], dtype) for name in names]
    finest = min(kinds, key=lambda kind: (not kind.dtype.endswith("f"), kind.group_size or 0))
    count, hidden, inner = stacks[names[-1]].shape
    yield Layer((finest,), Experts(hidden, inner, count, top_k), dtype)


def _kind(tensor: Tensor, dtype: str) -> WeightKind:
    # Imported here, since it needs the optional package that has opened the file.
    from precast.checkpoints._gguf.blocks import BLOCK_TYPES

    if tensor.type_name in _FLOATS:
        return dense(dtype)
    if (block_type := BLOCK_TYPES.get(tensor.type_name)) is None:
        raise UnsupportedError(
            f"{tensor.name} has the type {tensor.type_name}, which is not supported: use another "
            "file of this model, such as its Q4_K_M"
        )
    code_type = WEIGHT_TYPES[block_type.dtype]
    # Unsigned codes have offsets there, and never integer zero points.
    name = kernel_type_name(code_type, has_float_zeros=code_type.has_zeros)
    return kind_of(name, block_type.group_size, dtype)
