"""BitNet's ternary layers, packed or as the floats that it rounds at run time."""

import re
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import row_chunks
from precast._spec.errors import InputError
from precast._spec.quantization import Settings, methods
from precast._spec.quantization.patterns import Patterns
from precast._weights.formats import pack_rows
from precast._weights.parts import Parts
from precast.checkpoints._reader import Reader
from precast.checkpoints._tensors import FLOATS, Layer

_SMALLEST_STEP = 1e-5


class BitNet(Reader[methods.BitNet]):
    def layer_names(self) -> set[str]:
        if self._is_online():
            matrices = self.tensors.layers_with_weight(FLOATS)
            return {
                name for name, entry in matrices if len(entry.shape) == 2 and self._rounds(name)
            }
        packed = {name for name, _ in self.tensors.layers_with_weight(("U8",))}
        return packed | self.tensors.layers_with(".weight_scale")

    def _suffixes(self, layer: Layer) -> tuple[str, ...]:
        return (".weight",) if self._is_online() else (".weight", ".weight_scale")

    def _read(self, layer: Layer, scheme: Settings) -> Parts:
        if self._is_online():
            return _round_floats(layer)
        scale = layer.factor(".weight_scale", divides=not self._is_auto())
        quarter, k = layer.shape(".weight")
        stored = layer.read(".weight", ("U8",))

        def fields(rows: slice) -> NDArray[np.uint8]:
            # A byte holds one row from each quarter of the matrix.
            which, row = np.divmod(np.arange(rows.start, rows.stop), quarter)
            return np.asarray(stored[row] >> (2 * which).astype(np.uint8)[:, None] & 3)

        return _ternary(pack_rows((4 * quarter, k), 2, fields), k, float(scale))

    def bias(self, layer: Layer) -> NDArray[Any] | None:
        stored = super().bias(layer)
        if stored is None or self._is_online() or not self._is_auto():
            return stored
        # This class scales its whole output, after it has added the bias.
        return stored.astype(np.float32) * layer.factor(".weight_scale")

    def _is_auto(self) -> bool:
        classes = ("bitlinear", "autobitlinear")
        return self.settings.require("linear_class", among=classes) == "autobitlinear"

    def _is_online(self) -> bool:
        return self.settings.require("quantization_mode", among=("offline", "online")) == "online"

    def _rounds(self, name: str) -> bool:
        """Online layers look like any other matrix, so here alone the names must decide."""
        last = name.rpartition(".")[2]
        if "embed" in last or last in ("wte", "wpe"):
            return False
        return not self._skipped.matching(name)

    @cached_property
    def _skipped(self) -> Patterns:
        """An entry is a run of whole parts of a name, or a pattern for its start."""
        entries = self.settings.names("modules_to_not_convert") or ["lm_head"]
        parts = [rf"(?:.*\.)?{re.escape(entry)}(?:\.|$)" for entry in entries]
        return Patterns([*parts, *(rf"{entry}(?:\.|$)" for entry in entries)])


def _round_floats(layer: Layer) -> Parts:
    n, k = layer.shape(".weight")
    w = layer.read(".weight", FLOATS)
    total = sum(float(np.abs(w[rows].astype(np.float64)).sum()) for rows in row_chunks(n, k))
    if not np.isfinite(total):
        raise InputError("weight holds NaN or infinity")
    step = max(total / w.size, _SMALLEST_STEP)
    inverse = np.float32(1) / np.float32(step)
    packed = pack_rows(
        (n, k), 2, lambda rows: np.rint(w[rows].astype(np.float32) * inverse).clip(-1, 1) + 1
    )
    return _ternary(packed, k, step)


def _ternary(packed: NDArray[np.uint8], k: int, step: float) -> Parts:
    return Parts(packed, np.full((len(packed), 1), step, np.float32), None, "ternary", k, None)
