"""`sample` on a GPU."""

from __future__ import annotations

import functools
from typing import Any

from precast._operators.kernels import Kernels, find_kernels
from precast._operators.operands import Arrays, Form, Forms, forms_of, type_of
from precast._operators.sampling.arguments import check_arguments

_OPERANDS = ("logits", "seen", "out")  # Every other array holds a setting for each row.
_SMALLEST_FLOAT32, _LARGEST_FLOAT32 = 2.0**-126, 2.0**127


def gpu_sample(arrays: Arrays, gpu: int, numbers: dict[str, Any], dependent_launch: bool) -> Any:
    kernels = _kernels_for(forms_of(arrays), gpu, tuple(numbers), bool(numbers.get("temperature")))
    for name in ("temperature", "repetition_penalty"):
        if numbers.get(name):  # It must stay positive and finite in float32.
            numbers[name] = min(max(numbers[name], _SMALLEST_FLOAT32), _LARGEST_FLOAT32)
    operands = {(n if n in _OPERANDS else f"row_{n}"): array for n, array in arrays.items()}
    return kernels.run(operands, numbers | {"dependent_launch": int(bool(dependent_launch))})


@functools.lru_cache(maxsize=1024)
def _kernels_for(forms: Forms, gpu: int, numbers: tuple[str, ...], is_random: bool) -> Kernels:
    """The checks read only which settings are numbers, and whether the temperature is above 0."""
    arrays = {name: Form(dtype, shape) for name, dtype, shape in forms}
    check_arguments(arrays, dict.fromkeys(numbers, is_random))
    result = type_of(arrays["out"]) if "out" in arrays else "int32"
    return find_kernels("sample", gpu, dtype=type_of(arrays["logits"]), result=result)
