"""What `prepare` and `matmul` ask of the driver."""

import math
from collections import Counter

import pytest

from precast._spec.dtypes import DTYPE_CODES
from precast_build.operators.matmul import programs
from precast_build.operators.matmul.layout import Layout
from precast_build.operators.matmul.problem import FORMATS
from precast_build.spec.expression import ceil_div
from support.fake_cupy import Device, ndarray
from support.machine import ADA, AMPERE, BLACKWELL, HOPPER, UNKNOWN

X, Y, BIAS = 2**40, 2**44, 2**36
N, K, STREAM = 1000, 1536, 0x5150
SMALL_FORMATS = ["int4_g128_bfloat16", "int4_channel_bfloat16", "uint4_g32_float16"]


@pytest.mark.parametrize(
    ("gpu", "architecture"),
    [
        (HOPPER, "sm_90a"),
        (AMPERE, "sm_80"),
        (ADA, "sm_80"),
        (BLACKWELL, "sm_100"),
        (BLACKWELL._replace(capability=103), "sm_100"),
        (UNKNOWN, "sm_120"),
    ],
)
def test_a_call_is_one_launch_of_the_explained_kernel(machine, gpu, architecture):
    process = machine.start(gpus=[gpu])
    for format in SMALL_FORMATS:
        weight, dtype = process.prepare(N, K, format), FORMATS[format].activation
        machine.calls()
        for m in (1, 2, 3, 17, 33, 257, 4097):
            x, bias = ndarray(X, (m, K), dtype=dtype), ndarray(BIAS, (N,), dtype=dtype)
            y, choice = process.matmul(x, weight, bias, stream=STREAM), process.explain(weight, m)
            (launch,) = machine.launches()
            assert (y.shape, y.dtype) == ((m, N), dtype)
            assert (choice.architecture, choice.origin) == (architecture, "modelled")
            assert (launch.name, launch.schedule.name) == (choice.kernel, choice.schedule)
            assert (launch.stream, launch.split) == (STREAM, choice.split)
            assert launch.values("M", "x", "y", "bias") == (m, X, y.address, BIAS)
            launch.assert_follows_facts(
                **{"M": m, "N": N, "K": K, "split": choice.split, "processors": gpu.processors},
                **{"x": X, "x_stride": 2 * K, "y": y.address, "y_stride": 2 * N},
                **{"weight": weight.address, "bias": BIAS, "bias_stride": 2},
                **dict.fromkeys(("y_dtype", "bias_dtype"), DTYPE_CODES[dtype]),
            )
            tiles = ceil_div(m, launch.schedule.tokens) * ceil_div(N, launch.schedule.rows)
            if launch.schedule.persistent:
                assert min(tiles, gpu.processors) <= math.prod(launch.grid) <= tiles * choice.split
            else:
                assert math.prod(launch.grid) == tiles * choice.split


@pytest.mark.parametrize("format", SMALL_FORMATS)
def test_prepare_lays_the_weight_out_and_keeps_one_buffer(machine, process, format):
    weight, format = process.prepare(33, 577, format), FORMATS[format]
    launches = machine.launches()
    preparation = programs.Helpers.of(format, format.kernel_format).preparation
    assert [item.name for item in launches] == [kernel.name for kernel in preparation]
    assert weight.nbytes == Layout(format.kernel_format).total_bytes(33, 577)
    groups = ceil_div(577, format.group_size or 577)
    terms, codes = launches
    assert terms.values("N", "group_size", "groups") == (33, format.group_size, groups)
    assert codes.values("N", "K", "positions", "weight") == (33, 577, 577, weight.address)

    second = process.prepare(33, 577, format.name)
    names = [call["call"] for call in machine.calls()]
    assert names.count("cuMemAlloc_v2") - names.count("cuMemFree_v2") == 1
    assert "cuStreamSynchronize" in names[names.index("cuLaunchKernelEx") :]
    process.forget(second)
    assert [call["call"] for call in machine.calls()].count("cuMemFree_v2") == 1


def test_kernels_load_once_and_a_call_only_launches(machine, process):
    def calls():
        return Counter(call["call"] for call in machine.calls())

    weight = process.prepare(N, K)
    assert calls()["cuModuleLoadData"] > 0
    process.prepare(48, 576)
    process.prepare(N, K, "int4_channel_bfloat16")
    assert calls()["cuModuleLoadData"] == 0
    for m in (1, 2, 3, 17, 33, 257, 4097):
        process.matmul(ndarray(X, (m, K)), weight)
        process.matmul(ndarray(X + 2, (m, K)), weight)
    made = calls()
    assert made.pop("cuLaunchKernelEx") == 7 * 3
    assert made["cuCtxPushCurrent_v2"] == made["cuCtxPopCurrent_v2"]
    assert {name for name in made if not name.startswith("cuCtx")} <= {"cuTensorMapEncodeTiled"}
    assert "cuCtxSynchronize" not in made


