"""`matmul` for a weight that was prepared on the CPU: its kernels, or else the NumPy reference."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import BFLOAT16, to_numpy, type_name
from precast._arrays.libraries import about_to_write, library_of
from precast._operators.cpu_steps import Steps, is_recording, perform, team_of
from precast._operators.matmul.activations import (
    activation_values,
    broadcast_scales,
    quantize_activations,
    result_type_name,
    usual_result_type,
)
from precast._operators.matmul.cpu_weight import CpuWeight
from precast._operators.matmul.epilogues import Epilogue
from precast._operators.matmul.reference import reference_matmul
from precast._packs.pack import WeightKind
from precast._spec.dtypes import ACTIVATION_TYPES, FLOAT_RESULTS, HALF_TYPES, INTEGER_RESULTS
from precast._spec.epilogues import OPERAND_CODES
from precast._spec.errors import InputError, UnsupportedError
from precast._weights import QuantizedWeight
from precast._weights.formats import group_count

_DLPACK_HOSTS = (1, 3)  # the CPU, and pinned memory
_HALVES = tuple(map(np.dtype, HALF_TYPES))
# The types of x in a plain call, for each activation.
_PLAIN_TYPES = {"int8": _HALVES, **{dtype.name: (dtype,) for dtype in _HALVES}}

Views = dict[str, NDArray[Any]]


def cpu_matmul(
    x: Any,
    weight: CpuWeight | QuantizedWeight,
    kind: WeightKind,
    bias: Any,
    out: Any,
    *,
    x_scale: Any = None,
    out_dtype: Any = None,
    epilogue: Epilogue | None = None,
) -> Any:
    """A portable weight takes the reference."""
    is_plain = out is None and x_scale is None and out_dtype is None and epilogue is None
    if is_plain and type(weight) is CpuWeight:
        result = _plain_matmul(x, weight, kind, bias)
        if result is not None:
            return result
    library = library_of(x)
    given = {"x": x, "bias": bias, "x_scale": x_scale, "out": out}
    given |= epilogue.operands() if epilogue else {}
    arrays = {n: host_view(a, n, library) for n, a in given.items() if a is not None or n == "x"}
    types = {name: type_name(array.dtype) for name, array in arrays.items()}
    _check_x(arrays["x"], kind.k, kind.activation)
    _check_x_scale(types, kind.activation, kind.activation_group_size)
    result_type, shape = _result_type(types, out_dtype), (*arrays["x"].shape[:-1], kind.n)
    if result_type in INTEGER_RESULTS:
        _check_integer_result(types, kind, result_type)
    if bias is not None:
        _check_bias(arrays["bias"], types, kind, result_type)
    if epilogue:
        epilogue = epilogue.converted(lambda _, name: arrays[name])
        epilogue.check(shape, result_type, types)

    y = result_array(out, arrays, shape, result_type)
    if isinstance(weight, CpuWeight):
        _with_kernels(weight, kind, arrays, epilogue, y, Steps(library))
    else:
        perform(functools.partial(_with_reference, weight, kind, arrays, epilogue, y))
    return like(x, y) if out is None else out


def _plain_matmul(x: Any, weight: CpuWeight, kind: WeightKind, bias: Any) -> Any:
    """The usual call, in few steps. It gives None for any call that may need a copy or an error.

    A weight sweeps the caches, so each line of Python here costs several times its usual time.
    """
    library, rows, addend = None, x, bias
    if type(x) is not np.ndarray or not (bias is None or type(bias) is np.ndarray):
        library = library_of(x)
        rows = host_view(x, "x", library)
        addend = None if bias is None else host_view(bias, "bias", library)
    dtype, shape = rows.dtype, rows.shape
    is_taken = dtype in _PLAIN_TYPES[kind.activation] and shape[-1:] == (kind.k,)
    if not (is_taken and rows.flags.c_contiguous and rows.flags.aligned) or is_recording():
        return None
    values, (x_place, bias_place, y_place) = weight.values.copy(), weight.call_places
    if addend is not None:
        flags = addend.flags
        if (addend.dtype, addend.shape) != (dtype, (kind.n,)):
            return None
        if not (flags.c_contiguous and flags.aligned):
            return None
        values[bias_place] = addend[None]
    y = np.empty((*shape[:-1], kind.n), dtype)
    is_matrix = len(shape) == 2
    values[x_place] = rows if is_matrix else rows.reshape(-1, kind.k)
    values[y_place] = y if is_matrix else y.reshape(-1, kind.n)
    weight.operator.run(values, team_of(library))
    return y if library is None else like(x, y)


def result_array(out: Any, arrays: Views, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """A new array, or else the view of `out`, which it takes from the views of a call's arrays."""
    if out is None:
        return np.empty(shape, dtype)
    library, target = library_of(out), arrays.pop("out")
    if library == "jax" or not target.flags.writeable:
        raise InputError("out is immutable: leave it unset, and use the result")
    if library is None and not out.dtype.isnative:
        raise InputError("out has a foreign byte order: pass an array in this machine's order")
    if target.shape != shape:
        raise InputError(f"out has shape {list(target.shape)}: pass one of shape {list(shape)}")
    if overlaps_itself(target):
        raise InputError("out overlaps itself, as an expanded array does: pass a contiguous out")
    for name, array in arrays.items():
        _check_apart(target, array, name)
    about_to_write(out)
    return target


