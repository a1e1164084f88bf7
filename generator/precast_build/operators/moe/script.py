"""A layer's launches: the sort, the two products with what readies their x, and the sum.

A gather runs only if a product cannot read its x as it lies. Otherwise its grid is empty.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from precast_build.core.program import Program
from precast_build.operators.matmul.layout import CHUNK_BYTES
from precast_build.operators.matmul.problem import Format
from precast_build.operators.moe.programs import (
    ADD,
    GATHER,
    QUANTIZE_GROUPS,
    SORT,
    Product,
    Quantizing,
    Routing,
)
from precast_build.operators.moe.resources import TABLE_ROW_BYTES, has_token_scales
from precast_build.operators.moe.signature import (
    EXPERTS,
    PAIRS,
    ROUTED,
    TOKENS,
    TOP_K,
    Stack,
    stacks_of,
)
from precast_build.operators.moe.space import Tiling
from precast_build.operators.variant import Call, Script
from precast_build.spec.dtypes import DTYPE_CODES
from precast_build.spec.expression import Expression, ceil_div, combine, round_up

_LINE_BYTES = 128  # of the cache
_HALF_BYTES = 2
_RUN = CHUNK_BYTES // _HALF_BYTES
_FEWEST_STEPS_WITH_TICKETS, _FEWEST_PAIRS_WITH_TICKETS = 6, 8  # the second for each expert
_WEIGHTS_ON_INPUT = Expression("weights_on_input")


def is_set(value: Any) -> Any:
    """1 for a positive number, and 0 for 0."""
    return combine("min", value, 1)


def _select(condition: Any, then: Any, otherwise: Any) -> Any:
    if isinstance(condition, int):
        return then if condition else otherwise
    return otherwise + condition * (then - otherwise)


class _Rows(NamedTuple):
    """A matrix that a kernel reads. Strides count elements."""

    address: Any
    stride: Any
    is_by_pair: Any  # Otherwise it has a row for each token.
    column_stride: Any = 1
    is_given: Any = 0  # whether it is the caller's own

    @property
    def count(self) -> Any:
        return _select(self.is_by_pair, PAIRS, TOKENS)

    @property
    def pairs_per_row(self) -> Any:
        return _select(self.is_by_pair, 1, TOP_K)


def script_of(format: Format, dtype: str, tiling: Tiling) -> Script:
    return _Writer(format, dtype, tiling).write()


class _Writer:
    def __init__(self, format: Format, dtype: str, tiling: Tiling) -> None:
        self._format, self._dtype, self._tiling = format, dtype, tiling
        self._calls: list[Call] = []
        self._scratch: Any = 0
        self._routes, self._pairs, self._tokens, self._token_tiles = 0, 0, 0, PAIRS

    def write(self) -> Script:
        up, down = stacks_of(self._format)
        results, inner = self._rows_for_results(down), self._rows_for_results(up)
        if self._tiling.is_sorted:
            self._sort()
        x = _Rows(Expression("x"), Expression("x.stride.0"), 0, Expression("x.stride.1"))
        x = self._gather(up, x, _WEIGHTS_ON_INPUT, self._is_irregular(x, up))
        self._multiply(up, x, inner, is_first=True)
        self._multiply(down, self._gather(down, inner), results, is_first=False)
        self._call(
            Routing(),
            ADD,
            **self._weights(1 - _WEIGHTS_ON_INPUT),
            results=results.address,
            width=results.stride,
            hidden=down.rows,
            tokens=TOKENS,
            y="y",
        )
        return Script(tuple(self._calls), str(self._scratch))

    def _reserve(self, size: Any) -> Any:
        address = Expression("scratch") + self._scratch
        self._scratch += round_up(size, _LINE_BYTES)
        return address

    def _rows_for_results(self, stack: Stack) -> _Rows:
        width = round_up(stack.rows, _LINE_BYTES // _HALF_BYTES)
        return _Rows(self._reserve(PAIRS * width * _HALF_BYTES), width, 1)

    def _call(self, program: Program, launch: int = 0, /, **own: Any) -> None:
        routing = {
            "ids": "ids wide_ids +",  # of which one is 0
            "wide_ids": is_set(Expression("wide_ids")),
            "map": "expert_map",
            "routed": ROUTED,
            "experts": EXPERTS,
            "top_k": TOP_K,
        }
        values = tuple((name, str(value)) for name, value in (routing | own).items())
        self._calls.append(Call(program, launch, values))

    def _weights(self, are_used: Any) -> dict[str, Any]:
        addresses = {name: Expression(name) * are_used for name in ("weights", "narrow_weights")}
        return addresses | {"is_float16": int(self._dtype == "float16")}

    def _sort(self) -> None:
        tile_tokens = self._tiling.up.tokens
        # Each expert's last tile may hold a single pair.
        self._token_tiles = combine("min", PAIRS, PAIRS // tile_tokens + EXPERTS)
        self._routes = self._reserve((self._token_tiles + 1) * TABLE_ROW_BYTES)
        self._pairs, self._tokens = self._reserve(PAIRS * 4), self._reserve(PAIRS * 4)
        self._call(
            Routing(),
            SORT,
            pair_count=PAIRS,
            tile_tokens=tile_tokens,
            token_tiles=self._token_tiles,
            routes=self._routes,
            pairs=self._pairs,
            tokens=self._tokens,
        )

    def _is_irregular(self, x: _Rows, stack: Stack) -> Any:
        """Positive unless its rows are whole, aligned chunks. Quantising by token takes any."""
        if has_token_scales(self._format):
            return 0
        gap = combine("max", x.column_stride - 1, 1 - x.column_stride)
        return x.address % CHUNK_BYTES + x.stride % _RUN + stack.columns % _RUN + gap

    def _gather(self, stack: Stack, x: _Rows, is_weighted: Any = 0, is_irregular: Any = 0) -> _Rows:
        runs = is_set(stack.padding + stack.is_ordered + is_weighted + is_irregular)
        is_by_pair = x.is_by_pair or is_set(stack.is_ordered + is_weighted)
        rows = runs * _select(is_by_pair, PAIRS, TOKENS)
        copy = self._reserve(rows * stack.width * _HALF_BYTES)
        self._call(
            Routing(),
            GATHER,
            **self._weights(is_weighted),
            x=x.address,
            row_stride=x.stride,
            column_stride=x.column_stride,
            columns=stack.columns,
            padding=stack.padding,
            order=stack.is_ordered * (Expression(stack.name) + stack.order_offset),
            order_stride=stack.matrix_bytes // 4 * stack.matrices_per_expert,
            by_pair=is_by_pair,
            pairs_per_source=_select(is_by_pair, x.pairs_per_row, 1),
            width=stack.width,
            rows=rows,
            y=copy,
        )
        address, stride = _select(runs, copy, x.address), _select(runs, stack.width, x.stride)
        return _Rows(address, stride, is_by_pair, _select(runs, 1, x.column_stride), 1 - runs)

    def _quantize(self, stack: Stack, x: _Rows, is_first: bool) -> dict[str, Any]:
        """Gives the arguments with which a product finds the codes and their scales."""
        group_size = self._format.activation_group_size
        groups = ceil_div(stack.width, group_size) if group_size else 1
        stride = round_up(stack.width, group_size or _LINE_BYTES)
        codes = _Rows(self._reserve(x.count * stride), stride, x.is_by_pair)
        scales = self._reserve(x.count * groups * 4)
        if group_size:
            self._call(
                Routing(),
                QUANTIZE_GROUPS,
                x=x.address,
                stride=x.stride,
                rows=x.count,
                columns=round_up(stack.positions, _RUN),
                groups=groups,
                is_float16=int(self._dtype == "float16"),
                is_fp8=int(not self._format.has_integer_activations),
                is_early=x.is_given if is_first and self._tiling.is_sorted else 0,
                codes=codes.address,
                scales=scales,
            )
        else:
            self._quantize_tokens(stack, x, codes, scales)
        found = {"x": codes.address, "x_stride": stride}
        return found | {"x_scale": scales, "x_scale_stride": groups * 4}

    def _quantize_tokens(self, stack: Stack, x: _Rows, codes: _Rows, scales: Any) -> None:
        unused = "group_offset column_order outer_stride middle_stride x_scale x_scale_stride"
        self._call(
            Quantizing(self._format.activation),
            **dict.fromkeys([*unused.split(), "x_scale_group_stride"], 0),
            M=x.count,
            inner_rows=x.count,
            middle_rows=1,
            K=stack.positions,
            positions=stack.positions,
            width=stack.width,
            x=x.address,
            x_dtype=DTYPE_CODES[self._dtype],
            x_stride=x.stride * _HALF_BYTES,
            column_stride=x.column_stride * _HALF_BYTES,
            y=codes.address,
            y_stride=codes.stride,
            y_scale=scales,
        )

    def _tickets(self, stack: Stack, counter: int) -> Any:
        """Waiting for a ticket would slow down short items, and a lone token's are all alike."""
        is_long = is_set(stack.width // (_FEWEST_STEPS_WITH_TICKETS * stack.layout.step_columns))
        is_busy = is_set(PAIRS // (EXPERTS * _FEWEST_PAIRS_WITH_TICKETS))
        last_row = self._routes + self._token_tiles * TABLE_ROW_BYTES
        return is_long * is_busy * (last_row + counter * 4)

    def _multiply(self, stack: Stack, x: _Rows, y: _Rows, is_first: bool) -> None:
        quantizes = not self._format.has_wide_activations
        read = {"x": x.address, "x_stride": x.stride * _HALF_BYTES}
        read |= (
            self._quantize(stack, x, is_first) if quantizes else {"x_scale": 0, "x_scale_stride": 0}
        )
        schedule = self._tiling.up if is_first else self._tiling.down
        self._call(
            Product(self._format, schedule, self._dtype),
            **read,
            **{name: name for name in ("limit", "slope", "offset", "processors")},
            function="function" if is_first else 0,
            N=stack.rows,
            K=stack.width,
            gated=stack.is_gated,
            weight=stack.name,
            matrix_bytes=stack.matrix_bytes,
            bias=f"{stack.name}_bias",
            y=y.address,
            y_stride=y.stride * _HALF_BYTES,
            token_tiles=self._token_tiles,
            routes=self._routes,
            pairs=self._pairs,
            sources=_select(x.is_by_pair, self._pairs, self._tokens),
            pairs_per_source=x.pairs_per_row,
            streams_weights=1 - is_set(PAIRS // (EXPERTS * schedule.tokens)),
            likely_experts=EXPERTS
            * is_set(PAIRS // combine("max", EXPERTS, ROUTED))
            * int(is_first),
            tickets=self._tickets(stack, counter=1 if is_first else 2),
            routed_early=int(quantizes or not is_first),
        )
