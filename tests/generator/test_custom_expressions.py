"""The infix expressions of users' operators give what Python gives."""

import random

import pytest

from precast_build.core.errors import BuildError
from precast_build.operators.custom.expressions import filled, read_condition, read_number
from precast_build.spec.expression import evaluate

SCOPE = {"a": "a", "b": "b", "x.stride(1)": "x.stride.1"}
FUNCTIONS = {"ceil_div": lambda a, b: (a + b - 1) // b}


def number(rng, depth):
    if depth == 0:
        return rng.choice(["a", "b", str(rng.randrange(9))])
    left, right = (number(rng, rng.randrange(depth)) for _ in range(2))
    forms = ["{} + {}", "{} - {}", "{} * {}", "-({}) * ({})", "min({}, {})", "max({}, {}, a)"]
    forms += ["({}) // max({}, 1)", "({}) % max({}, 2)", "ceil_div({}, max({}, 1))"]
    return rng.choice(forms).format(left, right)


def condition(rng, depth):
    if depth == 0:
        text = number(rng, 1)
        for _ in range(rng.choice([1, 1, 2])):
            text += f" {rng.choice(['==', '!=', '<', '<=', '>', '>='])} {number(rng, 1)}"
        return text
    form = rng.choice(["{} and {}", "{} or {}", "not ({} or {})", "not {} and {}"])
    return form.format(*(condition(rng, rng.randrange(depth)) for _ in range(2)))


def test_numbers_and_conditions_agree_with_python():
    rng, outcomes = random.Random(0), set()
    for _ in range(400):
        values = {"a": rng.randrange(-4, 9), "b": rng.randrange(-4, 9)}
        text = number(rng, 3)
        partly = filled(read_number(text, "key", SCOPE), {"a": values["a"]}, "key")
        assert evaluate(partly, {"b": values["b"]}) == eval(text, FUNCTIONS | values), text
        text = condition(rng, 2)
        unfit = evaluate(read_condition(text, "key", SCOPE).unfit, values)
        assert unfit >= 0
        assert (unfit == 0) == eval(text, FUNCTIONS | values), text
        outcomes.add(unfit == 0)
    assert outcomes == {True, False}


def test_a_stride_and_a_constant_have_their_postfix():
    assert read_number("x.stride( 1 )\n * (2 + 2)", "key", SCOPE) == "x.stride.1 4 *"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a / 2", "write a // b, or ceil_div"),
        ("a +", "is not an expression"),
        ("a\0", "is not an expression"),
        ("aa", "did you mean `a`"),
        ("x.stride(2)", "did you mean `x.stride.1.`"),
        ("a ** 2", "is not supported"),
        ("1.5", "is not supported"),
        ("__import__('os').getpid()", "has no whole-number value"),
        ("min(a)", "is not supported"),
        ("a // (1 - 1)", "divides by 0"),
        (f"{2**62} * 2", "does not fit in 64 bits"),
        ("a + " * 200 + "a", "may have 500 characters"),
        ("a+(" * 30 + "a" + ")" * 30, "nest too deeply"),
        ("-" * 499 + "a", "nest too deeply"),
        (True, "expected a whole number"),
    ],
)
def test_a_mistake_names_its_key_and_cause(text, message):
    with pytest.raises(BuildError, match=f"^key: .*{message}"):
        read_number(text, "key", SCOPE)


def test_a_number_is_no_condition():
    with pytest.raises(BuildError, match="`a % 8` is not a comparison"):
        read_condition("a % 8", "key", SCOPE)
