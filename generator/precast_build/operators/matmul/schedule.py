"""A schedule holds speed knobs only."""

from __future__ import annotations

import re
from dataclasses import dataclass

from precast_build.core.errors import BuildError
from precast_build.operators.matmul.layout import TILE_ROWS
from precast_build.spec.expression import ceil_div

WARPGROUP_WARPS = 4
TOKEN_BLOCK = 8  # the narrowest B operand of a matrix instruction
MAX_SPLIT = 8  # the largest cluster that every Hopper card allows

_OPTIONS = ("persistent", "staged", "halved", "lookup")
_SPELLING = re.compile(
    r"([a-z]+)_m(\d+)_n(\d+)x(\d+)_slices(\d+)_stages(\d+)(?:_resident(\d+))?"
    r"(_persistent)?(_staged)?(_halved)?(_lookup)?"
)


@dataclass(frozen=True, order=True)
class Schedule:
    template: str  # decode, wgmma or mma
    tokens: int  # rows of x in a block's tile
    warp_tiles: int  # 16-row weight tiles that one warp multiplies
    row_warps: int  # warps side by side along N
    k_slices: int  # sets of such warps that take turns along K
    stages: int  # steps that each slice keeps in shared memory
    resident_blocks: int = 1  # blocks meant to share an SM
    persistent: bool = False  # one block for each SM, walking over the tiles
    staged: bool = False  # whose results leave through shared memory
    halved: bool = False  # whose tiles have half the rows in a short last wave
    lookup: bool = False  # whether a table's levels are read in pairs from shared memory
    trimmed_tiles: int = 0  # that each warpgroup leaves out, where tokens are the A operand

    @property
    def name(self) -> str:
        return (
            f"{self.template}_m{self.tokens}_n{self.rows // self.row_warps}x{self.row_warps}"
            f"_slices{self.k_slices}_stages{self.stages}"
            + (f"_resident{self.resident_blocks}" if self.resident_blocks > 1 else "")
            + "".join(f"_{option}" for option in _OPTIONS if getattr(self, option))
        )

    @classmethod
    def parse(cls, name: str) -> Schedule:
        match = _SPELLING.fullmatch(name)
        if match is None:
            raise BuildError(
                f"{name!r} is not a schedule; one looks like decode_m8_n32x1_slices8_stages4"
            )
        tokens, warp_rows, row_warps, k_slices, stages = map(int, match.group(2, 3, 4, 5, 6))
        warp_tiles = ceil_div(warp_rows, TILE_ROWS)
        sizes = (tokens, warp_tiles, row_warps, k_slices, stages, int(match[7] or 1))
        options = {option: f"_{option}" in name for option in _OPTIONS}
        trimmed_tiles = (warp_tiles * TILE_ROWS - warp_rows) * WARPGROUP_WARPS // TILE_ROWS
        return cls(match[1], *sizes, **options, trimmed_tiles=trimmed_tiles)

    @property
    def team_tiles(self) -> int:
        """Those of a warpgroup."""
        return self.warp_tiles * WARPGROUP_WARPS - self.trimmed_tiles

    @property
    def tiles(self) -> int:
        return self.team_tiles * self.row_warps // WARPGROUP_WARPS

    @property
    def rows(self) -> int:
        return self.tiles * TILE_ROWS

    @property
    def token_blocks(self) -> int:
        return self.tokens // TOKEN_BLOCK

    @property
    def consumer_warps(self) -> int:
        return self.row_warps * self.k_slices

    @property
    def uses_tma(self) -> bool:
        return self.template != "mma"

    @property
    def is_wide_portable(self) -> bool:
        """Whether it is the portable template with so many tokens that products set its pace."""
        return not self.uses_tma and self.tokens >= 32

    @property
    def can_split(self) -> bool:
        """Whether a cluster of blocks can share one tile's K. Its size is a launch argument."""
        return self.uses_tma and not self.persistent

    @property
    def max_split(self) -> int:
        return MAX_SPLIT if self.can_split else 1

    @property
    def reduces(self) -> bool:
        """Whether partial sums meet in shared memory before they are stored."""
        return self.can_split or self.k_slices > 1

    @property
    def instruction(self) -> str:
        return "wgmma" if self.template == "wgmma" else "mma"
