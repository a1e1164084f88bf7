"""TIR passes that fit TVM's kernels to the launcher. They run after all of TVM's own."""

from __future__ import annotations

import math
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from precast_build.targets.cuda.ir import ALL_LANES

_WARP = 32
_ACTIVE_LANES = ("tirx.tvm_warp_activemask", "tirx.cuda.__activemask")


def await_previous_kernel(kernel: Any) -> Any:
    """Makes the kernel wait before any access, so that it may be launched early."""
    wait = tirx.Evaluate(tirx.call_extern("void", "await_previous_kernel"))
    return kernel.with_body(tirx.stmt_seq(wait, kernel.body))


def allow_aliases(kernel: Any) -> Any:
    """With `__restrict__`, nvcc could move loads ahead of the wait. Two operands may overlap."""
    return kernel.without_attr("tirx.noalias")


def shuffle_among_all_lanes(kernel: Any) -> Any:
    """Every lane reaches TVM's shuffles, but after a branch they need not be active together."""
    threads = _block_threads(kernel)
    if threads is None or threads % _WARP:
        return kernel

    def replace(call: Any) -> Any:
        return tirx.const(ALL_LANES, "uint32") if _asks_for_lanes(call) else call

    return kernel.with_body(tvm_ffi.structural_map(kernel.body, [(tvm.ir.Call, replace)]))


def reads_active_lanes(function: Any) -> bool:
    calls: list[Any] = []
    tvm_ffi.structural_walk(function.body, [(tvm.ir.Call, calls.append)])
    return any(map(_asks_for_lanes, calls))


def _asks_for_lanes(call: Any) -> bool:
    return getattr(call.op, "name", None) in _ACTIVE_LANES


def _block_threads(kernel: Any) -> int | None:
    """The threads of a block, or None if their number changes from call to call."""
    attributes: list[Any] = []
    tvm_ffi.structural_walk(kernel.body, [(tirx.AttrStmt, attributes.append)])
    extents = {
        item.node.thread_tag: item.value
        for item in attributes
        if item.attr_key == "thread_extent" and item.node.thread_tag.startswith("threadIdx")
    }
    if not all(isinstance(extent, tirx.IntImm) for extent in extents.values()):
        return None
    return math.prod(int(extent) for extent in extents.values())
