"""How a GPU call finds its stream and its output in each array library, without importing any."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from precast import _native
from precast._arrays.exchange import (
    EXCHANGES,
    Exchange,
    Sizes,
    quick_torch_allocator,
    torch_dtypes,
)
from precast._arrays.libraries import about_to_write, as_stored, library_of
from precast._operators.matmul.epilogues import Epilogue
from precast._packs.pack import Site
from precast._spec.errors import InputError

# x, the weight's site and address, bias, out, x_scale, y's precast_dtype or 0, and the epilogue
Call = Callable[[Any, Site, int, Any, Any, Any, int, Epilogue | None], Any]

GPU_CALLS: dict[type, Call] = {}  # by the type of x


def gpu_call_for(x: Any) -> Call:
    """Callers look in `GPU_CALLS` first."""
    call = GPU_CALLS[type(x)] = _choose_call(x)
    return call


def _choose_call(x: Any) -> Call:
    library = library_of(x)
    if library is None:
        raise InputError(
            f"x is a {type(x).__name__}, but the weight is on a GPU: pass a torch, CuPy or JAX "
            "array on that GPU, or prepare the weight with device='cpu'"
        )
    if library != "torch" or not _native.has_exchange_api(type(x)):
        return call_with_capsules(EXCHANGES[library])
    if (empty_strided := quick_torch_allocator(type(x))) is None:
        return _torch
    torch = sys.modules["torch"]
    one_gpu, current_device = torch.cuda.device_count() <= 1, torch.cuda.current_device
    dtypes = torch_dtypes()

    def plain_torch(
        x: Any,
        site: Site,
        address: int,
        bias: Any,
        out: Any,
        x_scale: Any,
        result: int,
        epilogue: Epilogue | None,
    ) -> Any:
        if not (one_gpu or site.ordinal == current_device()):
            return _torch(x, site, address, bias, out, x_scale, result, epilogue)
        if bias is not None or x.is_neg() or x.storage_offset():
            x, bias = as_stored(x, "x"), as_stored(bias, "bias")
        if x_scale is not None:
            x_scale = as_stored(x_scale, "x_scale")
        if epilogue is not None:
            epilogue = epilogue.converted(as_stored)
        if out is not None:
            about_to_write(out)
        return site.plan.matmul(
            address, x, bias, out, x_scale, result, epilogue, empty_strided, dtypes, None
        )

    return plain_torch


def _torch(
    x: Any,
    site: Site,
    address: int,
    bias: Any,
    out: Any,
    x_scale: Any,
    result: int,
    epilogue: Epilogue | None,
) -> Any:
    def allocate(shape: Sizes, strides: Sizes, dtype: Any) -> Any:
        return x.new_empty(shape, dtype=dtype)

    arrays = _torch_arrays(x, bias, out, x_scale)
    epilogue = epilogue and epilogue.converted(as_stored)
    return site.plan.matmul(address, *arrays, result, epilogue, allocate, torch_dtypes(), None)


def _torch_arrays(x: Any, bias: Any, out: Any, x_scale: Any) -> tuple[Any, Any, Any, Any]:
    x, bias = as_stored(x, "x"), as_stored(bias, "bias")
    return x, bias, about_to_write(out), as_stored(x_scale, "x_scale")


def call_with_capsules(kind: type[Exchange]) -> Call:
    def call(
        x: Any,
        site: Site,
        address: int,
        bias: Any,
        out: Any,
        x_scale: Any,
        result: int,
        epilogue: Epilogue | None,
    ) -> Any:
        if kind.library == "jax" and out is not None:
            raise InputError("JAX arrays are immutable: leave `out` unset, and use the result")
        if kind.library == "torch":
            x, bias, out, x_scale = _torch_arrays(x, bias, out, x_scale)
            epilogue = epilogue and epilogue.converted(as_stored)
        named = {"x": x, "bias": bias, "out": out, "x_scale": x_scale}
        with kind(x, "x") as exchange:
            _check_places(exchange, named | (epilogue.operands() if epilogue else {}), site.ordinal)
            x, bias, y, x_scale = map(exchange.capsule, named.values())
            epilogue = epilogue and epilogue.converted(lambda array, _: exchange.capsule(array))
            allocate, stream = exchange.allocate, exchange.stream(site.ordinal)
            site.plan.matmul(
                address, x, bias, y, x_scale, result, epilogue, allocate, exchange.dtypes, stream
            )
        return exchange.allocated[0] if out is None else out

    return call


def _check_places(exchange: Exchange, arrays: dict[str, Any], expected: int) -> None:
    for name, array in arrays.items():
        if array is not None and (ordinal := exchange.gpu_of(array, name)) != expected:
            place = "not on a GPU" if ordinal is None else f"on cuda:{ordinal}"
            raise InputError(
                f"{name} is {place}, but the weight is on cuda:{expected}: move {name} there, "
                "or prepare the weight on its device"
            )
