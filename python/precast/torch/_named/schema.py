"""Writes a signature in the language of torch's schemas."""

from __future__ import annotations

import json
import math
from typing import NamedTuple

from precast._spec.signature import OUTPUT, UPDATED, Operand, Scalar, Signature


class _Parameter(NamedTuple):
    type: str
    name: str
    default: str | None


def schema_of(signature: Signature) -> str:
    """The parameters and the results, as in `(Tensor x, float eps=1e-06) -> Tensor`."""
    given = [operand for operand in signature.operands if operand.role != OUTPUT]
    parameters = [_tensor(operand, number) for number, operand in enumerate(given)]
    parameters += map(_number, signature.scalars)
    texts, follows_default = [], False
    for kind, name, default in parameters:
        # torch allows no required parameter after one with a default, so the call checks for it.
        if default is None and follows_default:
            default = "None"
        if default is None:
            texts.append(f"{kind} {name}")
        else:
            texts.append(f"{kind}{'?' if default == 'None' else ''} {name}={default}")
            follows_default = True
    results = ["Tensor"] * (len(signature.operands) - len(given))
    return f"({', '.join(texts)}) -> ({', '.join(results)})"


def unwritten_defaults(signature: Signature) -> dict[str, float]:
    """A schema cannot hold an infinity or a NaN, and has None for these scalars' defaults."""
    defaults = {item.name: json.loads(item.default) for item in signature.scalars if item.default}
    return {name: value for name, value in defaults.items() if not math.isfinite(value)}


def _tensor(operand: Operand, number: int) -> _Parameter:
    kind = f"Tensor(a{number}!)" if operand.role == UPDATED else "Tensor"
    is_optional = operand.is_optional or operand.chosen_by is not None
    return _Parameter(kind, operand.name, "None" if is_optional else None)


def _number(scalar: Scalar) -> _Parameter:
    kind, convert = ("float", float) if scalar.dtype.startswith("float") else ("SymInt", int)
    if scalar.default is None:
        return _Parameter(kind, scalar.name, None)
    default = convert(json.loads(scalar.default))
    return _Parameter(kind, scalar.name, repr(default) if math.isfinite(default) else "None")
