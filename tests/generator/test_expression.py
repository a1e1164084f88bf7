"""An expression means the same to the generator and to the dispatcher."""

import os
import random
import subprocess
from pathlib import Path

import pytest

from precast_build.spec.expression import OPERATORS, Expression, combine, evaluate, readable
from support import ROOT

VARIABLES = {"M": 7, "N": -4099, "x": 2**40}  # as in evaluate.cc


@pytest.fixture(scope="module")
def evaluate_natively(tmp_path_factory):
    program, runtime = tmp_path_factory.mktemp("expression") / "evaluate", ROOT / "csrc" / "runtime"
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-I", runtime, "-o", program]
    command += ["-I", ROOT / "csrc" / "include", runtime / "core" / "expression.cc"]
    subprocess.run([*command, Path(__file__).with_name("evaluate.cc")], check=True)
    return lambda lines: subprocess.check_output(
        [program], input="\n".join(lines), text=True
    ).split()


def random_expression(generator, depth):
    """Its text and its value. Every divisor is positive, and nothing leaves int64."""
    if depth == 0:
        leaf = generator.choice([*VARIABLES, *(generator.randint(-200, 200) for _ in range(3))])
        return str(leaf), VARIABLES.get(leaf, leaf)
    while True:
        symbol = generator.choice(list(OPERATORS))
        left, right = (random_expression(generator, generator.randrange(depth)) for _ in range(2))
        if symbol in "/%" and right[1] <= 0:
            continue
        if abs(value := OPERATORS[symbol](left[1], right[1])) < 2**63:
            return f"{left[0]} {right[0]} {symbol}", value


def test_python_and_cxx_agree(evaluate_natively):
    generator = random.Random(0)
    texts, values = zip(*(random_expression(generator, 6) for _ in range(2000)), strict=True)
    assert tuple(evaluate(text, VARIABLES) for text in texts) == values
    assert tuple(map(int, evaluate_natively(texts))) == values


def test_a_long_expression_with_parts_that_repeat_near_and_far(evaluate_natively):
    parts = [f"M {number} * N {number % 7} - max +" for number in range(1500)]
    text = " ".join(["x", *parts, *parts])
    assert evaluate_natively([text]) == [str(evaluate(text, VARIABLES))]


def test_the_dispatcher_refuses_what_it_cannot_compute(evaluate_natively):
    beyond = ["x x *", f"{2**63 - 1} 1 +", f"{-(2**63)} 1 -", "M 0 /", "M 0 %", f"{-(2**63)} -1 /"]
    assert evaluate_natively(beyond) == ["refused"] * len(beyond)
    malformed = ["", "+", "1 +", "1 2", "unknown", "1.5", str(2**63), "1 " * 999 + "+ " * 998]
    assert evaluate_natively(malformed) == ["malformed"] * len(malformed)


def test_one_formula_serves_numbers_and_text():
    def formula(m, n):
        return combine("max", (3 + m * 2 - n) // 4, 100 // m) + 2 * (9 - m)

    text = str(formula(Expression("M"), Expression("N")))
    assert evaluate(text, VARIABLES) == formula(7, -4099) == 1033


def test_postfix_is_shown_as_infix():
    assert readable("N 31 + 32 / M min") == "min(((N + 31) / 32), M)"
