"""The types and shapes of a routine's operands, which follow from its identity and a case."""

from __future__ import annotations

import functools
import json
from typing import Any, NamedTuple

from precast._spec.routines import KERNELS_OPERAND, signature_of
from precast._spec.signature import Signature

Identity = dict[str, Any]
Case = dict[str, Any]
Shape = tuple[int, ...]

OPTIONAL = "bias"  # the one operand that a call may leave out


class Operand(NamedTuple):
    dtype: str
    shape: Shape


def key_of(value: Identity | Case) -> str:
    """The same for any order of keys, and for a pair as a tuple or a list."""
    return json.dumps(value, sort_keys=True)


@functools.lru_cache(maxsize=1024)
def _signature(key: str) -> Signature:
    return signature_of(json.loads(key))


def operand_names(signature: Signature, case: Case) -> list[str | None]:
    """What each of a signature's operands is called here, or None if the case does not have it.

    A residual or a gate is called `operand`.
    """
    names: list[str | None] = []
    for operand in signature.operands:
        if operand.chosen_by is None:
            names.append(operand.name)
        else:
            names.append(KERNELS_OPERAND if case[operand.chosen_by] == operand.name else None)
    return names


def operands_of(identity: Identity, case: Case) -> dict[str, Operand]:
    """By name, in the order of the signature."""
    signature = _signature(key_of(identity))
    sizes = signature.sizes_of(case)
    return {
        name: Operand(operand.dtype, operand.shape_at(sizes))
        for name, operand in zip(operand_names(signature, case), signature.operands, strict=True)
        if name is not None
    }


def result_shape(identity: Identity, case: Case) -> Shape:
    return operands_of(identity, case)["y"].shape


def routine_text(identity: Identity) -> str:
    """For messages, such as `chain float16[a,b] (mul mean) -> float16`."""
    if identity["kind"] == "chain":
        steps = " ".join(step.split()[0] for step in identity["steps"])
        return f"chain {' '.join(identity['inputs'])} ({steps}) -> {identity['dtype']}"
    return "{kind} {dtype}".format(**identity) + (
        " transposed" if identity.get("transposed") else ""
    )


def case_text(case: Case) -> str:
    return " ".join(f"{name}={value}".replace(" ", "") for name, value in case.items())
