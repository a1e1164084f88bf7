"""Users' TVM functions give right results in a simulator, under each of their variants."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from precast_build.core.errors import UnsuitedError
from precast_build.operators.custom import tvm as functions
from precast_build.operators.custom.tvm.program import slowness_of
from precast_build.spec.checks import USUAL_TOLERANCES
from precast_build.spec.expression import evaluate
from precast_build.spec.signature import INPUT, LARGEST_INT32
from precast_build.targets.cuda import toolchain
from precast_build.targets.cuda.architectures import ARCHITECTURES
from support.simulator.dlight import Simulator
from support.tvm_cases import SCHEDULED, UNSCHEDULED

HOPPER = ARCHITECTURES["sm_90a"]
EXAMPLES = UNSCHEDULED | SCHEDULED


@functools.cache
def variants_of(name):
    """By name, from the first choice on. Each example is an operator of its own."""
    example = EXAMPLES[name]
    signature = example.definition.signature._replace(name=name)
    definition = replace(example.definition, signature=signature)
    found = functions.variants(definition, example.sizes, HOPPER)
    found += functions.general(definition, HOPPER)
    if not definition.is_scheduled:
        found.append(functions.plain(definition))
    return {variant.name: variant for variant in found}


@functools.cache
def module_of(variant):
    """None if the variant does not suit its function."""
    try:
        return variant.programs[0].emit()
    except UnsuitedError:
        return None


def first(name):
    return next(iter(variants_of(name).values()))


def suited(name):
    return [variant for variant in variants_of(name).values() if module_of(variant)]


def quick(name):
    if name in SCHEDULED:
        return suited(name)
    if name in ("add and RMS norm", "rotary in place", "attention"):
        return [first(name), variants_of(name)["default"], variants_of(name)["plain"]]
    if name == "SwiGLU":
        return [first(name), variants_of(name)["default_v8n"]]
    return [first(name)]


def fitting_sizes(name, variant):
    """The example's sizes, with its width rounded up if the variant takes only multiples."""
    sizes, (program,) = dict(EXAMPLES[name].sizes), variant.programs
    if program.multiple:
        sizes[program.multiple] += -sizes[program.multiple] % program.vector
    return sizes


def check(simulator, name, variant, sizes):
    example = EXAMPLES[name]
    before = example.random_operands(sizes)
    assert evaluate(variant.unfit, sizes | dict.fromkeys(before, 0)) == 0
    variables = sizes | example.scalars | {"processors": 3}
    after = simulator.run_on(module_of(variant), variables, before)
    for operand, right in example.right_results(before).items():
        tolerance = USUAL_TOLERANCES.get(str(after[operand].dtype), 0)
        typical = np.sqrt(np.mean(np.square(right)))
        message = f"{operand} of {variant.name}"
        found = after[operand].astype(float)
        np.testing.assert_allclose(found, right, tolerance, tolerance * typical, err_msg=message)
    for operand in example.definition.signature.operands:
        if operand.role == INPUT:
            np.testing.assert_array_equal(after[operand.name], before[operand.name])


@pytest.fixture(scope="module")
def simulator(tmp_path_factory):
    modules = [module_of(variant) for name in EXAMPLES for variant in quick(name)]
    return Simulator(modules, tmp_path_factory.mktemp("functions"))


@pytest.mark.parametrize("name", EXAMPLES)
def test_results(simulator, name):
    for variant in quick(name):
        check(simulator, name, variant, fitting_sizes(name, variant))


@pytest.mark.slow
@pytest.mark.parametrize("name", UNSCHEDULED)
def test_results_of_every_variant(name, tmp_path):
    simulator = Simulator(list(map(module_of, suited(name))), tmp_path)
    for variant in suited(name):
        check(simulator, name, variant, fitting_sizes(name, variant))


