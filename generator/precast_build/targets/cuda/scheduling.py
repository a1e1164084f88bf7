"""Schedules the built-in primitive functions with dlight, and makes one module of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tvm
from tvm.s_tir import dlight

from precast_build.core.errors import BuildError
from precast_build.core.program import Module
from precast_build.targets.cuda import kernels
from precast_build.targets.cuda.kernels import Call

_HEADERS = (Path(__file__).with_name("functions.cuh"), Path(__file__).with_name("steps.cuh"))


def lower(
    name: str, calls: Sequence[Call], rules: Sequence[Any], fast_math: bool, scratch: str = "0"
) -> Module:
    """The first rule that matches a function schedules it."""
    scheduled = [_schedule(call, rules) for call in calls]
    module = kernels.lower(name, scheduled, fast_math=fast_math, headers=_HEADERS, scratch=scratch)
    return replace(module, instruction="HMMA" if "mma_sync" in module.source else None)


def _schedule(call: Call, rules: Sequence[Any]) -> Call:
    with kernels.dlight_target():
        module = dlight.ApplyDefaultSchedule(*rules)(tvm.IRModule({"main": call.function}))
    if not module["main"].attrs.get("tirx.is_scheduled", False):
        raise BuildError("no dlight rule matches it: give its operator another source")
    return Call(module["main"].with_attr("s_tir", True), call.values)
