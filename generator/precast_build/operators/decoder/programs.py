"""The three programs. Each holds its kernels for every type."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from precast_build.core.program import Module, Program
from precast_build.operators.decoder.sizes import MOST_THREADS
from precast_build.operators.variant import Call
from precast_build.spec.dtypes import HALF_TYPES


class _Kernels(Program):
    allows_stack = False
    kernels: tuple[str, ...]

    def call(self, kernel: str, /, **values: Any) -> Call:
        """A launch that can wait on an SM beside a matmul."""
        pairs = tuple((name, str(value)) for name, value in values.items())
        return Call(self, self.kernels.index(kernel), pairs, is_spread=False)

    def _lower(self, *templates: Any) -> Module:
        """A kernel that can take the most threads gets as many as its launch names."""
        from precast_build.targets.cuda.lowering import lower_together

        symbols = (f"{self.name}_{kernel}" for kernel in self.kernels)
        module = lower_together(self.name, dict(zip(symbols, templates, strict=True)))
        launches = [
            replace(item, threads=["threads", "1", "1"]) if item.threads == MOST_THREADS else item
            for item in module.launches
        ]
        return replace(module, launches=launches)


@dataclass(frozen=True)
class NormKernels(_Kernels):
    kernels = tuple(f"{form}_{dtype}" for form in ("held", "looped") for dtype in HALF_TYPES)

    @property
    def name(self) -> str:
        return "decoder_norm"

    def emit(self) -> Module:
        from precast_build.operators.decoder.templates.norm import held_norm, looped_norm

        return self._lower(*map(held_norm, HALF_TYPES), *map(looped_norm, HALF_TYPES))


@dataclass(frozen=True)
class SamplingKernels(_Kernels):
    kernels = ("summarize_greedy", "summarize", "choose")

    @property
    def name(self) -> str:
        return "decoder_sample"

    def emit(self) -> Module:
        from precast_build.operators.decoder.templates.sampling import choose, summarize

        return self._lower(summarize(may_draw=False), summarize(may_draw=True), choose())


@dataclass(frozen=True)
class LlmKernels(_Kernels):
    kernels = ("gather", "route", "soft_cap", "transpose")

    @property
    def name(self) -> str:
        return "decoder_llm"

    def emit(self) -> Module:
        from precast_build.operators.decoder.templates.llm import gather, route, soft_cap, transpose

        return self._lower(gather(), route(), soft_cap(), transpose())
