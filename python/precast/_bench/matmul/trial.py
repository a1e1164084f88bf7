"""Random operands on a GPU, on which plans are checked and then timed.

The weight repeats a few distinct rows, and so does x. The reference is then small at any
size, and a kernel can compare every output with it. The periods are primes, so that no mistake in
a tile's position maps a row onto its own copy.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from precast import _driver, _native
from precast._operators.matmul import bounds
from precast._operators.matmul.activations import activation_values, quantize_activations
from precast._operators.matmul.epilogues import apply_function
from precast._operators.matmul.kernel_weight import arrays_of, lay_out
from precast._operators.matmul.operands import random_weight, random_x
from precast._packs.pack import Pack, WeightKind
from precast._spec.dtypes import ACTIVATION_TYPES, DTYPE_CODES
from precast._spec.epilogues import FUNCTION_CODES
from precast._weights.formats import group_count
from precast._weights.parts import GROUP_ARRAYS, Parts

N_PERIOD, M_PERIOD = 67, 37
BLOCK_PERIOD = 7  # where rows share a scale, it is their blocks that repeat
REPEATS = 4
L2_MULTIPLE = 2.5  # this many times the L2 cache passes between two uses of a weight
GRAPH_MICROSECONDS = 400
_NAN_BYTE = 0xFF
_ALIGNMENT = 512


class Trial:
    """Make and use it while the device is current.

    An 8- or 4-bit x is already quantised, with column-major scales, and y is then bfloat16.
    """

    def __init__(
        self,
        pack: Pack,
        kind: WeightKind,
        device: _driver.Device,
        largest_m: int,
        cold: bool,
        epilogue: str | None = None,
        most_copies: int = sys.maxsize,
    ) -> None:
        """Only a `cold` trial holds the copies of the weight that timing needs, or `most_copies`.

        With an `epilogue`, every call adds a residual and applies that function.
        """
        self._kind, self._device, self._stream = kind, device, _driver.stream_of(device)
        self._largest_m, self._epilogue = largest_m, epilogue
        self._most_copies = most_copies
        self.plan = pack.plan(kind, device.ordinal)
        self.can_quantize = ACTIVATION_TYPES[kind.activation].bits < 16
        self._float_type = "bfloat16" if self.can_quantize else kind.activation

        random = np.random.default_rng([kind.n, kind.k])
        rows = N_PERIOD if kind.block_rows == 1 else BLOCK_PERIOD * kind.block_rows
        weight = random_weight(replace(kind, n=min(kind.n, rows)), random, offsets=kind.k % 2 == 0)
        self._lay_out(weight, cold)
        x = self._upload_x(random_x(min(largest_m, M_PERIOD), kind.k, random))
        limits = self._bounds_of(x, weight, pack.family(kind, device.ordinal)["roundings"], random)
        self._bounds, self._periods = self._repeated(limits, len(limits)), limits.shape[:2]
        self._y = _driver.Buffer(device, largest_m * kind.n * 2)
        self._workspace = _driver.Buffer(device, largest_m * (kind.k + 256) * 2)
        self._report = _driver.Buffer(device, REPEATS * 16)

    def _lay_out(self, period: Parts, cold: bool) -> None:
        self._weight_bytes = -(-self.plan.prepared_bytes() // _ALIGNMENT) * _ALIGNMENT
        copies = self._copies(0) if cold else 1
        self._weights = _driver.Buffer(self._device, copies * self._weight_bytes)
        rows = dict.fromkeys(GROUP_ARRAYS, group_count(self._kind.n, self._kind.block_rows))
        rows["codes"] = self._kind.n
        arrays = arrays_of(period)
        sources = {
            name: self._repeated(np.atleast_2d(array), rows.get(name, 1))
            for name, array in arrays.items()
        }
        addresses = {name: buffer.address for name, buffer in sources.items()}
        lay_out(self.plan, arrays, addresses, self._weights.address, self._stream.handle)
        self._stream.repeat(self._weights.address, self._weight_bytes, self._weights.size)
        self._stream.synchronize()

    def _upload_x(self, period: NDArray[np.float32]) -> NDArray[np.float32]:
        """Gives the values that the kernels will multiply."""
        kind, m = self._kind, self._largest_m
        self._floats = period.astype(ACTIVATION_TYPES[self._float_type].storage)
        if not self.can_quantize:
            self._x, self._x_columns = self._repeated(self._floats, m), kind.k
            return self._floats.astype(np.float32)
        group_size = kind.activation_group_size
        codes, scales = quantize_activations(self._floats, kind.activation, group_size, 0)
        self._x, self._x_columns = self._repeated(codes, m), codes.shape[1]
        self._x_scale = self._repeated(scales.T[:, np.arange(m) % len(scales)], scales.shape[1])
        values = activation_values(codes, kind.activation, kind.k, group_size, 0, scales)
        return values.astype(np.float32)

    @functools.cached_property
    def _unquantized_x(self) -> _driver.Buffer:
        return self._repeated(self._floats, self._largest_m)

    def _bounds_of(
        self, x: NDArray[np.float32], weight: Parts, roundings: int, random: np.random.Generator
    ) -> NDArray[np.float32]:
        """[tokens, rows, 2]: the least and the most that each output may be."""
        kind, values = self._kind, weight.dequantize_rows(slice(None))
        exact = x @ values.T
        spread = np.sqrt(np.square(x) @ bounds.squared_sizes(weight, values).T)
        sum_type = "float32" if self._epilogue else self._float_type
        slack = bounds.slack(exact, spread, kind.k, kind.activation, sum_type, roundings)
        if self._epilogue:
            residual = self._upload_residual(random.standard_normal(exact.shape))
            exact = apply_function(self._epilogue, exact + residual)
            slack = bounds.slack_after_epilogue(self._epilogue, exact, slack, 1, self._float_type)
        return np.stack([exact - slack, exact + slack], -1).astype(np.float32)

    def _upload_residual(self, period: NDArray[np.float64]) -> NDArray[np.float64]:
        """Gives the values that the kernels will add."""
        rounded = period.astype(ACTIVATION_TYPES[self._float_type].storage)
        rows = rounded.take(np.arange(self._kind.n), axis=1, mode="wrap")
        self._residual = self._repeated(rows, self._largest_m)
        return rounded.astype(np.float64)

    def _repeated(self, period: np.ndarray, rows: int) -> _driver.Buffer:
        buffer = _driver.Buffer(self._device, rows * period[0].nbytes)
        self._stream.upload(buffer.address, period[:rows])
        self._stream.repeat(buffer.address, period[:rows].nbytes, buffer.size)
        return buffer

    def _copies(self, m: int) -> int:
        """A large output pushes weights out of the cache just as other weights do."""
        needed = L2_MULTIPLE * self._device.l2_bytes
        if m * self._kind.n * 2 > needed:
            return 1
        return min(math.ceil(needed / self._weight_bytes), self._most_copies)

    def _call(self, plan: _native.Plan, m: int, quantize: bool = False) -> Callable[[int], None]:
        def matrix(buffer: _driver.Buffer, dtype: str, columns: int) -> _native.Matrix:
            return _native.Matrix(buffer.address, DTYPE_CODES[dtype], (m, columns), (columns, 1))

        kind, x_scale = self._kind, None
        x = matrix(self._x, kind.activation, self._x_columns)
        if quantize:
            x = matrix(self._unquantized_x, self._float_type, kind.k)
        elif self.can_quantize:
            layout = (m, group_count(kind.k, kind.activation_group_size)), (1, self._largest_m)
            x_scale = _native.Matrix(self._x_scale.address, DTYPE_CODES["float32"], *layout)
        y = matrix(self._y, self._float_type, kind.n)
        residual = matrix(self._residual, self._float_type, kind.n) if self._epilogue else None
        operands = x, x_scale, y, FUNCTION_CODES[self._epilogue or "none"], residual
        weights, stride = self._weights.address, self._weight_bytes
        scratch = (self._workspace.address, self._workspace.size, self._stream.handle)
        return lambda copy: plan.matmul_matrices(weights + copy * stride, *operands, *scratch)

    def fault(
        self, plan: _native.Plan, m: int, repeats: int = REPEATS, quantize: bool = False
    ) -> str | None:
        """What is wrong with the plan's result, or None if it is right and repeats bit for bit.

        With `quantize`, the call is given the bfloat16 x from which the codes were made.
        """
        stream, outputs, call = self._stream, m * self._kind.n, self._call(plan, m, quantize)
        stream.fill(self._report.address, 0, self._report.size)
        for repeat in range(repeats):
            stream.fill(self._y.address, _NAN_BYTE, outputs * 2)
            call(repeat % (self._weights.size // self._weight_bytes))
            m_period, n_period = self._periods
            reference = (self._bounds.address, m_period, n_period)
            plan.compare(
                self._y.address, m, *reference, self._report.address + 16 * repeat, stream.handle
            )
        report = np.empty((repeats, 2), np.uint64)
        stream.download(self._report.address, report)
        if (right := int(report[:, 0].min())) != outputs:
            return f"{outputs - right} of {outputs} outputs are wrong"
        return None if len(set(report[:, 1])) == 1 else "its results differ between repeats"

    def timer(self, plan: _native.Plan, m: int) -> Callable[[], float]:
        """Each call of the result gives the microseconds for one matmul, with a cold L2."""
        copies, call = self._copies(m), self._call(plan, m)
        rough_microseconds = (
            2 + self._weight_bytes / 3e6 + 2 * m * self._kind.n * self._kind.k / 8e8
        )
        launches = copies * math.ceil(GRAPH_MICROSECONDS / (rough_microseconds * copies))

        def launch() -> None:
            for index in range(launches):
                call(index % copies)

        graph = self._stream.capture(launch)
        return lambda: graph.microseconds() / launches
