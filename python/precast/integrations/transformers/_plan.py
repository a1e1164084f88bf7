"""Decides what becomes of each layer and tensor of a checkpoint."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from precast._spec.errors import InputError, UnsupportedError
from precast.checkpoints._tensors import FLOATS, FP8
from precast.integrations.transformers._names import Names, Place
from precast.integrations.transformers._scaled import SUFFIX, possible_scales
from precast.integrations.transformers._sources import Source, log
from precast.torch._float_experts import projection_names
from precast.torch._float_layers import is_plain_linear
from precast.torch._name_patterns import NamePatterns
from precast.torch._pretrained import kept_in_float32


class Piece(NamedTuple):
    """A stored layer's place in a stack of experts."""

    expert: int | None  # None for a whole stack
    position: int  # along N, where gate and up are stored apart
    layer: str


@dataclass
class Plan:
    """Keys are the model's names, and values the checkpoint's."""

    linears: dict[str, str] = field(default_factory=dict)
    experts: dict[str, dict[str, list[Piece]]] = field(default_factory=dict)  # and by parameter
    dequantized: dict[Place, str] = field(default_factory=dict)  # parameters of other modules
    rearranged: list[str] = field(default_factory=list)  # float layers that transformers must load
    scaled: dict[str, str] = field(default_factory=dict)  # activation functions, and AWQ's scales
    taken: set[str] = field(default_factory=set)  # the parameters that transformers leaves to us
    others: list[str] = field(default_factory=list)  # the tensors that it loads
    unused: list[str] = field(default_factory=list)  # the tensors that have no place

    def layers(self) -> set[str]:
        """The stored layers that are read as layers, and not tensor by tensor."""
        stacks = [pieces for module in self.experts.values() for pieces in module.values()]
        experts = {piece.layer for pieces in stacks for piece in pieces}
        return {*self.linears.values(), *self.dequantized.values(), *experts}


def make_plan(model: Any, source: Source, skip: tuple[str, ...]) -> Plan:
    """`model` is on the meta device."""
    plan, names = Plan(), Names(model, source.is_verbatim)
    if source.is_quantized:
        _place_quantized_layers(plan, names, source)
    else:
        _place_float_layers(plan, names, source, NamePatterns(skip + kept_in_float32(model)))

    taken = {f"{name}.{part}" for name in plan.linears for part in ("weight", "bias")}
    for name, parameters in plan.experts.items():
        taken |= {f"{name}.{part}{suffix}" for part in parameters for suffix in ("", "_bias")}
    plan.taken = taken & names.state.keys()
    _place_other_tensors(plan, names, source)
    _share_tied_layers(plan, names)
    if plan.dequantized:
        log.warning(
            "Dequantising %d weights that belong to no plain linear layer, such as %s",
            len(plan.dequantized),
            min(plan.dequantized.values()),
        )
    return plan


def _place_quantized_layers(plan: Plan, names: Names, source: Source) -> None:
    places = {layer: place for layer in source.quantized if (place := names.layer(layer))}
    source.name_modules({layer: p.module for layer, p in places.items() if p.parameter == "weight"})
    for layer, place in places.items():
        if place.steps:
            raise UnsupportedError(
                f"layer {layer!r}: transformers would rearrange it "
                f"({', '.join(sorted(place.steps))}), which its codes do not allow: "
                "load the float model, and quantise that"
            )
        if not _place_layer(plan, names, layer, place):
            plan.dequantized[place] = layer
    # A tool may leave some of a mixture's experts, or one of their projections, as floats.
    floats = {layer: place for layer in source.float_layers() if (place := names.layer(layer))}
    # transformers cannot stack those that it has no converter for.
    unstackable = {p.module for p in floats.values() if p.expert is not None and not p.converter}
    mixtures = unstackable | plan.experts.keys()
    for layer, place in floats.items():
        if place.module in mixtures and not place.steps:
            _place_layer(plan, names, layer, place)
    for name in plan.experts:
        if missing := _missing_projections(plan, names, name):
            raise InputError(
                f"the experts {name} are quantised, but their {min(missing)} is missing: "
                "check that the config fits the files"
            )


