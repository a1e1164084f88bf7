"""`matmul` for a weight that was prepared on the CPU: the NumPy reference, with a GPU's rules."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import BFLOAT16, to_numpy
from precast._arrays.libraries import about_to_write, library_of
from precast._operators.matmul.activations import (
    activation_values,
    has_integer_sums,
    quantize_activations,
    result_type_name,
    usual_result_type,
)
from precast._operators.matmul.epilogues import Epilogue
from precast._operators.matmul.reference import reference_matmul
from precast._spec.dtypes import ACTIVATION_TYPES, FLOAT_RESULTS, HALF_TYPES, INTEGER_RESULTS
from precast._spec.epilogues import OPERAND_CODES
from precast._spec.errors import InputError, UnsupportedError
from precast._weights import QuantizedWeight
from precast._weights.parts import Parts

_DLPACK_HOSTS = (1, 3)  # the CPU, and pinned memory


def cpu_matmul(
    x: Any,
    weight: QuantizedWeight,
    activation: str,
    bias: Any,
    out: Any,
    *,
    activation_group_size: int | None = None,
    x_scale: Any = None,
    out_dtype: Any = None,
    epilogue: Epilogue | None = None,
) -> Any:
    library, parts = library_of(x), weight._parts
    given = {"x": x, "bias": bias, "x_scale": x_scale, "out": out}
    given |= epilogue.operands() if epilogue else {}
    arrays = {n: host_view(a, n, library) for n, a in given.items() if a is not None or n == "x"}
    types = {name: array.dtype.name for name, array in arrays.items()}
    _check_x(arrays["x"], parts.k, activation)
    _check_x_scale(types, activation, activation_group_size)
    result_type = _result_type(types, out_dtype)
    if result_type in INTEGER_RESULTS:
        _check_integer_result(types, parts, activation, activation_group_size, result_type)
    _check_bias(types, result_type)
    if epilogue:
        epilogue = epilogue.converted(lambda _, name: arrays[name])
        epilogue.check([*arrays["x"].shape[:-1], weight.shape[0]], result_type, types)

    values = _values_of_x(arrays, parts, activation, activation_group_size)
    y = _multiply(values, weight, arrays.get("bias"), epilogue, result_type)
    return deliver(y, x, out, arrays)


def deliver(y: NDArray[Any], x: Any, out: Any, arrays: dict[str, NDArray[Any]]) -> Any:
    """y as an array like x, or else in `out`. `arrays` has a view of each of the call's arrays."""
    if out is None:
        return _like(x, y)
    library, target = library_of(x), arrays.pop("out")
    if library == "jax" or not target.flags.writeable:
        raise InputError("out is immutable: leave it unset, and use the result")
    if library is None and not out.dtype.isnative:
        raise InputError("out has a foreign byte order: pass an array in this machine's order")
    if target.shape != y.shape:
        raise InputError(f"out has shape {list(target.shape)}: pass one of shape {list(y.shape)}")
    if overlaps_itself(target):
        raise InputError("out overlaps itself, as an expanded array does: pass a contiguous out")
    for name, array in arrays.items():
        _check_apart(target, array, name)
    about_to_write(out)
    target[...] = y
    return out


def host_view(array: Any, name: str, library: str | None) -> NDArray[Any]:
    if library_of(array) != library or not (library or isinstance(array, np.ndarray)):
        raise InputError(f"{name} is a {type(array).__name__}: pass a {library or 'NumPy'} array")
    if not is_on_host(array, library):
        raise InputError(
            f"{name} is not on the CPU, but the weight is: prepare the weight on {name}'s device"
        )
    return to_numpy(array, name)


