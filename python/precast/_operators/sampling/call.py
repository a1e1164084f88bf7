"""`sample`: from a call's arguments to a GPU's kernels or the CPU's reference."""

from __future__ import annotations

from typing import Any

from precast._operators.operands import given_arrays, gpu_of, host_views, new_array
from precast._operators.sampling.arguments import check_arguments, split_settings
from precast._operators.sampling.gpu import gpu_sample
from precast._operators.sampling.reference import reference_sample


def sample(
    logits: Any,
    out: Any = None,
    *,
    temperature: Any = None,
    top_k: Any = None,
    top_p: Any = None,
    seed: Any = None,
    counter: Any = 0,
    repetition_penalty: Any = None,
    seen: Any = None,
    dependent_launch: bool = True,
) -> Any:
    """A token's id for each row of logits [rows, vocabulary], as int32 or in `out`.

    Without a temperature, or at 0, it is the likeliest. Otherwise it is drawn from the `top_k`
    likeliest, cut to the fewest of those that hold `top_p` of their probability. The draw depends
    only on `seed` and `counter`, so give each step of a generation another counter.
    `repetition_penalty` lowers the tokens that are true in `seen` [rows, vocabulary].

    Each setting is a number, or an array with a value for each row.

    With `dependent_launch`, a GPU may start the kernels while the one before them finishes.
    """
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    settings |= {"counter": counter, "repetition_penalty": repetition_penalty}
    numbers, by_row = split_settings(settings)
    arrays = given_arrays({"logits": logits}, {"out": out, "seen": seen} | by_row)
    if (gpu := gpu_of(arrays)) is not None:
        return gpu_sample(arrays, gpu, numbers, dependent_launch)
    check_arguments(arrays, numbers)
    if out is None:
        arrays["out"] = new_array(logits, logits.shape[:1], "int32")
    reference_sample(host_views(arrays, written=("out",)), numbers)
    return arrays["out"]
