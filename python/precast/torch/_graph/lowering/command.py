"""What `precast lower` does with a loaded program, and what it tells the builder."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from precast._spec import cpu
from precast._spec.errors import InputError
from precast._spec.model_graph import ARRAY, CPU, CUDA, DICT, TUPLE
from precast.torch._graph.archive import Program
from precast.torch._graph.lowering import imports
from precast.torch._graph.lowering.calls import Call
from precast.torch._graph.lowering.folder import write_folder
from precast.torch._graph.lowering.program import Lowered, lower


def lower_to_folder(
    program: Program,
    weights: Mapping[str, torch.Tensor],
    sizes: Mapping[str, Sequence[int]],
    architectures: Sequence[str],
    folder: Path,
    cuts: Sequence[str] = (),
    devices: Sequence[str] = (),
) -> dict[str, Any]:
    """Only the builder can tell whether TVM takes the operators that are listed as `imported`."""
    targets = dict.fromkeys(CPU if a in (CPU, *cpu.CAPABILITIES) else CUDA for a in architectures)
    routes = [devices] if devices else [[target] for target in targets]
    with torch.no_grad():
        lowered = lower(program, weights, sizes, routes, cuts)
    if not lowered.refused:
        if not lowered.outputs[0]:
            raise InputError("it returns no tensor: return at least one")
        names, returns = _results(program.result_tree, len(lowered.outputs[0]))
        write_folder(lowered, names, returns, architectures, folder)
    refused = [
        {"operator": operator, "reason": reason, "nodes": list(nodes)}
        for (operator, reason), nodes in lowered.refused.items()
    ]
    imported = [
        {"table": call.needs, "nodes": call.nodes, "target": call.target}
        for call in lowered.calls
        if _kind_of(call) == imports.KIND
    ]
    return {"account": _account(lowered), "refused": refused, "imported": imported}


def _results(tree: str, count: int) -> tuple[list[str], str]:
    """The outputs' names, and how a call returns them. Nested results become one flat tuple."""
    with suppress(ValueError, LookupError, TypeError):
        root = json.loads(tree)[1]
        if root["type"] is None:
            return ["output"], ARRAY
        keys = json.loads(root["context"])
        is_flat = all(child["type"] is None for child in root["children_spec"])
        is_named = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
        if is_flat and is_named and len(set(keys)) == count:
            return keys, DICT
    return [f"output{number}" for number in range(count)], TUPLE


def _kind_of(call: Call) -> str:
    if call.failure:
        return "check"
    return str((call.needs if isinstance(call.needs, dict) else call.needs.identity)["kind"])


def _account(lowered: Lowered) -> str:
    lines = []
    for symbol, item in lowered.dimensions.ranges.items():
        axes = (
            f"{name}.{axis}" + ("" if size == symbol else f" = {size}")
            for name, x in lowered.inputs.items()
            for axis, size in enumerate(x.shape)
            if symbol in getattr(size, "free_symbols", ())
        )
        limits = f"from {item.least} to {item.most}" if item.most else f"at least {item.least}"
        lines.append(f"{symbol} ({', '.join(axes)}) is {limits}.")
    for target in dict.fromkeys(call.target for call in lowered.calls):
        kinds = Counter(_kind_of(call) for call in lowered.calls if call.target == target)
        parts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
        lines.append(f"Calls on {target}: {parts}.")
    tables = (call.needs for call in lowered.calls if isinstance(call.needs, dict))
    if names := sorted({table["function"] for table in tables if table["kind"] == imports.KIND}):
        lines.append(f"These have a default schedule, which may be slow: {', '.join(names)}.")
    return "\n".join(lines)
