"""How a GPU call finds its stream and its output in each array library, without importing any."""

from __future__ import annotations

import sys
from collections.abc import Callable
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
    allocate = _torch_allocator(type(x))

    def torch_call(x: Any, weight: PreparedWeight, bias: Any, out: Any) -> Any:
        return weight._plan.matmul(weight._address, x, bias, out, allocate, None)

    return torch_call


def _torch_allocator(tensor_type: type) -> Callable[[Any, Sizes, Sizes], Any]:
    """`new_empty` takes a third of a call's host time, so plain tensors use what Inductor uses."""
    torch = sys.modules["torch"]

    def new_empty(x: Any, shape: Sizes, strides: Sizes) -> Any:
        return x.new_empty(shape)

    try:
        empty_strided = torch._C._dynamo.guards._empty_strided_cuda
        current_device = torch._C._cuda_getDevice
    except AttributeError:  # both are private to torch
        return new_empty

    def allocate(x: Any, shape: Sizes, strides: Sizes) -> Any:
        if x.get_device() == current_device():
            return empty_strided(shape, strides, x.dtype)
        return x.new_empty(shape)

    return allocate if tensor_type is torch.Tensor else new_empty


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
    x, bias, out = arrays
    allocated = []  # the output comes first; all must live until the launch is queued

    def allocate(like: Any, shape: Sizes, strides: Sizes) -> Any:
        allocated.append(empty(shape))
        return export(allocated[-1])

    try:
        capsules = [None if array is None else export(array) for array in arrays]
    except (BufferError, RuntimeError, TypeError) as error:
        raise InputError(
            f"an array cannot be read ({error}): pass dense arrays that hold data"
        ) from error
    weight._plan.matmul(weight._address, *capsules, allocate, current_stream())  # type: ignore[call-arg]
    return allocated[0] if out is None else out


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
        (x, bias, out),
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
