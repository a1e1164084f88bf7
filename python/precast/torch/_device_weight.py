"""A portable weight whose codes are in a tensor, so that a GPU can cut and join them."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from precast._arrays.host import untouched_zeros
from precast._weights.formats import packed_bytes
from precast._weights.parts import GROUP_ARRAYS, Parts
from precast._weights.slicing import column_terms, row_terms

_PIECE_BYTES = 2**24  # small enough for torch to use a few pinned buffers over and over


@dataclass(frozen=True)
class DeviceWeight:
    """`codes` is the matrix or stack that `Parts.packed` would be, and `terms` has all the rest.

    `terms.packed` only gives the shape. It holds zeros, which take no memory until they are read.
    """

    terms: Parts
    codes: torch.Tensor

    @classmethod
    def of(cls, parts: Parts, device: torch.device) -> DeviceWeight:
        codes = upload_array(parts.packed, device).view(parts.packed.shape)
        return cls.with_codes(parts, codes)

    @classmethod
    def with_codes(cls, parts: Parts, codes: torch.Tensor, **changes: Any) -> DeviceWeight:
        return cls(replace(parts, packed=untouched_zeros(codes.shape), **changes), codes)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.terms.shape

    def on_host(self) -> Parts:
        return replace(self.terms, packed=self.codes.cpu().numpy())

    def first_terms(self) -> Parts:
        """Those of a stack's first matrix."""
        own = (*GROUP_ARRAYS, "packed", "global_scale")
        arrays = self.terms.arrays()
        changes: dict[str, Any] = {name: arrays[name][0, ...] for name in arrays.keys() & own}
        return replace(self.terms, **changes)

    def take_rows(self, rows: slice) -> DeviceWeight:
        codes = self.codes[..., rows, :].clone()
        return self.with_codes(self.terms, codes, **row_terms(self.terms, rows))

    def as_stack(self, count: int) -> DeviceWeight:
        """A matrix's rows as so many equal matrices. Only a single one may have a global scale."""
        terms = self.terms
        arrays = terms.group_arrays().items()
        changes: dict[str, Any] = {n: a.reshape(count, -1, a.shape[-1]) for n, a in arrays}
        if terms.global_scale is not None:
            changes["global_scale"] = terms.global_scale.reshape(count)
        return self.with_codes(terms, self.codes.unflatten(0, (count, -1)), **changes)

    def take_columns(self, columns: slice) -> DeviceWeight:
        bits, k = self.terms.code_type.bits, columns.stop - columns.start
        first_byte, shift = divmod(columns.start * bits, 8)
        length = packed_bytes(k, bits)
        codes = self.codes[..., first_byte : first_byte + length] >> shift
        if shift:
            following = self.codes[..., first_byte + 1 : first_byte + 1 + length]
            codes |= functional.pad(following, (0, length - following.shape[-1])) << (8 - shift)
        clear_padding(codes, k, bits)
        return self.with_codes(self.terms, codes, **column_terms(self.terms, columns))

    def check_values(self) -> None:
        """As `Parts.check_values`, for codes whose padding is clear."""
        self.terms.check_terms()
        code_type = self.terms.code_type
        if code_type.float_type is not None and code_type.bits == 8:
            largest = self.codes.bitwise_and(0x7F).max().cpu().numpy()
            if not np.isfinite(largest.view(code_type.float_type)):
                self.on_host().check_values()  # which says where


def clear_padding(codes: torch.Tensor, k: int, bits: int) -> None:
    """Zeroes the bits of each row's last byte that follow its `k` codes."""
    if used_bits := k * bits % 8:
        codes[..., -1] &= 2**used_bits - 1


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A contiguous copy on `device`. The caller may overwrite the tensor as soon as it returns."""
    if tensor.is_cuda or device.type != "cuda":
        return tensor.to(device, memory_format=torch.contiguous_format, copy=True)
    # Through pinned memory, which torch fills on every core. The driver would use only one.
    source = tensor.contiguous().view(-1).view(torch.uint8)
    target = torch.empty_like(source, device=device)
    for part, piece in zip(target.split(_PIECE_BYTES), source.split(_PIECE_BYTES), strict=True):
        pinned = torch.empty_like(piece, pin_memory=True).copy_(piece)
        part.copy_(pinned, non_blocking=True)
    return target.view(tensor.dtype).view(tensor.shape)


def upload_array(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """The array's bytes, in a row."""
    array = np.ascontiguousarray(array)
    # torch warns of read-only arrays, so it gets the same bytes by their address.
    memory = (ctypes.c_uint8 * array.nbytes).from_address(array.ctypes.data)
    return upload(torch.from_numpy(np.frombuffer(memoryview(memory), np.uint8)), device)
