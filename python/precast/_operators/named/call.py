"""The callable that `precast.operator` gives: from a call's arguments to the dispatcher."""

from __future__ import annotations

import functools
import json
import os
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from precast import _native
from precast._arrays.capsules import Described
from precast._arrays.exchange import (
    EXCHANGES,
    Exchange,
    quick_torch_allocator,
    torch_dtypes,
)
from precast._arrays.libraries import about_to_write, as_stored, library_of
from precast._operators.named import binding
from precast._operators.named.cpu import CpuCaller, is_for_cpu
from precast._operators.named.finding import find_candidates, settings_text
from precast._packs.installed import known_packs, named_pack
from precast._packs.operators import PackedOperator, parameters_of
from precast._packs.pack import Pack
from precast._spec.errors import InputError
from precast._spec.signature import INPUT, OUTPUT, UPDATED

Values = list[Any]  # the operands in the signature's order, and then the scalars
Call = Callable[[Any, Values], Any]  # It takes the first array too.


@dataclass(frozen=True)
class OperatorChoice:
    """What an operator runs for one call. Names of variants may change between releases."""

    variant: str
    architecture: str
    origin: str  # measured, inherited or modelled
    tuned_gpu: str | None  # where, and at which sizes, the choice won
    tuned_case: dict[str, Any] | None
    scratch_bytes: int
    pack: str


def operator(
    name: str, /, *, pack: str | os.PathLike[str] | None = None, **settings: Any
) -> Operator:
    """The operator of this name, as a function of torch, CuPy or JAX arrays on a GPU.

    One that was built for the CPU also takes NumPy, torch and JAX arrays there.

    `settings` are attributes that tell apart operators of one name, and sizes that no operand's
    shape shows. `pack` is an installed pack's name or a pack file, to look only there.
    """
    if not isinstance(name, str):
        raise InputError(f"the name is {name!r}: pass a string, such as 'conv2d'")
    source = None if pack is None else os.fspath(pack)
    packs = known_packs() if source is None else (named_pack(source),)
    return _operator(name, source, packs, settings_text(settings))


operator.__module__ = "precast"  # A pickled `Operator` names this function.


def operator_in(pack: Pack, name: str, settings: dict[str, Any]) -> Operator:
    """For the runtime's own use, with a pack that it has chosen."""
    return _operator(name, pack.name, (pack,), settings_text(settings))


@functools.lru_cache(maxsize=1024)
def _operator(name: str, source: str | None, packs: tuple[Pack, ...], settings: str) -> Operator:
    values = json.loads(settings)
    return Operator(name, source, find_candidates(name, packs, values), values)


