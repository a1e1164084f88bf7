"""The kernels of a decoder's step that the pack under test has, and a slow kernel to run first."""

import functools

import pytest

from precast import _driver
from precast._packs.operators import operators_for
from support.gpu import pack_under_test, torch

# isort: split
from support.attention_batches import Format, memory_of

LARGE = 24 * 2**30  # the bytes of a GPU that has room for the largest cases
needs_a_large_gpu = pytest.mark.skipif(
    torch.cuda.mem_get_info()[1] < LARGE, reason="the GPU is too small"
)


def formats_of(kind):
    """Those of `rope` take any head size, and get 128."""
    rows = operators_for(pack_under_test(), _driver.device(0))
    found = [row.signature.attribute_values() for row in rows if row.signature.kind == kind]
    return sorted({Format(a["dtype"], a["cache"], a.get("head_size", 128)) for a in found})


def write_late(tensor):
    """Spoils a tensor's storage, and restores it long after the next kernel may have started."""
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this GPU has no dependent launches")
    memory = memory_of(tensor)
    launch = functools.partial(_late_copy()[(16,)], memory, memory.clone(), len(memory))
    launch()  # which compiles it
    memory.zero_()
    torch.cuda._sleep(2 * 10**6)  # so that the next launch is queued before this one begins
    launch()


@functools.cache
def _late_copy():
    pytest.importorskip("triton")
    from support.late_copy import late_copy

    return late_copy
