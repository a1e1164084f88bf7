"""Arrays on a GPU that need no array library, so that a simulated GPU can have them too."""

import functools
from dataclasses import replace

import numpy as np

from precast import _driver
from precast._arrays.device import Lane


@functools.cache
def lane():
    device = _driver.device(0)
    return Lane(device, _driver.Stream(device))


def put(value):
    """A copy of a NumPy array on the GPU. Anything else stays as it is."""
    return lane().upload(value) if isinstance(value, np.ndarray) else value


def put_all(settings):
    return {name: put(value) for name, value in settings.items()}


def junk(shape, dtype):
    """All its bits are set, which is NaN in every float type."""
    return put(np.full((*shape, np.dtype(dtype).itemsize), 0xFF, np.uint8).view(dtype)[..., 0])


def spoil_scratch():
    scratch = lane().scratch(2**20)
    lane().stream.upload(scratch.address, np.full(scratch.shape, 0xFF, np.uint8))


def with_strides(array, *strides):
    """The strides count elements."""
    return replace(array, strides=tuple(stride * array.itemsize for stride in strides))


def far_apart(rows, distance):
    """A copy whose rows are this many elements apart."""
    memory = lane().empty((len(rows) - 1) * distance + rows.shape[1], rows.dtype)
    array = with_strides(replace(memory, shape=rows.shape), distance, 1)
    for row, values in enumerate(rows):
        lane().stream.upload(array[row].address, values)
    return array


def by_rows(array):
    """Downloads nothing from between the rows."""
    return np.stack([array[row].get() for row in range(len(array))])
