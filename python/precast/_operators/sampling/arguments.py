"""The rules for the arguments of `sample`, which are the same on every device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from precast._arrays.host import as_int
from precast._operators.operands import INDEX_TYPES, Arrays, as_number, as_positive, check_array
from precast._spec.dtypes import FLOAT_RESULTS
from precast._spec.errors import InputError

INT64_END = 2**63


def _as_count(value: object, name: str) -> int:
    if not 0 <= (count := as_int(value, name)) < INT64_END:
        raise InputError(f"{name} is {count}: pass an integer from 0 to 2**63 - 1")
    return count


# Each setting is a number that passes its check, or an array [rows] of one of its types.
_SETTINGS: dict[str, tuple[Callable[[object, str], float], tuple[str, ...]]] = {
    "temperature": (partial(as_number, least=0), ("float32",)),
    "top_k": (_as_count, INDEX_TYPES),
    "top_p": (partial(as_number, least=0, most=1), ("float32",)),
    "repetition_penalty": (as_positive, ("float32",)),
    "seed": (_as_count, ("int64",)),
    "counter": (_as_count, INDEX_TYPES),
}


def checked_number(value: object, name: str) -> Any:
    return _SETTINGS[name][0](value, name)


def split_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings that are numbers, checked, and those that are arrays. None is left out."""
    numbers, arrays = {}, {}
    for name, value in settings.items():
        if hasattr(value, "shape") and not isinstance(value, np.generic):
            arrays[name] = value
        elif value is not None:
            numbers[name] = checked_number(value, name)
    return numbers, arrays


def check_arguments(arrays: Arrays, numbers: Mapping[str, Any]) -> None:
    check_array(arrays, "logits", FLOAT_RESULTS, ("rows", "vocabulary"))
    rows, vocabulary = arrays["logits"].shape
    if vocabulary == 0:
        raise InputError("logits has no columns: pass one for each token of the vocabulary")
    check_array(arrays, "out", INDEX_TYPES, (rows,))
    check_array(arrays, "seen", ("bool",), (rows, vocabulary))
    for name, (_, types) in _SETTINGS.items():
        check_array(arrays, name, types, (rows,))
    given = {*arrays, *numbers}
    if ("seen" in given) != ("repetition_penalty" in given):
        raise InputError("repetition_penalty and seen go together: pass both or neither")
    if "temperature" not in given and given & {"top_k", "top_p"}:
        raise InputError("top_k and top_p do nothing to a greedy choice: pass a temperature too")
    if "seed" not in given and ("temperature" in arrays or numbers.get("temperature")):
        raise InputError("temperature is given without a seed: pass any integer of 0 or more")
