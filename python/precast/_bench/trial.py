"""Random operands on a GPU, on which plans are checked and then timed.

The weight repeats a few distinct rows, and so does x. The float64 reference is then small at any
size, and a kernel can compare every output with it. The periods are primes, so that no mistake in
a tile's position maps a row onto its own copy.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from precast import _driver, _native
from precast._formats import WEIGHT_TYPES, group_count
from precast._host import BFLOAT16
from precast._plans import DTYPE_CODES, Pack, WeightKind
from precast._weights import QuantizedWeight

N_PERIOD, M_PERIOD = 251, 61
REPEATS = 4
UNIT_ROUNDOFF = {"float16": 2.0**-11, "bfloat16": 2.0**-8}
# Scaling rounds each weight once, by 0.42 units on average: 3 units are 7 standard deviations.
ROUNDING_UNITS = 3
L2_MULTIPLE = 2.5  # this many times the L2 cache passes between two uses of a weight
GRAPH_MICROSECONDS = 400
_NAN_BYTE = 0xFF
_ALIGNMENT = 512


class Trial:
    """Make and use it while the device is current."""

    def __init__(
        self, pack: Pack, kind: WeightKind, device: _driver.Device, largest_m: int, cold: bool
    ) -> None:
        """Only a `cold` trial holds the copies of the weight that timing needs."""
        self._kind, self._device, self._stream = kind, device, _driver.stream_of(device)
        random = np.random.default_rng([kind.n, kind.k])
        dtype = BFLOAT16 if kind.activation == "bfloat16" else np.dtype(np.float16)
        weight = _random_weight(kind, random)
        x = random.standard_normal((M_PERIOD, kind.k), np.float32).astype(dtype)
        self._x = self._repeated(x, largest_m)
        self._y = _driver.Buffer(device, largest_m * kind.n * 2)
        self._workspace = _driver.Buffer(device, largest_m * (kind.k + 256) * 2)
        self._bounds = self._repeated(_bounds(x, weight, kind.activation), M_PERIOD)
        self._report = _driver.Buffer(device, REPEATS * 16)

        plan = pack.plan(kind, device.ordinal)
        self._weight_bytes = -(-plan.prepared_bytes() // _ALIGNMENT) * _ALIGNMENT
        copies = self._copies(0) if cold else 1
        self._weights = _driver.Buffer(device, copies * self._weight_bytes)
        codes, scales = (
            self._repeated(weight._packed, kind.n),
            self._repeated(weight._scales, kind.n),
        )
        zeros = None if weight._zeros is None else self._repeated(weight._zeros, kind.n)
        sources = (
            codes.address,
            scales.address,
            DTYPE_CODES["bfloat16"],
            zeros.address if zeros else 0,
        )
        plan.prepare(*sources, self._weights.address, self._stream.handle)
        self._stream.repeat(self._weights.address, self._weight_bytes, self._weights.size)
        self._stream.synchronize()

    def _repeated(self, period: np.ndarray, rows: int) -> _driver.Buffer:
        buffer = _driver.Buffer(self._device, rows * period[0].nbytes)
        self._stream.upload(buffer.address, period[:rows])
        self._stream.repeat(buffer.address, period[:rows].nbytes, buffer.size)
        return buffer

    def _copies(self, m: int) -> int:
        """A large output pushes weights out of the cache just as other weights do."""
        needed = L2_MULTIPLE * self._device.l2_bytes
        return 1 if m * self._kind.n * 2 > needed else math.ceil(needed / self._weight_bytes)

    def _call(self, plan: _native.Plan, m: int) -> Callable[[int], None]:
        weights, stride = self._weights.address, self._weight_bytes
        arrays = (
            self._x.address,
            0,
            self._y.address,
            m,
            self._kind.k,
            DTYPE_CODES[self._kind.activation],
        )
        scratch = (self._workspace.address, self._workspace.size, self._stream.handle)
        return lambda copy: plan.matmul_addresses(weights + copy * stride, *arrays, *scratch)

    def fault(self, plan: _native.Plan, m: int, repeats: int = REPEATS) -> str | None:
        """What is wrong with the plan's result, or None if it is right and repeats bit for bit."""
        stream, outputs, call = self._stream, m * self._kind.n, self._call(plan, m)
        stream.fill(self._report.address, 0, self._report.size)
        for repeat in range(repeats):
            stream.fill(self._y.address, _NAN_BYTE, outputs * 2)
            call(repeat % (self._weights.size // self._weight_bytes))
            reference = (self._bounds.address, M_PERIOD, N_PERIOD)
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

        graph = _driver.Graph(self._stream, launch)
        return lambda: graph.microseconds() / launches


def _random_weight(kind: WeightKind, random: np.random.Generator) -> QuantizedWeight:
    code_type = WEIGHT_TYPES[kind.dtype]
    per_group = (N_PERIOD, group_count(kind.k, kind.group_size))
    limits = (code_type.min_code, code_type.max_code + 1)
    codes = random.integers(*limits, (N_PERIOD, kind.k), np.int8)
    scales = random.uniform(0.5, 2, per_group) * random.choice([-1, 1], per_group)
    zeros = random.integers(*limits, per_group, np.int8) if code_type.has_zeros else None
    scales = (scales / (8 * math.sqrt(kind.k))).astype(BFLOAT16)
    return QuantizedWeight.from_codes(
        codes, scales, zeros, dtype=kind.dtype, group_size=kind.group_size
    )


def _bounds(x: np.ndarray, weight: QuantizedWeight, activation: str) -> np.ndarray:
    """float32 [M_PERIOD, N_PERIOD, 2]: the least and the most that each output may be."""
    left, right = x.astype(np.float64), weight.dequantize().astype(np.float64).T
    exact, spread = left @ right, np.sqrt(left**2 @ right**2)
    slack = UNIT_ROUNDOFF[activation] * (np.abs(exact) + ROUNDING_UNITS * spread) + 2.0**-24
    return np.stack([exact - slack, exact + slack], -1).astype(np.float32)
