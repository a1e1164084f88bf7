"""RMSNorm. A team of threads shares a row, and member m has the runs m, m + size, and so on.

The team's size depends only on the row's width, and both kernels add in the same order. So a row's
bits depend neither on the other rows nor on the strides.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from precast_build.operators.decoder.sizes import HALF_WARP, HELD_RUNS, MOST_THREADS, RUN, WARP
from precast_build.operators.decoder.templates import floats
from precast_build.operators.decoder.templates.quantizer import Quantizer
from precast_build.operators.decoder.templates.rows import Row
from precast_build.operators.decoder.templates.teams import Team, half_warp_largest
from precast_build.operators.fixed.squares import can_leave_range, gain_for, is_out_of_range
from precast_build.operators.matmul.templates.overlap import await_previous_kernel
from precast_build.operators.matmul.templates.quantize import largest_magnitude
from precast_build.spec.dtypes import DTYPE_CODES
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda import ir, numbers
from precast_build.targets.cuda.ir import Value

_SHARED_BYTES = 3 * WARP * 4
_LINE_BYTES = 128
_ARRAYS = ("x", "residual", "y", "scales")
_PLACES = ("", "_outer_stride", "_row_stride", "_column_stride")

# Each call passes over the thread's runs again, and gives each with the words of its 16-bit result.
Sweep = Callable[[], Iterator[tuple[Value, list[Value]]]]


def held_norm(dtype: str) -> ir.Function:
    """For rows of whole aligned runs that fit the team's registers. It loads everything at once."""
    with ir.function() as kernel:
        norm = _Norm(kernel, dtype, has_vectors=True)
        runs = [ir.variable("run", norm.member + n * norm.team_size) for n in range(HELD_RUNS)]
        loaded = [norm.load(run) for run in runs]
        weights = norm.weights(runs)
        squares = floats.variable("squares", 0)
        sums = [norm.add(run, *words, squares) for run, words in zip(runs, loaded, strict=True)]
        products = list(map(norm.weighted, sums, weights))
        mean = norm.mean(squares)
        for gain in norm.rescaled(mean):
            for run, values in zip(runs, products, strict=True):
                ir.assign_all(values, norm.weighted_again(run, gain))
        factor = floats.reciprocal_root(mean)
        results = [norm.result(values, factor) for values in products]
        norm.write(lambda: zip(runs, results, strict=True))
    return kernel


def looped_norm(dtype: str) -> ir.Function:
    """For any width and strides. It reads the row again for each pass."""
    with ir.function() as kernel:
        norm = _Norm(kernel, dtype, has_vectors=False)
        squares = floats.variable("squares", 0)
        for run in norm.runs():
            norm.add(run, *norm.load(run), squares)
        mean, gain = norm.mean(squares), floats.variable("gain", 1)
        for needed in norm.rescaled(mean):
            ir.assign(gain, needed)
        factor = floats.reciprocal_root(mean)

        def sweep() -> Iterator[tuple[Value, list[Value]]]:
            for run in norm.runs():
                yield run, norm.result(norm.weighted_again(run, gain), factor)

        norm.write(sweep)
    return kernel


