"""A call of `rope` on a GPU, and the parts of it that `attention` shares."""

from __future__ import annotations

import functools
from typing import Any

from precast._operators.kernels import Kernels, find_kernels, would_be_copied
from precast._operators.matmul.activations import activation_name
from precast._operators.operands import Arrays, Form, Forms, forms_of, type_of
from precast._operators.rope.arguments import check_arrays
from precast._operators.rope.rotary import Rotary
from precast._operators.rope.vectors import run_with_vectors
from precast._spec.errors import InputError, UnsupportedError

_LARGEST_HEAD, _HEAD_MULTIPLE, TURNED_MULTIPLE = 256, 8, 16
_COPIED = ("v", "q_norm", "k_norm")
_KEPT = ("q", "k", "k_cache", "v_cache", "table")


def gpu_rope(arrays: dict[str, Any], gpu: int, rotary: Rotary, dependent_launch: bool) -> None:
    kernels = _kernels_for(gpu, forms_of(arrays))
    scalars = rotary_scalars(rotary)
    scalars["dependent_launch"] = int(bool(dependent_launch))
    if arrays["q"].shape[0] == 0:
        return
    run_with_vectors(kernels, arrays, scalars, _COPIED, _KEPT)


@functools.lru_cache(maxsize=1024)
def _kernels_for(gpu: int, forms: Forms) -> Kernels:
    """It checks the call too."""
    arrays = {name: Form(dtype, shape) for name, dtype, shape in forms}
    check_arrays(arrays)
    size = arrays["q"].shape[-1]
    if size % _HEAD_MULTIPLE or size > _LARGEST_HEAD:
        raise UnsupportedError(
            f"q has heads of size {size}, and on a GPU rope takes multiples of {_HEAD_MULTIPLE} "
            f"up to {_LARGEST_HEAD}: pass views of only the elements that turn"
        )
    check_table_width(arrays)
    dtype, cache = type_of(arrays["q"]), type_of(arrays.get("k_cache", arrays["q"]))
    return find_kernels("rope", gpu, cache=activation_name(cache), dtype=dtype)


def check_table_width(arrays: Arrays) -> None:
    if (width := arrays["table"].shape[1]) % TURNED_MULTIPLE:
        raise UnsupportedError(
            f"table turns {width} elements of a head, and a GPU's kernels turn multiples of "
            f"{TURNED_MULTIPLE}: rotate with your array library, and call attention without rotary"
        )


def rotary_scalars(rotary: Rotary) -> dict[str, Any]:
    """A table may hold many megabytes, so no call copies it."""
    if would_be_copied(rotary.table):
        raise InputError("table is not contiguous: make a contiguous copy once, and pass that")
    return {"interleaved": int(bool(rotary.interleaved)), "eps": float(rotary.eps)}
