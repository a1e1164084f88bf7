"""The signatures of the routines, which are the built-in operators other than the matmul."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from .chains import REDUCTIONS
from .epilogues import CASE_CODES
from .expression import Expression, combine
from .operator_table import Matmul, Step, Value
from .signature import OUTPUT, Attribute, Operand, Signature, Size, attribute_text

Identity = Mapping[str, Any]  # its `kind`, and all its attributes but those of its precision

SIZES = {
    "linear": ("m", "n", "k"),
    "batch_matmul": ("batch", "m", "n", "k"),
    "conv2d": ("batch", "height", "width", "channels", "filters"),
}
KINDS = (*SIZES, "chain")
CONV_PAIRS = ("kernel", "stride", "padding", "dilation")
BATCH_SIZES = ("m", "batch")  # the sizes of a product that change between calls
PRECISION = {"float32": "ieee", "fast_math": False}  # these attributes, with their defaults
# A product's kernel takes one address for the epilogue's operand, and calls it this.
KERNELS_OPERAND, OPERAND_ADDRESS = "operand", "residual gate +"

_ALIGNMENT = 16
_PAIR_DEFAULTS = {"stride": 1, "padding": 0, "dilation": 1}
_MOST_PREPARED_BYTES = 2**40


def signature_of(
    identity: Identity, precision: Mapping[str, Any] = PRECISION, name: str | None = None
) -> Signature:
    kind = identity["kind"]
    attributes = [
        Attribute(key, attribute_text(value))
        for key, value in sorted(identity.items())
        if key != "kind"
    ]
    if identity["dtype"] == "float32" and kind != "chain":  # No other routine heeds it.
        mode = precision["float32"]
        attributes.append(Attribute("float32", mode, is_opt_in=mode != "ieee"))
    is_fast = precision["fast_math"]
    attributes.append(Attribute("fast_math", attribute_text(is_fast), is_opt_in=is_fast))
    if kind == "chain":
        sizes, operands = _chain(identity)
    else:
        sizes, operands = _product_sizes(kind), _product_operands(identity)
    return Signature(name or kind, kind, tuple(attributes), sizes, (), operands)


def result_size(size: Any, kernel: Any, stride: Any, padding: Any, dilation: Any) -> Any:
    """Along one axis of a convolution, from ints or `Expression`s."""
    return (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1


def matmul_step(matmul: Matmul) -> Step:
    """The one step of a variant of `linear` that runs the pack's matmul."""
    names = ("m", "n", "k", "x", "y", "weight", "bias", "epilogue", "residual", "gate")
    # Routines mostly follow each other, which is where a dependent launch gains.
    return Step(None, matmul, tuple(Value(name, name) for name in names), dependent="1")


def prepared_operands(dtype: str) -> tuple[Operand, ...]:
    """What such a variant takes in place of the weight and the bias."""
    weight = _operand("weight", "uint8", ("prepared_bytes",), most_elements=_MOST_PREPARED_BYTES)
    return weight, _operand("bias", dtype, ("n",), is_optional=True)


def _operand(name: str, dtype: str, shape: tuple[Any, ...], **facts: Any) -> Operand:
    return Operand(name, dtype, tuple(map(str, shape)), alignment=_ALIGNMENT, **facts)


def _product_sizes(kind: str) -> tuple[Size, ...]:
    sizes = [Size(name, varies=name in BATCH_SIZES) for name in SIZES[kind]]
    if kind == "conv2d":
        sizes += [
            Size(f"{pair}.{axis}", least=int(pair != "padding"), default=_PAIR_DEFAULTS.get(pair))
            for pair in CONV_PAIRS
            for axis in range(2)
        ]
    sizes += [
        Size(name, least=0, default=0, words=tuple(codes)) for name, codes in CASE_CODES.items()
    ]
    return tuple(sizes)


def _product_operands(identity: Identity) -> tuple[Operand, ...]:
    dtype = identity["dtype"]
    x, weight, y = _product_shapes(identity)
    return (
        _operand("x", dtype, x),
        _operand("weight", dtype, weight),
        _operand("bias", "float32", y[-1:], is_optional=True),
        _operand("residual", dtype, y, chosen_by="operand"),
        _operand("gate", dtype, y, chosen_by="operand"),
        _operand("y", dtype, y, role=OUTPUT),
    )


def _product_shapes(identity: Identity) -> tuple[tuple[Any, ...], ...]:
    """Of x, the weight and y."""
    if identity["kind"] == "linear":
        return ("m", "k"), ("n", "k"), ("m", "n")
    if identity["kind"] == "batch_matmul":
        weight = ("batch", "n", "k") if identity["transposed"] else ("batch", "k", "n")
        return ("batch", "m", "k"), weight, ("batch", "m", "n")
    results = [
        result_size(Expression(size), *(Expression(f"{pair}.{axis}") for pair in CONV_PAIRS))
        for axis, size in enumerate(("height", "width"))
    ]
    return (
        ("batch", "height", "width", "channels"),
        ("filters", "kernel.0", "kernel.1", "channels"),
        ("batch", *results, "filters"),
    )


def _chain(identity: Identity) -> tuple[tuple[Size, ...], tuple[Operand, ...]]:
    """The last axis is fixed, since kernels build it in, unless it is the only one."""
    inputs = [_chain_input(number, text) for number, text in enumerate(identity["inputs"])]
    symbols = sorted({axis for item in inputs for axis in item.shape if not axis.isdecimal()})
    widths = {item.shape[-1] for item in inputs if len(item.shape) > 1}
    sizes = tuple(Size(symbol, varies=symbol not in widths) for symbol in symbols)
    shapes = [tuple(map(_axis, item.shape)) for item in inputs]
    for step in identity["steps"]:
        shapes.append(_step_shape(step, shapes))
    return sizes, (*inputs, _operand("y", identity["dtype"], shapes[-1], role=OUTPUT))


def _chain_input(number: int, text: str) -> Operand:
    dtype, _, axes = text.removesuffix("]").partition("[")
    return _operand(f"input{number}", dtype, tuple(axis.strip() for axis in axes.split(",")))


def _axis(text: str) -> Any:
    return int(text) if text.isdecimal() else Expression(text)


def _step_shape(step: str, shapes: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    name, *words = step.split()
    arguments = [shapes[int(word[1:])] for word in words if word.startswith("v")]
    *outer, last = (functools.reduce(_broadcast, axes) for axes in zip(*arguments, strict=True))
    if name in REDUCTIONS:
        last = 1
    elif name == "slice":
        last = int(words[2]) - int(words[1])
    elif name == "cat":
        last = functools.reduce(functools.partial(combine, "+"), (s[-1] for s in arguments))
    return *outer, last


def _broadcast(one: Any, other: Any) -> Any:
    if one in (1, other):
        return other
    return one if other == 1 else combine("max", one, other)
