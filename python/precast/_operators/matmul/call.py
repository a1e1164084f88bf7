"""`matmul`: from a call's arguments to the CPU's call, or to an array library's GPU call."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from precast._operators.matmul.activations import result_type_name
from precast._operators.matmul.cpu import cpu_matmul
from precast._operators.matmul.epilogues import epilogue_of
from precast._operators.matmul.gpu import GPU_CALLS, gpu_call_for
from precast._operators.matmul.preparation import PreparedWeight, refuse_unprepared
from precast._spec.dtypes import DTYPE_CODES

_RESULT_CODES: dict[Any, int] = {}  # by each spelling that has been used


def matmul(
    x: Any,
    weight: PreparedWeight,
    bias: Any = None,
    out: Any = None,
    *,
    x_scale: Any = None,
    out_dtype: Any = None,
    epilogue: str | None = None,
    residual: Any = None,
    gate: Any = None,
) -> Any:
    """`x [..., K] @ weight.T + bias`, as the same kind of array as x, on x's current stream.

    For an 8- or 4-bit activation type, x either has that type and is multiplied by `x_scale`, or
    is float16 or bfloat16 and is quantised in the call, by `x_scale` if that is given.
    The result has the type of `out`, or else `out_dtype`, or else that of a 16-bit x, or else that
    of a float bias, residual or gate, or else bfloat16.

    A float result may be `epilogue(x @ weight.T + bias + residual) * gate`, rounded once.
    `epilogue` is "relu", "gelu", "gelu_tanh", "silu", "sigmoid" or "hardswish". Pass at most one
    of `residual` and `gate`. It has the result's shape and type, and may be `out` itself.
    """
    if type(weight) is not PreparedWeight:
        refuse_unprepared(weight)
    is_plain = epilogue is None and residual is None and gate is None
    fused = None if is_plain else epilogue_of(epilogue, residual, gate)
    if weight._on_cpu is not None:
        return cpu_matmul(
            x,
            weight._on_cpu,
            weight._kind,
            bias=bias,
            out=out,
            x_scale=x_scale,
            out_dtype=out_dtype,
            epilogue=fused,
        )
    call = GPU_CALLS.get(type(x)) or gpu_call_for(x)
    result = 0 if out_dtype is None else result_code(out_dtype)
    return call(x, weight._site, weight._address, bias, out, x_scale, result, fused)


def result_code(out_dtype: Any) -> int:
    try:
        return _RESULT_CODES[out_dtype]
    except (KeyError, TypeError):
        code = DTYPE_CODES[result_type_name(out_dtype)]
    if isinstance(out_dtype, Hashable):
        _RESULT_CODES[out_dtype] = code
    return code
