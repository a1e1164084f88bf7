"""`moe` for experts that were prepared on the CPU: its kernels, or else the NumPy reference."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import row_chunks
from precast._arrays.libraries import library_of
from precast._operators.cpu_steps import Steps, perform
from precast._operators.matmul.cpu import host_view, like, result_array
from precast._operators.matmul.cpu_weight import CpuWeight, lay_out
from precast._operators.moe.arguments import check_arrays
from precast._operators.moe.layer import Layer, Projection, Settings
from precast._operators.moe.reference import reference_moe
from precast._packs.cpu import find_operator, or_else_the_reference
from precast._spec import cpu

_MOST_PAIRS = 4096  # at a time, which bounds the memory between the products

Views = dict[str, NDArray[Any]]


class CpuExperts:
    """A layer that is laid out for the kernels. Making one may raise NoKernelsError."""

    def __init__(self, settings: Settings, weights: list[CpuWeight], biases: Views) -> None:
        """`weights` has the stacks of any gate, of the up and of the down projection."""
        self.settings, (*firsts, self.down) = settings, weights
        names = cpu.SORT, cpu.ACTIVATE, cpu.COMBINE
        self._sort, self._activate, self._combine = map(find_operator, names)
        self._firsts = dict(zip(("gate", "up"), firsts, strict=False))
        if "gate_up_bias" in biases:
            for half, weight in enumerate(firsts):
                weight.operands["bias"] = biases["gate_up_bias"][half :: len(firsts)]
        self.down.operands["bias"] = biases.get("down_bias")
        self.nbytes = sum(item.nbytes for item in weights) + sum(a.nbytes for a in biases.values())

    def run(self, views: Views, y: NDArray[Any], library: str | None) -> None:
        """It allocates its own temporaries, so that a call which is kept holds none."""
        for tokens in row_chunks(len(y), views["ids"].shape[1], _MOST_PAIRS):
            own = {name: views[name][tokens] for name in ("x", "ids", "weights")}
            self._run_chunk(views | own, y[tokens], Steps(library))

    def _run_chunk(self, views: Views, y: NDArray[Any], steps: Steps) -> None:
        settings, (tokens, top_k) = self.settings, views["ids"].shape
        given, count = {name: steps.read(array) for name, array in views.items()}, tokens * top_k
        if settings.weights_on_input:
            with np.errstate(all="ignore"):
                scaled = views["x"].astype(np.float32)[:, None] * views["weights"][..., None]
                given["x"] = scaled.astype(y.dtype, order="C").reshape(count, -1)
            del given["weights"]

        blocks = min(count, settings.experts + count // cpu.BLOCK_TOKENS)
        given["rows"] = np.empty((tokens, top_k), np.int32)
        routing = {
            "pairs": np.empty((count, 2), np.int32),
            "blocks": np.empty((blocks, 3), np.int32),
        }
        sizes = {"experts": settings.experts, "slots_per_row": count // len(given["x"])}
        steps.launch(self._sort, given | routing | sizes)

        def multiply(
            weight: CpuWeight, x: NDArray[Any], dtype: Any, is_sorted: int
        ) -> NDArray[Any]:
            result = np.empty((count, weight.rows), dtype)
            operands = {"x": x, "y": result, "is_sorted": is_sorted}
            steps.launch(weight.operator, weight.operands | routing | operands)
            return result

        sums = {name: multiply(w, given["x"], np.float32, 0) for name, w in self._firsts.items()}
        inner = np.empty((count, settings.inner), y.dtype)
        function = zip(
            ("function", "limit", "slope", "offset"), settings.function.scalars, strict=True
        )
        steps.launch(self._activate, {**sums, **dict(function), "y": inner})
        given["results"] = multiply(self.down, inner, y.dtype, 1)
        steps.launch(self._combine, given | {"y": steps.write(y)})
        steps.perform()


def experts_for_cpu(layer: Layer) -> CpuExperts | Layer:
    """The layer laid out for the kernels, or else as it is for the reference."""
    settings = layer.settings

    def stack(source: Projection, half: int) -> CpuWeight:
        return lay_out(
            lambda expert: source.of_expert(expert)[half],
            settings.experts,
            settings.activation,
            settings.activation_group_size,
        )

    with or_else_the_reference():
        weights = [stack(layer.gate_up, half) for half in range(1 + settings.is_gated)]
        biases = {name: bias.copy() for name, bias in layer.biases().items()}
        return CpuExperts(settings, [*weights, stack(layer.down, 0)], biases)
    return layer


def cpu_moe(
    x: Any, layer: Layer | CpuExperts, ids: Any, weights: Any, out: Any, expert_map: Any
) -> Any:
    given, library = {"x": x, "ids": ids, "weights": weights}, library_of(x)
    given |= {n: a for n, a in (("out", out), ("expert_map", expert_map)) if a is not None}
    views = {name: host_view(array, name, library) for name, array in given.items()}
    rows, routing = views["x"], (views["ids"], views["weights"])
    check_arrays(layer.settings, rows, *routing, views.get("out"), views.get("expert_map"))
    y = result_array(out, views, rows.shape, rows.dtype)
    if isinstance(layer, CpuExperts):
        perform(functools.partial(layer.run, views, y, library))
    else:
        perform(lambda: np.copyto(y, reference_moe(rows, layer, *routing, views.get("expert_map"))))
    return like(x, y) if out is None else out
