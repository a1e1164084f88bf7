"""The signature, a case and a NumPy reference for each function in tvm_functions.py."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes  # noqa: F401  It gives NumPy the name bfloat16.
import numpy as np

from precast_build.operators.custom.tvm import Definition
from precast_build.spec.signature import INPUT, OUTPUT, UPDATED, Operand, Scalar, Signature, Size

_TEXT = Path(__file__).with_name("tvm_functions.py").read_text()
_ROLES = {"": INPUT, "out": OUTPUT, "updated": UPDATED}


def signature_of(operands, sizes, scalars=(), varying=("m",)):
    """`operands` is text such as `x float16[m, n 2 *]; out y float16[m, n]`."""
    found = re.findall(r"(?:(out|updated) )?(\w+) (\w+)\[(.*?)\]", operands)
    return Signature(
        name="mine",
        kind="custom",
        attributes=(),
        sizes=tuple(Size(name, varies=name in varying) for name in sizes),
        scalars=tuple(Scalar(*item) for item in scalars),
        operands=tuple(
            Operand(name, dtype, tuple(shape.split(", ")) if shape else (), _ROLES[role])
            for role, name, dtype, shape in found
        ),
    )


@dataclass(frozen=True, eq=False)
class Example:
    function: str
    operands: str
    sizes: dict
    reference: Callable  # takes the operands that are read and the scalars, in order
    scalars: dict = field(default_factory=dict)
    varying: tuple = ("m",)
    options: dict = field(default_factory=dict)

    @property
    def definition(self):
        scalars = [(n, "int32" if type(v) is int else "float32") for n, v in self.scalars.items()]
        signature = signature_of(self.operands, self.sizes, scalars, self.varying)
        return Definition("kernels.py", _TEXT, self.function, signature, **self.options)

    def random_operands(self, sizes):
        """Integers are from 0 to 7, and those along one axis differ as far as they can."""
        generator, arrays = np.random.default_rng(0), {}
        for operand in self.definition.signature.operands:
            shape = operand.shape_at(sizes)
            if operand.role == OUTPUT:
                values = np.full(shape, -99)
            elif operand.dtype == "bool":
                values = generator.integers(2, size=shape)
            elif "int" in operand.dtype:
                values = generator.permutation(np.prod(shape)).reshape(shape) % 8
            else:
                values = generator.normal(size=shape)
            arrays[operand.name] = values.astype(operand.dtype)
        return arrays

    def right_results(self, arrays):
        operands = self.definition.signature.operands
        read = [arrays[item.name] for item in operands if item.role != OUTPUT]
        wide = [array.astype(np.int64 if array.dtype.kind == "i" else float) for array in read]
        results = self.reference(*wide, *self.scalars.values())
        names = [item.name for item in operands if item.role != INPUT]
        return dict(zip(names, results if type(results) is tuple else [results], strict=True))


def _rms_norm(x, weight, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def _softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _rotary(x, positions, cosines, sines):
    left, right = np.split(x, 2, axis=-1)
    cosine, sine = cosines[positions, None], sines[positions, None]
    return np.concatenate([left * cosine - right * sine, right * cosine + left * sine], axis=-1)


def _swiglu(x):
    gate, up = np.split(x, 2, axis=1)
    return gate / (1 + np.exp(-gate)) * up


def _quantize(x):
    groups = x.astype(np.float32).reshape(len(x), -1, 32)
    scales = abs(groups).max(-1) / np.float32(127)
    return np.round(groups / scales[..., None]).reshape(x.shape), scales


def _store_rows(x, slots, cache):
    cache[slots] = x
    return cache


def _add_rows(x, ids, y):
    np.add.at(y, ids, x)
    return y


def _norm(function, dtype, sizes, **more):
    operands = f"x {dtype}[m, n]; weight {dtype}[n]; out y {dtype}[m, n]"
    return Example(function, operands, sizes, _rms_norm, {"eps": 0.25}, **more)


def _linear(dtype, sizes, **more):
    operands = f"x {dtype}[m, k]; weight {dtype}[n, k]; out y {dtype}[m, n]"
    return Example("linear", operands, sizes, lambda x, w: np.maximum(x @ w.T, 0), **more)


_STEPS = {
    "add": lambda a, b, x: a + b,
    "tanh": lambda a, b, x: np.tanh(a) * b,
    "sum": lambda a, b, x: b - a.mean(1, keepdims=True),
    "max": lambda a, b, x: b - a.max(1, keepdims=True),
    "mirror": lambda a, b, x: a[:, ::-1],
    "roll": lambda a, b, x: np.roll(a, -4, axis=1),
    "shift": lambda a, b, x: np.c_[a[:, 4:], b[:, -4:]],
    "above": lambda a, b, x: np.r_[b[:1], a[:-1]],
    "first": lambda a, b, x: a[:, :1] + b[:1],
    "where": lambda a, b, x: np.where(x > 0, a, b),
}


def random_example(seed):
    """A function of random steps, with two results. With an odd seed, one is in place."""
    chance = random.Random(seed)
    steps = tuple(
        (chance.choice(list(_STEPS)), chance.randrange(count), count - 1)
        for count in range(2, chance.randint(4, 7))
    )
    results = (chance.randrange(len(steps) + 2), len(steps) + 1)
    other = (
        "updated other float32[m, n]" if seed % 2 else "other float32[m, n]; out z float32[m, n]"
    )

    def reference(x, other):
        values = [x, other]
        for step, left, right in steps:
            values.append(_STEPS[step](values[left], values[right], x))
        return tuple(values[number] for number in results)

    return Example(
        "by_steps",
        f"x float32[m, n]; {other}; out y float32[m, n]",
        {"m": chance.choice([1, 2, 7]), "n": chance.choice([4, 6, 31, 64, 132, 1100])},
        reference,
        varying=chance.choice([(), ("m",), ("m", "n")]),
        options={"attributes": (("steps", steps), ("results", results))},
    )


_TABLES = "positions int32[m]; cosines float32[8, d 2 /]; sines float32[8, d 2 /]"
UNSCHEDULED = {
    "RMS norm": _norm("rms_norm", "float16", {"m": 3, "n": 4096}),
    "RMS norm, odd": _norm("rms_norm", "float32", {"m": 5, "n": 333}),
    "RMS norm, short": _norm("rms_norm", "float16", {"m": 37, "n": 24}),
    "RMS norm, long": _norm("rms_norm", "float16", {"m": 2, "n": 70000}),
    "RMS norm, one element": _norm("rms_norm", "float32", {"m": 1, "n": 1}, varying=()),
    "RMS norm, any width": _norm("rms_norm", "bfloat16", {"m": 3, "n": 520}, varying=("m", "n")),
    "RMS norm, TVMScript": _norm("rms_norm_script", "bfloat16", {"m": 5, "n": 576}),
    "add and RMS norm": Example(
        "add_rms_norm",
        "x float16[m, n]; updated residual float16[m, n]; weight float16[n]; out y float16[m, n]",
        {"m": 5, "n": 768},
        lambda x, residual, weight, eps: (x + residual, _rms_norm(x + residual, weight, eps)),
        {"eps": 1e-5},
    ),
    "layer norm": Example(
        "layer_norm",
        "x float32[m, n]; out y float32[m, n]; out mean float32[m]",
        {"m": 6, "n": 200},
        lambda x: ((x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True), x.mean(1)),
    ),
    "softmax": Example(
        "softmax",
        "x float16[h, m, n]; out y float16[h, m, n]",
        {"h": 2, "m": 3, "n": 197},
        lambda x, scale: _softmax(x * scale),
        {"scale": 0.5},
    ),
    "rotary": Example(
        "rotary",
        f"x float32[m, h, d]; {_TABLES}; out y float32[m, h, d]",
        {"m": 5, "h": 3, "d": 64},
        _rotary,
    ),
    "rotary in place": Example(
        "rotary", f"updated x float32[m, h, d]; {_TABLES}", {"m": 5, "h": 3, "d": 516}, _rotary
    ),
    "SwiGLU": Example(
        "swiglu", "x bfloat16[m, n 2 *]; out y bfloat16[m, n]", {"m": 7, "n": 204}, _swiglu
    ),
    "embedding": Example(
        "embedding",
        "table float16[v, n]; ids int64[m]; out y float16[m, n]",
        {"m": 11, "n": 72, "v": 10},
        lambda table, ids, offset: table[ids + offset],
        {"offset": 2},
    ),
    "quantize": Example(
        "quantize",
        "x float16[m, n]; out codes int8[m, n]; out scales float32[m, n 32 /]",
        {"m": 5, "n": 96},
        _quantize,
    ),
    "FP8 and bool": Example(
        "masked_fp8",
        "x float8_e4m3fn[m, n]; mask bool[m, n]; out y float8_e4m3fn[m, n]; out empty bool[m, n]",
        {"m": 3, "n": 40},
        lambda x, mask: (x * mask * 0.75, 1 - mask),
    ),
    "padded windows": Example(
        "padded_windows",
        "x bfloat16[m, n]; out y bfloat16[m, n]",
        {"m": 3, "n": 50},
        lambda x: np.max([x, np.c_[x[:, :1], x[:, :-1]], np.c_[x[:, 1:], x[:, -1:]]], axis=0),
    ),
    "doubling": Example(
        "doubling", "x float32[m]; out y float32[m]", {"m": 300}, lambda x: (x + abs(x)) * 2**23
    ),
    "linear": _linear("float32", {"m": 35, "n": 70, "k": 19}),
    "linear, tensor cores": _linear("float16", {"m": 3, "n": 72, "k": 136}),
    "linear, one row": _linear("float16", {"m": 1, "n": 40, "k": 512}, varying=()),
    "attention": Example(
        "attention",
        "q float32[m, d]; keys float32[n, d]; values float32[n, d]; out y float32[m, d]",
        {"m": 5, "n": 33, "d": 12},
        lambda q, keys, values: _softmax(q @ keys.T) @ values,
        varying=("m", "n"),
    ),
    "column sums": Example(
        "column_sums", "x int32[m, n]; out y int32[n]", {"m": 45, "n": 20}, lambda x: x.sum(0)
    ),
    "total": Example(
        "total", "x float64[m, n]; out y float64[1, 1]", {"m": 9, "n": 50}, lambda x: [[x.sum()]]
    ),
    "argmax": Example(
        "argmax", "x float32[m, n]; out y int32[m]", {"m": 4, "n": 301}, lambda x: x.argmax(1)
    ),
    "transpose": Example(
        "transpose", "x int8[m, n]; out y int8[n, m]", {"m": 24, "n": 40}, np.transpose
    ),
    "rows reversed in place": Example(
        "reverse_rows", "updated x float32[m, n]", {"m": 40, "n": 100}, lambda x: x[::-1]
    ),
    "scatter": Example(
        "store_rows",
        "x float16[m, n]; slots int64[m]; updated cache float16[v, n]",
        {"m": 6, "n": 64, "v": 9},
        _store_rows,
    ),
    "scatter that adds": Example(
        "add_rows",
        "x int32[m, n]; ids int32[m]; updated y int32[v, n]",
        {"m": 30, "n": 20, "v": 8},
        _add_rows,
    ),
    "running sums": Example(
        "running_sums", "updated x int64[m, n]", {"m": 3, "n": 300}, lambda x: x.cumsum(1)
    ),
    "swap": Example(
        "swap", "updated a float32[m]; updated b float32[m]", {"m": 40}, lambda a, b: (b, a)
    ),
    "an old value as an output": Example(
        "doubled_and_old", "updated x float32[m]; out y float32[m]", {"m": 40}, lambda x: (2 * x, x)
    ),
    "a result without axes": Example(
        "total_without_axes", "x float32[m, n]; out y float32[]", {"m": 5, "n": 200}, np.sum
    ),
    "maxima of bytes": Example(
        "row_maxima", "x int8[m, n]; out y int8[m]", {"m": 30, "n": 3}, lambda x: x.max(1)
    ),
    "maxima of bfloat16": Example(
        "row_maxima", "x bfloat16[m, n]; out y bfloat16[m]", {"m": 5, "n": 200}, lambda x: x.max(1)
    ),
    "a reducer of one's own": Example(
        "largest_magnitudes",
        "x float32[m, n]; out y float32[m]",
        {"m": 5, "n": 200},
        lambda x: abs(x).max(1),
    ),
    **{f"seed {seed}": random_example(seed) for seed in range(6)},
}
SCHEDULED = {
    "TIRx template": Example(
        "scaled_by_template",
        "x float16[m, n]; out y float16[m, n]",
        {"m": 3, "n": 333},
        lambda x, scale: x * scale,
        {"scale": 1.5},
        options={"is_scheduled": True, "knobs": (("threads", (64, 128)), ("each", (1, 4)))},
    ),
    "schedule of two kernels": Example(
        "centred_by_schedule",
        "x float32[m, n]; out y float32[m, n]",
        {"m": 8, "n": 100},
        lambda x: x - x.mean(1, keepdims=True),
        options={"is_scheduled": True, "knobs": (("rows", (1, 4)),)},
    ),
    "resident blocks": Example(
        "doubled_by_resident_blocks",
        "updated x uint8[m]",
        {"m": 333},
        lambda x: 2 * x,
        options={"is_scheduled": True},
    ),
    "declared scratch": Example(
        "reversed_through_scratch",
        "updated x int32[m]",
        {"m": 50},
        lambda x: x[::-1],
        options={"is_scheduled": True, "scratch": "m 4 *"},
    ),
}
