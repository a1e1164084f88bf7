"""Reads racecheck's report, and sets aside one kind of false alarm.

racecheck (CUDA 13.0) misses a block-wide barrier at which some warps wait while others still pass
a named barrier, as the `mma` template's K slices do. It reports the same of this, in a kernel of
128 threads where `slice` is `t / 64`:

    for (int i = 0; i < 5 - slice; ++i) asm volatile("bar.sync %0, 64;" :: "r"(slice + 1));
    __syncthreads(); shared[t] = t; __syncthreads(); y[t] = shared[t ^ 64];
"""

import re
import subprocess

ELF = b"\x7fELF"
ACCESS = re.compile(r"(Read|Write) access at (\w+)\+0x([0-9a-f]+)")


def races(report):
    """(kernel, one access, the other), where an access is (Read or Write, its code address)."""
    found = []
    for error in report.split("Race reported between")[1:]:
        (kind, kernel, address), *others = ACCESS.findall(error)
        first = kind, int(address, 16)
        found += [(kernel, first, (other, int(at, 16))) for other, _, at in others]
    return found


def disassemble(pack_bytes, kernel, architecture, folder):
    """The kernel's instructions by address."""
    for image in pack_bytes.split(ELF):
        if f".text.{kernel}\0".encode() in image:
            (cubin := folder / "kernel.cubin").write_bytes(ELF + image)
            text = subprocess.check_output(["nvdisasm", "-c", cubin], text=True)
            if architecture_of(text) == architecture:
                return {int(a, 16): i for a, i in re.findall(r"/\*([0-9a-f]+)\*/\s+(.*);", text)}
    raise LookupError(f"{kernel} for {architecture} is not in the pack")


def architecture_of(disassembly):
    """CUDA 12 names it among the header's flags, up to Hopper."""
    if target := re.search(r"\.target\s+(sm_\w+)", disassembly):
        return target[1]
    (flags,) = re.findall(r'\.headerflags\s+@"(.*\bEF_CUDA_64BIT.*)"', disassembly)
    capability = re.search(r"EF_CUDA_SM(\d+)", flags)[1]
    return f"sm_{capability}" + "a" * ("EF_CUDA_ACCELERATORS" in flags)


def is_ordered(code, *accesses):
    """Whether the write is a plain store, with a block-wide barrier between it and the read that
    it cannot avoid: no branch lies between the store and the barrier."""
    addresses = dict(accesses)
    if len(addresses) < 2 or not code[addresses["Write"]].startswith("STS"):
        return False
    towards_the_read = 16 if addresses["Read"] > addresses["Write"] else -16
    for address in range(addresses["Write"], addresses["Read"], towards_the_read):
        if re.fullmatch(r"BAR\.SYNC\S* 0x0\s*", code[address]):
            return True
        if re.search(r"\b(BRA|EXIT)\b", code[address]):
            break
    return False