def _check_x(x: NDArray[Any], k: int, activation: str) -> None:
    row = ACTIVATION_TYPES[activation]
    own_types = ("uint8", "int8") if row.bits == 4 else (row.storage,)
    accepted = own_types if row.bits == 16 else (*own_types, *HALF_TYPES)
    if x.dtype.name not in accepted:
        raise InputError(
            f"x is {x.dtype.name}, but the weight was prepared for {activation}: convert x to "
            f"{' or '.join(accepted)}, or prepare the weight with another activation type"
        )
    is_packed = row.bits == 4 and x.dtype.name in own_types
    columns = -(-k // 2) if is_packed else k
    if x.shape[-1:] != (columns,):
        raise InputError(
            f"x has shape {list(x.shape)}, but the weight has K = {k}: "
            f"pass x of shape [..., {columns}]{', with two codes in a byte' * is_packed}"
        )


def _check_x_scale(types: dict[str, str], activation: str, group_size: int | None) -> None:
    if "x_scale" not in types:
        if group_size is not None and types["x"] not in HALF_TYPES:
            raise InputError(
                f"x is {activation} already, and the weight was prepared with "
                f"activation_group_size={group_size}: pass x's scales as x_scale"
            )
    elif activation in HALF_TYPES:
        raise InputError(
            f"{activation} activations have no scales: leave x_scale out, "
            "or prepare the weight with an 8-bit activation type"
        )
    elif types["x_scale"] != "float32":
        raise InputError(f"x_scale is {types['x_scale']}: convert it to float32")


def _result_type(types: dict[str, str], out_dtype: Any) -> str:
    asked = None if out_dtype is None else result_type_name(out_dtype)
    if "out" in types:
        if types["out"] not in FLOAT_RESULTS + INTEGER_RESULTS:
            names = ", ".join(FLOAT_RESULTS + INTEGER_RESULTS)
            raise InputError(f"out is {types['out']}: pass an array of one of {names}")
        if asked not in (None, types["out"]):
            raise InputError(f"out is {types['out']}, but out_dtype is {asked}: pass only one")
        return types["out"]
    return asked or usual_result_type(types)


def _check_integer_result(
    types: dict[str, str], parts: Parts, activation: str, group_size: int | None, result_type: str
) -> None:
    if types["x"] in HALF_TYPES or "x_scale" in types:
        raise InputError(
            f"an {result_type} result needs an integer x without x_scale: "
            "pass such an x, or ask for a float result"
        )
    if not has_integer_sums(parts, activation, group_size):
        raise InputError(
            f"an {result_type} result needs integer activations, and a per-channel integer weight "
            "whose scales are all 1: ask for a float result"
        )


def _check_bias(types: dict[str, str], result_type: str) -> None:
    accepted = ["int32" if result_type in INTEGER_RESULTS else result_type]
    if types["x"] in HALF_TYPES and types["x"] != result_type:
        accepted.append(types["x"])
    if "bias" in types and types["bias"] not in accepted:
        raise InputError(
            f"bias is {types['bias']}, but the result is {result_type}: "
            f"convert bias to {' or '.join(accepted)}, or pass another out_dtype"
        )


def _values_of_x(
    arrays: dict[str, NDArray[Any]], parts: Parts, activation: str, group_size: int | None
) -> NDArray[Any]:
    x, scales = arrays["x"], arrays.get("x_scale")
    if activation in HALF_TYPES:
        return x
    if x.dtype.name in HALF_TYPES:
        x, scales = quantize_activations(x, activation, group_size, parts.group_offset, scales)
    return activation_values(x, activation, parts.k, group_size, parts.group_offset, scales)


def _multiply(
    x: NDArray[Any],
    weight: QuantizedWeight,
    bias: NDArray[Any] | None,
    epilogue: Epilogue | None,
    result_type: str,
) -> NDArray[Any]:
    if result_type in FLOAT_RESULTS:
        sums = reference_matmul(x, weight, bias)
        with np.errstate(over="ignore"):
            return (epilogue.apply(sums) if epilogue else sums).astype(result_type, copy=False)
    # float64 holds every such sum exactly.
    sums = reference_matmul(x, weight, None if bias is None else bias.astype(float), np.float64)
    limits = np.iinfo(np.dtype(result_type))
    saturated: NDArray[Any] = np.clip(sums, limits.min, limits.max)
    if result_type == "int32" and (saturated != sums).any():
        raise UnsupportedError("a sum is beyond int32's range: ask for a float32 result")
    return saturated.astype(result_type)


def _check_apart(out: NDArray[Any], array: NDArray[Any], name: str) -> None:
    if not np.shares_memory(out, array):
        return
    if name not in OPERAND_CODES:
        raise InputError(f"out overlaps {name}: give out memory of its own")
    axes = zip(out.shape, out.strides, array.strides, strict=True)
    if out.ctypes.data != array.ctypes.data or any(size > 1 and a != b for size, a, b in axes):
        raise InputError(
            f"out overlaps {name} without being the same array: "
            f"pass {name} itself as out, or give out memory of its own"
        )


def overlaps_itself(array: NDArray[Any]) -> bool:
    """Each axis must step over everything that the axes with shorter strides reach."""
    reach = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < reach:
            return array.size > 0
        reach += stride * (size - 1)
    return False


def is_on_host(array: Any, library: str | None) -> bool:
    try:
        return library is None or array.__dlpack_device__()[0] in _DLPACK_HOSTS
    except (AttributeError, BufferError, TypeError, ValueError):
        return False


def _like(x: Any, y: NDArray[Any]) -> Any:
    library = library_of(x)
    if library == "torch":
        torch = sys.modules["torch"]
        if y.dtype == BFLOAT16:  # which torch cannot take from NumPy
            return torch.from_numpy(y.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(y)
    return sys.modules["jax"].device_put(y, x.device) if library == "jax" else y
