"""How a layer of experts is called. docs/c.md explains each name to C's callers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from precast_build.operators.matmul.layout import CHUNK_BYTES, Layout
from precast_build.operators.matmul.problem import Format
from precast_build.spec.experts import KIND, MATRIX_ALIGNMENT
from precast_build.spec.expression import Expression, round_up
from precast_build.spec.signature import OUTPUT, Attribute, Operand, Scalar, Signature, Size

TOKENS, TOP_K, EXPERTS, GATED, ROUTED = map(
    Expression, ("tokens", "top_k", "experts", "gated", "routed")
)
PAIRS = TOKENS * TOP_K

_ANY_SIZE = 2**48  # elements, since these kernels' addresses have 64 bits
MOST_GATHERED = 2**34  # elements of a product's x, whose rows are found by a 32-bit count of chunks
_USUALLY_0 = "routed invariant hidden_padding hidden_ordered inner_padding inner_ordered"
SIZES = (
    Size("tokens", varies=True),
    *map(Size, ("top_k", "experts", "hidden", "inner")),
    Size("gated", least=0, default=1),
    *(Size(name, least=0, default=0) for name in _USUALLY_0.split()),
)
_SCALARS = (
    Scalar("function", "int32"),
    *(Scalar(name, "float32") for name in ("limit", "slope", "offset")),
    Scalar("weights_on_input", "int32", "0"),
)


@dataclass(frozen=True)
class Stack:
    """The prepared matrices of one of the two products. Its sizes are expressions."""

    layout: Layout
    name: str  # of its operand
    rows: Expression  # of one matrix
    columns: Expression
    is_gated: Any  # If so, each expert has its gate's matrix, and then the up projection's.

    @property
    def padding(self) -> Expression:
        """The positions that a matrix has beyond its columns."""
        return Expression(f"{self.columns}_padding")

    @property
    def is_ordered(self) -> Expression:
        return Expression(f"{self.columns}_ordered")

    @property
    def positions(self) -> Any:
        return self.columns + self.padding

    @property
    def width(self) -> Any:
        """The columns of x that a kernel reads."""
        return round_up(self.positions, self.layout.column_multiple)

    @property
    def order_offset(self) -> Any:
        """Where the matmul's preparation keeps a matrix's column order."""
        return round_up(self.layout.total_bytes(self.rows, self.positions), CHUNK_BYTES)

    @property
    def matrix_bytes(self) -> Any:
        return round_up(self.order_offset + self.is_ordered * self.width * 4, MATRIX_ALIGNMENT)

    @property
    def matrices_per_expert(self) -> Any:
        return 1 + self.is_gated


def stacks_of(format: Format) -> tuple[Stack, Stack]:
    layout, hidden, inner = Layout(format), Expression("hidden"), Expression("inner")
    return Stack(layout, "gate_up", inner, hidden, GATED), Stack(layout, "down", hidden, inner, 0)


def signature_of(format: Format, dtype: str) -> Signature:
    def operand(name: str, dtype: str, *shape: Any, **facts: Any) -> Operand:
        most = MOST_GATHERED if name == "x" else _ANY_SIZE
        return Operand(name, dtype, tuple(map(str, shape)), most_elements=most, **facts)

    def optional(name: str, dtype: str, *shape: Any) -> Operand:
        return operand(name, dtype, *shape, is_optional=True)

    stacks = [(stack, EXPERTS * stack.matrices_per_expert) for stack in stacks_of(format)]
    operands = (
        operand("x", dtype, TOKENS, "hidden", is_strided=True),
        optional("ids", "int32", TOKENS, TOP_K),
        optional("wide_ids", "int64", TOKENS, TOP_K),
        optional("weights", "float32", TOKENS, TOP_K),
        optional("narrow_weights", dtype, TOKENS, TOP_K),
        optional("expert_map", "int32", ROUTED),
        *(
            operand(stack.name, "uint8", count, stack.matrix_bytes, alignment=CHUNK_BYTES)
            for stack, count in stacks
        ),
        *(optional(f"{stack.name}_bias", "float32", count, stack.rows) for stack, count in stacks),
        operand("y", dtype, TOKENS, "hidden", role=OUTPUT),
    )
    attributes = (Attribute("dtype", dtype), Attribute("format", format.name))
    return Signature(KIND, KIND, attributes, SIZES, _SCALARS, operands)
