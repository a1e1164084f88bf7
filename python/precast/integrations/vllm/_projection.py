"""One rank's part of one projection of a layer's experts, while their tensors arrive."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch

from precast._spec.errors import InputError
from precast.integrations.vllm._batches import Batch
from precast.integrations.vllm._expert_sources import Matrix
from precast.integrations.vllm._index import Form, Index
from precast.integrations.vllm._linear import Cut
from precast.integrations.vllm._rounding import Rounding
from precast.torch._device_experts import Run
from precast.torch._device_weight import DeviceWeight

MOST_BATCH_VALUES = 2**28  # which bounds the memory that uncut matrices take
BIAS = "bias"


class ArrivingProjection:
    """`matrices` are those of this rank's experts. Each batch is read and cut once it is whole."""

    def __init__(
        self,
        index: Index | Rounding,
        matrices: Sequence[Matrix],
        rows: Cut,
        columns: Cut,
        has_bias: bool,
        device: torch.device,
    ) -> None:
        self._index, self._matrices, self._device = index, matrices, device
        self._rows, self._columns = rows, columns
        self._unplaced = Counter(matrix.form for matrix in matrices)
        self._filling: dict[Form | None, Batch] = {}
        self._batches: dict[int, Batch] = {}  # by expert, until it is read
        self._unread = set(range(len(matrices)))
        self._without_bias = set(self._unread) if has_bias else set()
        self.runs: list[Run] = []
        self.bias = torch.zeros(len(matrices), rows.size, device="cpu", dtype=torch.float32)

    @property
    def is_whole(self) -> bool:
        return not self._unread and not self._without_bias

    def load(self, expert: int, name: str, tensor: torch.Tensor) -> None:
        if name == BIAS:
            self._load_bias(expert, tensor)
            return
        batch = self._batches.get(expert) or self._admit(expert)
        batch.put(expert, name, tensor)
        if batch.awaited or not batch.is_full:
            return
        for experts, weight in batch.read(self._index, self._rows.total):
            self.runs.append(Run(experts, self._cut(weight, self._matrices[experts[0]].layer)))
        for member in batch.members:
            self._unread.remove(member)
            del self._batches[member]

    def missing(self) -> list[str]:
        """The checkpoint's names for what has not arrived."""
        awaited = {(expert, BIAS) for expert in self._without_bias}
        for expert in self._unread:
            tensors = {(expert, name) for name in self._matrices[expert].tensors}
            batch = self._batches.get(expert)
            awaited |= tensors & batch.awaited if batch else tensors
        return [f"{self._matrices[expert].layer}.{name}" for expert, name in sorted(awaited)]

    def _admit(self, expert: int) -> Batch:
        matrix = self._matrices[expert]
        if expert not in self._unread:
            raise InputError(
                f"{matrix.layer} arrived twice before its layer's other experts: load each of a "
                "layer's tensors once, and remove any stale copy from the checkpoint"
            )
        if matrix.form not in self._filling:
            most = max(MOST_BATCH_VALUES // (self._rows.total * self._columns.total), 1)
            self._filling[matrix.form] = Batch(min(most, self._unplaced[matrix.form]), self._device)
        batch = self._batches[expert] = self._filling[matrix.form]
        batch.admit(expert, matrix)
        self._unplaced[matrix.form] -= 1
        if batch.is_full:
            del self._filling[matrix.form]
        return batch

    def _load_bias(self, expert: int, tensor: torch.Tensor) -> None:
        self._check_shape(f"{self._matrices[expert].layer}.{BIAS}", tensor.shape, self._rows.total)
        self.bias[expert] = tensor[self._rows.after(0)]
        self._without_bias.discard(expert)

    def _cut(self, weight: DeviceWeight, layer: str) -> DeviceWeight:
        self._check_shape(layer, weight.shape[1:], self._rows.total, self._columns.total)
        if self._columns.size != self._columns.total:
            weight = weight.take_columns(self._columns.after(0))
        if self._rows.size != self._rows.total:
            weight = weight.take_rows(self._rows.after(0))
        return weight

    @staticmethod
    def _check_shape(name: str, shape: Sequence[int], *needed: int) -> None:
        if tuple(shape) != needed:
            raise InputError(
                f"{name!r} is {list(shape)}, but the model needs {list(needed)}: "
                "check that config.json belongs to these files"
            )
