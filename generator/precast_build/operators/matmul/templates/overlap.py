"""Programmatic dependent launch: what a kernel may do before the one ahead of it has finished.

That kernel may still be writing anything, the weights included. A prefetch into L2 is safe, since
L2 is where its writes land; every load and store comes after the wait.
"""

from __future__ import annotations

from precast_build.operators.matmul.templates.context import Context, Work
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda import ir

PREFETCH_BYTES = 32 * 1024  # for each block: what memory delivers during a launch's gap

# Guarded in CUDA, because the portable template's source also serves sm_80.
_PREFETCH = """
__device__ __forceinline__ void prefetch_to_l2(long long address, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(address), "r"(bytes) : "memory");
#endif
}
"""


def prefetch_first_steps(context: Context, work: Work) -> None:
    """The consumer warps share the job."""
    steps = ceil_div(PREFETCH_BYTES, context.memory.weight_slot_bytes)
    first, stop = work.first_step + context.thread.warp, work.first_step + steps
    with (
        ir.when(context.arguments.dependent > 0),
        ir.when(ir.equal(context.thread.lane, 0)),
        ir.loop(
            "step", first, ir.minimum(stop, work.stop_step), context.schedule.consumer_warps
        ) as step,
    ):
        prefetch_to_l2(
            context.weight_source(work, step, plane=0),
            context.tiles(work) * context.layout.planes[0],
        )
    ir.sync_warp()


def prefetch_to_l2(address: ir.Value, size: ir.Value) -> None:
    """It does nothing before sm_90."""
    ir.call("prefetch_to_l2", _PREFETCH, address, size)


def await_previous_kernel() -> None:
    """Does nothing after an ordinary launch. It also lets the next kernel get ready."""
    ir.call("await_previous_kernel", ir.AWAIT_PREVIOUS_KERNEL)
