"""The speed knobs of a product. Every schedule adds the same terms in the same order."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from precast_build.core.toml_values import unique
from precast_build.operators.cpu.formats import Format

# Where a tile's levels come from. It decodes them itself, or loads them from a *slab*. That is
# filled ahead of all tiles, or else by the first one as it multiplies.
DIRECT, SLAB, FIRST = "direct", "slab", "first"


class Tile(NamedTuple):
    """The tokens and the vectors of rows whose sums stay in registers."""

    tokens: int
    vectors: int
    decoding: str

    @property
    def name(self) -> str:
        return f"{self.decoding}{self.tokens}x{self.vectors}"


@dataclass(frozen=True)
class Schedule:
    large: Tile | None  # takes all the tokens that it can without more padding
    small: Tile  # takes the rest. Its tokens are a power of two
    lone_panels: int  # how many a lone token reads side by side

    @property
    def name(self) -> str:
        tiles = (tile.name for tile in (self.large, self.small) if tile)
        return f"{'_'.join(tiles)}_lone{self.lone_panels}"

    @property
    def most_lone_tokens(self) -> int:
        """Up to this many tokens are quicker one by one than as a tile with padding."""
        return max(self.small.tokens // 4, 1)


def usual_schedule(format: Format) -> Schedule:
    """The one that every pack has. Those for x86 were the fastest on Zen 4."""
    is_looked_up = (format.coding, format.inputs) == ("table4", "bfloat16")
    decoding = FIRST if is_looked_up or format.arithmetic == "int8" else SLAB
    if format.instructions.name == "neon":
        return Schedule(None, Tile(4, 4, decoding), 1)
    if format.instructions.name == "avx2":
        if format.staging.is_integer:
            return Schedule(None, Tile(4, 2, decoding), 1)
        return Schedule(Tile(3, 4, SLAB), Tile(2, 4, SLAB), 1)
    # The levels of 64 rows would not fit the nearest cache as float32.
    small = Tile(8, 2, SLAB) if format.inputs == "float32" else Tile(4, 4, decoding)
    return Schedule(Tile(16, 1, DIRECT), small, 2 if is_looked_up else 1)


def schedules_for(format: Format, tokens: int) -> tuple[Schedule, ...]:
    """The usual one, and those that differ from it in what so many tokens run."""
    usual = usual_schedule(format)
    if tokens <= usual.most_lone_tokens:
        return unique([usual, *(replace(usual, lone_panels=count) for count in (1, 2))])
    others = [replace(usual, large=None)]
    for size in _LARGE_TILES[format.instructions.name]:
        others += [replace(usual, large=Tile(*size, decoding)) for decoding in (DIRECT, SLAB)]
    return unique([usual, *others])


_LARGE_TILES = {"avx512": [(16, 1), (8, 2)], "avx2": [(3, 4), (6, 2)], "neon": [(6, 4), (8, 2)]}
