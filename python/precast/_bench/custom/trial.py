"""Random operands for one call of a user's operator, on which its variants are checked."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from precast import _driver
from precast._bench.custom.calls import Call, Layout
from precast._bench.custom.comparison import Expectation, bits_of
from precast._bench.custom.memory import Guarded
from precast._bench.custom.values import Arrays, make_inputs, reference_results
from precast._bench.supervisor import SetupError
from precast._packs.operators import Binding
from precast._spec.errors import PrecastError, UnsupportedError
from precast._spec.operator_table import Variant
from precast._spec.signature import INPUT

# A byte for each of two runs. The first makes NaN and -1, which a maximum ignores and which may be
# a right result. The second makes huge numbers.
POISONS = (0xFF, 0x7B)


class Bound(NamedTuple):
    """One variant, ready to run."""

    binding: Binding
    scratch_bytes: int


class _FaultError(Exception):
    """What a variant did wrong."""


class Trial:
    def __init__(self, device: _driver.Device, call: Call) -> None:
        """Runs the user's Python, or else the plain variant. Raises SetupError if they fail."""
        self.device, self.call, self._stream = device, call, _driver.stream_of(device)
        self.inputs, self.limited = make_inputs(call)
        self._overwritten = call.shared_memory()
        self.memory = {
            operand.name: Guarded(device, call.layout(operand))
            for operand in call.operands
            if operand.name not in self._overwritten
        }
        self.memory |= {output: self.memory[name] for output, name in self._overwritten.items()}
        self._described = {
            name: memory.layout.described(memory.address, device.ordinal)
            for name, memory in self.memory.items()
        }
        self._expectations: dict[str, Expectation] = {}  # The plain variant runs with none.
        tolerances = {tolerance.operand: tolerance for tolerance in call.checks.tolerances}
        self._expectations = {
            name: Expectation(right, self.memory[name].layout.dtype, tolerances[name])
            for name, right in self._right_results().items()
        }

    def _right_results(self) -> Arrays:
        checks, operator = self.call.checks, self.call.operator
        if checks.reference:
            return reference_results(self.call, checks.reference, self.inputs)
        try:
            return self._checked_results(self.bind(plain_variant(self.call)))
        except (_FaultError, PrecastError) as error:
            raise SetupError(
                f"{operator.signature.name} has no `reference`, and its plainest schedule failed "
                f"at {self.call.text} ({error}): check its function and its operands' `range`"
            ) from None

    def bind(self, variant: Variant) -> Bound:
        """Raises UnsupportedError if the variant is beyond this GPU."""
        operator, sizes = self.call.operator, self.call.sizes
        number = operator.variant_number(variant.name)
        binding = Binding(operator, self.device, sizes, pinned=number, is_flat=True)
        decision = binding.decision(self._values())
        return Bound(binding, decision.workspace_bytes if decision else 0)

    def can_run(self, variant: Variant) -> bool:
        try:
            self.bind(variant)
        except UnsupportedError:
            return False  # too large for this card, so it is never chosen
        except PrecastError:
            pass  # the attempt reports it
        return True

    def attempt(self, variant: Variant) -> Bound | str:
        """The variant, if it is right. Otherwise what is wrong.

        An error that leaves the GPU unusable is raised.
        """
        try:
            bound = self.bind(variant)
            self._checked_results(bound)
        except _FaultError as fault:
            return str(fault)
        except PrecastError as error:
            self._stream.synchronize()  # which fails too if the error is one that lasts
            return str(error)
        return bound

    def _values(self) -> list[Any]:
        described = (self._described.get(item.name) for item in self.call.signature.operands)
        return [*described, *self.call.scalars]

    def _checked_results(self, bound: Bound) -> Arrays:
        scratch = Guarded(self.device, Layout("uint8", (bound.scratch_bytes,), (1,), 0))
        first, second = (self._run(bound, scratch, poison) for poison in POISONS)
        for name in first if self.call.checks.is_repeatable else ():
            if changed := np.count_nonzero(bits_of(first[name]) != bits_of(second[name])):
                raise _FaultError(
                    f"{changed} elements of {name} differ between two runs: it leaves them "
                    "unwritten, reads memory that it has not written, or has a race. If it adds "
                    "floats atomically, set `repeatable = false`"
                )
        return first

    def _run(self, bound: Bound, scratch: Guarded, poison: int) -> Arrays:
        """The outputs and updated operands. Raises if they, or any other bytes, are wrong."""
        scratch.write(None, poison)
        for name, memory in self.memory.items():
            if name not in self._overwritten:
                memory.write(self.inputs.get(name), poison)
        bound.binding.run(self._values(), scratch.address, bound.scratch_bytes, self._stream.handle)
        self._stream.synchronize()

        if stray := scratch.read(poison)[1]:
            raise _FaultError(f"it wrote {stray} of its {bound.scratch_bytes} bytes of scratch")
        results = {}
        for operand in self.call.operands:
            name = operand.name
            values, stray = self.memory[name].read(poison)
            if stray:
                raise _FaultError(f"it wrote {stray} of {name}")
            if operand.role != INPUT:
                results[name] = values
            elif name in self._overwritten.values():
                continue
            elif not np.array_equal(bits_of(values), bits_of(self.inputs[name])):
                raise _FaultError(f'it changed {name}, which is an input and not "updated"')
        for name, expectation in self._expectations.items():
            if fault := expectation.fault(results[name], poison):
                raise _FaultError(fault)
        return results


def plain_variant(call: Call) -> Variant:
    (variant,) = (item for item in call.operator.row.variants if item.name == call.checks.plain)
    return variant
