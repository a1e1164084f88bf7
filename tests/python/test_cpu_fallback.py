"""What taking the reference in place of a kernel leaves behind."""

import gc
import weakref

import numpy as np

import precast


def test_the_callers_arrays_are_freed_without_the_collector():
    weight = precast.quantize(np.ones((8, 128), np.float16), dtype="int4", group_size=128)

    def caller():
        with precast.cpu_kernels("reference"):
            precast.prepare(weight, "cpu", "float16")
        array = np.ones(4)
        return weakref.ref(array)

    gc.disable()
    try:
        assert caller()() is None
    finally:
        gc.enable()
