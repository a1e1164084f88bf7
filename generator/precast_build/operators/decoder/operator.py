"""The catalog's kinds `rms_norm`, `sample` and `llm`. A table brings all of its kind's types."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from precast_build.operators.decoder import llm, norm, sampling
from precast_build.operators.fixed.kinds import FixedOperator, FixedRequest
from precast_build.spec.dtypes import FLOAT_RESULTS, HALF_TYPES


class _WithoutKeys(FixedOperator):
    axes = ()

    def __init__(self, name: str, requests: Sequence[FixedRequest]) -> None:
        self.name, self._requests = name, requests

    def requests_of(self, *values: Any) -> Sequence[FixedRequest]:
        return self._requests


_NORMS = [
    norm.NormRequest(dtype, result, scaling, is_batched)
    for dtype in HALF_TYPES
    for result, scaling in [(dtype, "none"), *itertools.product(norm.QUANTIZED, norm.SCALINGS)]
    for is_batched in (False, True)
]
_SAMPLERS = [
    sampling.SamplingRequest(dtype, result)
    for dtype in FLOAT_RESULTS
    for result in sampling.ID_TYPES
]
_PARTS = [
    *map(llm.GatherRequest, llm.TABLE_TYPES),
    llm.RouteRequest(),
    llm.SoftCapRequest(),
    llm.TransposeRequest(),
]

OPERATORS = [
    _WithoutKeys(norm.KIND, _NORMS),
    _WithoutKeys(sampling.KIND, _SAMPLERS),
    _WithoutKeys(llm.KIND, _PARTS),
]
