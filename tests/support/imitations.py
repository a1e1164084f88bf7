"""Makes the fake driver run the kernels of test_own_commands.py, with the mistakes asked of them.

The fake GPU's memory is the host's. A process that imports this cannot import torch.
"""

import ctypes
import os
import struct
import sys

import numpy as np

from precast._packs.operators import Binding

sys.modules["torch"] = None

# With 256 threads, `shift` makes the mistake that its `width` selects, or that MISTAKE names.
MISTAKES = {
    101: "wrong",
    102: "nearly_right",
    103: "unwritten",
    104: "writes_after",
    105: "writes_before",
    106: "reads_after",
    107: "changes_input",
    108: "overruns_scratch",
    109: "reads_scratch",
    110: "unstable",
    111: "miscounts",
}
COUNT_LIMIT = 10  # `counts` is drawn below 9, and the kernel faults if it finds this


def array(address, dtype, shape, strides=None):
    size = np.dtype(dtype).itemsize
    memory = (ctypes.c_char * 2**40).from_address(address)
    return np.ndarray(shape, dtype, memory, strides=strides and [size * s for s in strides])


def shift(threads, x, row_stride, stride, bias, counts, y, scratch, rows, width):
    mistake = os.environ.get("MISTAKE", MISTAKES.get(width)) if threads == 256 else None
    if mistake == "ignores_strides":
        row_stride, stride = width, 1
    if (mistake == "needs_bias" and not bias) or (mistake == "needs_alignment" and y % 16):
        return True
    inputs = array(x, "f4", (rows, width), (row_stride, stride))
    results = inputs + (array(bias, "f4", width) if bias else 0)
    results, outputs = results.ravel(), array(y, "f4", rows * width + 1)
    counted = array(counts, "i4", rows)
    if counted.max() >= COUNT_LIMIT:
        return True
    counted += 1
    match mistake:
        case "wrong":
            results[width + 2] += 0.001
        case "nearly_right":
            results *= 1.00005
        case "unwritten":
            results = results[:-1]
        case "drops_the_tail":
            results = results[: results.size // 8 * 8]
        case "writes_after":
            outputs[-1] = 0
        case "writes_before":
            array(y - 4, "f4", 1)[0] = 0
        case "reads_after":
            results[-1] = np.fmax(results[-1], array(x, "f4", rows * width + 1)[-1])
        case "changes_input":
            inputs[0, 0] = 0
        case "overruns_scratch":
            array(scratch, "i4", rows + 1)[-1] = 0
        case "reads_scratch":
            results[0] += array(scratch, "f4", 1)[0]
        case "unstable" if array(scratch, "i4", 1)[0] == -1:
            results[0] = np.nextafter(results[0], np.float32(9))
        case "miscounts":
            counted[0] += 1
    outputs[: results.size] = results
    return False


def scale(threads, x, y, n, factor):
    (factor,) = struct.unpack("f", struct.pack("i", factor))
    if os.environ.get("MISTAKE") == "clears_first":
        array(y, "f4", n)[:] = 0
    array(y, "f4", n)[:] = array(x, "f4", n) * factor
    return False


@ctypes.CFUNCTYPE(
    ctypes.c_bool, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64), *[ctypes.c_int] * 2
)
def imitate(kernel, arguments, count, threads):
    function = {b"shift": shift, b"scale": scale}.get(kernel)
    return bool(function) and function(threads, *arguments[:count])


def run(binding, values, *others):
    """The starter's kernels have no fixed names or arguments, so its whole call is imitated."""
    Binding.__base__.run(binding, values, *others)
    if binding.operator.signature.name != "add_rms_norm" or isinstance(values[0], int):
        return  # A timer passes addresses, and reads no result.
    x, residual, weight, y = (_described(capsule) for capsule, _ in values[:4])
    total = x.astype("f4") + residual
    residual[...] = total
    y[...] = total / np.sqrt(np.mean(total**2, axis=1, keepdims=True) + values[4]) * weight


def _described(capsule):
    """The float16 array of a DLPack capsule."""
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    address, _, _, rank, _, shape = struct.unpack("PiiiiP", ctypes.string_at(tensor, 32))
    return array(address, "f2", tuple(array(shape, "i8", rank)))


ctypes.CDLL("libcuda.so.1").fake_imitate(imitate)
Binding.run = run
