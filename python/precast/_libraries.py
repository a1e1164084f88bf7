"""How a GPU call finds its stream and its output in each array library, without importing any."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from precast import _driver, _native
from precast._errors import InputError
from precast._prepared import PreparedWeight

Sizes = tuple[int, ...]
Call = Callable[[Any, PreparedWeight, Any, Any], Any]  # x, weight, bias, out

_NO_SYNCHRONISATION = -1  # as the `stream` of __dlpack__
_DLPACK_GPUS = (2, 13)  # CUDA, and CUDA managed memory


def library_of(array: Any) -> str | None:
    for library, class_name in (("torch", "Tensor"), ("cupy", "ndarray"), ("jax", "Array")):
        if (module := sys.modules.get(library)) and isinstance(array, getattr(module, class_name)):
            return library
    return None


def gpu_call_for(x: Any) -> Call:
    library = library_of(x)
    if library is None:
        raise InputError(
            f"x is a {type(x).__name__}, but the weight is on a GPU: pass a torch, CuPy or JAX "
            "array on that GPU, or prepare the weight with device='cpu'"
        )
    if library != "torch":
        return _cupy if library == "cupy" else _jax
    if not _native.has_exchange_api(type(x)):
        return _torch_without_exchange_api
    # `new_empty` takes a third of a call's host time. Inductor's allocator is quicker, but it is
    # private to torch, makes only plain tensors, and knows only the current device.
    torch = sys.modules["torch"]
    guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
    empty_strided = getattr(guards, "_empty_strided_cuda", None)
    if empty_strided is None or type(x) is not torch.Tensor:
        return _torch
    one_gpu, current_device = torch.cuda.device_count() <= 1, torch.cuda.current_device

    def plain_torch(x: Any, weight: PreparedWeight, bias: Any, out: Any) -> Any:
        if out is not None or not (one_gpu or weight._ordinal == current_device()):
            return _torch(x, weight, bias, out)
        if bias is not None or x.is_neg() or x.storage_offset():
            x, bias = _as_stored(x, "x"), _as_stored(bias, "bias")
        return weight._plan.matmul(weight._address, x, bias, None, empty_strided, x.dtype, None)

    return plain_torch


def _torch(x: Any, weight: PreparedWeight, bias: Any, out: Any) -> Any:
    x, bias, out = _as_stored(x, "x"), _as_stored(bias, "bias"), about_to_write(out)
    return weight._plan.matmul(weight._address, x, bias, out, _new_empty, x, None)


def _as_stored(tensor: Any, name: str) -> Any:
    """DLPack shows neither torch's lazy negation, nor that a view's storage has been freed."""
    if not isinstance(tensor, sys.modules["torch"].Tensor):
        return tensor
    if (offset := tensor.storage_offset()) and tensor.numel():
        with suppress(RuntimeError):  # such a tensor is refused when it is read
            if tensor.data_ptr() == offset * tensor.element_size():
                raise InputError(f"{name} has no storage: pass a tensor that holds data")
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def about_to_write(out: Any) -> Any:
    """Tells autograd, which would otherwise use the new values for someone else's gradient."""
    if out is not None and library_of(out) == "torch":
        if _as_stored(out, "out") is not out:
            raise InputError("out is a lazily negated view: pass out.resolve_neg(), or none")
        if not out.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(out)
    return out


def _new_empty(shape: Sizes, strides: Sizes, like: Any) -> Any:
    return like.new_empty(shape)


def _call_with_capsules(
    library: str,
    arrays: tuple[Any, Any, Any],
    weight: PreparedWeight,
    empty: Callable[[Sizes], Any],
    export: Callable[[Any], Any],
    current_stream: Callable[[], int],
) -> Any:
    for name, array in zip(("x", "bias", "out"), arrays, strict=True):
        if array is not None:
            _check_place(array, name, library, weight)
    allocated = []  # the output comes first; all must live until the launch is queued

    def allocate(shape: Sizes, strides: Sizes, like: None) -> Any:
        allocated.append(empty(shape))
        return export(allocated[-1])

    try:
        x_capsule, bias_capsule, out_capsule = (a if a is None else export(a) for a in arrays)
    except (BufferError, RuntimeError, TypeError) as error:
        raise InputError(
            f"an array cannot be read ({error}): pass dense arrays that hold data"
        ) from error
    stream = current_stream()
    weight._plan.matmul(
        weight._address, x_capsule, bias_capsule, out_capsule, allocate, None, stream
    )
    return allocated[0] if out_capsule is None else arrays[-1]


def _check_place(array: Any, name: str, library: str, weight: PreparedWeight) -> None:
    if library_of(array) != library:
        raise InputError(f"{name} is a {type(array).__name__}: pass a {library} array, like x")
    try:
        kind, ordinal = array.__dlpack_device__()
    except (AttributeError, BufferError, TypeError, ValueError) as error:
        raise InputError(
            f"{name} has no memory on a single device: pass a concrete array, "
            "outside jax.jit and other tracing"
        ) from error
    if kind not in _DLPACK_GPUS or ordinal != weight._ordinal:
        place = f"on cuda:{ordinal}" if kind in _DLPACK_GPUS else "not on a GPU"
        raise InputError(
            f"{name} is {place}, but the weight is on {weight.device}: move {name} there, "
            "or prepare the weight on its device"
        )


def _torch_without_exchange_api(x: Any, weight: PreparedWeight, bias: Any, out: Any) -> Any:
    """Before torch 2.10."""
    torch = sys.modules["torch"]
    return _call_with_capsules(
        "torch",
        (_as_stored(x, "x"), _as_stored(bias, "bias"), about_to_write(out)),
        weight,
        empty=x.new_empty,
        export=lambda tensor: torch.utils.dlpack.to_dlpack(tensor.detach()),
        current_stream=lambda: int(torch.cuda.current_stream(x.device).cuda_stream),
    )


def _cupy(x: Any, weight: PreparedWeight, bias: Any, out: Any) -> Any:
    cupy = sys.modules["cupy"]
    with x.device:
        return _call_with_capsules(
            "cupy",
            (x, bias, out),
            weight,
            empty=lambda shape: cupy.empty(shape, x.dtype),
            export=lambda array: array.__dlpack__(stream=_NO_SYNCHRONISATION),
            current_stream=lambda: int(cupy.cuda.get_current_stream().ptr),
        )


def _jax(x: Any, weight: PreparedWeight, bias: Any, out: Any) -> Any:
    """JAX does not reveal its stream, so this waits for the inputs and then for the result."""
    if out is not None:
        raise InputError("JAX arrays are immutable: leave `out` unset, and use the result")
    device = _driver.device(weight._ordinal)
    stream, held = _driver.stream_of(device), []

    def export(array: Any) -> Any:
        held.append(array.block_until_ready())  # JAX must not reuse it before the kernel ends
        return array.__dlpack__()

    result = _call_with_capsules(
        "jax",
        (x, bias, None),
        weight,
        empty=lambda shape: sys.modules["jax"].numpy.zeros(shape, x.dtype, device=x.device),
        export=export,
        current_stream=lambda: stream.handle,
    )
    with device.current():
        stream.synchronize()
    return result
