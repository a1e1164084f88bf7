"""Which arithmetic multiplies each kind of code, and in what tiles."""

from __future__ import annotations

from dataclasses import dataclass

from precast_build.spec.cpu import CODING_BITS, COLUMN_MULTIPLE, INTEGER_CODINGS, LONGEST_RUN
from precast_build.targets.cpu.architectures import InstructionSet

WORD_BYTES = 4
TERM_BYTES = 2 * WORD_BYTES  # of a run's sum and scale
# The bits of a level and of an element of x, as they are multiplied.
ARITHMETIC_BITS = {"float32": 32, "bfloat16": 16, "int16": 16, "int8": 8}


@dataclass(frozen=True)
class Staging:
    """How x is rewritten for the kernels, as [spans, rows] of *entries*.

    A word of codes is used up in `parts` dot products, each of which takes one word of x. Part p
    has the word's columns p, p + parts, and so on. An entry has those words for the `LONGEST_RUN`
    columns of a *span*, and then the sum and the scale of each run in it. Its size is fixed, so one
    register addresses all the tokens of a tile.
    """

    arithmetic: str
    parts: int

    @property
    def is_integer(self) -> bool:
        return self.arithmetic.startswith("int")

    @property
    def element_bytes(self) -> int:
        return ARITHMETIC_BITS[self.arithmetic] // 8

    @property
    def entry_bytes(self) -> int:
        return LONGEST_RUN * self.element_bytes + LONGEST_RUN // COLUMN_MULTIPLE * TERM_BYTES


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
    def lone_vectors(self) -> int:
        """The vectors of rows that a single token sums at once.

        On x86 that is a whole panel, so memory is read in order and its prefetcher keeps up.
        """
        return 4 if self.instructions.name == "avx512" else 8


def formats_of(instructions: InstructionSet) -> list[Format]:
    has_bfloat16 = "+avx512bf16" in instructions.features
    codings = {
        "float32": list(CODING_BITS),
        "bfloat16": [c for c in CODING_BITS if has_bfloat16 and c != "float16"],
        "int8": list(INTEGER_CODINGS),
    }
    return [Format(instructions, c, inputs) for inputs, names in codings.items() for c in names]
