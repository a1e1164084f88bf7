"""An embedding, as one formula that takes any ids and any number of rows."""

from __future__ import annotations

import functools
from collections.abc import Set
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from precast.torch._graph.analysis import Analysis
from precast.torch._graph.formula_tasks import (
    FormulaTask,
    Operand,
    free_size,
    laid_out,
    new_calls,
    problem_of,
)
from precast.torch._graph.layouts import starts_aligned
from precast.torch._graph.lowering.formulas import formula_of
from precast.torch._graph.lowering.movement import embedding
from precast.torch._graph.lowering.rules import Result, Site
from precast.torch._graph.tasks import Context, Kernel, Single, Task, Unfit, check_counts
from precast.torch._graph.values import FLOATS, Values, example, type_name
from precast.torch._graph.weights import Form

_IDS, _ROWS = free_size(0), free_size(1)


def match_embedding(node: Node, analysis: Analysis, taken: Set[Node]) -> Embedding | None:
    found = analysis.operators[node]
    if found.name != "embedding":
        return None
    if reason := analysis.obstacle(node, any_dtype=True):
        raise Unfit(reason)
    if example(node).dtype not in FLOATS:
        raise Unfit(f"it works on {type_name(example(node).dtype)}")
    return Embedding(
        (node,), found.arguments["weight"], found.arguments.get("indices", found.input)
    )


@dataclass(frozen=True)
class Embedding(Single):
    table: Node
    ids: Node

    def task(self, values: Values) -> Task:
        table, ids = values[self.table], values[self.ids]
        shape = (*ids.shape, table.shape[1])
        check_counts(table.shape, shape)
        if not (table.is_contiguous() and starts_aligned(table)):
            raise Unfit("its table is not contiguous, or not aligned to 16 bytes")
        formula = _formula(table.dtype, table.shape[1], ids.dtype)
        problem = problem_of(formula, {_IDS: ids.numel(), _ROWS: len(table)})
        operands = Operand(self.ids, Form(ids.dtype)), Operand(self.table, Form(table.dtype))
        order = tuple(range(len(shape)))
        return _EmbeddingTask(problem, shape, order, self.dtype, operands, self.in_pytorch)


class _EmbeddingTask(FormulaTask):
    def bind(self, values: Values, context: Context) -> Kernel:
        if not context.options.unchecked_ids:
            raise Unfit(
                "the kernel gives NaN for an id that is out of range, where PyTorch stops: "
                'allow that with options={"unchecked_ids": True}'
            )
        return super().bind(values, context)


@functools.lru_cache(maxsize=256)
def _formula(dtype: torch.dtype, width: int, id_dtype: torch.dtype) -> dict[str, Any]:
    rows, table = laid_out(dtype, (_ROWS, width), (0, 1))
    numbers, ids = laid_out(id_dtype, (_IDS,), (0,))
    site = Site(new_calls(_IDS, _ROWS), "embedding", (Result((_IDS, width), dtype),))
    formula = formula_of(embedding(site, table, ids))
    assert formula.inputs == (numbers, rows)
    return formula.table
