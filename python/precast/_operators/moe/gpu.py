"""A call of experts on a GPU, in chunks of tokens so that its scratch is bounded."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import Any, Protocol

from precast._arrays.libraries import library_of
from precast._operators.kernels import contiguous
from precast._operators.moe.arguments import check_arrays, type_name
from precast._operators.moe.layer import Settings
from precast._operators.named.call import Operator
from precast._spec.dtypes import HALF_TYPES
from precast._spec.errors import InputError
from precast._spec.expression import ceil_div

MOST_SCRATCH_BYTES = 2**30
_PADDING = 256  # the most that rounding adds to the columns of a pair's two rows
# The operator's operands that `moe` has other names for.
_ARGUMENT_NAMES = {"wide_ids": "ids", "narrow_weights": "weights", "y": "out"}


class Kernels(Protocol):
    """What a call needs of a `Site`. torch's operator finds it from a layout instead."""

    @property
    def settings(self) -> Settings: ...
    @property
    def sizes(self) -> dict[str, int]: ...
    @property
    def operator(self) -> Operator: ...


def gpu_moe(
    x: Any, site: Kernels, stored: Sequence[Any], ids: Any, weights: Any, out: Any, expert_map: Any
) -> Any:
    """`stored` has the layer's own operands, as arrays like x or as `Described` memory."""
    if (library := library_of(x)) is None:
        raise InputError(
            f"x is a {type(x).__name__}, but the experts are on a GPU: pass a torch, CuPy or JAX "
            "array on that GPU, or prepare them with device='cpu'"
        )
    check_arrays(site.settings, x, ids, weights, out, expert_map)
    ids, weights = contiguous(ids), contiguous(weights)
    scalars = (*site.settings.function.scalars, int(site.settings.weights_on_input))
    run = site.operator._call_with

    def call(x: Any, ids: Any, weights: Any, out: Any) -> Any:
        all_ids = (ids, None) if type_name(ids.dtype) == "int32" else (None, ids)
        all_weights = (weights, None) if type_name(weights.dtype) == "float32" else (None, weights)
        try:
            return run([x, *all_ids, *all_weights, expert_map, *stored, out, *scalars])
        except InputError as error:
            message = re.sub(r"\w+", lambda word: _ARGUMENT_NAMES.get(word[0], word[0]), str(error))
            raise InputError(message) from None

    tokens, top_k = ids.shape
    if (size := chunk_tokens(site, tokens, top_k)) == tokens:
        return call(x, ids, weights, out)
    chunks = [slice(first, first + size) for first in range(0, tokens, size)]
    if library == "jax":  # whose arrays cannot be written in parts
        results = [call(x[rows], ids[rows], weights[rows], out) for rows in chunks]
        return sys.modules["jax"].numpy.concatenate(results)
    if out is not None:
        _check_apart(out, {"x": x, "ids": ids, "weights": weights})
    elif library == "torch":
        out = x.new_empty(x.shape)
    elif library == "precast":
        out = x.lane.empty(x.shape, x.dtype)
    else:
        out = sys.modules["cupy"].empty_like(x, order="C")
    for rows in chunks:
        call(x[rows], ids[rows], weights[rows], out[rows])
    return out


def chunk_tokens(site: Kernels, tokens: int, top_k: int) -> int:
    """A slot takes a row of each product's result, and perhaps rows of copies and of codes."""
    settings, sizes = site.settings, site.sizes
    padding = sizes["hidden_padding"] + sizes["inner_padding"]
    is_ordered = sizes["hidden_ordered"] or sizes["inner_ordered"]
    column_bytes = 4 if padding or is_ordered or settings.weights_on_input else 2
    column_bytes += settings.activation not in HALF_TYPES
    columns = settings.hidden + settings.inner + padding + _PADDING
    most = max(MOST_SCRATCH_BYTES // (columns * (top_k * column_bytes + 2)), 1)
    return tokens if tokens <= most else ceil_div(tokens, ceil_div(tokens, most))


def _check_apart(out: Any, inputs: dict[str, Any]) -> None:
    """The dispatcher checks all else, but cannot see that one chunk overwrites another's input."""
    written = _addresses(out)
    for name, read in zip(inputs, map(_addresses, inputs.values()), strict=True):
        if max(written.start, read.start) < min(written.stop, read.stop):
            raise InputError(
                f"out overlaps {name}, which would be overwritten while it is used: "
                "give out memory of its own"
            )


def _addresses(matrix: Any) -> range:
    """From its first element to its last. It is empty for an array that the dispatcher refuses."""
    library = library_of(matrix)
    if library == "precast":
        return range(matrix.address, matrix[-1:, -1:].address + matrix.itemsize)
    if library not in ("torch", "cupy"):
        return range(0)
    first, last = (
        part.data_ptr() if library == "torch" else part.data.ptr
        for part in (matrix, matrix[-1:, -1:])
    )
    return range(first, last + matrix.itemsize)
