"""What each routine computes, in plain torch: the oracle for its kernels, and the CPU's path."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from precast._operators.routines.operands import Case, Identity, operands_of
from precast._spec.chains import ROUNDINGS
from precast._spec.signature import Signature

FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "none": lambda value: value,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "hardswish": functional.hardswish,
}
_UNARY = ("neg", "abs", "sqrt", "rsqrt", "exp", "log", "tanh", "erf", "sin", "cos")
_BINARY = ("add", "sub", "mul", "div", "maximum", "minimum")
_STEPS: dict[str, Callable[..., torch.Tensor]] = {
    **FUNCTIONS,
    **{name: getattr(torch, name) for name in (*_UNARY, *_BINARY, "pow")},
    "copy": torch.clone,
    ROUNDINGS["float16"]: lambda value: value.half().float(),
    ROUNDINGS["bfloat16"]: lambda value: value.bfloat16().float(),
    "sum": lambda value: value.sum(-1, keepdim=True),
    "mean": lambda value: value.mean(-1, keepdim=True),
    "amax": lambda value: value.amax(-1, keepdim=True),
    "softmax": lambda value: value.softmax(-1),
    "layer_norm": lambda value, eps: functional.layer_norm(value, value.shape[-1:], eps=eps),
    "slice": lambda value, start, stop: value[..., int(start) : int(stop)],
    "cat": lambda *values: _concatenate(*values),
}


def reference(identity: Identity, case: Case, **operands: torch.Tensor | None) -> torch.Tensor:
    """A new contiguous float32 tensor. Operands may have any shape with the right element count."""
    wide = widened(identity, case, operands)
    with torch.autocast(next(iter(wide.values())).device.type, enabled=False):
        if identity["kind"] == "chain":
            values = [wide[f"input{index}"] for index in range(len(identity["inputs"]))]
            for step in identity["steps"]:
                values.append(run_step(step, values))
            result = values[-1].clone() if values[-1]._is_view() else values[-1]
        else:
            sums = product(identity, case, wide["x"], wide["weight"])
            result = finish(case, sums, wide.get("bias"), wide.get("operand"))
    return result.float().contiguous()


def unknown_functions(identity: Identity, signature: Signature) -> list[str]:
    """Those of a routine's steps and epilogues that only a later release has a reference for."""
    steps = {step.split()[0] for step in identity.get("steps", ())}
    epilogues = {word for size in signature.sizes if size.name == "epilogue" for word in size.words}
    return sorted((steps - _STEPS.keys()) | (epilogues - FUNCTIONS.keys()))


def widened(
    identity: Identity, case: Case, operands: dict[str, torch.Tensor | None]
) -> dict[str, torch.Tensor]:
    """The operands that are present, in float32 and in the routine's own shapes."""
    expected = operands_of(identity, case)
    return {
        name: tensor.reshape(expected[name].shape).float()
        for name, tensor in operands.items()
        if tensor is not None
    }


def product(identity: Identity, case: Case, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if x.is_cuda:  # there, only settings that all threads share keep float32 from becoming TF32
        x, weight = x.double(), weight.double()
    if identity["kind"] == "conv2d":
        x, weight = x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2)
        window = (tuple(case[name]) for name in ("stride", "padding", "dilation"))
        sums = functional.conv2d(x, weight, None, *window)
        return sums.permute(0, 2, 3, 1).float().contiguous()
    return (x @ (weight.mT if identity.get("transposed", True) else weight)).float()


def finish(
    case: Case, sums: torch.Tensor, bias: torch.Tensor | None, operand: torch.Tensor | None
) -> torch.Tensor:
    if bias is not None:
        sums = sums + bias
    if case["operand"] == "residual":
        sums = sums + operand
    result = FUNCTIONS[case["epilogue"]](sums)
    return result * operand if case["operand"] == "gate" else result


def run_step(step: str, values: list[torch.Tensor]) -> torch.Tensor:
    """One step of a chain, on the values so far."""
    name, *words = step.split()

    def argument(word: str) -> Any:
        if word.startswith("v"):
            return values[int(word[1:])]
        return values[0].new_full((), float(word)) if name in _BINARY else float(word)

    return _STEPS[name](*map(argument, words))


def _concatenate(*values: torch.Tensor) -> torch.Tensor:
    outer = torch.broadcast_shapes(*(value.shape[:-1] for value in values))
    return torch.cat([value.expand(*outer, -1) for value in values], -1)
