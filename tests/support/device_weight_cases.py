"""What torch does to codes gives the bits that NumPy does. These need the fixture `device`."""

import numpy as np
import pytest
import torch

import precast
from precast._spec.weight_types import WEIGHT_TYPES
from precast._weights.slicing import take_columns, take_rows
from precast.checkpoints import _arrangements
from precast.checkpoints._arrangements import Arrangement
from precast.integrations.vllm._unpacking import portable_rows
from precast.torch import Linear
from precast.torch._blank import USUAL, quantize_with
from precast.torch._device_weight import DeviceWeight
from precast.torch._quantizing import quantize_on_device

TYPES = [name for name in WEIGHT_TYPES if name != "table4"]


def assert_same_parts(found, expected):
    for name, value in expected.as_dict().items():
        other = getattr(found, name)
        if isinstance(value, np.ndarray):
            assert (other.dtype, other.shape) == (value.dtype, value.shape), name
            assert other.tobytes() == value.tobytes(), name
        else:
            assert other == value, name


def awkward_floats(n, k, dtype):
    """Rows of many sizes, rows of one sign, zeros, and values that lie halfway between levels."""
    random = np.random.default_rng([n, k])
    values = random.standard_normal((n, k)) * 2.0 ** random.integers(-20, 10, (n, 1))
    values[0], values[1], values[2] = 0, abs(values[1]), -abs(values[2])
    values[3] = random.integers(-16, 16, k) / 2
    return torch.tensor(values).to(dtype)


@pytest.mark.parametrize("dtype", TYPES)
def test_quantising_on_the_device(device, dtype, monkeypatch):
    monkeypatch.setattr("precast.torch._quantizing._CHUNK_ELEMENTS", 5000)
    is_fixed = WEIGHT_TYPES[dtype].group_size or WEIGHT_TYPES[dtype].is_dense
    for group_size in (USUAL,) if is_fixed else (USUAL, 32, None):
        for k, float_type in ((256, torch.bfloat16), (203, torch.float16), (5, torch.float32)):
            w = awkward_floats(41, k, float_type)
            found = quantize_on_device(w.to(device), dtype, group_size)
            assert found.codes.device.type == device
            assert_same_parts(found.on_host(), quantize_with(w, dtype, group_size)._parts)


@pytest.mark.parametrize("dtype", ["int4", "uint3", "int8", "nvfp4", "float16"])
def test_quantising_a_transposed_matrix_on_the_device(device, dtype):
    w = awkward_floats(64, 40, torch.bfloat16).T
    found = quantize_on_device(w.to(device), dtype, USUAL).on_host()
    assert_same_parts(found, precast.quantize(w, dtype)._parts)


@pytest.mark.parametrize("float_type", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("is_full", [False, True])
def test_a_layer_is_quantised_where_it_lies(device, float_type, is_full, monkeypatch, caplog):
    devices = []

    def spy(w, *arguments):
        devices.append(w.device.type)
        if is_full:
            raise torch.cuda.OutOfMemoryError
        return quantize_on_device(w, *arguments)

    monkeypatch.setattr("precast.torch._quantizing.quantize_on_device", spy)
    linear = torch.nn.Linear(256, 48, device=device, dtype=float_type)
    layer = Linear.from_linear(linear, "int4", device="cpu")
    assert_same_parts(layer.weight._parts, precast.quantize(linear.weight, "int4")._parts)
    assert devices == ([] if device == "cpu" else [device])
    assert ("the GPU is full" in caplog.text) == (is_full and device != "cpu")


def test_quantising_extremes_on_the_device(device):
    w = torch.tensor([[3e38, -1.0], [1e-42, 0.0]])
    found = quantize_on_device(w.to(device), "int4", None).on_host()
    assert_same_parts(found, precast.quantize(w, "int4", None)._parts)
    w[1, 0] = torch.nan
    with pytest.raises(precast.InputError, match=r"w\[1, 0\] is nan"):
        quantize_on_device(w.to(device), "int4", None)


@pytest.mark.parametrize("dtype", ["int1", "uint2", "uint3", "nf4", "nvfp4", "int8", "bfloat16"])
def test_cuts_on_the_device(device, dtype):
    parts = precast.quantize(awkward_floats(12, 203, torch.float32), dtype)._parts
    weight, random = DeviceWeight.of(parts, torch.device(device)), np.random.default_rng(0)
    assert_same_parts(weight.take_rows(slice(3, 10)).on_host(), take_rows(parts, slice(3, 10)))
    for start, stop in [(0, 203), (197, 203), *np.sort(random.choice(204, (20, 2), False))]:
        cut = slice(int(start), int(stop))
        assert_same_parts(weight.take_columns(cut).on_host(), take_columns(parts, cut))


@pytest.mark.parametrize(
    ("arrangement", "shape", "k", "bits"),
    [
        (Arrangement.WORD_ROWS, (7, 5), 50, 3),
        (Arrangement.WORD_ROWS, (7, 5), 40, 4),
        (Arrangement.WORD_COLUMNS, (5, 7), 77, 2),
        (Arrangement.WORD_COLUMNS, (1, 7), 8, 4),
        (Arrangement.WORD_COLUMNS, (5, 1), 20, 8),
        (Arrangement.AWQ, (10, 3), 10, 4),
        (Arrangement.AWQ, (9, 1), 9, 4),
        (Arrangement.SIGNED_BYTES, (7, 5), 5, 8),
        (Arrangement.BYTE_ROWS, (7, 5), 10, 4),
    ],
)
def test_unpacking_on_the_device(device, arrangement, shape, k, bits):
    stored = np.random.default_rng(0).integers(-(2**31), 2**31, shape, np.int32)
    if arrangement in (Arrangement.SIGNED_BYTES, Arrangement.BYTE_ROWS):
        stored = stored.astype(np.int8)
    found = portable_rows(torch.tensor(stored, device=device), arrangement, k, bits)
    expected = _arrangements.portable_rows(stored, arrangement, k, bits)
    np.testing.assert_array_equal(found.cpu().numpy(), expected, strict=True)
