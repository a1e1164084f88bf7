"""The `wgmma` multiplier for kernels that have several main loops.

If decoded weights are still in use at a loop's end, as the matmul's are, ptxas keeps their
registers through all the other loops. So here a step waits for its own products.
"""

from __future__ import annotations

from precast_build.operators.matmul.schedule import WARPGROUP_WARPS
from precast_build.operators.matmul.templates import wgmma
from precast_build.operators.matmul.templates.context import Context
from precast_build.operators.matmul.templates.multipliers import Sums
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_FEWEST_TOKENS_IN_TURNS = 64  # With fewer, decoding takes longer than multiplying.


def multiplier_for(context: Context, release: wgmma.Release) -> wgmma.Wgmma:
    if context.layout.is_raw or context.layout.promotes:
        return wgmma.wgmma_multiplier(context, release)
    return _Draining(context, release)


def takes_turns(context: Context) -> bool:
    """Two warpgroups that began their products together would also pause together."""
    schedule, layout = context.schedule, context.layout
    is_wide_pair = (
        schedule.row_warps == 2 * WARPGROUP_WARPS and schedule.tokens >= _FEWEST_TOKENS_IN_TURNS
    )
    return is_wide_pair and not (layout.is_raw or layout.promotes)


class _Draining(wgmma.Running):
    def step(self, slot: Value) -> None:
        context = self._context
        operands = wgmma.Operands(context, slot, self._decoders(slot))
        for span in range(self._layout.spans):
            products = self._decode(operands, span)
            if span == 0 and takes_turns(context):
                wgmma.await_turn(context)
            self._start(products)
        if takes_turns(context):
            wgmma.pass_turn(context)
        ir.ptx("wgmma.wait_group.sync.aligned", 0)
        self._release(slot)

    def finish(self) -> Sums:
        ir.ptx("wgmma.wait_group.sync.aligned", 0)
        wgmma.pin_all(*self.sums)
        return self.sums
