"""Migrates the routines of pack format 1, which are JSON in its description, to today's rows."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from . import routines
from .operator_table import Matmul, Operator, Record, Step, Value, Variant
from .signature import Signature

_Json = Mapping[str, Any]


def operators_of(description: _Json) -> tuple[Operator, ...]:
    """In the routines' own order. The kernels' rows, and so the pack's checksum, stay as they are.

    A malformed description raises ValueError, LookupError, TypeError or AttributeError.
    """
    return tuple(_operator(entry, description) for entry in description["routines"])


def _operator(entry: _Json, description: _Json) -> Operator:
    identity = entry["identity"]
    precision = {name: entry[name] for name in routines.PRECISION}
    signature = routines.signature_of(identity, precision)
    names = [variant["name"] for variant in entry["variants"]]
    records = (
        Record(
            device=record["gpu"],
            processors=record["processors"],
            sizes=_sizes(signature, record["case"]),
            variant=names.index(record["variant"]),
            is_current=record["current"],
        )
        for record in entry["records"]
    )
    attributes = {name: value for name, value in identity.items() if name != "kind"}
    return Operator(
        architecture=entry["architecture"],
        capability=entry["capability"],
        is_exact=entry["exact"],
        signature=signature,
        variants=tuple(_variant(variant, description) for variant in entry["variants"]),
        records=tuple(records),
        cases=tuple(_sizes(signature, case) for case in entry["cases"]),
        recorded_as=json.dumps(attributes | precision, sort_keys=True),
    )


def _sizes(signature: Signature, case: _Json) -> tuple[int, ...]:
    return signature.in_order(signature.sizes_of(case))


def _variant(entry: _Json, description: _Json) -> Variant:
    variant = Variant(
        name=entry["name"],
        source=entry["source"],
        source_hash=entry["hash"],
        unfit=entry["unfit"],
        needs="",
        cost=entry["cost"],
        scratch="0",
        steps=(),
    )
    if "matmul" not in entry:
        steps = tuple(map(_step, entry["launches"]))
        return variant._replace(scratch=entry["scratch"], steps=steps)
    pin = entry["matmul"]
    format = description["formats"][pin["format"]]
    matmul = Matmul(format["weight"], format["activation"], pin["schedule"], pin["split"])
    return variant._replace(
        steps=(routines.matmul_step(matmul),),
        prepared=routines.prepared_operands(matmul.activation),
    )


def _step(launch: _Json) -> Step:
    """A kernel's row calls its values `value0`, `value1` and so on."""
    offsets, values = launch.get("scratch_offsets", {}), []
    for number, expression in enumerate(launch["values"]):
        if expression == routines.KERNELS_OPERAND:
            expression = routines.OPERAND_ADDRESS
        if str(number) in offsets:
            expression = f"{expression} {offsets[str(number)]} +"
        values.append(Value(f"value{number}", expression))
    return Step(launch["kernel"], None, tuple(values), str(int(launch["dependent"])))