@pytest.mark.parametrize("name", ["RMS norm, short", "softmax", "rotary", "linear", "attention"])
@pytest.mark.parametrize("rows", [1, 33])
def test_a_size_that_varies_is_not_built_in(simulator, name, rows):
    check(simulator, name, first(name), EXAMPLES[name].sizes | {"m": rows})


def test_a_width_outside_the_cases_still_moves_vectors(simulator):
    general = variants_of("SwiGLU")["default_v8n"]
    assert "copy_elements<8>((&(x_held" in module_of(general).source
    check(simulator, "SwiGLU", general, {"m": 3, "n": 40})


def test_the_general_variant_takes_any_size(simulator):
    general = variants_of("add and RMS norm")["default"]
    for sizes in ({"m": 1, "n": 1}, {"m": 2, "n": 257}):
        check(simulator, "add and RMS norm", general, sizes)


@pytest.mark.parametrize(
    "name",
    [
        *("RMS norm", "RMS norm, any width", "RMS norm, TVMScript", "add and RMS norm"),
        *("layer norm", "rotary", "rotary in place", "SwiGLU", "embedding", "quantize", "scatter"),
    ],
)
def test_the_first_choice_is_one_kernel_that_moves_vectors(name):
    module = module_of(first(name))
    assert len(module.launches) == 1 and module.scratch == "0"
    kernel = module.source[module.source.rindex("__global__") :]
    assert "copy_elements<4>" in kernel or "copy_elements<8>" in kernel


def test_a_matrix_product_gets_tensor_cores():
    assert "mma_sync" in module_of(first("linear, tensor cores")).source


def test_falling_back_to_the_plain_schedule_is_reported():
    slow, quick = (first(name) for name in ("running sums", "softmax"))
    warning = slowness_of(slow.programs[0], module_of(slow))
    assert "may be slow, because the turns of the loop column depend" in warning
    assert slowness_of(quick.programs[0], module_of(quick)) is None


def test_a_rule_that_fails_is_no_mistake_of_the_users():
    for name in ("a result without axes", "a reducer of one's own"):
        assert first(name) in suited(name)
    slow = first("a reducer of one's own")
    assert "cannot share its reductions" in slowness_of(slow.programs[0], module_of(slow))


@pytest.mark.parametrize("name", ["maxima of bytes", "maxima of bfloat16"])
def test_no_reduction_takes_a_warp_to_run_in_step(name):
    for method in ("default", "dlight"):
        (variant,) = (v for key, v in variants_of(name).items() if key.startswith(f"{method}_n"))
        module = module_of(variant)
        assert module is None or "volatile" not in module.source.partition("__global__")[2]


def test_a_function_may_refuse_a_combination_of_knobs():
    assert len(variants_of("TIRx template")) == 4
    names = [variant.name for variant in suited("TIRx template")]
    assert names == ["threads64_each1_n333", "threads64_each4_n333", "threads128_each1_n333"]


def test_an_intermediate_that_a_32_bit_index_cannot_span_has_no_launch():
    for variant in quick("attention"):
        blocks = module_of(variant).launches[0].grid[0]
        assert evaluate(blocks, {"m": 2**14, "n": 2**14, "d": 12}) <= LARGEST_INT32
        assert evaluate(blocks, {"m": 2**16, "n": 2**16, "d": 12}) > LARGEST_INT32


def test_every_kernel_waits_first_and_lets_operands_overlap():
    for name in ("RMS norm", "attention", "TIRx template"):
        module = module_of(first(name))
        assert module.waits and "__restrict__" not in module.source
        assert module.source.count(") {\n  await_previous_kernel();") == len(module.launches)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("RMS norm", "TIRx template") else pytest.mark.slow)
        for name in EXAMPLES
    ],
)
def test_nvcc_compiles(name):
    module = module_of(first(name))
    cubin = toolchain.compile_cubin(name, module.source, "sm_80", None, allows_stack=True)
    assert all(launch.symbol.encode() in cubin for launch in module.launches)
