"""The trials of the matmul that applies a gated activation."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from precast._arrays.device import Lane
from precast._bench.decoder.trial import Array, Right, Trial, poison
from precast._operators.gated.activation import function_code
from precast._operators.gated.fused import tile_of
from precast._operators.matmul import bounds
from precast._operators.matmul.epilogues import apply_function
from precast._operators.matmul.kernel_weight import arrays_of, lay_out
from precast._operators.matmul.operands import random_weight, random_x
from precast._packs.operators import PackedOperator
from precast._packs.pack import Pack, WeightKind
from precast._weights.parts import Parts

_INNER, _K, _FUNCTION = 328, 1408, "silu"


def gated_matmul_trials(row: PackedOperator, lane: Lane) -> Iterator[Trial]:
    random, pack = np.random.default_rng(0), row.pack
    kind = pack.kind(row.signature.attribute_values()["format"], 2 * _INNER, _K)
    weight = random_weight(kind, random)
    prepared = _laid_out(pack, kind, weight, lane)
    roundings = pack.family(kind, lane.device.ordinal)["roundings"]
    for variant in row.row.variants:
        tile = tile_of(variant.name)
        x = random_x(2 * tile - 1, _K, random).astype(kind.activation)
        arrays = {"x": x, "weight": prepared, "out": poison((len(x), _INNER), x.dtype)}
        scalars, right = {"function": function_code(_FUNCTION)}, _right(x, weight, roundings)
        sizes = {"inner": _INNER, "tile": tile}
        yield Trial(variant.name, f"M = {len(x)}", arrays, scalars, {"out": right}, sizes)


def _laid_out(pack: Pack, kind: WeightKind, weight: Parts, lane: Lane) -> Array:
    plan, arrays = pack.plan(kind, lane.device.ordinal), arrays_of(weight)
    sources = {name: lane.upload(array) for name, array in arrays.items()}
    addresses = {name: source.address for name, source in sources.items()}
    prepared = lane.empty(plan.prepared_bytes(), np.uint8)
    lay_out(plan, arrays, addresses, prepared.address, lane.stream.handle)
    return prepared.get()


def _right(x: Array, weight: Parts, roundings: int) -> Right:
    """The even rows are the gate's, and both products are rounded before the function."""
    dtype, x, values = x.dtype.name, x.astype(np.float32), weight.dequantize_rows(slice(None))
    exact = x.astype(np.float64) @ values.T
    spread = np.sqrt(np.square(x) @ bounds.squared_sizes(weight, values).T)
    error = bounds.slack(exact, spread, _K, dtype, dtype, roundings)
    gates, up, up_error = apply_function(_FUNCTION, exact[:, ::2]), exact[:, 1::2], error[:, 1::2]
    largest_up = np.abs(up) + up_error
    slack = bounds.slack_after_epilogue(_FUNCTION, gates, error[:, ::2], largest_up, dtype)
    return Right(gates * up, slack + np.abs(gates) * up_error)
