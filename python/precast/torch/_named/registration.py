"""Registers one of a pack's operators with torch's dispatcher, when it is first asked for."""

from __future__ import annotations

import hashlib
import os
import re
import threading
from operator import index
from typing import Any

import torch
from torch._ops import OpOverload

from precast._operators.named import call
from precast._operators.named.finding import settings_text
from precast._spec.errors import InputError, UnsupportedError
from precast._spec.signature import OUTPUT, UPDATED
from precast.torch._named.copies import plain_copies
from precast.torch._named.dispatching import Dispatched
from precast.torch._named.results import describe_results, traced_facts
from precast.torch._named.schema import schema_of, unwritten_defaults

_registered: dict[str, _Registered] = {}
_registering = threading.Lock()


def operator(
    name: str, /, *, pack: str | os.PathLike[str] | None = None, **settings: Any
) -> OpOverload:
    """What `precast.operator` finds for these arguments, as an operator that torch can trace.

    A process must call this before it loads an exported program that has the operator.
    """
    settings = {key: _constant(value) for key, value in settings.items()}
    overload: OpOverload = getattr(torch.ops.precast, _register(name, pack, **settings)).default
    return overload


def _constant(value: Any) -> Any:
    """Makes a compiler fix a symbolic size at its present value."""
    if isinstance(value, (list, tuple)):
        return [_constant(item) for item in value]
    if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
        return index(value)
    return value


def _register(name: str, pack: str | os.PathLike[str] | None, /, **settings: Any) -> str:
    """The operator's name in torch, from these arguments and from what a trace takes for granted.

    torch's caches on disk and its exported programs know an operator only by this name.
    """
    found = call.operator(name, pack=pack, **settings)
    request = settings_text({"name": name, "pack": pack and os.fspath(pack)})
    traced = traced_facts([item.signature for item in found._candidates])
    digest = hashlib.sha256((request + settings_text(settings) + traced).encode()).hexdigest()
    torch_name = f"{re.sub('[^0-9A-Za-z]', '_', name)}_{digest[:8]}"
    with _registering:
        if torch_name not in _registered:
            _registered[torch_name] = _Registered(found, torch_name)
    return torch_name


# Dynamo then runs it instead of tracing it. `torch.compiler.assume_constant_result` does just this,
# but imports Dynamo, which takes seconds.
_register._dynamo_marked_constant = True  # type: ignore[attr-defined]


class _Registered(Dispatched):
    def __init__(self, found: call.Operator, torch_name: str) -> None:
        signature = found._candidates[0].signature
        given = [operand for operand in signature.operands if operand.role != OUTPUT]
        if not given:
            raise UnsupportedError(
                f"{found.name} has only outputs, so torch cannot tell its device: "
                "call it through precast.operator, with `out`"
            )
        self._found = found
        self._names = [item.name for item in given] + [item.name for item in signature.scalars]
        self._unwritten_defaults = unwritten_defaults(signature)
        updated = [operand.name for operand in given if operand.role == UPDATED]
        super().__init__(found.name, torch_name, schema_of(signature), updated)

    def _run(self, /, *arguments: Any, **keywords: Any) -> Any:
        if self._unwritten_defaults:
            given = self._by_name(arguments, keywords)
            arguments, keywords = (), self._unwritten_defaults | given
        try:
            return self._found(*arguments, **keywords)
        except (InputError, UnsupportedError):
            # Only the kernels know which strides and addresses they take. Nothing has run yet.
            given = self._by_name(arguments, keywords)
            copies = plain_copies(given, self._updated)
            if not copies:
                raise
        results = self._found(**(given | copies))
        for name in self._updated:
            if name in copies:
                given[name].copy_(copies[name])
        return results

    def _describe(self, /, *arguments: Any, **keywords: Any) -> Any:
        given = self._by_name(arguments, keywords)
        return describe_results(self._found._candidates, self._found._settings, given)

    def _by_name(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        self._found._arrange(arguments, keywords, None)  # It refuses too many, and any given twice.
        given = dict(zip(self._names, arguments, strict=False)) | keywords
        return {name: value for name, value in given.items() if value is not None}
