"""One use of an ATen operator, as `precast lower` describes it."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from precast_build.spec.expression import readable


@dataclass(frozen=True)
class Use:
    kind: str
    name: str
    function: str  # such as aten.prod.default
    arguments: str  # JSON: a list and a dict, with a small dict for an input, a size or a dtype
    inputs: list[list[str]]  # a dtype, and then the axes as postfix. So are the outputs
    results: list[int]  # the places of the outputs among the operator's results
    outputs: list[list[str]]
    sizes: dict[str, int]  # with their usual values

    @property
    def file(self) -> str:
        return f"{self.name}.py"

    @property
    def target(self) -> Any:
        _, name, overload = self.function.split(".")
        return getattr(getattr(torch.ops.aten, name), overload)

    def arguments_with(
        self, inputs: Sequence[Any], size: Callable[[str], Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def read(item: Any) -> Any:
            if isinstance(item, list):
                return list(map(read, item))
            if not isinstance(item, dict):
                return item
            if "input" in item:
                return inputs[item["input"]]
            return size(item["size"]) if "size" in item else getattr(torch, item["dtype"])

        listed, keywords = json.loads(self.arguments)
        return tuple(read(listed)), {key: read(item) for key, item in keywords.items()}

    def table(self) -> dict[str, object]:
        operands = {}
        for role, arrays in (("input", self.inputs), ("output", self.outputs)):
            for number, (dtype, *axes) in enumerate(arrays):
                shape = [readable(axis).replace("/", "//") for axis in axes or ["1"]]
                operand: dict[str, Any] = {"dtype": dtype, "shape": shape, "role": role}
                if role == "input" and "int" in dtype:
                    operand["range"] = [0, 1]  # for the tuner, to which any may be an index
                operands[f"{role}{number}"] = operand
        return {
            "kind": "custom",
            "name": self.name,
            "function": f"{self.file}:main",
            "operands": operands,
            "cases": [self.sizes],
        }
