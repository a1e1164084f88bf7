"""Rewrites a function's stages as sweeps along a row, with all that lies between them inlined.

A row is an element of the reductions' results. Each reduction is a sweep, and so is each group of
results of one shape. A sweep takes the row's columns in vectors of adjacent elements.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm import sym, tirx

from precast_build.core.errors import UnsuitedError
from precast_build.operators.custom.tvm import trees
from precast_build.operators.custom.tvm.stages import Axes, Stage

_MOST_INLINED_STAGES = 500
_REDUCERS = (tirx.Add, tirx.Mul, tirx.Min, tirx.Max)
_SHUFFLED_TYPES = ("float32", "float64", "int32", "int64", "uint32", "uint64")


@dataclass(eq=False)
class Columns:
    """The axes along a row. Formulas name an element by `vector` and `lane`."""

    extents: list[Any]
    lanes: int
    vectors: Any
    vector: Any = field(default_factory=lambda: trees.index_variable("vector"))
    lane: Any = field(default_factory=lambda: trees.index_variable("lane"))


@dataclass(eq=False)
class Access:
    """An element of an operand, for each element of `columns`."""

    buffer: Any
    indices: list[Any]
    columns: Columns
    condition: Any = None  # without which it must not be touched
    is_vector: bool = False  # whether a vector's elements are adjacent and aligned
    held: Any = None  # the variable that stands for it in formulas, if registers hold it


@dataclass(eq=False)
class Sweep:
    columns: Columns
    loads: list[Access] = field(default_factory=list)
    bindings: list[tuple[Any, Any]] = field(default_factory=list)  # for each element, in order
    stores: list[tuple[Access, Any]] = field(default_factory=list)
    # A reduction combines its terms with `reducer`, and later formulas name the result `total`.
    reducer: Any = None
    term: Any = None
    initial: Any = None
    total: Any = None


class Sweeps:
    """`multiple` is a size variable that `lanes` divides."""

    def __init__(self, stages: Sequence[Stage], lanes: int, multiple: Any) -> None:
        self._analyzer = sym.Analyzer()
        self._lanes = lanes
        self._multiples = {}
        if multiple is not None:
            self._multiples[multiple] = trees.index_variable("vectors") * lanes
        self._columns: list[Columns] = []
        self._totals: dict[Stage, Any] = {}
        self._held: list[Access] = []
        self._inlined: list[tuple[Sweep, Stage, list[Any], Any]] = []
        self._locals: list[Any] = []  # the variables that exist only inside the kernel's sweeps
        reductions = [stage for stage in stages if stage.initial is not None]
        results = [stage for stage in stages if stage.is_result]
        extents = self._row_extents(reductions, results)
        self.rows: Axes = {trees.index_variable(f"row{n}"): size for n, size in enumerate(extents)}
        for variable, extent in self.rows.items():
            self._bound(variable, extent)
        self.reductions = [self._reduction(stage) for stage in reductions]
        self.results: list[Sweep] = []
        for stage in results:
            self._add_result(stage)

    @property
    def all(self) -> list[Sweep]:
        return [*self.reductions, *self.results]

    def reads_only_own_elements(self) -> bool:
        """Whether each element of an updated operand is read only by the thread that writes it."""
        return all(
            load.columns is store.columns and trees.same(load.indices, store.indices)
            for load, store in self._updates()
        )

    def reads_only_own_rows(self) -> bool:
        def is_in_own_row(load: Access, store: Access) -> bool:
            pairs = zip(load.indices, store.indices, strict=True)
            return {left for left, right in pairs if left.same_as(right)} >= self.rows.keys()

        return all(is_in_own_row(load, store) for load, store in self._updates())

    def streams_rows(self) -> bool:
        """Whether each reduction reads a row of its own, in order. A matrix product does not."""

        def is_own_row(load: Access) -> bool:
            along = (load.columns.vector, load.columns.lane)
            has_every_axis = all(trees.uses(load.indices, row) for row in self.rows)
            return has_every_axis and trees.uses(load.indices[-1:], *along)

        return all(any(map(is_own_row, sweep.loads)) for sweep in self.reductions)

    def _updates(self) -> list[tuple[Access, Access]]:
        stores = {store.buffer: store for sweep in self.results for store, _ in sweep.stores}
        loads = [load for sweep in self.all for load in sweep.loads]
        return [(load, stores[load.buffer]) for load in loads if load.buffer in stores]

    def _row_extents(self, reductions: list[Stage], results: list[Stage]) -> list[Any]:
        if reductions:
            return [_narrow(extent) for extent in reductions[0].axes.values()]
        shapes = [list(stage.axes.values()) for stage in results]
        shared = []
        for first, *others in zip(*shapes, strict=False):
            if not all(self._is_equal(first, other) for other in others):
                break
            shared.append(_narrow(first))
        if all(len(shape) == len(shared) for shape in shapes):
            return shared[:-1]
        if not shared:
            raise UnsuitedError("its results have no axis in common")
        return shared

    def _is_equal(self, left: Any, right: Any) -> bool:
        return bool(self._analyzer.can_prove_equal(_narrow(left), _narrow(right)))

    def _bound(self, variable: Any, extent: Any) -> None:
        self._analyzer.bind(variable, tvm.ir.Range(trees.as_type_of(variable, extent)))

    def _is_multiple(self, value: Any, divisor: int) -> bool:
        known = self._analyzer.modular_set(trees.substitute(value, self._multiples))
        return bool(known.coeff % divisor == 0 and known.base % divisor == 0)

    def _columns_of(self, extents: Sequence[Any]) -> tuple[Columns, list[Any]]:
        """The columns with these axes, and the index along each axis."""
        extents = [self._analyzer.simplify(_narrow(extent)) for extent in extents]
        columns = next((item for item in self._columns if trees.same(item.extents, extents)), None)
        if columns is None:
            lanes = self._lanes if extents else 1
            while lanes > 1 and not self._is_multiple(extents[-1], lanes):
                lanes //= 2
            vectors = self._analyzer.simplify(trees.product(extents) // lanes)
            columns = Columns(extents, lanes, vectors)
            self._bound(columns.vector, vectors)
            self._bound(columns.lane, lanes)
            self._columns.append(columns)
        if not extents:
            return columns, []
        number = columns.vector
        indices: list[Any] = []
        for extent in reversed([*extents[:-1], extents[-1] // columns.lanes][1:]):
            indices.insert(0, number % extent)
            number //= extent
        *outer, last = number, *indices
        return columns, [*outer, last * columns.lanes + columns.lane]

    def _place(self, stage: Stage) -> tuple[Columns, dict[Any, Any]]:
        """The columns of a result, and the value of each of its axes."""
        variables, extents = list(stage.axes), list(stage.axes.values())
        rows, count = list(self.rows.values()), len(self.rows)
        if len(extents) < count or not all(map(self._is_equal, rows[:-1], extents)):
            raise UnsuitedError(f"{stage.buffer.name} does not have the rows of the reductions")
        if not rows or self._is_equal(rows[-1], extents[count - 1]):
            columns, indices = self._columns_of(extents[count:])
            return columns, dict(zip(variables, [*self.rows, *indices], strict=True))
        # The rows may be groups of adjacent elements, such as those that share a scale.
        groups, size = trees.constant(rows[-1]), trees.constant(extents[count - 1])
        if not groups or not size or size % groups:
            raise UnsuitedError(f"{stage.buffer.name} does not have the rows of the reductions")
        columns, (inner, *indices) = self._columns_of([size // groups, *extents[count:]])
        *outer, group = self.rows
        values = [*outer, group * (size // groups) + inner, *indices]
        return columns, dict(zip(variables, values, strict=True))

    def _reduction(self, stage: Stage) -> Sweep:
        name, extents = stage.buffer.name, list(stage.axes.values())
        rows = list(self.rows.values())
        if len(extents) != len(rows) or not all(map(self._is_equal, extents, rows)):
            raise UnsuitedError("its reductions have different rows")
        reducer, term = _reducer_and_term(stage)
        columns, indices = self._columns_of(list(stage.reduced.values()))
        values = dict(zip([*stage.axes, *stage.reduced], [*self.rows, *indices], strict=True))
        sweep = Sweep(columns, reducer=reducer, initial=stage.initial)
        sweep.term = self._expand(sweep, stage, trees.substitute(term, values))
        if trees.dtype_of(term) in ("float16", "bfloat16"):  # Only min and max get here.
            sweep.term, sweep.initial = (
                sweep.term.astype("float32"),
                sweep.initial.astype("float32"),
            )
        if trees.dtype_of(sweep.term) not in _SHUFFLED_TYPES:
            raise UnsuitedError(f"threads cannot share the {trees.dtype_of(term)} of {name}")
        sweep.total = self._totals[stage] = self._local(name, trees.dtype_of(sweep.term))
        return sweep

    def _add_result(self, stage: Stage) -> None:
        columns, values = self._place(stage)
        sweep = next((item for item in self.results if item.columns is columns), None)
        if sweep is None:
            sweep = Sweep(columns)
            self.results.append(sweep)
        indices = [
            self._analyzer.simplify(self._expand(sweep, stage, trees.substitute(index, values)))
            for index in stage.indices
        ]
        if trees.uses(indices, *self._locals):
            raise UnsuitedError(f"it computes the places of the elements of {stage.buffer.name}")
        if stage.is_whole:
            value = self._element(sweep, stage, indices, None)
        else:
            value = self._expand(sweep, stage, trees.substitute(stage.value, values))
        is_vector = self._is_vector(stage.buffer, indices, columns)
        sweep.stores.append((Access(stage.buffer, indices, columns, is_vector=is_vector), value))

    def _local(self, name: str, dtype: str) -> Any:
        self._locals.append(tirx.Var(name, dtype))
        return self._locals[-1]

    def _expand(self, sweep: Sweep, stage: Stage, formula: Any, condition: Any = None) -> Any:
        """A stage's formula in terms of operands and totals. `condition` guards its loads."""

        def expand(part: Any, also: Any = None) -> Any:
            if also is None or condition is None:
                return self._expand(sweep, stage, part, condition if also is None else also)
            return self._expand(sweep, stage, part, tirx.And(condition, also))

        def load(node: Any, mutator: Any) -> Any:
            indices = [self._analyzer.simplify(expand(index)) for index in node.indices]
            if node.source in stage.producers:
                return self._element(sweep, stage.producers[node.source], indices, condition)
            return self._load(sweep, Access(node.source, indices, sweep.columns, condition))

        def choose(test: Any, then: Any, otherwise: Any) -> Any:
            test = self._analyzer.simplify(expand(test))
            return tirx.if_then_else(test, expand(then, test), expand(otherwise, tirx.Not(test)))

        def select(node: Any, mutator: Any) -> Any:
            return choose(node.condition, node.true_value, node.false_value)

        def call(node: Any, mutator: Any) -> Any:
            if node.op.name == trees.IF_THEN_ELSE:
                return choose(*node.args)
            return mutator.default_mutate(node)

        def shortcut(node: Any, mutator: Any) -> Any:
            first = self._analyzer.simplify(expand(node.a))
            goes_on = first if isinstance(node, tirx.And) else tirx.Not(first)
            return type(node)(first, expand(node.b, goes_on))

        callbacks = [
            (tvm.ir.TensorLoad, load),
            (tirx.Select, select),
            (tvm.ir.Call, call),
            ((tirx.And, tirx.Or), shortcut),
        ]
        return tvm_ffi.structural_mutate(formula, callbacks)

    def _element(self, sweep: Sweep, stage: Stage, indices: list[Any], condition: Any) -> Any:
        """The value of a stage's element, which a sweep computes once however often it is read."""
        values = {
            axis: index
            for axis, index in zip(stage.indices, indices, strict=True)
            if axis in stage.axes
        }
        dtype = trees.dtype_of(stage.buffer)
        if stage.initial is not None:
            if not all(map(self._is_equal, values.values(), self.rows)):
                raise UnsuitedError(f"a row reads another row's element of {stage.buffer.name}")
            return self._totals[stage].astype(dtype)
        for known_sweep, known_stage, known_indices, variable in self._inlined:
            is_known = known_sweep is sweep and known_stage is stage and variable is not None
            if is_known and trees.same(known_indices, indices):
                return variable
        if len(self._inlined) > _MOST_INLINED_STAGES:
            raise UnsuitedError("it is too large to inline")
        value = self._expand(sweep, stage, trees.substitute(stage.value, values), condition)
        # An integer may be an index, whose form shows whether elements are adjacent.
        if condition is not None or "int" in dtype:
            self._inlined.append((sweep, stage, indices, None))
            return value
        variable = self._local(stage.buffer.name, dtype)
        sweep.bindings.append((variable, value))
        self._inlined.append((sweep, stage, indices, variable))
        return variable

    def _load(self, sweep: Sweep, access: Access) -> Any:
        """Registers hold what can be loaded a vector at a time, before anything is computed."""
        columns = access.columns
        place = [*access.indices, *([] if access.condition is None else [access.condition])]
        is_early = not trees.uses(place, *self._locals)
        is_early &= not trees.uses(place[len(access.indices) :], columns.lane)
        if not is_early or not self._is_vector(access.buffer, access.indices, columns):
            sweep.loads.append(access)
            return tirx.BufferLoad(access.buffer, access.indices)
        held = next((item for item in self._held if _is_same_access(item, access)), None)
        if held is None:
            held, access.is_vector = access, True
            held.held = self._local(access.buffer.name, trees.dtype_of(access.buffer))
            self._held.append(held)
        if held not in sweep.loads:
            sweep.loads.append(held)
        return held.held

    def _is_vector(self, buffer: Any, indices: Sequence[Any], columns: Columns) -> bool:
        offset = tirx.const(0, "int64")
        for index, size in zip(indices, buffer.shape, strict=True):
            offset = offset * size.astype("int64") + index.astype("int64")
        if columns.lanes == 1:
            return trees.uses(offset, columns.vector)
        firsts = [trees.substitute(index, {columns.lane: 0}) for index in indices]
        steps = [self._analyzer.simplify(a - b) for a, b in zip(indices, firsts, strict=True)]
        moving = [axis for axis, step in enumerate(steps) if trees.constant(step) != 0]
        if len(moving) != 1 or not self._is_equal(steps[moving[0]], columns.lane):
            return False
        if math.prod(trees.constant(size) or 0 for size in buffer.shape[moving[0] + 1 :]) != 1:
            return False
        return self._is_multiple(trees.substitute(offset, {columns.lane: 0}), columns.lanes)


def _narrow(value: Any) -> Any:
    return trees.as_type_of(trees.index_variable("index"), value)


def _is_same_access(left: Access, right: Access) -> bool:
    if not left.buffer.same_as(right.buffer) or left.columns is not right.columns:
        return False
    return trees.same([left.indices, left.condition], [right.indices, right.condition])


def _reducer_and_term(stage: Stage) -> tuple[Any, Any]:
    """Every thread starts from the initial value, so that value must change no sum or product."""
    update, own = stage.value, tirx.BufferLoad(stage.buffer, stage.indices)
    if isinstance(update, _REDUCERS) and not trees.find(stage.initial, tirx.Var):
        initial = getattr(sym.Analyzer().simplify(stage.initial), "value", None)
        is_neutral = initial == {tirx.Add: 0, tirx.Mul: 1}.get(type(update), initial)
        for total, term in ((update.a, update.b), (update.b, update.a)):
            if is_neutral and trees.same(total, own) and not trees.uses(term, stage.buffer):
                return type(update), term
    raise UnsuitedError(f"{stage.buffer.name} is no plain sum, product, minimum or maximum")
