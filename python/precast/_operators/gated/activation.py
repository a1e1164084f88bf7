"""`gated_activation`: from a call's arguments to a GPU's kernel or the CPU's."""

from __future__ import annotations

from typing import Any

from precast._arrays.libraries import library_of
from precast._operators.gated.cpu import cpu_activation
from precast._operators.kernels import find_kernels
from precast._operators.operands import (
    Arrays,
    check_array,
    given_arrays,
    gpu_of,
    host_views,
    new_array,
    type_of,
)
from precast._spec.dtypes import HALF_TYPES
from precast._spec.epilogues import FUNCTION_CODES, FUNCTIONS
from precast._spec.errors import InputError


def gated_activation(
    gate: Any, up: Any, out: Any = None, *, function: str = "silu", dependent_launch: bool = True
) -> Any:
    """`function(gate) * up` of two float16 or bfloat16 matrices [T, I], rounded once.

    They may have any strides, such as those of a product's halves or alternating columns.
    `function` is one of `matmul`'s epilogues. With `dependent_launch`, the kernel may start while
    the one before it finishes.
    """
    arrays = given_arrays({"gate": gate, "up": up}, {"out": out})
    code, gpu = function_code(function), gpu_of(arrays)
    check_arrays(arrays)
    if gpu is not None and gate.shape[1] > 0:
        scalars = {"function": code, "dependent_launch": int(bool(dependent_launch))}
        return find_kernels("gated_activation", gpu, dtype=type_of(gate)).run(arrays, scalars)
    if out is None:
        arrays["out"] = new_array(gate, gate.shape, type_of(gate))
    if gpu is None:
        cpu_activation(host_views(arrays, ("out",)), function, library_of(gate))
    return arrays["out"]


def check_arrays(arrays: Arrays) -> None:
    check_array(arrays, "gate", HALF_TYPES, ("T", "I"))
    for name in ("up", "out"):
        check_array(arrays, name, [type_of(arrays["gate"])], arrays["gate"].shape)


def function_code(function: object) -> int:
    if not isinstance(function, str) or function not in FUNCTIONS:
        raise InputError(f"function is {function!r}: use one of {', '.join(FUNCTIONS)}")
    return FUNCTION_CODES[function]
