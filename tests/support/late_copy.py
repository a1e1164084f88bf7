"""A kernel that lets its dependents start at once, and writes only a good while later."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, globaltimer


@triton.jit(do_not_specialize=["count"])
def late_copy(target, source, count):
    gdc_launch_dependents()
    now = globaltimer()
    end = now + 200_000  # nanoseconds
    while now < end:
        now = globaltimer()
    for first in range(tl.program_id(0) * 1024, count, tl.num_programs(0) * 1024):
        places = first + tl.arange(0, 1024)
        tl.store(target + places, tl.load(source + places, places < count), places < count)
