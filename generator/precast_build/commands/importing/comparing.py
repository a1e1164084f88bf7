"""Compares an imported function with torch, since the importer passes over some arguments."""

from __future__ import annotations

import functools
from typing import Any

import torch
import tvm

from precast_build.commands.importing.use import Use
from precast_build.core.errors import BuildError
from precast_build.operators.custom.tvm.user_code import cause_of
from precast_build.spec.expression import evaluate

_TOLERANCE = 1e-4


def require_torchs_results(use: Use, function: Any) -> None:
    """On random operands, at the usual sizes. The function takes its arrays, and then those."""
    size = functools.partial(evaluate, variables=use.sizes)
    shapes = [[size(axis) for axis in axes] for _, *axes in use.inputs]
    least = min((extent for shape in shapes for extent in shape), default=1)
    generator = torch.Generator().manual_seed(0)
    inputs = [
        _random(getattr(torch, dtype), shape, least, generator)
        for (dtype, *_), shape in zip(use.inputs, shapes, strict=True)
    ]
    outputs = [
        torch.zeros(list(map(size, axes)), dtype=getattr(torch, dtype))
        for dtype, *axes in use.outputs
    ]
    try:
        listed, keywords = use.arguments_with(inputs, size)
        right = use.target(*listed, **keywords)
        kernel = tvm.tirx.build(
            function.with_attr({"global_symbol": "main", "s_tir": True}), target="llvm"
        )
        arrays = [
            tvm.runtime.tensor(torch.atleast_1d(item).numpy()) for item in (*inputs, *outputs)
        ]
        kernel["main"](*arrays, *use.sizes.values())
    except Exception as error:  # of torch's or of TVM's many kinds
        raise BuildError(f"TVM's function for it cannot be checked ({cause_of(error)})") from None
    for place, array in zip(use.results, arrays[len(inputs) :], strict=True):
        wanted = (right if isinstance(right, torch.Tensor) else right[place]).double().flatten()
        found = torch.from_numpy(array.numpy()).double().flatten()
        if not torch.allclose(found, wanted, _TOLERANCE, _TOLERANCE, equal_nan=True):
            raise BuildError("TVM's importer gives other results for it than torch does")


def _random(dtype: Any, shape: list[int], least: int, generator: Any) -> Any:
    """Integers are small enough to be indices, and a vector is sorted, as boundaries are."""
    if dtype.is_floating_point:
        values = torch.randn(shape, generator=generator)
    else:
        values = torch.randint(2 if dtype == torch.bool else least, shape, generator=generator)
    return (values.sort().values if len(shape) == 1 else values).to(dtype)
