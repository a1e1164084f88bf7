"""What is computed: y[M, N] = x[M, K] @ W[N, K].T, with W in a low-bit format."""

from __future__ import annotations

from dataclasses import dataclass, replace

WEIGHT_TYPES = ("int4", "uint4")  # symmetric, and with zero points
ACTIVATIONS = ("float16", "bfloat16")
PER_CHANNEL = 0
GROUP_SIZES = (32, 64, 128, PER_CHANNEL)


@dataclass(frozen=True, order=True)
class Format:
    weight: str
    group_size: int
    activation: str

    @property
    def has_zero_points(self) -> bool:
        return self.weight.startswith("uint")

    @property
    def weight_name(self) -> str:
        """The spelling in a catalog's `formats`, such as `int4_g128` or `uint4_channel`."""
        grouping = "channel" if self.group_size == PER_CHANNEL else f"g{self.group_size}"
        return f"{self.weight}_{grouping}"

    @property
    def name(self) -> str:
        return f"{self.weight_name}_{self.activation}"

    @property
    def kernel_format(self) -> Format:
        """The format whose kernels serve this one: `prepare` repeats a per-channel scale."""
        return replace(self, group_size=128) if self.group_size == PER_CHANNEL else self


FORMATS = {
    format.name: format
    for format in (
        Format(weight, group_size, activation)
        for weight in WEIGHT_TYPES
        for group_size in GROUP_SIZES
        for activation in ACTIVATIONS
    )
}


@dataclass(frozen=True, order=True)
class Problem:
    format: Format
    n: int
    k: int
    m: int
