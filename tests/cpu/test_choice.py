"""Which kernels the CPU runs, how to ask for the reference, and calls that skip their checks."""

import warnings

import numpy as np
import pytest

import precast
from precast._operators.cpu_steps import steps_of
from precast._packs import cpu
from support.cpu_cases import normal, reference, weight_of
from support.decoder_arrays import bits

WEIGHT = precast.quantize(np.random.default_rng(0).standard_normal((70, 256)), "int4")


@pytest.fixture(autouse=True)
def no_warning_has_been_given():
    cpu.warn_once.cache_clear()


def architecture(weight=WEIGHT, *arguments):
    return precast.explain(precast.prepare(weight, "cpu", *arguments), 1).architecture


@pytest.mark.filterwarnings("error")
def test_the_best_kernels_run_unless_others_are_asked_for(monkeypatch, instructions):
    with precast.cpu_kernels("best"):
        assert architecture() == cpu.supported_instruction_sets()[0]
    choice = precast.explain(precast.prepare(WEIGHT, "cpu"), 1)
    assert (choice.architecture, choice.origin, choice.pack) == (
        instructions,
        "modelled",
        "built-in",
    )
    assert precast.explain(reference(precast.prepare, WEIGHT, "cpu"), 1).origin == "reference"


@pytest.mark.filterwarnings("error")
def test_the_environment_chooses_for_the_whole_process(monkeypatch):
    for name in cpu.supported_instruction_sets():
        monkeypatch.setenv("PRECAST_CPU_KERNELS", name)
        assert architecture() == name
    monkeypatch.setenv("PRECAST_CPU_KERNELS", "reference")
    assert architecture() == "cpu"
    monkeypatch.setenv("PRECAST_CPU_KERNELS", "sse")
    with pytest.raises(precast.InputError, match="PRECAST_CPU_KERNELS is 'sse': use one of best"):
        architecture()


def test_kernels_that_the_processor_lacks_cannot_be_asked_for():
    lacking = "avx2" if "neon" in cpu.supported_instruction_sets() else "neon"
    with pytest.raises(precast.UnsupportedError, match="which this processor lacks: use best"):
        precast.cpu_kernels(lacking).__enter__()


def test_a_format_without_kernels_takes_the_reference_with_one_warning(instructions):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        weights = [precast.prepare(WEIGHT, "cpu", "fp8") for _ in range(2)]
    (warning,) = caught
    assert "NumPy reference on the CPU, because it has no kernels for fp8_e4m3" in str(
        warning.message
    )
    assert precast.explain(weights[1], 1).origin == "reference"


def test_experts_of_several_types_and_sums_beyond_int32_take_the_reference(instructions):
    random = np.random.default_rng(0)
    mixed = [weight_of(random, dtype, "bfloat16", 32, 32) for dtype in ("int4", "int3")]
    with pytest.warns(RuntimeWarning, match="differ in their types or groups"):
        experts = precast.prepare_experts(mixed, mixed, "cpu")
    assert precast.explain(experts, 1, top_k=1).origin == "reference"
    long = precast.QuantizedWeight.from_codes(np.zeros((1, 2**17), np.int8), dtype="int8")
    with pytest.warns(RuntimeWarning, match="int32 sums allow K up to 131071"):
        assert architecture(long, "int8") == "cpu"


def test_a_prepared_weight_takes_the_portable_one_s_memory(instructions):
    weight = precast.quantize(np.ones((128, 576)), "int4")
    assert 0 <= precast.prepare(weight, "cpu").nbytes - weight.nbytes < 256


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kernels", ["best", "reference"])
def test_a_call_s_steps_work_on_what_its_arrays_hold_when_they_run(kernels, seed):
    random = np.random.default_rng(seed)
    x, y, normed = (normal(random, (2, 3, n), "bfloat16") for n in (256, 70, 256))
    gain = normal(random, [256], "float32")
    with precast.cpu_kernels(kernels):
        ready, before = precast.prepare(WEIGHT, "cpu"), bits(y)
        steps = steps_of(lambda: precast.matmul(precast.rms_norm(x, gain, normed), ready, out=y))
        assert bits(y) == before
        for _ in range(2):
            x[...] = normal(random, x.shape, "bfloat16")
            for step in steps:
                step()
            assert bits(y) == bits(precast.matmul(precast.rms_norm(x, gain), ready))
