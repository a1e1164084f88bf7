"""The fake implementation: a call's results from the signature alone, with symbolic sizes."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from precast._operators.named.binding import find_sizes, with_layouts
from precast._operators.named.finding import Settings, ambiguity
from precast._packs.operators import PackedOperator
from precast._spec.errors import InputError
from precast._spec.expression import OPERATORS, fold
from precast._spec.signature import OUTPUT, Operand, Signature
from precast.torch._named.schema import schema_of

Sizes = Mapping[str, Any]  # ints and SymInts

# Python's `min` and `max` would compare their sides, and so put a guard on them.
_SYMBOLIC_OPERATORS: dict[str, Any] = OPERATORS | {"min": torch.sym_min, "max": torch.sym_max}


def describe_results(
    candidates: Sequence[PackedOperator], settings: Settings, arguments: Mapping[str, Any]
) -> Tensor | tuple[Tensor, ...] | None:
    """`arguments` has the operands and scalars that a call passed, by name."""
    tensors = [arguments.get(operand.name) for operand in candidates[0].signature.operands]
    layouts = [None if tensor is None else _layout(tensor) for tensor in tensors]
    suited = with_layouts(list(candidates), layouts)
    if len({item.signature.attributes for item in suited}) > 1:
        raise InputError(ambiguity(suited))
    signature = suited[0].signature
    sizes = {size.name: size.default for size in signature.sizes}
    sizes |= find_sizes(signature, settings, layouts)
    _check_presence(signature, sizes, arguments)
    first = next(tensor for tensor in tensors if tensor is not None)
    results = []
    for operand, tensor in zip(signature.operands, tensors, strict=True):
        if operand.role == OUTPUT:
            dtype = getattr(torch, operand.dtype)
            results.append(first.new_empty(_shape(operand, sizes), dtype=dtype))
        elif tensor is not None:
            _check_tensor(operand, tensor, _shape(operand, sizes), first.device)
    if len(results) > 1:
        return tuple(results)
    return results[0] if results else None


def traced_facts(signatures: Sequence[Signature]) -> str:
    """All of the signatures that a trace can depend on: the arguments, and the results' layouts.

    A further dtype leaves it as it is, where the outputs have the type of the first operand.
    """
    if len(shared := set(map(_facts, signatures))) == 1:
        return shared.pop()
    typed = {_facts(item) + " ".join(each.dtype for each in item.operands) for item in signatures}
    return "".join(sorted(typed))


def _facts(signature: Signature) -> str:
    first = next((item.dtype for item in signature.operands if item.role != OUTPUT), None)
    operands = [(item.name, item.role, item.shape) for item in signature.operands]
    outputs = [item.dtype for item in signature.operands if item.role == OUTPUT]
    dtypes = [None if dtype == first else dtype for dtype in outputs]
    defaults = {size.name: size.default for size in signature.sizes}
    return json.dumps([schema_of(signature), operands, dtypes, defaults], sort_keys=True)


def _layout(tensor: Tensor) -> tuple[str, tuple[int, ...]]:
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)


def _check_presence(signature: Signature, sizes: Sizes, arguments: Mapping[str, Any]) -> None:
    words = {size.name: size.words[sizes[size.name]] for size in signature.sizes if size.words}
    needed = [scalar.name for scalar in signature.scalars if scalar.default is None]
    for operand in signature.operands:
        name, chooser = operand.name, operand.chosen_by
        if chooser is not None and words[chooser] == name:
            needed.append(name)
        elif chooser is not None and arguments.get(name) is not None:
            raise InputError(f"{name} was given, but {chooser} is {words[chooser]}: leave it out")
    for name in needed:
        if arguments.get(name) is None:
            raise InputError(f"{name} is missing: {signature.name} needs it")
    if not any(isinstance(value, Tensor) for value in arguments.values()):
        raise InputError("the call has no array, and so no GPU: pass its operands")


def _shape(operand: Operand, sizes: Sizes) -> list[Any]:
    def leaf(word: str) -> Any:
        return sizes[word] if word in sizes else int(word)

    def join(symbol: str, left: Any, right: Any) -> Any:
        return _SYMBOLIC_OPERATORS[symbol](left, right)

    shape = [fold(axis, leaf, join) for axis in operand.shape]
    if not all(_holds(size >= 0) for size in shape):
        raise InputError(f"{operand.name} would have shape {shape}: pass larger sizes")
    return shape


def _check_tensor(operand: Operand, tensor: Tensor, shape: list[Any], device: torch.device) -> None:
    if tensor.device != device:
        raise InputError(
            f"{operand.name} is on {tensor.device}, but the call is on {device}: "
            "move all operands to one GPU"
        )
    if not all(_holds(size == wanted) for size, wanted in zip(tensor.shape, shape, strict=True)):
        raise InputError(
            f"{operand.name} has shape {list(tensor.shape)}, which does not fit the call's sizes: "
            f"pass an array of shape {shape}"
        )


def _holds(condition: Any) -> bool:
    """A condition on a size that depends on data is taken as true, and checked when it is known."""
    try:
        torch._check(condition)
    except RuntimeError:
        return False
    return True
