"""`rms_norm`: from a call's arguments to a GPU's kernel or the CPU's."""

from __future__ import annotations

from typing import Any

from precast._arrays.libraries import library_of
from precast._operators.norm.arguments import read_arguments
from precast._operators.norm.cpu import cpu_norm
from precast._operators.norm.gpu import gpu_norm
from precast._operators.operands import given_arrays, gpu_of, host_views, new_array


def rms_norm(
    x: Any,
    weight: Any,
    out: Any = None,
    *,
    eps: float = 1e-6,
    residual: Any = None,
    out_dtype: Any = None,
    group_size: int | None = None,
    out_scale: Any = None,
    static_scale: Any = None,
    dependent_launch: bool = True,
) -> Any:
    """`x / sqrt(mean(x ** 2) + eps) * weight` along the last axis. `out` may be x itself.

    With a `residual`, x is first added to it in place, and that sum is normalised.

    With an `out_dtype` of "int8", "fp8_e4m3" or "fp8_e5m2", the result is the pair of `x` and
    `x_scale` that `matmul` takes. There is a scale for each token, or for each token and 128
    columns with that `group_size`. They are written to `out_scale` if that is given. A
    `static_scale` is used in their place.

    With `dependent_launch`, a GPU may start the kernel while the one before it finishes.
    """
    optional = {"out": out, "residual": residual}
    optional |= {"out_scale": out_scale, "static_scale": static_scale}
    arrays = given_arrays({"x": x, "weight": weight}, optional)
    if (gpu := gpu_of(arrays)) is not None:
        return gpu_norm(arrays, gpu, eps, out_dtype, group_size, dependent_launch)
    settings = read_arguments(arrays, eps, out_dtype, group_size)
    if out is None:
        arrays["out"] = new_array(x, x.shape, settings.storage)
    if settings.is_quantized and out_scale is None and static_scale is None:
        arrays["out_scale"] = new_array(x, settings.scales_shape(x.shape), "float32")
    written = ("out", "residual", "out_scale")
    cpu_norm(host_views(arrays, written, may_be_same=("x", "out")), settings, library_of(x))
    if settings.is_quantized:
        return arrays["out"], arrays.get("out_scale", static_scale)
    return arrays["out"]
