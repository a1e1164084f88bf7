"""Compares an imported function with torch, since the importer passes over some arguments."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
import tvm

from precast_build.commands.importing.use import Use
from precast_build.core.errors import BuildError
from precast_build.operators.custom.tvm.user_code import cause_of
from precast_build.spec.expression import evaluate

_TOLERANCE = 1e-4
_INTEGERS = range(-9, 10)


def require_torchs_results(use: Use, function: Any) -> None:
    """On random operands, at the usual sizes. The function takes its arrays, and then those."""
    torch.set_num_threads(1)  # Threads would race for a place that an index names twice.
    try:
        kernel = tvm.tirx.build(
            function.with_attr({"global_symbol": "main", "s_tir": True}), target="llvm"
        )
        is_right = all(_agrees(use, kernel["main"], *trial) for trial in _trials(use))
    except Exception as error:  # of torch's or of TVM's many kinds
        raise BuildError(f"TVM's function for it cannot be checked ({cause_of(error)})") from None
    if not is_right:
        raise BuildError("TVM's importer gives other results for it than torch does")


def _trials(use: Use) -> Iterator[tuple[list[Any], Any]]:
    """Operands, with torch's result. Integers are small enough to be indices, and then larger."""
    size = functools.partial(evaluate, variables=use.sizes)
    arrays = [(getattr(torch, dtype), list(map(size, axes))) for dtype, *axes in use.inputs]
    least = min((extent for _, shape in arrays for extent in shape), default=1)
    generator = torch.Generator().manual_seed(0)

    def trial(integers: range) -> tuple[list[Any], Any]:
        inputs = [_random(dtype, shape, integers, generator) for dtype, shape in arrays]
        listed, keywords = use.arguments_with(inputs, size)
        return inputs, use.target(*listed, **keywords)

    yield trial(range(least))
    with suppress(IndexError, RuntimeError):  # which torch raises if they are indices
        yield trial(_INTEGERS)


def _agrees(use: Use, kernel: Any, inputs: list[Any], right: Any) -> bool:
    size = functools.partial(evaluate, variables=use.sizes)
    outputs = [
        torch.zeros(list(map(size, axes)), dtype=getattr(torch, dtype))
        for dtype, *axes in use.outputs
    ]
    arrays = [tvm.runtime.tensor(torch.atleast_1d(item).numpy()) for item in (*inputs, *outputs)]
    kernel(*arrays, *use.sizes.values())
    for place, array in zip(use.results, arrays[len(inputs) :], strict=True):
        wanted = (right if isinstance(right, torch.Tensor) else right[place]).double().flatten()
        found = torch.from_numpy(array.numpy()).double().flatten()
        if not torch.allclose(found, wanted, _TOLERANCE, _TOLERANCE, equal_nan=True):
            return False
    return True


def _random(dtype: Any, shape: list[int], integers: range, generator: Any) -> Any:
    """A vector is sorted, as boundaries are."""
    if dtype.is_floating_point:
        values = torch.randn(shape, generator=generator)
    else:
        choices = range(2) if dtype == torch.bool else integers
        values = torch.randint(choices.start, choices.stop, shape, generator=generator).to(dtype)
    return values.sort().values if len(shape) == 1 else values
