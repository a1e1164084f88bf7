"""Checks the CPU's kernels of users' functions, each in a worker that may crash or hang."""

from __future__ import annotations

from pathlib import Path

from precast._bench.custom.calls import Call
from precast._bench.custom.cases import runs
from precast._bench.custom.comparison import Expectation
from precast._bench.custom.examiner import checks_of, is_custom
from precast._bench.custom.memory import Poisoned
from precast._bench.custom.trial import POISONS
from precast._bench.custom.values import make_inputs, reference_results
from precast._bench.examiner import step
from precast._bench.supervisor import Channel, Work, serve, supervise
from precast._packs.cpu import allowed_instruction_sets
from precast._packs.operators import Binding, PackedOperator, all_operators
from precast._packs.pack import Pack
from precast._spec.errors import PrecastError


def functions_of(pack: Pack) -> list[PackedOperator]:
    """A row for each function and each instruction set that may run here."""
    rows = filter(is_custom, all_operators(pack))
    return [item for item in rows if item.row.architecture in allowed_instruction_sets()]


def outcomes_of(function: PackedOperator, timeout: float) -> dict[str, str | None]:
    """Each call's text, with its fault if it has one. The function must have a reference."""
    steps: list[Work] = []
    arguments = [str(function.pack.path or ""), str(function.number)]
    supervise("precast._bench.custom.cpu", arguments, timeout, steps.append)
    return {work["text"]: work.get("error") for work in steps}


def main(channel: Channel, pack_path: str, number: str) -> None:
    function = all_operators(Pack(Path(pack_path) if pack_path else None))[int(number)]
    for call, _ in runs(function, checks_of(function), processors=1):
        trial, work = _Trial(call), step(call.text)
        channel.announce(work)
        channel.report(work, next(filter(None, map(trial.fault, POISONS)), None))


class _Trial:
    def __init__(self, call: Call) -> None:
        """Runs the user's Python. Raises SetupError if that fails."""
        assert call.checks.reference is not None
        self._call, (self._inputs, _) = call, make_inputs(call)
        self._overwritten = call.shared_memory()
        self._memory = {item.name: Poisoned(call.layout(item)) for item in call.operands}
        self._memory |= {output: self._memory[name] for output, name in self._overwritten.items()}
        tolerances = {tolerance.operand: tolerance for tolerance in call.checks.tolerances}
        self._expectations = {
            name: Expectation(right, self._memory[name].layout.dtype, tolerances[name])
            for name, right in reference_results(call, call.checks.reference, self._inputs).items()
        }

    def fault(self, poison: int) -> str | None:
        call = self._call
        for name in self._memory.keys() - self._overwritten.keys():
            self._memory[name].write(self._inputs.get(name), poison)
        arrays = {name: memory.array() for name, memory in self._memory.items()}
        values = [*(arrays.get(item.name) for item in call.signature.operands), *call.scalars]
        try:
            Binding(call.operator, None, call.sizes).run_on_cpu(values, 0)
        except PrecastError as error:
            return str(error)
        for name, memory in self._memory.items():
            if name in self._overwritten.values():
                continue
            found, stray = memory.read(poison)
            if stray:
                return f"it wrote {stray} of {name}"
            expectation = self._expectations.get(name)
            if expectation and (fault := expectation.fault(found, poison)):
                return fault
        return None


if __name__ == "__main__":
    serve(main)
