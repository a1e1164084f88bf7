"""Finds the operators that a name and some settings stand for. It opens no driver."""

from __future__ import annotations

import difflib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from precast._packs.installed import installed_packs
from precast._packs.operators import PackedOperator, all_operators, public
from precast._packs.pack import Pack
from precast._spec.errors import InputError, UnsupportedError
from precast._spec.routines import KINDS
from precast._spec.signature import Signature, Size, attribute_text, attribute_value

Settings = Mapping[str, Any]  # attributes and sizes, by name


def find_candidates(name: str, packs: Sequence[Pack], settings: Settings) -> list[PackedOperator]:
    """All take the same arguments. A call's GPU and types pick one."""
    everything = [item for pack in packs for item in public(all_operators(pack))]
    named = [item for item in everything if item.signature.name == name]
    if not named:
        raise UnsupportedError(_no_such_name(name, everything))
    known = {key for item in named for key in _setting_names(item.signature)}
    if unknown := sorted(settings.keys() - known):
        raise InputError(
            f"{name} has no attribute or size {unknown[0]}: it has {', '.join(sorted(known))}. "
            "Pass operands and scalars in the call"
        )
    found = [item for item in named if _has_settings(item.signature, settings)]
    if not found:
        raise UnsupportedError(
            f"no pack has {name} with these attributes, only {choices_text(named)}: "
            "pass one of those, or build another pack"
        )
    if len({_arguments(item.signature) for item in found}) > 1:
        raise InputError(ambiguity(found))
    return found


def are_rivals(operators: Sequence[PackedOperator]) -> bool:
    """A routine's attributes say all that it computes, but users' operators only share a name."""
    has_own = any(item.signature.kind not in KINDS for item in operators)
    return has_own and len({item.pack for item in operators}) > 1


def ambiguity(operators: Sequence[PackedOperator]) -> str:
    name = operators[0].signature.name
    if not are_rivals(operators):
        return (
            f"there are several of {name}, with {choices_text(operators)}: "
            "give precast.operator the attributes that tell them apart"
        )
    packs = sorted({item.pack.name for item in operators})
    if len(paths := {str(item.pack.path) for item in operators}) > len(packs):
        packs = sorted(paths)
    return (
        f"the packs {' and '.join(packs)} each have an operator {name}: "
        f"choose one, as in precast.operator({name!r}, pack={packs[0]!r})"
    )


def choices_text(operators: Sequence[PackedOperator]) -> str:
    def text(signature: Signature) -> str:
        pairs = (f"{name}={value!r}" for name, value in signature.attribute_values().items())
        return f"({', '.join(pairs)})"

    return " or ".join(dict.fromkeys(text(item.signature) for item in operators))


def given_sizes(signature: Signature, settings: Settings) -> dict[str, int]:
    """One number for a pair, such as `stride=2`, stands for both."""
    sizes = {}
    for size in signature.sizes:
        key, _, axis = size.name.partition(".")
        if key not in settings:
            continue
        value = settings[key]
        if axis and isinstance(value, list):
            count = sum(other.name.startswith(f"{key}.") for other in signature.sizes)
            if len(value) != count:
                raise InputError(f"{key} is {value}: pass one number, or {count}")
            value = value[int(axis)]
        sizes[size.name] = _size_value(size, value)
    return sizes


def settings_text(settings: Settings) -> str:
    """JSON that is the same for equal settings, in any order and in any process."""
    return json.dumps({key: as_setting(value) for key, value in settings.items()}, sort_keys=True)


def as_setting(value: Any) -> Any:
    """The value as JSON has it. Any library's dtype becomes its name."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list | tuple):
        return list(map(as_setting, value))
    if value is None or isinstance(value, str | int | float):
        return value
    name = getattr(value, "__name__", None) or getattr(value, "name", None) or str(value)
    return str(name).removeprefix("torch.")


def _size_value(size: Size, value: Any) -> int:
    if size.words:
        word = "none" if value is None else value
        if word not in size.words:
            raise InputError(f"{size.name} is {value!r}: pass one of {', '.join(size.words)}")
        return size.words.index(word)
    if type(value) is not int or not size.least <= value < 2**63:
        raise InputError(f"{size.name} is {value!r}: pass a whole number of {size.least} or more")
    return value


def _setting_names(signature: Signature) -> set[str]:
    sizes = {size.name.partition(".")[0] for size in signature.sizes}
    return sizes | {attribute.name for attribute in signature.attributes}


def _has_settings(signature: Signature, settings: Settings) -> bool:
    if not settings.keys() <= _setting_names(signature):
        return False
    for attribute in signature.attributes:
        if attribute.name in settings:
            given = attribute_value(attribute_text(settings[attribute.name]))
            if given != attribute_value(attribute.value):
                return False
        elif attribute.is_opt_in:
            return False
    return True


def _arguments(signature: Signature) -> tuple[Any, ...]:
    """What a caller must know of a signature."""
    return tuple((item.name, item.role) for item in signature.operands), signature.scalars


def _no_such_name(name: str, operators: Sequence[PackedOperator]) -> str:
    names = sorted({item.signature.name for item in operators})
    nearest = difflib.get_close_matches(name, names, n=5, cutoff=0)
    text = f"no pack has an operator {name!r}"
    if nearest:
        text += f", and the nearest are {', '.join(nearest)}"
    text += ": install the wheel that has it; `precast info` lists what is installed"
    return ". ".join([text, *installed_packs().refusals.values()])
