"""dlight's default rules, for the functions that they cannot get wrong."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import tvm
from tvm.s_tir.dlight import gpu

from precast_build.core.errors import UnsuitedError
from precast_build.operators.custom.tvm import trees
from precast_build.operators.custom.tvm.stages import Stage
from precast_build.targets.cuda import intrinsics, kernels

_RULES = (gpu.Matmul, gpu.GEMV, gpu.Reduction, gpu.GeneralReduction, gpu.Fallback)
_MOST_INLINED_TERMS = 400
# TVM reduces these through shared memory, and takes a warp's threads to run in step.
_UNSHUFFLED_TYPES = ("int8", "uint8", "int16", "uint16", "float8_e4m3fn", "float8_e5m2", "bfloat16")


def schedules(function: Any, stages: Sequence[Stage]) -> Iterator[tuple[Any, bool]]:
    """The function under each rule that takes it, and whether that rule is the last resort."""
    terms: dict[Any, int] = {}  # of each stage, once all before it are inlined
    for stage in stages:
        count = sum(terms.get(load.source, 1) for load in stage.loads())
        terms[stage.buffer] = 1 if stage.reduced else count
        if count > _MOST_INLINED_TERMS:
            raise UnsuitedError("it is too large to inline")
        if not stage.is_whole:
            raise UnsuitedError(f"it writes only a part of {stage.buffer.name}")
        if stage.initial is not None and not stage.reduced:  # dlight would inline its update.
            raise UnsuitedError(f"{stage.buffer.name} is a reduction of one element")
        if stage.reduced and (dtype := trees.dtype_of(stage.buffer)) in _UNSHUFFLED_TYPES:
            raise UnsuitedError(
                f"{stage.buffer.name} is reduced in {dtype}, and not in a type of 32 bits"
            )
        if stage.is_result and not _is_safe_to_inline(stage, stages):
            raise UnsuitedError(f"it updates {stage.buffer.name} from other elements of it")
    types = {trees.dtype_of(load.source) for stage in stages for load in stage.loads()}
    if "float16" in types and any(stage.reduced for stage in stages):
        intrinsics.load_tensor_core_intrinsics()
    else:
        function = function.with_attr("dlight.do_not_tensorize", True)
    for rule in _RULES:
        try:
            with kernels.dlight_target() as target:
                schedule = rule().apply(function, target, False)
        except Exception:  # Many rules refuse a function by failing.
            continue
        if isinstance(schedule, tvm.s_tir.Schedule):
            yield schedule.mod["main"], rule is gpu.Fallback


def _is_safe_to_inline(result: Stage, stages: Sequence[Stage]) -> bool:
    """Whether an operand's old value reaches only its own element. dlight does not check it."""
    carriers = {result.buffer}
    for stage in stages[: stages.index(result) + 1]:
        loads = [load for load in stage.loads() if load.source in carriers]
        if stage is result and stage.initial is not None:
            return len(loads) == 1 and not trees.uses(stage.initial, *carriers)
        if loads:
            is_pointwise = all(trees.same(list(load.indices), stage.indices) for load in loads)
            if not is_pointwise or stage.reduced or (stage.is_result and stage is not result):
                return False
            carriers.add(stage.buffer)
    later = stages[stages.index(result) + 1 :]
    carriers.remove(result.buffer)
    return not any(load.source in carriers for stage in later for load in stage.loads())
