"""The programs of attention and RoPE."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from precast_build.core.program import Module, Program
from precast_build.operators.attention.signature import Format
from precast_build.spec.dtypes import HALF_TYPES

DECODING, PROMPTS = range(2)  # the launches of `Attending`
# Some versions of ptxas keep a few values of the search for work on the stack.
_SPILL_ALLOWANCE = 256

_Template = tuple[Callable[..., None], Any]  # with what it takes after the kernel


@dataclass(frozen=True)
class Attending(Program):
    format: Format
    is_hopper: bool

    allows_stack = False
    spill_allowance = _SPILL_ALLOWANCE

    @property
    def name(self) -> str:
        return f"attention_{self.format.name}_{'wgmma' if self.is_hopper else 'mma'}"

    def emit(self) -> Module:
        from precast_build.operators.attention.templates.decoding import decoding_kernel
        from precast_build.operators.attention.templates.hopper import hopper_kernel
        from precast_build.operators.attention.templates.portable import portable_kernel

        templates: dict[str, _Template] = {
            "decoding": (partial(decoding_kernel, is_hopper=self.is_hopper), self.format),
            "prompts": (hopper_kernel if self.is_hopper else portable_kernel, self.format),
        }
        return _module(self.name, templates)

    def required_instruction(self, module: Module, target_name: str) -> str:
        return "HGMMA" if self.is_hopper else "HMMA"


@dataclass(frozen=True)
class Storing(Program):
    """`rope`'s kernel and attention's appending one, for each 16-bit type."""

    allows_stack = False
    spill_allowance = _SPILL_ALLOWANCE

    @property
    def name(self) -> str:
        return "attention_storing"

    @staticmethod
    def launch_of(dtype: str, is_rope: bool) -> int:
        return 2 * HALF_TYPES.index(dtype) + (0 if is_rope else 1)

    def emit(self) -> Module:
        from precast_build.operators.attention.templates import storing

        kernels = {"rope": storing.rope_kernel, "appending": storing.appending_kernel}
        templates = {
            f"{name}_{dtype}": (kernel, dtype)
            for dtype in HALF_TYPES
            for name, kernel in kernels.items()
        }
        return _module(self.name, templates)


def _module(name: str, templates: Mapping[str, _Template]) -> Module:
    from precast_build.targets.cuda import ir
    from precast_build.targets.cuda.lowering import lower_together

    functions = {}
    for suffix, (template, argument) in templates.items():
        with ir.function() as kernel:
            template(kernel, argument)
        functions[f"{name}_{suffix}"] = kernel
    return lower_together(name, functions)
