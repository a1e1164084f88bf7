"""Gathers the tensors of many experts, so that a checkpoint's reader runs once for all of them."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from precast._spec.errors import InputError
from precast._weights.formats import weight_type
from precast.integrations.vllm._expert_sources import Matrix
from precast.integrations.vllm._index import CODES, OUTPUT_AXES, Index
from precast.integrations.vllm._rounding import Rounding
from precast.torch._device_experts import Run
from precast.torch._device_weight import DeviceWeight

_COLUMN_TENSORS = ("g_idx", "weight_g_idx", "weight_shape")  # Stacked matrices have these alike.
_STACKABLE_CODES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.uint8)
_WORD_BITS = 32


class Batch:
    """Room for `size` matrices of one form. Only their codes go to the device."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._size, self._device = size, device
        self.members: dict[int, Matrix] = {}  # by expert, in the order of their slots
        self._slots: dict[int, int] = {}
        self._tensors: dict[str, torch.Tensor] = {}
        self._places: dict[str, tuple[torch.Tensor, ...]] = {}  # each tensor's slots
        self.awaited: set[tuple[int, str]] = set()  # an expert and a tensor's name

    @property
    def is_full(self) -> bool:
        return len(self.members) == self._size

    def admit(self, expert: int, matrix: Matrix) -> None:
        self._slots[expert] = len(self.members)
        self.members[expert] = matrix
        self.awaited.update((expert, name) for name in matrix.tensors)

    def put(self, expert: int, name: str, tensor: torch.Tensor) -> None:
        """It takes a copy, since a loader may reuse its buffer."""
        if name not in self._tensors:
            device = self._device if name in CODES else "cpu"
            shape = self._size, *tensor.shape
            self._tensors[name] = torch.empty(shape, dtype=tensor.dtype, device=device)
            self._places[name] = self._tensors[name].unbind()
        place = self._places[name][self._slots[expert]]
        if tensor.shape != place.shape or tensor.dtype != place.dtype:
            raise InputError(
                f"{self.members[expert].layer}.{name} is {tensor.dtype} {list(tensor.shape)}, but "
                f"other experts have {place.dtype} {list(place.shape)}: check that the files "
                "belong to one model"
            )
        place.copy_(tensor)
        self.awaited.discard((expert, name))

    def read(self, index: Index | Rounding, rows: int) -> list[Run]:
        """Once all has arrived. `rows` are those of one matrix."""
        experts, runs = list(self.members), []
        for slots in self._alike(index, rows):
            try:
                weight = self._read_together(index, slots)
            except InputError:
                for slot in slots:  # so that the error names the very layer, and the place in it
                    self._read_together(index, [slot])
                raise
            runs.append(Run([experts[slot] for slot in slots], weight))
        return runs

    def _alike(self, index: Index | Rounding, rows: int) -> list[list[int]]:
        """The slots, in lists that can be read together."""
        if not self._is_stackable and not self._can_join_rows(index, rows):
            return [[slot] for slot in range(self._size)]
        arrays = [self._tensors[name].numpy() for name in self._tensors.keys() & _COLUMN_TENSORS]
        found: dict[tuple[bytes, ...], list[int]] = {}
        for slot in range(self._size):
            found.setdefault(tuple(array[slot].tobytes() for array in arrays), []).append(slot)
        return list(found.values())

    @property
    def _is_stackable(self) -> bool:
        """The readers of FP8 and FP4 take stacks. The others take one tall matrix."""
        return any(self._tensors[n].dtype in _STACKABLE_CODES for n in self._tensors.keys() & CODES)

    def _can_join_rows(self, index: Index | Rounding, rows: int) -> bool:
        """Each row needs terms of its own, and packed zero points must fill whole words."""
        if isinstance(index, Rounding):
            return not weight_type(index.dtype).needs_global_scale  # which each matrix has
        form = next(iter(self.members.values())).form
        if form is None or form.weights.kind != "int" or form.weights.block_rows != 1:
            return False
        is_bit_stream = _WORD_BITS % form.weights.bits == 0 or index.settings.method == "gptq"
        return is_bit_stream and rows % _WORD_BITS == 0

    def _read_together(self, index: Index | Rounding, slots: list[int]) -> DeviceWeight:
        layer = list(self.members.values())[slots[0]].layer
        if len(slots) == 1:
            single = {name: places[slots[0]] for name, places in self._places.items()}
            return index.read_weight(layer, single, self._device).as_stack(1)
        tensors = self._tensors
        if len(slots) < self._size:
            tensors = {name: tensor[slots] for name, tensor in tensors.items()}
        if self._is_stackable:
            return index.read_weight(layer, tensors, self._device)
        return index.read_weight(layer, _joined(tensors), self._device).as_stack(len(slots))


def _joined(stacks: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The tensors of one matrix, which has the rows of all these matrices in turn."""
    tensors = {}
    for name, stack in stacks.items():
        if name == "weight_shape":
            tensors[name] = stack[0] * stack.new_tensor([len(stack), 1])
        elif name in _COLUMN_TENSORS:
            tensors[name] = stack[0]
        elif OUTPUT_AXES[name] == 1 and stack.ndim == 3:
            tensors[name] = stack.transpose(0, 1).flatten(1)
        else:
            tensors[name] = stack.flatten(0, 1)
    return tensors
