"""Finds the kernel for a problem. On the CPU, it finds the pack that a GPU would take it from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from precast._operators.routines.finding import allowed_routines, usual_form
from precast._operators.routines.precision import Precision
from precast._operators.routines.reference import reference
from precast._packs.installed import known_packs
from precast._packs.pack import Pack
from precast._spec.catalog_text import Problem
from precast.torch import _model_kernels, _routines
from precast.torch._graph.copies import Copies
from precast.torch._graph.tasks import Kernel, Run, Unfit
from precast.torch._graph.values import Values

NO_KERNEL = "no installed pack has this kernel for the device: build its catalog"
_NO_ROUTINE = "no installed pack has this routine for the device: build its catalog"
_NO_FIT = "no kernel of the installed routine fits these sizes: build its catalog"
_NOT_EXACT = (
    "the installed routine uses TF32 or fast math: allow that, with torch's flags or "
    'options={"fast_math": True}, or build its catalog without'
)
_ANY_PRECISION = Precision(tf32=True, fast_math=True)


def call_for(
    problem: Problem, device: torch.device, precision: Precision, *, keeps_copies: bool = True
) -> Any:
    """Raises Unfit if no pack covers the problem, except on the CPU."""
    routine = _routines.find(problem.identity, device, precision, keeps_copies=keeps_copies)
    if routine is None and device.type == "cpu":
        return Reference(problem, precision)
    if routine is None:
        is_built = _routines.find(problem.identity, device, _ANY_PRECISION) is not None
        raise Unfit(_NOT_EXACT if is_built else _NO_ROUTINE)
    if (call := routine.bind(problem.case)) is None:
        raise Unfit(_NO_FIT)
    return call


def is_served(problem: Problem, device: torch.device, precision: Precision) -> bool:
    try:
        return call_for(problem, device, precision).pack is not None
    except Unfit:
        return False


def kernel_of(run: Run, call: Any, remark: str = "") -> Kernel:
    if isinstance(call, Reference):
        remark = call.obstacle
    return Kernel(run, call.variant, call.source, call.origin, call.pack, remark)


def checked_on_cpu(
    wanted: _model_kernels.Wanted, reference: Run, allocate: Callable[[], Tensor]
) -> Kernel:
    """The result has the layout that the kernel would give it."""

    def run(values: Values, copies: Copies) -> Tensor:
        return allocate().copy_(reference(values, copies))

    pack = _model_kernels.pack_for_any_gpu(wanted)
    remark = "" if pack else NO_KERNEL
    return Kernel(run, Reference.variant, Reference.source, Reference.origin, pack, remark)


class Reference:
    """A `Call` for the CPU. Its `pack` has a kernel for some GPU, or else `obstacle` says why."""

    variant, source, origin = "torch", "cpu", "reference"
    layout = copier = None

    def __init__(self, problem: Problem, precision: Precision) -> None:
        self._problem = problem
        self.pack: str | None = None
        self.obstacle = ""
        try:
            self.pack = _serving_pack(problem, precision).name
        except Unfit as reason:
            self.obstacle = str(reason)

    def __call__(self, y: Tensor, **operands: Tensor | None) -> None:
        result = reference(self._problem.identity, self._problem.case, **operands)
        y.copy_(result.view(y.shape))


def _serving_pack(problem: Problem, precision: Precision) -> Pack:
    key, case = usual_form(problem.identity)[0], problem.case
    routines = allowed_routines(known_packs(), key, case, None, precision)
    if not routines:
        is_built = allowed_routines(known_packs(), key, case, None, _ANY_PRECISION)
        raise Unfit(_NOT_EXACT if is_built else _NO_ROUTINE)
    for routine in routines:
        sizes = routine.signature.sizes_of(case)
        if any(routine.fits(variant, sizes) for variant in routine.row.variants):
            return routine.pack
    raise Unfit(_NO_FIT)
