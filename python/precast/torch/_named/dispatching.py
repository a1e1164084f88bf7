"""Registers an operator that may update its operands, with a way around torch's dispatcher."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from precast._spec.errors import InputError
from precast.torch._named.gradients import mark_written, refuse_gradient
from precast.torch._watchers import has_other_derivatives, is_watched

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, int, float, bool, str, type(None)})
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order)

_is_grad_enabled = torch.is_grad_enabled
_library = torch.library.Library("precast", "FRAGMENT")


def concerns_dispatcher(values: tuple[Any, ...]) -> bool:
    """Whether anything there has a part in a call with these arguments."""
    return bool(
        not values
        or not _PLAIN_TYPES.issuperset(map(type, values))
        or getattr(values[0], "is_meta", True)
        or is_watched(values)
        or (_is_grad_enabled() and _requiring_gradients(values))
    )


class Dispatched(ABC):
    """The kernels that torch has for one operator, which has no gradient."""

    def __init__(self, name: str, torch_name: str, schema: str, updated: Sequence[str]) -> None:
        """`name` is for messages. `schema` has the parameters and the results."""
        self._name, self._updated = name, updated
        _library.define(torch_name + schema, tags=_TAGS)
        _library.impl(torch_name, self._run, "CompositeExplicitAutograd")
        _library.impl(torch_name, self._run_for_autograd, "Autograd", with_keyset=True)
        torch.library.register_fake(f"precast::{torch_name}", self._describe, lib=_library)
        self.overload = getattr(torch.ops.precast, torch_name).default
        # A compiled graph calls the overload itself, so that skips the dispatcher too.
        self._dispatch, self.overload._op = self.overload._op, self._call

    @abstractmethod
    def _run(self, /, *arguments: Any, **keywords: Any) -> Any: ...

    @abstractmethod
    def _describe(self, /, *arguments: Any, **keywords: Any) -> Any:
        """The results without their values."""

    @abstractmethod
    def _by_name(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        """The arguments that are not None."""

    def _call(self, /, *arguments: Any, **keywords: Any) -> Any:
        """Goes through torch's dispatcher only if something there has a part in the call."""
        values = arguments
        if keywords:
            if "out" in keywords:
                raise InputError("a torch operator has no `out`: use precast.operator for that")
            values = (*arguments, *keywords.values())
        if concerns_dispatcher(values):
            if has_other_derivatives(*values):
                refuse_gradient(self._name)
            return self._dispatch(*arguments, **keywords)
        return self._run(*arguments, **keywords)

    def _run_for_autograd(self, keys: Any, /, *arguments: Any) -> Any:
        if has_other_derivatives(*arguments):
            refuse_gradient(self._name)
        sources = _requiring_gradients(arguments) if _is_grad_enabled() else []
        if sources:  # First, so that a leaf is refused before it is changed.
            updated = map(self._by_name(arguments, {}).get, self._updated)
            mark_written(self._name, updated, sources)
        with torch._C._AutoDispatchBelowAutograd():
            results = self.overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments)
        if sources:
            outputs = results if isinstance(results, tuple | list) else [results]
            mark_written(self._name, outputs, sources)
        return results


def _requiring_gradients(values: tuple[Any, ...]) -> list[Tensor]:
    return [value for value in values if getattr(value, "requires_grad", False)]
