"""The kernels of examples/kernels and of a new project, run on the CPU against their references."""

import re
import runpy
from dataclasses import replace

import numpy as np
import pytest

from precast_build.commands.new_project import STARTER
from precast_build.packing.catalog import load_catalog
from precast_build.spec.checks import USUAL_TOLERANCES
from support.own_kernels import EXAMPLES, SM_90A
from support.simulator.dlight import Simulator

pytestmark = pytest.mark.slow

REFERENCES = runpy.run_path(EXAMPLES / "references.py")
# The simulator shuffles only floats, and always takes a width.
SHUFFLE = """
template <class Number>
Number __shfl_down_sync(unsigned mask, Number value, int distance) {
  const float got = ::__shfl_down_sync(mask, __builtin_bit_cast(float, value), distance, 32);
  return __builtin_bit_cast(Number, got);
}
#define INT_MAX __INT_MAX__
"""


@pytest.fixture
def random():
    return np.random.default_rng(0)


def first_request(folder, name):
    return next(r for r in load_catalog(folder / "catalog.toml").requests if r.name == name)


def programs_of(request):
    offered = request.search(SM_90A, {}).offered(request.cases[0])
    return [program for variant in offered for program in variant.programs]


def assert_close(got, right):
    bound = USUAL_TOLERANCES[got.dtype.name] * (np.abs(right) + np.sqrt(np.mean(right**2)))
    assert (np.abs(got - right) <= bound).all()


def wide(array):
    return array.astype(np.float64)


def test_both_norms_at_a_width_outside_their_cases(random, tmp_path):
    x, residual = random.standard_normal((2, 3, 1001)).astype(np.float16)
    weight = random.standard_normal(1001).astype(np.float16)
    requests = first_request(EXAMPLES, "rms_norm"), first_request(STARTER, "add_rms_norm")
    plain, fused = (programs_of(request)[-1].emit() for request in requests)
    simulator = Simulator([plain, fused], tmp_path)
    reference = runpy.run_path(STARTER / "reference.py")["add_rms_norm"]
    values = {"rows": 3, "width": 1001, "eps": 0.25}
    operands = {"x": x, "residual": residual, "weight": weight, "y": np.full_like(x, np.nan)}

    got = simulator.run_on(plain, values, operands)
    assert_close(got["y"], reference(wide(x), 0, wide(weight), 0.25)["y"])
    got = simulator.run_on(fused, values, operands)
    for name, right in reference(wide(x), wide(residual), wide(weight), 0.25).items():
        assert_close(got[name], right)


def test_every_variant_of_rotate(random, tmp_path):
    request = first_request(EXAMPLES, "rotate")
    modules = [program.emit() for program in programs_of(request)]
    simulator = Simulator(modules, tmp_path)
    operands = {
        "query": random.standard_normal((3, 32, 128)).astype(np.float16),
        "positions": np.array([8191, 0, 77], np.int32),
        "cos_sin": random.uniform(-1, 1, (8192, 128)).astype(np.float32),
    }
    right = REFERENCES["rotate"](**operands | {"query": wide(operands["query"])})
    assert len(modules) == 4
    for module in modules:
        got = simulator.run_on(module, dict(request.cases[0]) | {"tokens": 3}, operands)
        assert_close(got["query"], right)


def for_the_simulator(program):
    """The user's own text, with each kernel's parameters on one line."""
    module, ((_, header),) = program.emit(), program.sources.headers
    macros = re.findall(r"^#define (\w+) .*\n", module.source, re.MULTILINE)
    source = "".join(re.findall(r"^#define .*\n", module.source, re.MULTILINE)) + SHUFFLE
    source += program.sources.text.replace('#include "summary.cuh"', header)
    source += "".join(f"#undef {name}\n" for name in macros)
    return replace(module, source=re.sub(r",\n +", ", ", source))


@pytest.mark.parametrize("number", range(6))
def test_every_variant_of_greedy_token(number, random, tmp_path):
    module = for_the_simulator(programs_of(first_request(EXAMPLES, "greedy_token"))[number])
    simulator = Simulator([module], tmp_path)
    stored = random.standard_normal((2500, 2)).astype(np.float16)  # the transpose of the logits
    stored[[5, 900, 2400]] = 9  # a tie, whose first token is banned
    values = {"rows": 2, "vocabulary": 2500, "temperature": 0.7, "banned": 5}
    values |= {"logits.stride.0": 1, "logits.stride.1": 2}
    outputs = {"token": np.full(2, -1, np.int32), "log_probability": np.full(2, np.nan, np.float32)}
    for bias in (None, random.standard_normal(2500).astype(np.float32)):
        got = simulator.run_on(module, values, {"logits": stored, "bias": bias, **outputs})
        right = REFERENCES["greedy_token"](wide(stored.T), 0.7, 5, 0 if bias is None else bias)
        assert got["token"].tolist() == right["token"].tolist()
        assert_close(got["log_probability"], right["log_probability"])
