"""`rms_norm` on a GPU, whose kernels take arrays of two or three axes."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

from precast._arrays.libraries import about_to_write, library_of
from precast._operators.kernels import Kernels, find_kernels
from precast._operators.norm.arguments import read_arguments
from precast._operators.operands import Form, Forms, forms_of, type_of

_BY_ROW = ("x", "residual", "out", "out_scale")


def gpu_norm(
    arrays: dict[str, Any],
    gpu: int,
    eps: object,
    out_dtype: object,
    group_size: object,
    dependent_launch: bool,
) -> Any:
    try:
        kernels, checked_eps = _plan(forms_of(arrays), gpu, eps, out_dtype, group_size)
    except TypeError:  # The cache cannot hash an argument such as a list.
        read_arguments(arrays, eps, out_dtype, group_size)  # which says what is wrong with it
        raise
    scalars = {"eps": checked_eps, "dependent_launch": int(bool(dependent_launch))}
    static_scale = arrays.get("static_scale")
    if len(arrays["x"].shape) in (2, 3):
        results = kernels.run(arrays, scalars)
    else:
        results = _run_with_three_axes(kernels, arrays, scalars)
    return results if static_scale is None else (results, static_scale)


@functools.lru_cache(maxsize=1024, typed=True)
def _plan(
    forms: Forms, gpu: int, eps: object, out_dtype: object, group_size: object
) -> tuple[Kernels, float]:
    arrays = {name: Form(dtype, shape) for name, dtype, shape in forms}
    settings = read_arguments(arrays, eps, out_dtype, group_size)
    if not settings.is_quantized:
        scaling = "none"
    elif "static_scale" in arrays:
        scaling = "static"
    else:
        scaling = "group" if settings.group_size else "token"
    kernels = find_kernels(
        "rms_norm",
        gpu,
        batched=len(arrays["x"].shape) != 2,
        dtype=type_of(arrays["x"]),
        result=settings.result,
        scaling=scaling,
    )
    return kernels, settings.eps


def _run_with_three_axes(kernels: Kernels, arrays: dict[str, Any], scalars: dict[str, Any]) -> Any:
    """An array whose first axes cannot be merged is copied, and if it is written, copied back."""
    rows = tuple(arrays["x"].shape[:-1])
    merged_rows = math.prod(rows[:-1]), math.prod(rows[-1:])
    merged = {
        name: array.reshape(*merged_rows, array.shape[-1]) if name in _BY_ROW else array
        for name, array in arrays.items()
    }
    results = kernels.run(merged, scalars)
    for name in _BY_ROW[1:]:
        if name in arrays and not _has_merged_view(arrays[name]):
            _copy(merged[name].reshape(arrays[name].shape), about_to_write(arrays[name], name))

    def restored(name: str, result: Any) -> Any:
        return arrays[name] if name in arrays else result.reshape(*rows, result.shape[-1])

    if isinstance(results, tuple):
        return restored("out", results[0]), restored("out_scale", results[1])
    return restored("out", results)


def _has_merged_view(array: Any) -> bool:
    strides = array.stride() if library_of(array) == "torch" else array.strides
    axes = [axis for axis in zip(array.shape[:-2], strides, strict=False) if axis[0] > 1]
    return all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(axes))


def _copy(source: Any, target: Any) -> None:
    """A kernel records no gradient, and so nor does this."""
    (target.detach() if library_of(target) == "torch" else target)[...] = source
