"""Random routings through a random layer, on which its variants are checked and then timed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast import _driver
from precast._arrays.host import BFLOAT16
from precast._bench.examiner import Timer
from precast._bench.moe.layer import EXPERT_PERIOD, L2_MULTIPLE, TOKEN_PERIOD, RandomLayer, uploaded
from precast._operators.matmul import bounds
from precast._operators.moe import flat
from precast._spec.dtypes import HALF_TYPES
from precast._spec.operator_table import Variant

REPEATS = 3
_MOST_CALLS = 64  # in a graph
_SKIPPED_SHARE = 0.05  # of the checked routing's slots
_NAN_BYTE = 0xFF


def random_ids(
    tokens: int, top_k: int, experts: int, is_skewed: bool, random: np.random.Generator
) -> NDArray[np.int32]:
    """Distinct for each token, as far as there are enough. Skewed, rank r is as likely as 1 / r."""
    odds = np.arange(1, experts + 1, dtype=np.float32) ** -int(is_skewed)
    waits = random.standard_exponential((tokens, experts), np.float32) / random.permutation(odds)
    soonest: NDArray[np.int32] = waits.argsort(axis=1).astype(np.int32)
    return soonest.take(np.arange(top_k), axis=1, mode="wrap")


class Trial:
    """A time is the mean of a uniform routing's and a skewed one's, as real ones lie between."""

    def __init__(self, layer: RandomLayer, tokens: int) -> None:
        self._layer, self._device = layer, layer.device
        self._stream = _driver.stream_of(layer.device)
        self.sizes = {**layer.sizes, "tokens": tokens}
        random, top_k = np.random.default_rng(tokens), self.sizes["top_k"]
        self._routings = [
            random_ids(tokens, top_k, self.sizes["experts"], is_skewed, random)
            for is_skewed in (False, True)
        ]
        ids = np.where(random.random((tokens, top_k)) < _SKIPPED_SHARE, -1, self._routings[1])
        weights = random.uniform(0.25, 1, ids.shape).astype(np.float32)
        self._buffers = {
            "x": uploaded(self._device, layer.x, tokens),
            "ids": uploaded(self._device, ids),
            "weights": uploaded(self._device, weights),
            "y": _driver.Buffer(self._device, tokens * self.sizes["hidden"] * 2),
        }
        self._bounds = uploaded(self._device, self._bounds_of(ids, weights))
        self._report = _driver.Buffer(self._device, REPEATS * 16)
        self._workspaces: list[_driver.Buffer] = []  # Graphs use the earlier ones.
        self._described: dict[tuple[int, int], list[Any]] = {}
        self._timed = self._cold_routings()

    def _bounds_of(self, ids: NDArray[Any], weights: NDArray[Any]) -> NDArray[np.float32]:
        """[tokens, a period of columns, 2]: the least and the most that each output may be."""
        results, dtype = self._layer.results, self._layer.dtype
        places = ids % EXPERT_PERIOD, np.arange(len(ids))[:, None] % TOKEN_PERIOD
        factors = np.where(ids < 0, 0, weights)[:, None, :]
        exact = (factors @ results.values[places])[:, 0]
        error = (factors @ (bounds.DEVIATIONS * np.sqrt(results.variance))[places])[:, 0]
        limits = np.stack([exact - error, exact + error], -1).astype(self._layer.x.dtype)
        if dtype == "float16" and not self._layer.row.identity["format"].endswith(HALF_TYPES):
            limits = limits.view(BFLOAT16)  # as the comparison reads y, which keeps the order
        return limits.astype(np.float32)

    def _cold_routings(self) -> list[tuple[_driver.Buffer, int]]:
        """Ids and a copy of the layer for each call, such that it finds its experts outside L2."""
        experts, needed = self.sizes["experts"], L2_MULTIPLE * self._device.l2_bytes
        compact = [np.unique(ids, return_inverse=True)[1].reshape(-1) for ids in self._routings]
        touched = sum(int(places.max()) + 1 for places in compact)
        rounds = min(math.ceil(needed / (touched * self._layer.expert_bytes)), _MOST_CALLS // 2)
        calls, first = [], 0
        for places in compact * rounds:
            ids = ((places + first) % experts).astype(np.int32)
            calls.append((uploaded(self._device, ids[None]), first // experts))
            first += int(places.max()) + 1
        return calls

    def _values(self, ids: int, copy: int) -> list[Any]:
        """Every variant makes the same calls, and describing one takes longer than launching it."""
        if (ids, copy) not in self._described:
            layer, own = self._layer, {name: item.address for name, item in self._buffers.items()}
            addresses = own | layer.addresses(copy) | {"ids": ids}
            values = flat.values_at(layer.row, self._device, self.sizes, addresses, layer.function)
            self._described[ids, copy] = values
        return self._described[ids, copy]

    def _call(self, variant: Variant) -> tuple[Callable[[int, int], None], _driver.Buffer]:
        """A function of the address of the ids and of a copy of the layer, and its workspace."""
        row = self._layer.row
        binding = flat.bind(row, self._device, self.sizes, row.variant_number(variant.name))
        decision = binding.decision(self._values(self._buffers["ids"].address, 0))
        assert decision is not None  # No size is 0.
        if not self._workspaces or self._workspaces[-1].size < decision.workspace_bytes:
            self._workspaces.append(_driver.Buffer(self._device, decision.workspace_bytes * 9 // 8))
        workspace = self._workspaces[-1]
        rest = workspace.address, workspace.size, self._stream.handle
        return lambda ids, copy: binding.run(self._values(ids, copy), *rest), workspace

    def fault(self, variant: Variant) -> str | None:
        """What is wrong with its result, or None if that is right and repeats bit for bit."""
        stream, y, tokens = self._stream, self._buffers["y"], self.sizes["tokens"]
        call, workspace = self._call(variant)
        reference = self._bounds.address, tokens, self._layer.results.values.shape[-1]
        stream.fill(self._report.address, 0, self._report.size)
        for repeat in range(REPEATS):
            for buffer in (y, workspace):
                stream.fill(buffer.address, _NAN_BYTE, buffer.size)
            call(self._buffers["ids"].address, repeat)
            report = self._report.address + 16 * repeat
            self._layer.plan.compare(y.address, tokens, *reference, report, stream.handle)
        counts = np.empty((REPEATS, 2), np.uint64)
        stream.download(self._report.address, counts)
        if (right := int(counts[:, 0].min())) != (outputs := y.size // 2):
            return f"{outputs - right} of {outputs} outputs are wrong"
        return None if len(set(counts[:, 1])) == 1 else "its results differ between repeats"

    def timer(self, variant: Variant) -> Timer:
        call, _ = self._call(variant)

        def launch() -> None:
            for ids, copy in self._timed:
                call(ids.address, copy)

        graph = self._stream.capture(launch)
        return lambda: graph.microseconds() / len(self._timed)
