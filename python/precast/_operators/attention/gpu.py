"""A call of `attention` on a GPU."""

from __future__ import annotations

import functools
from typing import Any

from precast._operators.attention.arguments import Settings, check_arrays
from precast._operators.kernels import Kernels, find_kernels, would_be_copied
from precast._operators.matmul.activations import activation_name
from precast._operators.operands import Arrays, Form, Forms, forms_of, new_array, type_of
from precast._operators.rope.gpu import check_table_width, rotary_scalars
from precast._operators.rope.vectors import run_with_vectors
from precast._spec.errors import UnsupportedError
from precast._spec.signature import LARGEST_INT32

HEAD_SIZES = (64, 96, 128, 256)  # those that a catalog may list
_STRIDED = {"q", "k", "v", "new_k", "new_v", "out", "page_table"}
_COPIED = ("q", "new_k", "new_v", "q_norm", "k_norm")
_KEPT = ("k", "v", "out", "table")


def gpu_attention(arrays: dict[str, Any], gpu: int, settings: Settings) -> Any:
    kernels = _kernels_for(gpu, forms_of(arrays))
    q, out = arrays["q"], arrays.get("out")
    scalars = scalars_of(settings, q.shape[-1])
    if 0 in q.shape:
        return new_array(q, q.shape, type_of(q)) if out is None else out
    if settings.read_ahead and "new_k" in arrays and not _needs_copies(arrays):
        scalars["read_ahead"] = 1
    y = run_with_vectors(kernels, arrays, scalars, _COPIED, _KEPT)
    return y[0] if out is None and "query_starts" in arrays else y


def _needs_copies(arrays: Arrays) -> bool:
    """The kernel that copies an array would come just before, and write what is read ahead."""
    return any(would_be_copied(arrays[name]) for name in arrays.keys() - _STRIDED)


def scalars_of(settings: Settings, head_size: int) -> dict[str, Any]:
    """The kernels take 0 for a setting that is absent."""
    window = settings.window or 0
    scalars = {
        "scale": settings.scale_for(head_size),
        "causal": int(settings.causal),
        "window": window if window < LARGEST_INT32 else 0,  # No key is that far away.
        "soft_cap": settings.soft_cap or 0.0,
        "max_queries": min(settings.max_queries or 0, LARGEST_INT32),
        "batch_invariant": int(settings.batch_invariant),
        "dependent_launch": int(settings.dependent_launch),
    }
    if settings.rotary is not None:
        scalars |= rotary_scalars(settings.rotary)
    return scalars


@functools.lru_cache(maxsize=1024)
def _kernels_for(gpu: int, forms: Forms) -> Kernels:
    """It checks the call too."""
    arrays = {name: Form(dtype, shape) for name, dtype, shape in forms}
    check_arrays(arrays)
    if (size := arrays["q"].shape[-1]) not in HEAD_SIZES:
        raise UnsupportedError(
            f"q has heads of size {size}, and on a GPU attention takes "
            f"{', '.join(map(str, HEAD_SIZES))}: pad smaller heads with zeros to one of those, "
            "and pass their own scale"
        )
    if "table" in arrays:
        check_table_width(arrays)
    return find_kernels(
        "attention",
        gpu,
        appends="new_k" in arrays,
        cache=activation_name(type_of(arrays["k"])),
        dtype=type_of(arrays["q"]),
        head_size=size,
    )
