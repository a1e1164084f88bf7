"""What a pack's copying kernel must do so that one product finds its weight and bias."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from precast._operators.routines.copying import Copier
from precast._spec.copies import TYPE_CODES, Copy
from precast.torch._graph.weights import Form

_ALIGNMENT = 256
_TYPE_CODES = {getattr(torch, name): code for name, code in TYPE_CODES.items()}

Addresses = tuple[int | None, int | None]  # of a weight and of a bias


@dataclass(frozen=True)
class Job:
    nodes: tuple[Node | None, ...]  # in the order of `Sources`. Without a weight, only a bias
    shape: tuple[int, ...]  # of the weight in its form's order, or of a lone bias
    form: Form
    eps: float
    tiled_bytes: int | None  # of the weight in the templates' layout, if it takes that
    copier: Copier
    device: torch.device

    @property
    def nbytes(self) -> int:
        bias_type = torch.float32 if self.tiled_bytes is None else self.form.dtype
        return self._bias_offset + _aligned(self.shape[0] * bias_type.itemsize)

    def offsets(self, start: int) -> Addresses:
        """Where the copies are, if the job's memory starts there."""
        weight, bias, mean, *_ = self.nodes
        has_bias = bias is not None or mean is not None
        return None if weight is None else start, start + self._bias_offset if has_bias else None

    def describe(
        self, sources: Sequence[Tensor | None], start: int = 0, first_block: int = 0
    ) -> Copy | None:
        """None if the kernel cannot read these tensors."""
        weight, *vectors = sources
        rows = self.shape[0]
        if not all(self._is_readable(source) for source in sources if source is not None):
            return None
        if any(v.shape != (rows,) or not v.is_contiguous() for v in vectors if v is not None):
            return None
        width, channels, strides = 1, 0, (0, 0, 0, 0)
        if weight is not None:
            view = self.form.view(weight)
            if view.shape != self.shape:
                return None
            view = view if view.ndim == 4 else view[:, None, None]
            width, channels, strides = view.shape[2], view.shape[3], view.stride()
        types = [0 if source is None else _TYPE_CODES[source.dtype] for source in sources]
        return Copy(
            weight_type=types[0],
            bias_type=types[1],
            mean_type=types[2],
            variance_type=types[3],
            scale_type=types[4],
            shift_type=types[5],
            target_type=_TYPE_CODES[self.form.dtype],
            rows=rows,
            columns=self._columns,
            width=width,
            channels=channels,
            padded_channels=self.form.channels or channels,
            row_stride=strides[0],
            height_stride=strides[1],
            width_stride=strides[2],
            channel_stride=strides[3],
            eps_bits=int.from_bytes(struct.pack("<f", self.eps), "little"),
            is_tiled=int(self.tiled_bytes is not None),
            weight_offset=start,
            bias_offset=start + self._bias_offset,
            first_block=first_block,
        )

    def _is_readable(self, tensor: Tensor) -> bool:
        return (
            tensor.device == self.device
            and tensor.dtype in _TYPE_CODES
            and tensor.data_ptr() != 0
            and not tensor.is_neg()
        )

    @property
    def _columns(self) -> int:
        if self.nodes[0] is None:
            return 0
        return math.prod(self.shape[1:-1]) * (self.form.channels or self.shape[-1])

    @property
    def _bias_offset(self) -> int:
        if self.tiled_bytes is not None:
            return self.tiled_bytes
        return _aligned(self.shape[0] * self._columns * self.form.dtype.itemsize)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
