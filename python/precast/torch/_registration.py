"""Registers Precast's built-in operators with torch. None of them has a gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from precast._spec.errors import UnsupportedError

NO_GRADIENT = (
    "a gradient was asked of a Precast layer, which is for inference only: "
    "train with float weights and quantise afterwards, or detach the layer's input"
)

Call = Callable[..., Tensor]


def register(
    schema: str, run: Call, describe: Call, shortcut: Call | None = None
) -> tuple[Any, Call]:
    """Gives the operator, and the function that enters torch's dispatcher for it.

    A compiled graph calls the operator itself. That runs `shortcut`, which may skip the dispatcher.
    """
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"precast::{name}", describe, lib=_library)
    torch.library.register_autograd(
        f"precast::{name}", _backward, setup_context=_keep_inputs, lib=_library
    )
    operator = getattr(torch.ops.precast, name).default
    dispatch, operator._op = operator._op, shortcut or operator._op
    return operator, dispatch


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.inputs = [(a.shape, a.dtype) if isinstance(a, Tensor) else None for a in inputs]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """torch.compile traces this even for inference, so the error waits inside an operator."""
    # The dispatcher leaves out trailing arguments that have their defaults.
    return tuple(
        torch.ops.precast.no_gradient(gradient, *description) if is_needed else None
        for description, is_needed in zip(ctx.inputs, ctx.needs_input_grad, strict=False)
    )


def _refuse_gradient(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> NoReturn:
    raise UnsupportedError(NO_GRADIENT)


def _describe_gradient(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


# `torch.library.custom_op` would import Dynamo on the first call, which takes seconds.
_library = torch.library.Library("precast", "DEF")
_library.define("no_gradient(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor")
_library.impl("no_gradient", _refuse_gradient, "CompositeExplicitAutograd")
torch.library.register_fake("precast::no_gradient", _describe_gradient, lib=_library)
