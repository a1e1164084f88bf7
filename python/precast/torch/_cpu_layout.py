"""How a tensor on the CPU holds the kernels' panels, from which its weights can be read back."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._operators.matmul.cpu_panels import Arrays, Panels, panels_for, write_panels
from precast._operators.matmul.cpu_weight import LINE_BYTES
from precast._spec.errors import UnsupportedError
from precast._spec.expression import round_up
from precast._weights.parts import Parts

# Exported programs hold such tensors, so it must rise with any change to what their bytes mean.
_VERSION = 1


@dataclass(frozen=True)
class Stacks:
    """Stacks of matrices, one after another. Each of their arrays starts at a cache line."""

    panels: list[Panels]
    version: int = _VERSION

    @classmethod
    def of(cls, stacks: Sequence[Sequence[Parts]], x_group_size: int | None) -> Stacks:
        """Raises NoKernelsError if the matrices of a stack differ in their forms."""
        return cls([panels_for(matrices, x_group_size, is_reversible=True) for matrices in stacks])

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Stacks:
        if fields["version"] != _VERSION:
            raise UnsupportedError(
                "the weight was laid out for the CPU by another release of Precast: "
                "prepare it again, and export or compile the model again"
            )

        def panels(own: dict[str, Any]) -> Panels:
            arrays = {name: (dtype, tuple(shape)) for name, (dtype, shape) in own["arrays"].items()}
            return replace(Panels(**own), arrays=arrays)

        return cls([panels(own) for own in fields["panels"]])

    def fields(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def nbytes(self) -> int:
        return int(round_up(max(span.stop for _, _, span in self.spans()), LINE_BYTES))

    def spans(self) -> Iterator[tuple[int, str, slice]]:
        """Each array's stack, name and bytes."""
        start = 0
        for number, panels in enumerate(self.panels):
            for name, (dtype, shape) in panels.arrays.items():
                stop = start + math.prod(shape) * np.dtype(dtype).itemsize
                yield number, name, slice(start, stop)
                start = round_up(stop, LINE_BYTES)

    def views(self, memory: NDArray[np.uint8]) -> list[Arrays]:
        views: list[Arrays] = [{} for _ in self.panels]
        for number, name, span in self.spans():
            dtype, shape = self.panels[number].arrays[name]
            views[number][name] = memory[span].view(dtype).reshape(shape)
        return views

    def write(
        self, stacks: Sequence[Sequence[Parts]], x_group_size: int | None, memory: NDArray[np.uint8]
    ) -> None:
        for matrices, arrays in zip(stacks, self.views(memory), strict=True):
            write_panels(matrices, x_group_size, arrays)
