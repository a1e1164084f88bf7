"""Makes the module of one program of a user's TVM function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tvm

from precast_build.core.errors import BuildError, UnsuitedError
from precast_build.core.program import Module
from precast_build.operators.custom.tvm import (
    dlight_schedule,
    fused_schedule,
    mistakes,
    plain_schedule,
    trees,
    user_code,
)
from precast_build.operators.custom.tvm.function import define
from precast_build.operators.custom.tvm.program import FunctionProgram, marked_as_slow
from precast_build.operators.custom.tvm.stages import read_stages
from precast_build.operators.custom.tvm.sweeps import Sweeps
from precast_build.targets.cuda import kernels


def emit(program: FunctionProgram) -> Module:
    emitter = _Emitter(program)
    knobs = ", ".join(f"{name} = {value!r}" for name, value in program.knobs)
    advice = f" (with {knobs}; return None for knobs that do not suit)" if knobs else ""
    with user_code.reporting_mistakes(program.definition, advice):
        return emitter.emit()


class _Emitter:
    def __init__(self, program: FunctionProgram) -> None:
        self._program, self._definition = program, program.definition
        self._call = define(program.definition, dict(program.fixed), dict(program.knobs))
        self._function = self._call.function

    def emit(self) -> Module:
        method = self._program.method
        mistakes.check_body(self._definition, self._function)
        if method == "scheduled":
            return self._lower(self._function)
        if method == "plain":
            return self._plain()
        if method == "dlight":
            return self._dlight()
        return self._default() if method == "default" else self._fused(self._sweeps())

    def _default(self) -> Module:
        choices: list[Callable[[], Module]]
        try:
            sweeps = self._sweeps()
            if sweeps.streams_rows():
                return self._fused(sweeps)
            choices = [self._dlight, lambda: self._fused(sweeps)]
        except UnsuitedError:
            choices = [self._dlight]
        for choice in choices:
            try:
                return choice()
            except UnsuitedError as error:
                reason = error
        return marked_as_slow(self._plain(), str(reason))

    def _plain(self) -> Module:
        return self._lower(plain_schedule.schedule(self._function))

    def _sweeps(self) -> Sweeps:
        sizes = {name: variable for variable, name in self._call.values.items()}
        multiple = sizes[self._program.multiple] if self._program.multiple else None
        return Sweeps(read_stages(self._function), self._program.vector, multiple)

    def _fused(self, sweeps: Sweeps) -> Module:
        may_hold_rows = self._program.method != "loops"
        split = fused_schedule.split_for(sweeps, self._program.threads, may_hold_rows)
        scheduled = fused_schedule.schedule(self._function, sweeps, split)
        return self._lower(scheduled, [fused_schedule.HEADER])

    def _dlight(self) -> Module:
        stages, has_failed = read_stages(self._function), False
        for scheduled, is_last_resort in dlight_schedule.schedules(self._function, stages):
            try:
                module = self._lower(scheduled)
            except (tvm.error.InternalError, ValueError, BuildError):
                has_failed = True  # A rule may take a function and leave it unfinished.
                continue
            if has_failed and is_last_resort and self._program.method == "default":
                return marked_as_slow(module, "TVM cannot share its reductions among threads")
            return module
        raise UnsuitedError("no rule of dlight takes it")

    def _lower(self, scheduled: Any, headers: Sequence[Path] = ()) -> Module:
        program = self._program
        values = dict(zip(scheduled.params, self._call.values.values(), strict=True))
        # A user's schedule may keep a global buffer inside one kernel, as a thread's own.
        least_users = 2 if self._definition.is_scheduled else 1
        scheduled = trees.with_intermediates_as_parameters(scheduled, least_users)
        return kernels.lower(
            program.name,
            [kernels.Call(scheduled, values)],
            fast_math=self._definition.fast_math,
            headers=headers,
            scratch=self._definition.scratch,
            vectorizes=program.vector > 1 or program.method == "scheduled",
        )
