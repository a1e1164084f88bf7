"""Lays out experts whose codes are on the GPU already, many matrices at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from precast._operators.matmul.kernel_weight import lay_out
from precast._operators.moe.site import Site
from precast._weights.parts import GROUP_ARRAYS
from precast.torch._device_weight import DeviceWeight, upload_array

_OF_EACH_MATRIX = ("codes", "global_scale", *GROUP_ARRAYS)  # The other arrays are shared.


class Run(NamedTuple):
    """A stack of matrices that are quantised alike, and the expert of each."""

    experts: Sequence[int]
    weight: DeviceWeight


def lay_out_runs(
    site: Site, name: str, halves: Sequence[Sequence[Run]], target: torch.Tensor
) -> None:
    """Queues the work on the current stream. `target` is the site's operand of this name.

    `halves` has the gates' runs and then the up projections', or else one list of runs.
    """
    stack, plan = site.stacks[name], site.plans[name]
    stream = torch.cuda.current_stream(target.device).cuda_stream
    first, matrix_bytes = target.data_ptr(), target.stride(0)
    target.zero_()  # the padding, so that equal weights have equal checksums
    for half, runs in enumerate(halves):
        for experts, weight in runs:
            arrays, shift = stack.terms_of(weight.terms), stack.code_shift(weight.terms)
            staged = {part: upload_array(array, target.device) for part, array in arrays.items()}
            staged["codes"] = (weight.codes + shift if shift else weight.codes).contiguous()
            places = [
                (part, t.data_ptr(), t.nbytes // len(experts) if part in _OF_EACH_MATRIX else 0)
                for part, t in staged.items()
            ]
            for slot, expert in enumerate(experts):
                addresses = {part: start + slot * step for part, start, step in places}
                address = first + (expert * len(halves) + half) * matrix_bytes
                lay_out(plan, arrays, addresses, address, stream)
