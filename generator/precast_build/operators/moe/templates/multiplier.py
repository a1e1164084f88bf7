"""The `wgmma` multiplier for kernels that have several main loops.

If decoded weights are still in use at a loop's end, as the matmul's are, ptxas keeps their
registers through all the other loops. So here a step waits for its own products.
"""

from __future__ import annotations

from itertools import product

from precast_build.operators.matmul.schedule import WARPGROUP_WARPS
from precast_build.operators.matmul.templates import wgmma
from precast_build.operators.matmul.templates.context import Context
from precast_build.operators.matmul.templates.multipliers import Sums
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_MOST_TOKENS_BY_SPANS = 128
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
        # The widest tiles leave registers for the decoded weights of only two halves of a span.
        is_tight = context.schedule.tokens > _MOST_TOKENS_BY_SPANS
        batches = [[0], [1]] if is_tight else [[0, 1]]
        for number, (span, tiles) in enumerate(product(range(self._layout.spans), batches)):
            if number > 1:
                ir.ptx("wgmma.wait_group.sync.aligned", 1)
            products = self._decode(operands, span, tiles)
            if number == 0 and takes_turns(context):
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
