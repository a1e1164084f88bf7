"""What the bytes of a prepared tensor mean. An operator gets that as a string beside the tensor.

On a GPU the bytes are in a pack's private layout. On the CPU they are panels, which every
processor reads, or the portable arrays if no processor has kernels for the weight.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import untouched_zeros
from precast._packs.pack import Pack, WeightKind
from precast._spec.errors import InputError
from precast._weights.file import LAYOUT
from precast._weights.parts import Parts
from precast.torch._cpu_layout import Stacks

_ALIGNMENT = 16

Arrays = dict[str, tuple[str, tuple[int, ...]]]  # a dtype and a shape for each name


@dataclass(frozen=True)
class Form:
    """A portable weight without its values."""

    sizes: dict[str, Any]  # the fields of `Parts` that are not arrays
    arrays: Arrays

    @classmethod
    def of(cls, parts: Parts) -> Form:
        sizes = {name: getattr(parts, name) for name in sorted(LAYOUT)}
        return cls(sizes, {n: (a.dtype.name, a.shape) for n, a in parts.arrays().items()})

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Form:
        """From its fields, as they come back from JSON."""
        arrays = {name: (dtype, tuple(shape)) for name, (dtype, shape) in fields["arrays"].items()}
        return cls(fields["sizes"], arrays)

    @property
    def nbytes(self) -> int:
        return sum(padded for _, _, padded in self._spans())

    def view(self, memory: NDArray[np.uint8]) -> Parts:
        arrays: dict[str, Any] = {"zeros": None} | self.views(memory)
        return Parts(**arrays, **self.sizes)

    def blank(self) -> Parts:
        """A weight of zeros, which takes no memory until it is read."""
        return self.view(untouched_zeros([self.nbytes]))

    def write(self, parts: Parts, memory: NDArray[np.uint8]) -> None:
        for name, target in self.views(memory).items():
            target[...] = getattr(parts, name)

    def views(self, memory: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        views, starts = {}, self.starts()
        for name, size, _ in self._spans():
            dtype, shape = self.arrays[name]
            views[name] = memory[starts[name] : starts[name] + size].view(dtype).reshape(shape)
        return views

    def starts(self) -> dict[str, int]:
        """Each array's offset in bytes."""
        starts, start = {}, 0
        for name, _, padded in self._spans():
            starts[name] = start
            start += padded
        return starts

    def _spans(self) -> Iterator[tuple[str, int, int]]:
        for name, (dtype, shape) in self.arrays.items():
            size = math.prod(shape) * np.dtype(dtype).itemsize
            yield name, size, -(-size // _ALIGNMENT) * _ALIGNMENT


@dataclass(frozen=True)
class Layout:
    kind: WeightKind
    kernels: str | None = None  # on a GPU: those that wrote the bytes, and alone can read them
    form: Form | None = None  # elsewhere
    stacks: Stacks | None = None  # what the tensor holds, if not the arrays of `form`

    @property
    def nbytes(self) -> int:
        """Of a tensor that is not on a GPU."""
        assert self.form is not None
        return self.form.nbytes if self.stacks is None else self.stacks.nbytes

    def __str__(self) -> str:
        where = {"kernels": self.kernels} if self.form is None else vars(self.form)
        if self.stacks is not None:
            where = {**where, "stacks": self.stacks.fields()}
        return json.dumps({"kind": vars(self.kind), **where}, separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def parse_layout(text: str) -> Layout:
    try:
        fields = json.loads(text)
        kind = WeightKind(**fields["kind"])
        if "kernels" in fields:
            return Layout(kind, kernels=str(fields["kernels"]))
        stacks = Stacks.parse(fields["stacks"]) if "stacks" in fields else None
        return Layout(kind, form=Form.parse(fields), stacks=stacks)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"the layout {text!r} is not one of this release's: "
            "pass the string that precast.torch.prepare returned"
        ) from error


def kernels_for(pack: Pack, kind: WeightKind, ordinal: int) -> str:
    """Another build of the pack, or another architecture, may lay the same weight out otherwise."""
    architecture, _, _ = pack.resolve(kind, ordinal)
    name = "" if pack.path is None else f"{pack.name} "
    return f"{architecture} of pack {name}{pack.native.checksum():08x}"
