"""Which arithmetic multiplies each kind of code, and in what tiles."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from precast_build.spec.cpu import CODING_BITS, INTEGER_CODINGS
from precast_build.targets.cpu.architectures import InstructionSet

WORD_BYTES = 4
# The bits of a level and of an element of x, as they are multiplied.
ARITHMETIC_BITS = {"float32": 32, "bfloat16": 16, "int16": 16, "int8": 8}


@dataclass(frozen=True)
class Staging:
    """How x is rewritten for the kernels, as [runs, rows] of *entries*.

    A word of codes is used up in `parts` dot products, each of which takes one word of x. Part p
    has the word's columns p, p + parts, and so on. An entry has those words for one run, and then
    the sum of the run's values and their scale.
    """

    arithmetic: str
    parts: int

    @property
    def is_integer(self) -> bool:
        return self.arithmetic.startswith("int")

    @property
    def element_bytes(self) -> int:
        return ARITHMETIC_BITS[self.arithmetic] // 8

    def sum_offset(self, run: Any) -> Any:
        return run * self.element_bytes

    def scale_offset(self, run: Any) -> Any:
        return self.sum_offset(run) + WORD_BYTES

    def entry_bytes(self, run: Any) -> Any:
        return self.scale_offset(run) + WORD_BYTES


@dataclass(frozen=True)
class Format:
    instructions: InstructionSet
    coding: str
    inputs: str  # float32 takes any 16-bit x, bfloat16 only its own, and int8 rounds x

    @property
    def bits(self) -> int:
        return CODING_BITS[self.coding]

    @property
    def arithmetic(self) -> str:
        """AVX2's product of bytes would saturate with codes of 8 bits."""
        is_widened = (self.instructions.name, self.inputs, self.bits) == ("avx2", "int8", 8)
        return "int16" if is_widened else self.inputs

    @property
    def parts(self) -> int:
        return ARITHMETIC_BITS[self.arithmetic] // self.bits

    @property
    def staging(self) -> Staging:
        """With one element in a word, every number of parts leaves the columns in order."""
        return Staging(self.arithmetic, 1 if self.arithmetic == "float32" else self.parts)

    @property
    def tile(self) -> tuple[int, int]:
        """The tokens and the vectors of rows whose sums stay in registers, for many tokens."""
        if self.instructions.name == "avx2":
            return 4, 2
        # The levels of 64 rows would not fit the nearest cache as float32.
        return (8, 2) if (self.instructions.name, self.inputs) == ("avx512", "float32") else (4, 4)

    @property
    def lone_vectors(self) -> int:
        """The same for a single token. Fewer would wait for each other's results."""
        return 8 if self.instructions.name == "neon" else 4

    @property
    def lone_panels(self) -> int:
        """How many it reads side by side. Other formats gain nothing by two, or lack registers."""
        return 2 if self._is_only_looked_up else 1

    @property
    def decodes_in_tile(self) -> bool:
        """Whether a run's first tile can fill the slab as it multiplies, at little cost."""
        return self.arithmetic == "int8" or self._is_only_looked_up

    @property
    def _is_only_looked_up(self) -> bool:
        return (self.coding, self.inputs) == ("table4", "bfloat16")

    @property
    def most_lone_tokens(self) -> int:
        """Up to this many tokens are quicker one by one than as a tile with padding."""
        return self.tile[0] // 4


def formats_of(instructions: InstructionSet) -> list[Format]:
    has_bfloat16 = "+avx512bf16" in instructions.features
    codings = {
        "float32": list(CODING_BITS),
        "bfloat16": [c for c in CODING_BITS if has_bfloat16 and c != "float16"],
        "int8": list(INTEGER_CODINGS),
    }
    return [Format(instructions, c, inputs) for inputs, names in codings.items() for c in names]
