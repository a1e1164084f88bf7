"""Writes the text of a catalog, from its tables or from the problems that a model has."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

VERSION = 1
CASE_DEFAULTS = {
    "stride": (1, 1),
    "padding": (0, 0),
    "dilation": (1, 1),
    "epilogue": "none",
    "operand": "none",
}

Table = Mapping[str, Any]  # one [[operator]], with its keys in the order to write them


@dataclass(frozen=True)
class Problem:
    """One operator of a model at one size, as a catalog would list it."""

    identity: dict[str, Any]
    case: dict[str, Any]
    dynamic: tuple[str, ...] = ()  # a chain's sizes that vary between calls


def catalog_text(
    architectures: Sequence[str], tables: Iterable[Table], *, one_shape_a_line: bool = False
) -> str:
    """The TOML text of a catalog. Each case takes a line, and leaves out its defaults."""
    lines = _assignments({"version": VERSION, "architectures": architectures})
    for table in tables:
        lines += ["", "[[operator]]"]
        for key, value in table.items():
            if key in ("cases", "layers"):
                cases = (", ".join(_assignments(without_defaults(case))) for case in value)
                lines += [f"{key} = [", *(f"    {{ {case} }}," for case in cases), "]"]
            elif key == "shapes" and one_shape_a_line:
                shapes = (f"    {as_toml(shape)}," for shape in value)
                lines += ["shapes = [ # [N, K]", *shapes, "]"]
            else:
                lines += _assignments({key: value})
    return "\n".join(lines) + "\n"


def tables_of(problems: Iterable[Problem]) -> list[Table]:
    """The tables that list each problem once. The order of the problems makes no difference."""
    by_identity: dict[str, list[Problem]] = defaultdict(list)
    for problem in problems:
        by_identity[json.dumps(problem.identity)].append(problem)
    tables: list[Table] = []
    for _, group in sorted(by_identity.items()):
        if group[0].identity["kind"] == "matmul":
            tables += _matmul_tables(group)
        else:
            tables.append(_routine_table(group))
    return tables


def without_defaults(case: Mapping[str, Any]) -> dict[str, Any]:
    # Values are compared as they are written, since a pair may be a list or a tuple.
    return {
        key: value
        for key, value in case.items()
        if key not in CASE_DEFAULTS or as_toml(value) != as_toml(CASE_DEFAULTS[key])
    }


def as_toml(value: object) -> str:
    # JSON spells strings, numbers, booleans and lists as TOML does.
    return json.dumps(value, default=str)


def _routine_table(problems: Sequence[Problem]) -> Table:
    table = dict(problems[0].identity)
    if dynamic := sorted({name for problem in problems for name in problem.dynamic}):
        table["dynamic"] = dynamic
    cases = sorted((problem.case for problem in problems), key=lambda case: list(case.values()))
    distinct = {as_toml(without_defaults(case)): case for case in cases}
    table["cases"] = list(distinct.values())
    return table


def _matmul_tables(problems: Sequence[Problem]) -> list[Table]:
    """A table tunes every shape at every M, so shapes share one only if they share those."""
    row_counts = defaultdict(set)
    for problem in problems:
        row_counts[problem.case["n"], problem.case["k"]].add(problem.case["m"])
    shapes_by_m = defaultdict(list)
    for shape, counts in sorted(row_counts.items()):
        shapes_by_m[tuple(sorted(counts))].append(shape)
    identity = problems[0].identity
    return [
        {
            "kind": "matmul",
            "formats": [identity["format"]],
            "activations": [identity["activation"]],
            "shapes": shapes,
            "m": m,
        }
        for m, shapes in shapes_by_m.items()
    ]


def _assignments(table: Mapping[str, Any]) -> list[str]:
    return [f"{key} = {_inline(value)}" for key, value in table.items()]


def _inline(value: object) -> str:
    """Like `as_toml`, but a table is written as TOML writes one."""
    if isinstance(value, dict):
        return f"{{ {', '.join(_assignments(value))} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return as_toml(value)
