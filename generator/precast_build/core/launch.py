"""A launch: everything that the dispatcher must know to start a kernel, as postfix expressions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from precast_build.spec.expression import names_in


@dataclass(frozen=True)
class TensorMap:
    """The operands of `cuTensorMapEncodeTiled`, innermost dimension first."""

    data: str
    dtype: int
    dims: list[str]
    byte_strides: list[str]
    box: list[str]
    swizzle: int
    l2_promotion: int


@dataclass(frozen=True)
class Argument:
    """The value of a float is exactly the name of one of its operator's float scalars."""

    name: str
    type: str  # int32, int64 (addresses too), float32, float64 or tensormap
    value: str | TensorMap


@dataclass(frozen=True)
class Launch:
    symbol: str
    arguments: list[Argument]
    grid: list[str]
    cluster: list[str]
    threads: int | list[str]  # a count along one axis, or an expression for each of three
    shared_bytes: int | str

    @property
    def block(self) -> list[str]:
        return [str(self.threads), "1", "1"] if isinstance(self.threads, int) else self.threads

    def names(self) -> list[str]:
        """The names in its expressions, each once."""
        expressions = [*self.block, str(self.shared_bytes), *self.grid, *self.cluster]
        for argument in self.arguments:
            if isinstance(value := argument.value, TensorMap):
                expressions += [value.data, *value.dims, *value.byte_strides, *value.box]
            else:
                expressions.append(value)
        return list(dict.fromkeys(names_in(" ".join(expressions))))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Launch:
        arguments = [
            Argument(**item | {"value": TensorMap(**item["value"])})
            if item["type"] == "tensormap"
            else Argument(**item)
            for item in fields["arguments"]
        ]
        return replace(cls(**fields), arguments=arguments)
