"""Which kernels a call launches, and what each is given."""

from __future__ import annotations

from typing import Any

from precast_build.operators.attention import programs, tiling
from precast_build.operators.attention.programs import Attending, Storing
from precast_build.operators.attention.signature import (
    BATCH,
    CAPACITY,
    GROUP,
    HEADS,
    IS_PACKED,
    KV_HEADS,
    SEQUENCES,
    TOKENS,
    Format,
    element_bytes,
)
from precast_build.operators.attention.tiling import FAR, WARP_KEYS, WARP_ROWS
from precast_build.operators.fixed.conditions import choose, is_given, is_positive
from precast_build.operators.variant import Call, Script
from precast_build.spec.dtypes import DTYPE_CODES
from precast_build.spec.expression import Expression, ceil_div, combine

_PROCESSORS = Expression("processors")
_ALL_TOKENS = BATCH * TOKENS
_APPENDING_BLOCKS = 12  # for each SM
_MOST_PIECES = 16
_DEPENDENT = "dependent_launch"

# The decoding kernel reads the keys again for every 16 rows, but it cuts its work more finely.
# So it takes more rows where there are few sequences.
FEW_ROWS = combine("max", _PROCESSORS * 8 // combine("max", SEQUENCES * KV_HEADS, 1), 32)

# What only a call that appends has. A kernel gets 0 for each in any other.
_APPENDING_NAMES = (
    *(f"new_{name}{part}" for name in "kv" for part in ("", *(f".stride.{n}" for n in range(3)))),
    *(f"{kind}{name}_norm" for name in "qk" for kind in ("", "narrow_")),
    *("table", "table_rows", "turned", "q_normed", "k_normed", "interleaved", "read_ahead"),
)


def _most_tiles(rows: int) -> Any:
    """Of this many rows and one KV head, whatever each sequence has."""
    unpacked = BATCH * ceil_div(TOKENS * GROUP, rows)
    return choose(IS_PACKED, TOKENS * GROUP // rows + SEQUENCES, unpacked)


def _teams(format: Format) -> dict[str, Any]:
    """Where it leaves few out, their number lets sequences of one length be cut alike."""
    sequences, per_sm = combine("max", SEQUENCES, 1), tiling.DECODING_BLOCKS_PER_SM
    if format.row_bytes >= 256:  # One block keeps its SM busy, unless it often starts anew.
        per_sm = choose(is_positive(sequences * KV_HEADS - _PROCESSORS), per_sm, 1)
    most = combine("max", _PROCESSORS * per_sm // KV_HEADS, 1)
    cuts = combine("max", most // sequences, 1)
    even = ceil_div(sequences * cuts, ceil_div(sequences, most))
    return {"teams": choose(is_positive(even * 8 - most * 7), even, most), "cuts": cuts}


def _counts_steps(items: Any) -> Any:
    """Whether the decoding kernel, which does so in 32 bits, can number these items' steps."""
    return is_positive(FAR // 2 - items * (CAPACITY // (4 * WARP_KEYS) + _PROCESSORS * 4))


def _may_cut() -> Any:
    return 1 - is_positive(Expression("batch_invariant"))


def only_decodes() -> Any:
    """A packed call with no more tokens than sequences is all but certain to have no prompt."""
    hint = Expression("max_queries")
    guess = choose(is_positive(TOKENS - SEQUENCES), TOKENS, 1)
    most_queries = choose(IS_PACKED, choose(is_positive(hint), hint, guess), TOKENS)
    has_prompts = is_positive(combine("min", most_queries, TOKENS) * GROUP - FEW_ROWS)
    return _may_cut() * (1 - has_prompts) * _counts_steps(_most_tiles(WARP_ROWS))


def may_mix() -> Any:
    """Whether both kernels are wanted, if the call does not only decode."""
    items = SEQUENCES * ceil_div(FEW_ROWS, WARP_ROWS)
    return (
        _may_cut()
        * is_positive(Expression("edges") + Expression("wide_edges") - 2)
        * _counts_steps(items)
    )


def attention_scripts(format: Format, appends: bool, is_hopper: bool) -> dict[str, Script]:
    program = Attending(format, is_hopper)
    warps = tiling.HOPPER_ROWS // WARP_ROWS if is_hopper else tiling.portable_warps(format)
    items = combine("max", _most_tiles(warps * WARP_ROWS) * KV_HEADS, 1)
    most_cuts = combine("min", CAPACITY // tiling.LEAST_PIECE_KEYS, _MOST_PIECES) * _may_cut()
    cuts = combine("max", combine("min", _PROCESSORS // items, most_cuts), 1)
    # A float that a call lacks is never read, but must be the name of one that it has.
    nothing_new: dict[str, Any] = dict.fromkeys(_APPENDING_NAMES, 0) | {"eps": "scale"}

    def decoding(few_rows: Any, values: dict[str, Any]) -> Call:
        own = {"few_rows": few_rows, **_teams(format)}
        return _call(program, programs.DECODING, values | own)

    def prompts(few_rows: Any, values: dict[str, Any]) -> Call:
        blocks = combine("min", items * cuts, _PROCESSORS)
        own = {"few_rows": few_rows, "blocks": blocks, "cuts": cuts}
        return _call(program, programs.PROMPTS, values | own)

    first = (_appending(format),) if appends else ()
    afterwards = nothing_new | (_turned_queries() if appends else {})
    of_decoding = _teams(format)["teams"] * KV_HEADS * tiling.part_bytes(format)
    of_prompts = is_positive(cuts - 1) * _PROCESSORS * (warps * tiling.warp_part_bytes(format))
    both = prompts(FEW_ROWS, afterwards), decoding(FEW_ROWS, afterwards)
    scripts = {
        "decode": ((decoding(FAR, {} if appends else nothing_new),), of_decoding),
        "mixed": ((*first, *both), combine("max", of_decoding, of_prompts)),
        "prompt": ((*first, prompts(0, afterwards)), of_prompts),
    }
    return {name: Script(calls, str(size), _DEPENDENT) for name, (calls, size) in scripts.items()}


def _turned_queries() -> dict[str, Any]:
    """Where there is a table, the appending kernel has left the queries in y."""
    parts = ("", *(f".stride.{axis}" for axis in range(3)))
    return {
        f"q{part}": choose(is_given("table"), Expression(f"y{part}"), Expression(f"q{part}"))
        for part in parts
    }


def _appending(format: Format) -> Call:
    values = _cache_values(format.cache) | {
        "head_size": format.head_size,
        "q_count": HEADS * is_given("table"),
        "k_count": KV_HEADS,
        "v_count": KV_HEADS,
        "blocks": combine("min", _ALL_TOKENS, _PROCESSORS * _APPENDING_BLOCKS),
    }
    return _call(Storing(), Storing.launch_of(format.dtype, is_rope=False), values)


def rope_script(dtype: str, cache: str) -> Script:
    values = _cache_values(cache) | {
        "q_count": HEADS,
        "k_count": KV_HEADS,
        "v_count": KV_HEADS * is_given("v"),
        "blocks": TOKENS,
    }
    call = _call(Storing(), Storing.launch_of(dtype, is_rope=True), values)
    return Script((call,), "0", _DEPENDENT)


def _cache_values(cache: str) -> dict[str, Any]:
    return {"cache_type": DTYPE_CODES[cache], "cache_bytes": element_bytes(cache)}


def _call(program: Attending | Storing, launch: int, values: dict[str, Any]) -> Call:
    texts = tuple((name, str(value)) for name, value in values.items())
    return Call(program, launch, texts, is_spread=False)
