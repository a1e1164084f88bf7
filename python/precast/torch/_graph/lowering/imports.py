"""Leaves an operator to TVM's importer, which the builder runs. It works in float32."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import torch

from precast.torch._graph.lowering.calls import Call
from precast.torch._graph.lowering.formulas import named
from precast.torch._graph.lowering.rules import Site
from precast.torch._graph.lowering.sizes import Size, Unsupported, postfix, product, symbols_in
from precast.torch._graph.lowering.tensors import Tensor, in_memory
from precast.torch._graph.lowering.terms import Memory
from precast.torch._graph.values import type_name

KIND = "imported"


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else dtype


def imported(
    site: Site, target: Any, arguments: Sequence[Any], keywords: dict[str, Any]
) -> list[Tensor | None]:
    inputs: list[Tensor] = []
    symbols: set[Any] = set()

    def size(value: Size) -> str:
        symbols.update(symbols_in(value))
        return postfix(value)

    def as_json(item: Any) -> Any:
        if isinstance(item, Tensor):
            inputs.append(site.calls.converted(item, _wide(item.dtype)))
            return {"input": len(inputs) - 1}
        if isinstance(item, list | tuple):
            return list(map(as_json, item))
        if isinstance(item, torch.dtype):
            return {"dtype": type_name(_wide(item))}
        if isinstance(item, torch.device | torch.layout | torch.memory_format):
            return None
        if symbols_in(item):
            return {"size": size(item)}
        if not isinstance(item, bool | int | float | str | None):
            raise Unsupported(f"one of its arguments is a {type(item).__name__}")
        return item

    given = [as_json(arguments), {key: as_json(item) for key, item in keywords.items()}]
    read = {place: result for place, result in enumerate(site.results) if result.is_read}
    table: dict[str, Any] = {
        "kind": KIND,
        "function": str(target),
        "arguments": json.dumps(given),
        "inputs": [[type_name(x.dtype), *map(size, x.shape)] for x in inputs],
        "results": list(read),
        "outputs": [[type_name(_wide(y.dtype)), *map(size, y.shape)] for y in read.values()],
    }
    sizes = {str(symbol): symbol for symbol in sorted(symbols, key=str)}
    usual = site.calls.dimensions.usual
    table = named(table | {"sizes": {name: usual[symbol] for name, symbol in sizes.items()}})
    memories = {place: Memory(_wide(y.dtype), product(y.shape)) for place, y in read.items()}
    operands = {f"input{number}": site.calls.dense(x) for number, x in enumerate(inputs)}
    outputs = {f"output{number}": memory for number, memory in enumerate(memories.values())}
    site.calls.add(Call(table["name"], table, sizes, operands, outputs))
    return [
        in_memory(memories[place], result.shape).cast(result.dtype) if place in read else None
        for place, result in enumerate(site.results)
    ]
