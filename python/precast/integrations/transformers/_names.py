"""Finds where a stored tensor or layer belongs in a model, under transformers' own renaming."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from precast.torch._float_experts import projection_names

_STACKING = {"MergeModulelist", "Concatenate"}  # how separate experts become one parameter
_ONE_EXPERT = re.compile(r"(?P<experts>.+)\.(?P<number>\d+)\.(?P<role>\w+)")
# The names of an expert's first layers, and their order in its stack.
_FIRST_LAYERS = {"gate_up_proj": 0, "gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}
_LAST_LAYERS = ("down_proj", "w2")


class Place(NamedTuple):
    """The parameter that a stored tensor feeds."""

    key: str  # the tensor's name, as transformers would look for it among floats
    target: str
    converter: Any = None  # what transformers does on the way
    expert: int | None = None  # for one of a stack's experts
    position: int = 0  # among the tensors that are joined into the target

    @property
    def module(self) -> str:
        return self.target.rpartition(".")[0]

    @property
    def parameter(self) -> str:
        return self.target.rpartition(".")[2]

    @property
    def steps(self) -> set[str]:
        """What transformers does to the values, other than to stack experts."""
        if self.converter is None or self.expert is not None:
            return set()
        return {type(step).__name__ for step in self.converter.operations}


class Names:
    def __init__(self, model: Any, is_verbatim: bool = False) -> None:
        """A verbatim checkpoint has the model's own names, give or take the base model's prefix."""
        transforms = [] if is_verbatim else get_model_conversion_mapping(model)
        self._renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
        self._converters = [t for t in transforms if isinstance(t, WeightConverter)]
        self.model, self.state = model, model.state_dict()

    def tensor(self, key: str, among: dict[str, Any] | None = None) -> Place | None:
        """The place of a tensor in the model's state dict, or `among` other keys."""
        targets, prefix = self.state if among is None else among, self.model.base_model_prefix
        for transforms in ((self._renamings, self._converters), ([], [])):
            target, pattern = rename_source_key(key, *transforms, prefix, targets)
            if target in targets:
                for converter in self._converters:
                    if pattern in converter.source_patterns:
                        position = converter.source_patterns.index(pattern)
                        return Place(key, target, converter, position=position)
                return Place(key, target)
        return None

    def layer(self, layer: str) -> Place | None:
        """The place of a layer's weight."""
        place = self.tensor(f"{layer}.weight") or self.tensor(layer)
        if place is None:
            return self._one_expert(layer)
        numbers = re.findall(r"\.(\d+)(?=\.)", f"{layer}.")
        if numbers and place.steps and place.steps <= _STACKING and self.is_stack(place):
            return place._replace(expert=int(numbers[-1]))
        return place

    def is_stack(self, place: Place) -> bool:
        """Whether the place is a projection of all of a mixture's experts."""
        return place.parameter in projection_names(self.model.get_submodule(place.module))

    def _one_expert(self, layer: str) -> Place | None:
        """Quantising tools store each expert apart, also where the float model has stacks."""
        match = _ONE_EXPERT.fullmatch(layer)
        last = self.tensor(f"{match['experts']}.down_proj") if match else None
        if match is None or last is None or not self.is_stack(last):
            return None
        key, role, number = f"{layer}.weight", match["role"], int(match["number"])
        if role in _LAST_LAYERS:
            return Place(key, last.target, expert=number)
        if role not in _FIRST_LAYERS:
            return None
        first, _ = projection_names(self.model.get_submodule(last.module))
        return Place(key, f"{last.module}.{first}", expert=number, position=_FIRST_LAYERS[role])