@pytest.mark.parametrize(
    ("gpu", "asked", "overlaps"), [(HOPPER, True, 1), (HOPPER, False, 0), (AMPERE, True, 0)]
)
def test_a_matmul_starts_early_only_where_that_is_asked_and_possible(machine, gpu, asked, overlaps):
    process = machine.start(gpus=[gpu])
    process.matmul(ndarray(X, (1, K)), process.prepare(N, K, dependent_launch=asked))
    *helpers, product = machine.launches()
    assert ({launch.overlaps for launch in helpers}, product.overlaps) == ({0}, overlaps)


@pytest.mark.parametrize(
    ("gpu", "m", "overlaps"), [(HOPPER, 64, 1), (HOPPER, 65, 0), (AMPERE, 1, 0)]
)
def test_a_matmul_starts_beside_its_own_copy_of_a_few_rows(machine, gpu, m, overlaps):
    process = machine.start(gpus=[gpu])
    process.matmul(ndarray(X + 2, (m, K)), process.prepare(N, K))
    *_, copy, product = machine.launches()
    assert (copy.overlaps, product.overlaps) == (0, overlaps)


@pytest.mark.parametrize("rows", [(0,), (2, 0), (0, 3)])
def test_no_rows_launch_nothing(machine, process, rows):
    weight = process.prepare(N, K)
    machine.calls()
    assert process.matmul(ndarray(0, (*rows, K)), weight).shape == (*rows, N)
    assert machine.calls() == []


@pytest.mark.parametrize("n", [1, 8, 24, 48])
def test_a_narrow_weight_runs(machine, process, n):
    weight = process.prepare(n, 5120)
    for m in (1, 64):
        assert process.matmul(ndarray(X, (m, 5120)), weight).shape == (m, n)
        assert machine.launches()[-1].values("M", "N", "y_stride") == (m, n, 2 * n)


def test_out_and_bias_keep_their_strides(machine, process):
    weight, out = process.prepare(N, K), ndarray(Y + 2, (5, N), (N + 7, 1))
    assert process.matmul(ndarray(X, (5, K)), weight, ndarray(BIAS, (N,), (3,)), out) == out
    assert process.allocated() == []
    values = machine.launches()[-1].values("y", "y_stride", "bias", "bias_stride")
    assert values == (Y + 2, 2 * (N + 7), BIAS, 6)
    process.matmul(ndarray(X, (5, K)), weight)
    assert machine.launches()[-1].values("bias") == (0,)


@pytest.mark.parametrize("gpu", [HOPPER, AMPERE])
@pytest.mark.parametrize(("m", "n"), [(131072, 16400), (5_000_001, 512)])
def test_launches_cover_an_output_of_more_than_2_to_the_31_elements(machine, gpu, m, n):
    process = machine.start(gpus=[gpu])
    weight = process.prepare(n, 128)
    machine.calls()
    process.matmul(ndarray(X, (m, 128), (1024, 1)), weight, out=ndarray(Y, (m, n)))
    row = 0
    for launch in machine.launches():
        assert launch.values("x", "y") == (X + row * 1024 * 2, Y + row * n * 2)
        row += launch.values("M")[0]
    assert row == m


def test_each_device_gets_its_own_kernels_and_context(machine):
    process = machine.start(gpus=[HOPPER, AMPERE, HOPPER])
    weights = [process.prepare(N, K, device=f"cuda:{ordinal}") for ordinal in range(3)]
    assert [weight.device for weight in weights] == ["cuda:0", "cuda:1", "cuda:2"]
    architectures = [process.explain(weight, 1).architecture for weight in weights]
    assert architectures == ["sm_90a", "sm_80", "sm_90a"]
    machine.calls()
    for ordinal in (2, 0, 1, 0):
        y = process.matmul(ndarray(X, (1, K), device=Device(ordinal)), weights[ordinal])
        (launch,) = machine.launches()
        assert (launch.device, y.device.id) == (ordinal, ordinal)
        assert launch.values("weight") == (weights[ordinal].address,)


def test_threads_do_not_mix_up_their_arguments(machine, process):
    weight = process.prepare(N, K)
    machine.calls()
    process.matmul_in_threads([ndarray(X + m * 16, (m, K)) for m in range(1, 201)], weight)
    seen = sorted(launch.values("M", "x") for launch in machine.launches())
    assert seen == [(m, X + m * 16) for m in range(1, 201)]


def test_a_child_that_was_forked_after_import_can_multiply(machine, process):
    assert process.in_fork("first_call", N, K).shape == (1, N)
    assert machine.launches()[-1].role == "matmul"


def test_the_default_device_is_the_current_one(machine):
    script = """
import numpy, precast
from support.child import current_gpu
weight = precast.quantize(numpy.ones((16, 128)), "int4")
print(precast.prepare(weight).device)
with current_gpu(1):
    print(precast.prepare(weight).device, precast.prepare(weight, "cuda:0").device)
"""
    result = machine.run(machine.python, "-c", script, gpus=[HOPPER, HOPPER])
    assert result.stdout.split() == ["cuda:0", "cuda:1", "cuda:0"]