def host_view(array: Any, name: str, library: str | None) -> NDArray[Any]:
    if library_of(array) != library or not (library or isinstance(array, np.ndarray)):
        raise InputError(f"{name} is a {type(array).__name__}: pass a {library or 'NumPy'} array")
    if not is_on_host(array, library):
        if library == "jax" and isinstance(array, sys.modules["jax"].core.Tracer):
            raise InputError(f"{name} is being traced: call outside jax.jit and other tracing")
        raise InputError(
            f"{name} is not on the CPU, but the weight is: prepare the weight on {name}'s device"
        )
    return to_numpy(array, name)


def _check_x(x: NDArray[Any], k: int, activation: str) -> None:
    row, dtype = ACTIVATION_TYPES[activation], type_name(x.dtype)
    own_types = ("uint8", "int8") if row.bits == 4 else (row.storage,)
    accepted = own_types if row.bits == 16 else (*own_types, *HALF_TYPES)
    if dtype not in accepted:
        raise InputError(
            f"x is {dtype}, but the weight was prepared for {activation}: convert x to "
            f"{' or '.join(accepted)}, or prepare the weight with another activation type"
        )
    is_packed = row.bits == 4 and dtype in own_types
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


def _check_integer_result(types: dict[str, str], kind: WeightKind, result_type: str) -> None:
    if types["x"] in HALF_TYPES or "x_scale" in types:
        raise InputError(
            f"an {result_type} result needs an integer x without x_scale: "
            "pass such an x, or ask for a float result"
        )
    if not kind.integer_sums:
        raise InputError(
            f"an {result_type} result needs integer activations, and a per-channel integer weight "
            "whose scales are all 1: ask for a float result"
        )


def _check_bias(
    bias: NDArray[Any], types: dict[str, str], kind: WeightKind, result_type: str
) -> None:
    accepted = ["int32" if result_type in INTEGER_RESULTS else result_type]
    if types["x"] in HALF_TYPES and types["x"] != result_type:
        accepted.append(types["x"])
    if types["bias"] not in accepted:
        raise InputError(
            f"bias is {types['bias']}, but the result is {result_type}: "
            f"convert bias to {' or '.join(accepted)}, or pass another out_dtype"
        )
    if bias.shape != (kind.n,):
        raise InputError(
            f"bias has shape {list(bias.shape)}, but the weight is [N, K] = {[kind.n, kind.k]}: "
            f"pass a bias of shape [{kind.n}]"
        )


def _with_kernels(
    weight: CpuWeight,
    kind: WeightKind,
    arrays: Views,
    epilogue: Epilogue | None,
    y: NDArray[Any],
    steps: Steps,
) -> None:
    tokens = y.shape[:-1]
    rows = math.prod(tokens)
    operands = weight.operands | {"x": steps.read(arrays["x"], rows, kind.k)}
    if "x_scale" in arrays:
        groups = group_count(kind.k, kind.activation_group_size, weight.group_offset)
        scales = broadcast_scales(arrays["x_scale"], tokens, groups)
        operands["x_scale"] = steps.read(scales, rows, groups)
    if epilogue:
        operands |= {"function": epilogue.function, "is_gate": int(epilogue.gate is not None)}
        for operand in epilogue.operands().values():
            operands["operand"] = steps.read(operand, rows, kind.n)
    if y.dtype.kind == "i":
        sums = np.empty(y.shape, np.int32)
        steps.launch(weight.operator, operands | {"y": sums.reshape(rows, kind.n)})
        steps.add(_store_integers, sums, arrays.get("bias"), y)
    else:
        if "bias" in arrays:
            operands["bias"] = steps.read(arrays["bias"], 1, kind.n)
        operands["y"] = steps.write(y, rows, kind.n)
        steps.launch(weight.operator, operands)
    steps.perform()


def _with_reference(
    weight: QuantizedWeight,
    kind: WeightKind,
    arrays: Views,
    epilogue: Epilogue | None,
    y: NDArray[Any],
) -> None:
    x, scales, bias = arrays["x"], arrays.get("x_scale"), arrays.get("bias")
    if kind.activation not in HALF_TYPES:
        grouping = kind.activation_group_size, weight._parts.group_offset
        if type_name(x.dtype) in HALF_TYPES:
            x, scales = quantize_activations(x, kind.activation, *grouping, scales)
        x = activation_values(x, kind.activation, kind.k, *grouping, scales)
    if y.dtype.kind == "i":  # float64 holds every such sum exactly.
        _store_integers(reference_matmul(x, weight, None, np.float64), bias, y)
        return
    sums = reference_matmul(x, weight, bias)
    with np.errstate(over="ignore"):
        y[...] = (epilogue.apply(sums) if epilogue else sums).astype(y.dtype, copy=False)


def _store_integers(sums: NDArray[Any], bias: NDArray[Any] | None, y: NDArray[Any]) -> None:
    exact, limits = sums.astype(np.int64) + (0 if bias is None else bias), np.iinfo(y.dtype)
    saturated = np.clip(exact, limits.min, limits.max)
    if y.dtype == np.int32 and (saturated != exact).any():
        raise UnsupportedError("a sum is beyond int32's range: ask for a float32 result")
    y[...] = saturated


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


def like(x: Any, y: NDArray[Any]) -> Any:
    library = library_of(x)
    if library == "torch":
        torch = sys.modules["torch"]
        if y.dtype == BFLOAT16:  # which torch cannot take from NumPy
            return torch.from_numpy(y.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(y)
    return sys.modules["jax"].device_put(y, x.device) if library == "jax" else y
