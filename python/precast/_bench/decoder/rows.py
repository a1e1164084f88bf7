"""The trials of the operators that take one row at a time: the norm, sampling, and the like."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from precast._bench.decoder.trial import Array, Right, Trial, poison, within_a_step
from precast._operators import decoder
from precast._operators.gated.activation import function_code, gated_activation
from precast._operators.matmul.bounds import UNIT_ROUNDOFF
from precast._operators.norm.call import rms_norm
from precast._operators.sampling.call import sample
from precast._spec.dtypes import ACTIVATION_GROUP_SIZE

_FLOAT32_ERROR = 2.0**-16  # of an exponential or a tanh


def _floats(dtype: str, *shape: int, seed: int = 0) -> Array:
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def norm_trials(batched: bool, dtype: str, result: str, scaling: str) -> Iterator[Trial]:
    for variant, width in (("held", 1680), ("looped", 203)):
        shape = (2, 3, width) if batched else (5, width)
        arrays = {"x": _floats(dtype, *shape), "residual": _floats(dtype, *shape, seed=1)}
        arrays["weight"] = _floats(dtype if batched else "float32", width)
        if scaling == "static":
            arrays["static_scale"] = np.full(1, 0.05, np.float32)
        after: dict[str, Any] = {name: array.copy() for name, array in arrays.items()}
        group_size = ACTIVATION_GROUP_SIZE if scaling == "group" else None
        results = rms_norm(**after, out_dtype=result, group_size=group_size)
        if scaling == "none":
            right = {"out": within_a_step(results)}
        else:  # A code comes from two 16-bit values, its own and the largest, each a step off.
            step = 2 * UNIT_ROUNDOFF[dtype]
            right = {"out": within_a_step(results[0], 2 * step)}
            if scaling != "static":
                right["out_scale"] = within_a_step(results[1], step)
        arrays |= {
            name: poison(item.values.shape, item.values.dtype) for name, item in right.items()
        }
        right["residual"] = Right(after["residual"])
        yield Trial(variant, f"{shape} to {result}, scaled by {scaling}", arrays, {}, right)


def sampling_trials(dtype: str, result: str) -> Iterator[Trial]:
    logits, drawing = _floats(dtype, 5, 3001), {"temperature": 0.75, "seed": 1, "counter": 2}
    choices: dict[str, dict[str, Any]] = {
        "greedy": {},
        "drawing": drawing,
        "top_k and top_p": drawing | {"top_k": 300, "top_p": 0.5},
    }
    for text, settings in choices.items():
        arrays = {"logits": logits, "out": poison(logits.shape[:1], result)}
        right = {"out": Right(sample(logits, **settings))}
        yield Trial("chunks", f"{text} from {dtype} to {result}", arrays, settings, right)


def part_trials(dtype: str, part: str) -> Iterator[Trial]:
    """For the operators that only `precast.llm` calls."""
    scalars: dict[str, Any]
    if part == "gather":
        arrays = {"table": (9 * _floats("float32", 11, 203)).astype(dtype)}
        arrays |= {"rows": np.array([10, 0, -1, 3, 3], np.int32), "out": poison((5, 203), dtype)}
        scalars, written = {"scale": 1}, ["out"]
    elif part == "transpose":
        arrays = {"x": np.arange(37 * 203, dtype=dtype).reshape(37, 203)}
        arrays["out"], scalars, written = poison((203, 37), dtype), {}, ["out"]
    elif part == "route":
        arrays = {"logits": _floats(dtype, 5, 61)}
        arrays |= {"ids": poison((5, 3), "int32"), "weights": poison((5, 3), dtype)}
        scalars, written = {"normalizes": 1}, ["ids", "weights"]
    else:
        arrays, scalars, written = {"logits": _floats(dtype, 5, 203)}, {"cap": 2.0}, ["logits"]
    after = {name: array.copy() for name, array in arrays.items()}
    getattr(decoder, part)(**after, **scalars)
    right = {
        name: within_a_step(after[name], _FLOAT32_ERROR)
        if after[name].dtype == np.float32
        else Right(after[name])
        for name in written
    }
    yield Trial(part, dtype, arrays, scalars, right)


def activation_trials(dtype: str) -> Iterator[Trial]:
    for function, width in (("silu", 1680), ("gelu", 203)):
        gate, up = _floats(dtype, 2, 5, width)
        right = {"out": within_a_step(gated_activation(gate, up, function=function))}
        arrays = {"gate": gate, "up": up, "out": poison(gate.shape, dtype)}
        yield Trial(
            "runs", f"{function} of {dtype}", arrays, {"function": function_code(function)}, right
        )
