"""How one block tells another that its *part* of a result lies in scratch.

Nobody has cleared the scratch. So a flag is a 64-bit pattern that no other data holds, and its
reader wipes it for the next launch. A block waits only for blocks of lower numbers, which have
started before it, and which write their parts before they wait for any.
"""

from __future__ import annotations

from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_WRITTEN = 0x7FD35A1C_7FA9E6B7  # Each half is a NaN that no instruction makes.


def raise_flag(address: Value) -> None:
    """For one thread, after a barrier with all that wrote the part."""
    ir.ptx("st.release.gpu.global.b64", ir.pointer(address), ir.u64(_WRITTEN))


def await_flag(address: Value) -> None:
    """For one thread, before a barrier with all that will read the part."""
    seen = ir.variable("seen", ir.u64(0), "uint64")
    with ir.count_while("poll", (seen ^ ir.u64(_WRITTEN)) > ir.u64(0)):
        ir.ptx("ld.acquire.gpu.global.b64", seen, ir.pointer(address))
    ir.ptx("st.relaxed.gpu.global.b64", ir.pointer(address), ir.u64(0))
