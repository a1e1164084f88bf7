"""`gated_matmul`: a product whose columns alternate between a gate and its up projection."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from precast._operators.gated.activation import function_code, gated_activation
from precast._operators.gated.fused import can_take, fused_operator, run_fused
from precast._operators.matmul.activations import result_type_name, usual_result_type
from precast._operators.matmul.call import matmul
from precast._operators.matmul.preparation import PreparedWeight, refuse_unprepared
from precast._operators.operands import Arrays, check_array, given_arrays, gpu_of, type_of
from precast._packs.pack import Site, WeightKind
from precast._spec.dtypes import HALF_TYPES
from precast._spec.errors import InputError


def gated_matmul(
    x: Any,
    weight: PreparedWeight,
    bias: Any = None,
    out: Any = None,
    *,
    function: str = "silu",
    x_scale: Any = None,
    out_dtype: Any = None,
) -> Any:
    """`function(y[:, 0::2]) * y[:, 1::2]`, where y is the 16-bit `matmul` of x [T, K].

    `weight` [2 I, K] is prepared from the result of `interleave`, and `bias` [2 I] alternates as
    its rows do. The result is [T, I]. It takes one launch where the pack has a fused kernel, and
    otherwise two, which give the same bits. The other arguments are those of `matmul`.
    """
    if type(weight) is not PreparedWeight:
        refuse_unprepared(weight)
    arrays = given_arrays({"x": x}, {"bias": bias, "out": out, "x_scale": x_scale})

    def product(dtype: str) -> Any:
        return matmul(x, weight, bias, x_scale=x_scale, out_dtype=dtype)

    place = None if weight._on_cpu is not None else (weight._site, weight._address)
    return run_gated(weight._kind, place, arrays, function, out_dtype, product)


def takes_one_launch(weight: PreparedWeight, tokens: int, function: str) -> bool:
    """For a call with a contiguous x and out."""
    if weight._on_cpu is not None or weight.shape[0] % 16:
        return False
    return fused_operator(weight._site, weight._kind, tokens, function) is not None


def run_gated(
    kind: WeightKind,
    place: tuple[Site, int] | None,
    arrays: Arrays,
    function: str,
    out_dtype: Any,
    product: Callable[[str], Any],
) -> Any:
    """`place` has a weight's site and address on a GPU. `product(dtype)` is the plain matmul."""
    gpu = gpu_of(arrays)
    dtype = checked_result_type(kind, arrays, function, out_dtype)
    if place is not None and gpu == place[0].ordinal and dtype == kind.activation:
        site, address = place
        operator = fused_operator(site, kind, arrays["x"].shape[0], function)
        if operator is not None and can_take(kind, arrays):
            return run_fused(operator, site, kind, address, arrays, function)
    y = product(dtype)
    gate, up, out = y[:, 0::2], y[:, 1::2], arrays.get("out")
    return gated_activation(
        gate, up, out, function=function, dependent_launch=kind.dependent_launch
    )


def checked_result_type(kind: WeightKind, arrays: Arrays, function: str, out_dtype: Any) -> str:
    """It checks what the matmul does not."""
    function_code(function)
    if kind.n % 2:
        raise InputError(
            f"the weight has {kind.n} rows, which make no pairs: prepare the result of "
            "precast.interleave(gate, up)"
        )
    check_array(arrays, "x", [type_of(arrays["x"])], ("T", "K"))
    types = {name: type_of(array) for name, array in arrays.items()}
    asked = types.get("out") if out_dtype is None else result_type_name(out_dtype)
    if (dtype := asked or usual_result_type(types)) not in HALF_TYPES:
        raise InputError(f"the result cannot be {dtype}: ask for float16 or bfloat16")
    check_array(arrays, "out", [dtype], (arrays["x"].shape[0], kind.n // 2))
    return dtype