def _place_float_layers(plan: Plan, names: Names, source: Source, skip: NamePatterns) -> None:
    ties = names.model.all_tied_weights_keys
    shared = {*ties, *ties.values()}
    for layer in source.float_layers():
        place = names.layer(layer)
        if place is None or skip.matching(place.target):
            continue
        if place.target in shared or f"{place.module}.bias" in shared:
            continue
        if not place.steps:
            _place_layer(plan, names, layer, place)
        elif is_plain_linear(names.model.get_submodule(place.module)):
            # The converter may feed several layers, and names only the first.
            first, *_ = outputs = place.converter.target_patterns
            targets = [place.target.replace(first, output) for output in outputs]
            modules = [t.rpartition(".")[0] for t in targets if not skip.matching(t)]
            plan.rearranged += [
                name for name in modules if is_plain_linear(names.model.get_submodule(name))
            ]
        elif names.is_stack(place):
            log.warning("Leaving %s as floats, since transformers rearranges it", place.target)
    for name in list(plan.experts):
        if _missing_projections(plan, names, name):
            del plan.experts[name]


def _place_layer(plan: Plan, names: Names, layer: str, place: Place) -> bool:
    """Whether the place is one for a linear layer, or for a mixture's."""
    if names.is_stack(place):
        pieces = plan.experts.setdefault(place.module, {}).setdefault(place.parameter, [])
        pieces.append(Piece(place.expert, place.position, layer))
        return True
    if place.parameter == "weight" and is_plain_linear(names.model.get_submodule(place.module)):
        if plan.linears.setdefault(place.module, layer) != layer:
            raise _stored_twice(place.target, plan.linears[place.module], layer)
        return True
    return False


def _missing_projections(plan: Plan, names: Names, name: str) -> set[str]:
    return set(projection_names(names.model.get_submodule(name))) - plan.experts[name].keys()


def _place_other_tensors(plan: Plan, names: Names, source: Source) -> None:
    claimed = {key for layer in plan.layers() for key in source.tensors_of(layer)}
    claimed -= {f"{layer}_bias" for layer in plan.linears.values()}
    for layer in plan.dequantized.values():
        claimed -= set(source.bias_keys(layer))
    functions = possible_scales(names.model) if source.is_quantized else {}
    filled = {place.target: layer for place, layer in plan.dequantized.items()}
    for key in source.tensors:
        if key in claimed:
            continue
        place = names.tensor(key)
        if place is None and key.endswith(SUFFIX) and (scaled := names.tensor(key, functions)):
            plan.scaled[scaled.module] = key
        elif place is None or place.target in plan.taken:
            plan.unused.append(key)
        elif place.converter is None and filled.setdefault(place.target, key) != key:
            raise _stored_twice(place.target, filled[place.target], key)
        else:
            _check_type(key, source, names.state[place.target].is_floating_point())
            plan.others.append(key)


def _check_type(key: str, source: Source, needs_floats: bool) -> None:
    dtype = source.tensors.entry(key).dtype
    if needs_floats and dtype not in (*FLOATS, *FP8, "F64"):
        raise InputError(
            f"{key} is {dtype}, but the model needs floats there: "
            "check that the config has the quantisation settings of these files"
        )


def _share_tied_layers(plan: Plan, names: Names) -> None:
    """A layer that is tied to a quantised one, and is not stored itself, gets the same weight."""
    ties = names.model.all_tied_weights_keys
    tied = {t: s for t, s in ties.items() if s in plan.taken and t not in plan.taken}
    stored = {place.target for key in plan.others if tied and (place := names.tensor(key))}
    for target, origin in tied.items():
        name, origin_name = target.rpartition(".")[0], origin.rpartition(".")[0]
        is_linear = is_plain_linear(names.model.get_submodule(name))
        if is_linear and origin_name in plan.linears and target not in stored:
            plan.linears[name] = plan.linears[origin_name]
            plan.taken.add(target)


def _stored_twice(target: str, first: str, second: str) -> InputError:
    return InputError(f"both {first!r} and {second!r} hold {target}: remove the stale one")
