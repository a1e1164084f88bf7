"""The matmul's templates, with an output that makes one result of each two rows of the weight.

A lane holds the sums of rows 2r and 2r + 1, which are a gate and its up projection. Both are first
rounded as the plain matmul would store them, so the results have the bits of the two launches.
"""

from __future__ import annotations

from precast_build.operators.gated.activation import FUNCTIONS
from precast_build.operators.matmul.problem import Format
from precast_build.operators.matmul.schedule import Schedule
from precast_build.operators.matmul.templates.epilogue import Output, RowTerms
from precast_build.operators.matmul.templates.matmul import Outputs, matmul
from precast_build.operators.matmul.templates.multipliers import Sums
from precast_build.operators.matmul.templates.position import Position, at_token
from precast_build.operators.matmul.templates.reduction import ReducedOutput
from precast_build.targets.cuda import ir, numbers
from precast_build.targets.cuda.ir import Value

# The functions that share this formula need no branch, and so no copy of the code for each.
_GATED = """
__device__ __forceinline__ void apply_gate(int code, float& gate, float up) {
  gate = precast_functions::logistic(gate, code) * up;
}
"""


class _Pairing(Output):
    """Every call's output is plain."""

    def _is_plain(self) -> Value:
        return ir.boolean(True)

    def _prefetch_operand(self) -> None:
        return

    def _element_bytes(self, plain: bool) -> Value:
        return 1  # for each row, since two of them make a result

    def _write_plain(self, at: Position, terms: list[RowTerms], sums: list[Value]) -> None:
        dtype, source = self._context.format.activation, FUNCTIONS.read_text() + _GATED
        for index, pair in enumerate(self._finished_pairs(at, terms, sums, plain=True)):
            rounded = numbers.narrow_pair(dtype, *pair)
            gate, up = (numbers.widen(dtype, rounded, half) for half in (0, 1))
            ir.call("apply_gate", source, self._arguments.epilogue, gate, up)
            bits = numbers.narrow_pair(dtype, gate, gate)
            with at_token(at, self._arguments.y_stride, index):
                ir.ptx("st.global.b16", ir.pointer(at.address), bits)


class _Paired(_Pairing):
    def write(self, sums: Sums) -> None:
        self._write_all_plainly(self._corner(), sums)


class _ReducedPaired(_Pairing, ReducedOutput):
    def _collect(self, corner: Position, count: Value, plain: bool) -> None:
        if plain:
            super()._collect(corner, count, plain)


def gated_matmul(format: Format, schedule: Schedule) -> ir.Function:
    return matmul(format, schedule, Outputs(_Paired, _ReducedPaired))