class _Norm:
    """The steps of both kernels. Making it enters the kernel, and waits for the previous one."""

    def __init__(self, kernel: ir.Function, dtype: str, has_vectors: bool) -> None:
        self._dtype, self._has_vectors = dtype, has_vectors
        self._arrays = {n: [kernel.parameter(n + place) for place in _PLACES] for n in _ARRAYS}
        self._weight, self._narrow_weight, self._static_scale = map(
            kernel.parameter, ("weight", "narrow_weight", "static_scale")
        )
        self._width, self._result, self._is_by_group, self.team_size = (
            kernel.parameter(name, "int32") for name in ("width", "result", "is_by_group", "team")
        )
        blocks, all_rows, inner_rows, block_rows, member_bits = (
            kernel.parameter(name, "int32")
            for name in ("blocks", "all_rows", "inner_rows", "block_rows", "member_bits")
        )
        self._eps = kernel.parameter("eps", "float32")
        self._thread = thread = kernel.enter([blocks], MOST_THREADS, _SHARED_BYTES)
        self._team = Team(thread, self.team_size, _SHARED_BYTES)
        team_number = thread.index >> member_bits
        self.member = ir.variable("member", thread.index - (team_number << member_bits))
        row = ir.variable("row", thread.block[0] * block_rows + team_number)
        self._outer, self._inner = (ir.variable("at", at) for at in ir.divide(row, inner_rows))
        # A team without a row still takes part in its warp's shuffles.
        self._own_width = ir.variable("own_width", ir.select(row < all_rows, self._width, 0))
        self._has_residual = self._arrays["residual"][0] > 0
        # All that needs no operand's values comes before the wait.
        self._is_wide = ir.equal(self._result, DTYPE_CODES[dtype])
        sizes = {"x": 2, "residual": 2, "y": ir.select(self._is_wide, ir.i64(2), ir.i64(1))}
        self._starts = {name: self._start(name, size) for name, size in sizes.items()}
        self._x, self._residual = self._row("x", 2), self._row("residual", 2)
        self._inverse_width = floats.reciprocal(ir.cast("float32", self._width))
        self._prefetch_weight()
        await_previous_kernel()

    def _start(self, name: str, element_bytes: Value) -> Value:
        address, outer_stride, row_stride, _ = self._arrays[name]
        offset = ir.i64(self._outer) * outer_stride + ir.i64(self._inner) * row_stride
        return ir.variable("start", address + offset * element_bytes, "int64")

    def _row(self, name: str, element_bytes: int) -> Row:
        width, stride = self._own_width, self._arrays[name][3]
        if name == "residual":
            width = ir.variable("columns", ir.select(self._has_residual, width, 0))
        return Row(self._starts[name], width, element_bytes, stride, self._has_vectors)

    def _sums(self) -> Row:
        """What is normalised, once `add` has passed over it."""
        start = ir.select(self._has_residual, self._starts["residual"], self._starts["x"])
        stride = ir.select(self._has_residual, self._arrays["residual"][3], self._arrays["x"][3])
        return Row(start, self._own_width, 2, stride, self._has_vectors)

    def _prefetch_weight(self) -> None:
        """This is safe before the wait, since L2 is where the previous kernel's writes land."""
        offset = ir.i64(self._thread.index) * _LINE_BYTES
        size = ir.i64(self._width) * ir.select(self._weight > 0, ir.i64(4), ir.i64(2))
        with ir.when(ir.all_of(ir.equal(self._thread.block[0], 0), offset < size)):
            ir.ptx("prefetch.global.L2", ir.pointer(self._weight + self._narrow_weight + offset))

    def runs(self) -> Iterator[Value]:
        """A loop on the GPU, in which all threads take as many turns."""
        with ir.loop("first_run", 0, ceil_div(self._width, RUN), self.team_size) as first_run:
            yield first_run + self.member

    def load(self, run: Value) -> tuple[list[Value], list[Value]]:
        return self._x.load(run), self._residual.load(run)

    def weights(self, runs: list[Value]) -> list[list[Value]]:
        weights = [ir.registers("weights", RUN, "float32") for _ in runs]

        def load(address: Value, dtype: str, element_bytes: int) -> None:
            row = Row(address, self._width, element_bytes, has_vectors=self._has_vectors)
            for targets, words in zip(weights, list(map(row.load, runs)), strict=True):
                ir.assign_all(targets, floats.unpacked(dtype, words))

        ir.either(
            self._weight > 0,
            lambda: load(self._weight, "float32", 4),
            lambda: load(self._narrow_weight, self._dtype, 2),
        )
        return weights

    def add(self, run: Value, x: list[Value], residual: list[Value], squares: Value) -> list[Value]:
        """Updates the residual and `squares`, and returns the words to normalise."""
        with ir.when(self._has_residual):
            pairs = zip(x, residual, strict=True)
            ir.assign_all(x, [numbers.add_pairs(self._dtype, *pair) for pair in pairs])
            self._residual.store(run, x)
        for value in floats.unpacked(self._dtype, x):
            ir.assign(squares, floats.fma(value, value, squares))
        return x

    def weighted(self, words: list[Value], weights: list[Value]) -> list[Value]:
        return list(map(floats.multiply, floats.unpacked(self._dtype, words), weights))

    def weighted_again(self, run: Value, gain: Value) -> list[Value]:
        values, (weights,) = self._read_again(run, gain), self.weights([run])
        return list(map(floats.multiply, values, weights))

    def _read_again(self, run: Value, gain: Value) -> list[Value]:
        values = floats.unpacked(self._dtype, self._sums().load(run))
        return [floats.multiply(value, gain) for value in values]

    def mean(self, squares: Value) -> Value:
        """Of the team's squares, with eps added."""
        return floats.fma(self._team.sum(squares), self._inverse_width, self._eps)

    def rescaled(self, mean: Value) -> Iterator[Value]:
        """A branch on the GPU, which mends a `mean` out of range and gives the gain that did it.

        The other team of a warp comes along, with a gain of 1.
        """
        if not can_leave_range(self._dtype):
            return
        with ir.when(ir.in_any_lane(is_out_of_range(mean))):
            gain, squares = gain_for(mean), floats.variable("squares", 0)
            for run in self.runs():
                for value in self._read_again(run, gain):
                    ir.assign(squares, floats.fma(value, value, squares))
            eps = floats.multiply(floats.multiply(self._eps, gain), gain)
            ir.assign(mean, floats.fma(self._team.sum(squares), self._inverse_width, eps))
            yield gain

    def result(self, products: list[Value], factor: Value) -> list[Value]:
        values = [floats.multiply(product, factor) for product in products]
        pairs = zip(values[::2], values[1::2], strict=True)
        return [numbers.narrow_pair(self._dtype, low, high) for low, high in pairs]

    def write(self, sweep: Sweep) -> None:
        ir.either(self._is_wide, lambda: self._write_words(sweep), lambda: self._write_codes(sweep))

    def _write_words(self, sweep: Sweep) -> None:
        y = self._row("y", 2)
        for run, words in sweep():
            y.store(run, words)

    def _write_codes(self, sweep: Sweep) -> None:
        y, quantizer = self._row("y", 1), Quantizer(self._dtype, self._result)
        inverse, lane = floats.variable("inverse", 0), self._thread.lane

        def fit(largest: Value, group: Value, is_writer: Value) -> None:
            scale = quantizer.scale_for(largest)
            ir.assign(inverse, floats.reciprocal(scale))
            with ir.when(is_writer):
                offset = ir.i64(group) * self._arrays["scales"][3] * 4
                ir.store("global", self._start("scales", 4) + offset, [scale], "float32")

        with ir.when(self._static_scale > 0):
            (scale,) = ir.load("global", "scale", 1, self._static_scale, "float32")
            ir.assign(inverse, floats.reciprocal(scale))
        with ir.when(ir.all_of(ir.equal(self._static_scale, 0), ir.equal(self._is_by_group, 0))):
            largest = ir.variable("largest", ir.u32(0), "uint32")
            for _, words in sweep():
                ir.assign(largest, largest_magnitude(words, largest))
            ir.either(
                self.team_size > HALF_WARP,
                lambda: ir.assign_all([largest], self._team.largest([largest])),
                lambda: ir.assign(largest, half_warp_largest(largest, lane)),
            )
            fit(largest, 0, ir.all_of(ir.equal(self.member, 0), self._own_width > 0))
        for run, words in sweep():
            with ir.when(self._is_by_group > 0):
                largest = half_warp_largest(largest_magnitude(words, ir.u32(0)), lane)
                is_writer = ir.all_of(ir.equal(run % HALF_WARP, 0), run * RUN < self._own_width)
                fit(largest, run // HALF_WARP, is_writer)
            y.store(run, quantizer.codes(words, inverse))
