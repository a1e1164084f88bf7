"""Seeded Gaussian layers, quantised on the GPU, and the check that comes before any timing."""

from __future__ import annotations

from typing import NamedTuple

import torch

import precast

LLAMA_3_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
LLAMA_3_70B = [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)]
SHAPES = LLAMA_3_8B + LLAMA_3_70B
GROUP_SIZE = 128
TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 5e-3}
_CHUNK_ROWS = 4096


class Format(NamedTuple):
    zero_points: bool
    activation: torch.dtype


FORMATS = {
    "w4a16": Format(False, torch.bfloat16),
    "w4a16_zp": Format(True, torch.bfloat16),
    "w4a16_fp16": Format(False, torch.float16),
}


def pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    """Along the last axis, the first code lowest."""
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()


class Layer:
    """`codes` is uint8 [N, K]; `scales` (float32) and `zeros` (uint8) are [N, groups]."""

    def __init__(self, format: str, n: int, k: int, largest_m: int) -> None:
        torch.manual_seed(0)
        self.format, self.n, self.k = FORMATS[format], n, k
        self.x = torch.randn(largest_m, k, device="cuda").to(self.format.activation)
        parts = [self._quantize(min(_CHUNK_ROWS, n - row)) for row in range(0, n, _CHUNK_ROWS)]
        self.codes, self.scales, self.zeros = (torch.cat(part) for part in zip(*parts, strict=True))

    def _quantize(self, rows: int) -> tuple[torch.Tensor, ...]:
        groups = 0.02 * torch.randn(rows, self.k // GROUP_SIZE, GROUP_SIZE, device="cuda")
        scales = (groups.abs().amax(-1, keepdim=True) / 8).bfloat16().float()
        zeros = 8 + torch.randint_like(scales, -1, 2) * self.format.zero_points
        codes = ((groups / scales).round() + zeros).clamp(0, 15).byte()
        return codes.view(rows, self.k), scales.squeeze(-1), zeros.squeeze(-1).byte()

    def dequantized(self, rows: slice = slice(None)) -> torch.Tensor:
        codes = self.codes[rows].view(-1, self.k // GROUP_SIZE, GROUP_SIZE).float()
        return ((codes - self.zeros[rows, :, None]) * self.scales[rows, :, None]).flatten(1)

    def portable(self) -> precast.QuantizedWeight:
        scales = self.scales.bfloat16()
        if self.format.zero_points:
            arrays, dtype = (self.codes, scales, self.zeros), "uint4"
        else:
            arrays, dtype = (self.codes.char() - 8, scales), "int4"
        return precast.QuantizedWeight.from_codes(*arrays, dtype=dtype, group_size=GROUP_SIZE)

    def check(self, name: str, y: torch.Tensor, tolerance: float | None = None) -> None:
        """Compares a sample of rows with the float32 product of the dequantised weight."""
        rows = sorted({*range(min(len(y), 16)), *range(0, len(y), 97), len(y) - 1})
        x = self.x[rows].float()
        starts = range(0, self.n, _CHUNK_ROWS)
        exact = torch.cat([x @ self.dequantized(slice(s, s + _CHUNK_ROWS)).T for s in starts], 1)
        error = ((y[rows].float() - exact).norm() / exact.norm()).item()
        if not error < (tolerance or TOLERANCE[self.format.activation]):
            raise SystemExit(f"{name} is wrong by {error:.1e} at {len(y)} x {self.n} x {self.k}")
