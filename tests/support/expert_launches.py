"""The launches of `experts_pack` in the fake driver's log, with their arguments by name."""

import functools
from types import SimpleNamespace

from precast_build.core import compiler
from precast_build.core.launch import TensorMap
from precast_build.operators.moe.programs import Product
from precast_build.packing.catalog import load_catalog
from support import EXPERTS_CATALOG
from support.planning import lineups_of


@functools.cache
def _kernels():
    """By symbol, each kernel's program and the names of its arguments."""
    lineup, *_ = lineups_of(load_catalog(EXPERTS_CATALOG))
    return {
        launch.symbol: (program, list(map(_variable, launch.arguments)))
        for program in lineup.programs()
        for launch in compiler.emit(program).launches
    }


def _variable(argument):
    return argument.value.data if isinstance(argument.value, TensorMap) else argument.value


def experts_launches(calls):
    """Each has its arguments, its `grid`, `stream` and `program`, and a `role` such as "sort"."""
    found = []
    for call in calls:
        if call.get("kernel") in _kernels():
            program, names = _kernels()[call["kernel"]]
            role = call["kernel"].removeprefix("experts_")
            facts = {
                "role": "product" if isinstance(program, Product) else role,
                "program": program,
            }
            facts |= {key: call[key] for key in ("grid", "stream", "device")}
            found.append(
                SimpleNamespace(**dict(zip(names, call["arguments"], strict=True)), **facts)
            )
    return found