class Operator:
    """Call it with the operands that it reads or updates, and then its scalars.

    It returns its one output, or a tuple of several, or None. `out` has arrays to use for them.
    Threads and streams can share it.
    """

    def __init__(
        self,
        name: str,
        source: str | None,
        candidates: list[PackedOperator],
        settings: dict[str, Any],
        lifted: Collection[str] = (),
    ) -> None:
        self.name, self._source = name, source
        self._candidates, self._settings = candidates, settings
        signatures = [item.signature for item in self._candidates]
        operands, scalars = signatures[0].operands, signatures[0].scalars
        self._names = [item.name for item in operands] + [item.name for item in scalars]
        self._read, self._updated, self._outputs = (
            [place for place, operand in enumerate(operands) if operand.role == role]
            for role in (INPUT, UPDATED, OUTPUT)
        )
        self._given = sorted(self._read + self._updated)
        self._places = [*self._given, *range(len(operands), len(self._names))]  # of each argument
        self._positions = {self._names[place]: at for at, place in enumerate(self._places)}
        self._defaults: Values = [None] * len(operands)
        self._defaults += [scalar.default and json.loads(scalar.default) for scalar in scalars]
        varying = set.intersection(*(binding.open_sizes(item, settings) for item in signatures))
        self._caller = _native.Caller(parameters_of(signatures, varying, lifted))
        self._bind = functools.partial(binding.bind, self._candidates, settings)
        self._calls: dict[type, Call] = {}  # by the first array's type
        for_cpu = list(filter(is_for_cpu, candidates))
        self._on_cpu = CpuCaller(for_cpu, settings) if for_cpu else None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as that in a pickled model, looks the name up again."""
        return functools.partial(operator, pack=self._source, **self._settings), (self.name,)

    def __repr__(self) -> str:
        outputs = ", ".join(self._names[place] for place in self._outputs) or "None"
        return f"<precast operator {self.name}({', '.join(self._positions)}) -> {outputs}>"

    def __call__(self, /, *arguments: Any, out: Any = None, **keywords: Any) -> Any:
        return self._call_with(self._arrange(arguments, keywords, out))

    def _call_with(self, values: Values) -> Any:
        first = self._first_array(values)
        if self._on_cpu and self._on_cpu.takes(first):
            return self._on_cpu.call(first, values)
        call = self._calls.get(type(first)) or self._call_for(first)
        return call(first, values)

    def explain(self, /, *arguments: Any, out: Any = None, **keywords: Any) -> OperatorChoice:
        """What a call with these arguments would run, and where that choice came from."""
        values = self._arrange(arguments, keywords, out)
        first = self._first_array(values)
        if self._on_cpu and self._on_cpu.takes(first):
            bound, views = self._on_cpu.bind(first, values)
            decision = bound.decision(views)
        else:
            with self._exchange_for(first, values) as exchange:
                capsules = self._capsules(exchange, values)
                bound = self._caller.binding_for(capsules, self._bind)
                decision = bound.decision(capsules)
        if decision is None:
            raise InputError(f"{self.name} runs nothing for empty arrays: pass others")
        record, packed = decision.record, bound.operator
        return OperatorChoice(
            variant=decision.variant.name,
            architecture=packed.row.architecture,
            origin=decision.origin,
            tuned_gpu=record.device if record else None,
            tuned_case=packed.signature.case_of(record.sizes) if record else None,
            scratch_bytes=decision.workspace_bytes,
            pack=packed.pack.name,
        )

    def _arrange(self, arguments: tuple[Any, ...], keywords: dict[str, Any], out: Any) -> Values:
        values, places = self._defaults.copy(), self._places
        if len(arguments) > len(places):
            raise InputError(
                f"{self.name} got {len(arguments)} arguments: pass {', '.join(self._positions)}"
            )
        for position, value in enumerate(arguments):
            values[places[position]] = value
        for name, value in keywords.items():
            position = self._positions.get(name, -1)
            if position < len(arguments):
                raise InputError(self._wrong_keyword(name))
            values[places[position]] = value
        if out is not None:
            self._place_outputs(values, out)
        return values

    def _wrong_keyword(self, name: str) -> str:
        if name in self._positions:
            return f"{name} is given twice: give it once"
        return (
            f"{self.name} has no argument {name}: pass {', '.join(self._positions)} and out, "
            "and give attributes and sizes to precast.operator"
        )

    def _place_outputs(self, values: Values, out: Any) -> None:
        arrays = out if isinstance(out, tuple | list) else (out,)
        if len(arrays) != len(self._outputs):
            names = ", ".join(self._names[place] for place in self._outputs) or "none"
            raise InputError(
                f"out has {len(arrays)} arrays: pass one for each output of {self.name} ({names})"
            )
        for place, array in zip(self._outputs, arrays, strict=True):
            values[place] = array

    def _first_array(self, values: Values) -> Any:
        for place in self._given:
            if values[place] is not None:
                return values[place]
        for place in self._outputs:
            if values[place] is not None:
                return values[place]
        wanted = self._names[self._given[0]] if self._given else "out"
        raise InputError(f"{wanted} is missing: {self.name} needs it")

    def _call_for(self, first: Any) -> Call:
        call: Call = self._call_with_capsules
        if library_of(first) == "torch" and _native.has_exchange_api(type(first)):
            call = self._torch_call(type(first))
        self._calls[type(first)] = call
        return call

    def _torch_call(self, tensor_type: type) -> Call:
        torch, quick = sys.modules["torch"], quick_torch_allocator(tensor_type)
        one_gpu, current_device = torch.cuda.device_count() <= 1, torch.cuda.current_device
        native_call, bind, dtypes = self._caller.call, self._bind, torch_dtypes()

        def call(first: Any, values: Values) -> Any:
            self._ready_tensors(values, torch.Tensor)
            if quick and (one_gpu or first.get_device() == current_device()):
                return native_call(values, bind, quick, dtypes, None)

            def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
                return first.new_empty(shape, dtype=dtype)

            return native_call(values, bind, allocate, dtypes, None)

        return call

    def _ready_tensors(self, values: Values, tensor_type: Any) -> None:
        for place in self._read:
            value = values[place]
            if value is None or not isinstance(value, tensor_type):
                continue
            if value.is_neg() or value.storage_offset():
                values[place] = as_stored(value, self._names[place])
        for place in self._updated:
            about_to_write(values[place], self._names[place])
        for place in self._outputs:
            if values[place] is not None:
                about_to_write(values[place], self._names[place])

    def _call_with_capsules(self, first: Any, values: Values) -> Any:
        with self._exchange_for(first, values) as exchange:
            self._ready_for(exchange, values)
            capsules = self._capsules(exchange, values)
            stream = exchange.stream(exchange.gpu_of(first, "") or 0)
            self._caller.call(capsules, self._bind, exchange.allocate, exchange.dtypes, stream)
        new = iter(exchange.allocated)
        outputs = [next(new) if values[at] is None else values[at] for at in self._outputs]
        if len(outputs) > 1:
            return tuple(outputs)
        return outputs[0] if outputs else None

    def _exchange_for(self, first: Any, values: Values) -> Exchange:
        name = next(n for n, value in zip(self._names, values, strict=True) if value is first)
        if (library := library_of(first)) is None:
            raise InputError(
                f"{name} is a {type(first).__name__}: pass a torch, CuPy or JAX array on a GPU"
            )
        return EXCHANGES[library](first, name)

    def _ready_for(self, exchange: Exchange, values: Values) -> None:
        if exchange.library == "torch":
            self._ready_tensors(values, sys.modules["torch"].Tensor)
        written = [at for at in (*self._updated, *self._outputs) if values[at] is not None]
        if exchange.library == "jax" and written:
            raise InputError(
                f"JAX arrays are immutable, and {self.name} would write {self._names[written[0]]}: "
                "leave `out` unset, and pass torch or CuPy arrays for updates in place"
            )

    def _capsules(self, exchange: Exchange, values: Values) -> Values:
        capsules = values.copy()
        for place in (*self._given, *self._outputs):
            array, name = values[place], self._names[place]
            if isinstance(array, Described):
                continue
            if array is not None and exchange.gpu_of(array, name) is None:
                raise InputError(f"{name} is not on a GPU: move it to one")
            capsules[place] = exchange.capsule(array)
        return capsules
