"""Makes autograd raise an error when it reaches a tensor that an operator wrote."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from precast._spec.errors import UnsupportedError


def refuse_gradient(name: str) -> NoReturn:
    raise UnsupportedError(
        f"a gradient was asked of the Precast operator {name}, which has none: "
        "detach its inputs, or call it inside a torch.autograd.Function that has a backward"
    )


def mark_written(name: str, written: Iterable[Any], sources: Sequence[Tensor]) -> None:
    """Records that the tensors among `written` now depend on `sources`."""
    for tensor in written:
        if isinstance(tensor, Tensor) and tensor.is_floating_point():
            others = [source for source in sources if source is not tensor]
            _Written.apply(tensor, name, *others)


class _Written(torch.autograd.Function):  # type: ignore[misc]
    """It has one result, since only such a function may change a view.

    `torch.library.register_autograd` would refuse any operator that updates an operand.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, name: str, *sources: Tensor) -> Tensor:
        ctx.operator = name
        ctx.inputs = [(tensor.shape, tensor.dtype), None, *((s.shape, s.dtype) for s in sources)]
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """torch.compile traces this even for inference, so the error waits inside an operator."""
        refusal = torch.ops.precast.no_gradient_of
        return tuple(
            refusal(ctx.operator, gradient, *description) if is_needed else None
            for description, is_needed in zip(ctx.inputs, ctx.needs_input_grad, strict=True)
        )


def _refuse(name: str, gradient: Tensor, shape: list[int], dtype: torch.dtype) -> NoReturn:
    refuse_gradient(name)


def _describe(name: str, gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


_library = torch.library.Library("precast", "FRAGMENT")
_library.define(
    "no_gradient_of(str name, Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor"
)
_library.impl("no_gradient_of", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("precast::no_gradient_of", _describe, lib=_library)
