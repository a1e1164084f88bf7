"""The catalog's kinds `rms_norm`, `sample` and `llm`. A table brings all of its kind's types."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from precast_build.core.program import Program
from precast_build.operators.decoder import llm, norm, sampling
from precast_build.operators.decoder.programs import LlmKernels, NormKernels, SamplingKernels
from precast_build.operators.fixed.kinds import FixedOperator, FixedRequest
from precast_build.spec.dtypes import FLOAT_RESULTS, HALF_TYPES


class _OneProgram(FixedOperator):
    axes = ()

    def __init__(self, name: str, program: Program, requests: Sequence[FixedRequest]) -> None:
        self.name, self._program, self._requests = name, program, requests

    def requests_of(self, *values: Any) -> Sequence[FixedRequest]:
        return self._requests

    def program_named(self, name: str) -> Program | None:
        return self._program if name == self._program.name else None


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
_PARTS = [*map(llm.GatherRequest, llm.TABLE_TYPES), llm.RouteRequest(), llm.SoftCapRequest()]

OPERATORS = [
    _OneProgram(norm.KIND, NormKernels(), _NORMS),
    _OneProgram(sampling.KIND, SamplingKernels(), _SAMPLERS),
    _OneProgram(llm.KIND, LlmKernels(), _PARTS),
]
