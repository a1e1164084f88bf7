"""`moe` for experts that were prepared on the CPU: the NumPy reference, with a GPU's rules."""

from __future__ import annotations

from typing import Any

from precast._arrays.libraries import library_of
from precast._operators.matmul.cpu import deliver, host_view
from precast._operators.moe.arguments import check_arrays
from precast._operators.moe.layer import Layer
from precast._operators.moe.reference import reference_moe


def cpu_moe(x: Any, layer: Layer, ids: Any, weights: Any, out: Any, expert_map: Any) -> Any:
    given = {"x": x, "ids": ids, "weights": weights}
    given |= {n: a for n, a in (("out", out), ("expert_map", expert_map)) if a is not None}
    arrays = {name: host_view(array, name, library_of(x)) for name, array in given.items()}
    rows, routing = arrays["x"], (arrays["ids"], arrays["weights"])
    check_arrays(layer.settings, rows, *routing, arrays.get("out"), arrays.get("expert_map"))
    return deliver(reference_moe(rows, layer, *routing, arrays.get("expert_map")), x, out, arrays)
