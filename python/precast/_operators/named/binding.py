"""Binds one of a name's candidates to the GPU, the types and the shapes of a call."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from precast import _driver
from precast._operators.named.finding import Settings, ambiguity, are_rivals, given_sizes
from precast._packs.installed import driver_refusal, precedence
from precast._packs.operators import Binding, PackedOperator, operators_for
from precast._packs.pack import built_in_pack
from precast._spec.errors import InputError, UnsupportedError
from precast._spec.signature import OUTPUT, Operand, Signature, Size

# The type and the shape of each operand. An output has None, as has one that was left out.
Layouts = Sequence[tuple[str, tuple[int, ...]] | None]


def open_sizes(signature: Signature, settings: Settings) -> set[str]:
    """The sizes that each call of one binding has of its own."""
    shown = {axis for item in signature.operands if _is_required(item) for axis in item.shape}
    optional = [item for item in signature.operands if item.is_optional and item.role != OUTPUT]
    usual = {size.name for size in signature.sizes if size.default is not None}
    shown |= usual & {axis for item in optional if not item.chosen_by for axis in item.shape}
    varying = {size.name for size in signature.sizes if size.varies}
    return (varying & shown) - given_sizes(signature, settings).keys()


def bind(
    candidates: Sequence[PackedOperator], settings: Settings, ordinal: int, layouts: Layouts
) -> Binding:
    device = _driver.device(ordinal)
    able = runnable(candidates, device)
    if are_rivals(able):
        raise InputError(ambiguity(able))
    suited = with_layouts(able, layouts)
    if len({item.signature.attributes for item in suited}) > 1:
        raise InputError(ambiguity(suited))
    signature = suited[0].signature
    sizes = find_sizes(signature, settings, layouts, open_sizes(signature, settings))
    refusals = []
    for operator in _by_precedence(suited, sizes):
        try:
            return Binding(operator, device, sizes)
        except UnsupportedError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _is_required(operand: Operand) -> bool:
    return operand.role != OUTPUT and not operand.is_optional and operand.chosen_by is None


def runnable(candidates: Sequence[PackedOperator], device: _driver.Device) -> list[PackedOperator]:
    loadable = [item for item in candidates if not driver_refusal(item.pack)]
    if not loadable:
        raise UnsupportedError(driver_refusal(candidates[0].pack))
    able = [item for item in loadable if item in operators_for(item.pack, device)]
    if not able:
        architectures = sorted({item.row.architecture for item in loadable})
        raise UnsupportedError(
            f"{loadable[0].signature.name} has no kernels for cuda:{device.ordinal} "
            f"({device.name}, sm_{device.capability}), only for {', '.join(architectures)}: "
            "build its pack from a catalog whose `architectures` has this GPU's"
        )
    return able


def with_layouts(candidates: list[PackedOperator], layouts: Layouts) -> list[PackedOperator]:
    """Those that take these types and numbers of axes."""
    signature = candidates[0].signature
    for index, layout in enumerate(layouts):
        name = signature.operands[index].name
        if layout is None:
            if all(_is_required(item.signature.operands[index]) for item in candidates):
                raise InputError(f"{name} is missing: {signature.name} needs it")
            continue
        dtype, shape = layout
        wanted = {item: item.signature.operands[index] for item in candidates}
        candidates = [item for item in candidates if wanted[item].dtype == dtype]
        if not candidates:
            dtypes = " or ".join(sorted({operand.dtype for operand in wanted.values()}))
            raise InputError(
                f"{name} is {dtype}, but {signature.name} takes {dtypes} there: convert it"
            )
        ranks = sorted({len(wanted[item].shape) for item in candidates})
        candidates = [item for item in candidates if len(wanted[item].shape) == len(shape)]
        if not candidates:
            raise InputError(
                f"{name} has shape {list(shape)}, but {signature.name} takes "
                f"{' or '.join(map(str, ranks))} axes there: reshape it"
            )
    return candidates


def find_sizes(
    signature: Signature, settings: Settings, layouts: Layouts, left_open: Collection[str] = ()
) -> dict[str, int]:
    """Those that the settings give or the shapes show. The rest have defaults, or are left open."""
    sizes = given_sizes(signature, settings)
    pairs = zip(signature.operands, layouts, strict=True)
    shapes = {operand: layout[1] for operand, layout in pairs if layout}
    for size in signature.sizes:
        if size.name in sizes or size.name in left_open:
            continue
        if (value := _shown_size(size, shapes)) is not None:
            sizes[size.name] = value
        elif size.default is None:
            raise InputError(
                f"no operand's shape shows the size {size.name}: give it, as in "
                f"precast.operator({signature.name!r}, {size.name}=...)"
            )
    return sizes


def _shown_size(size: Size, shapes: Mapping[Operand, tuple[int, ...]]) -> int | None:
    for operand, shape in shapes.items():
        if operand.chosen_by == size.name:
            return size.words.index(operand.name)
        if size.name in operand.shape:
            return shape[operand.shape.index(size.name)]
    return None


def _by_precedence(
    operators: Sequence[PackedOperator], sizes: Mapping[str, int]
) -> list[PackedOperator]:
    by_pack = {item.pack: item for item in operators}
    distances = {pack: item.distance_to_catalog(sizes) for pack, item in by_pack.items()}
    packs = [*(pack for pack in by_pack if pack is not built_in_pack()), built_in_pack()]
    ordered = precedence(packs, lambda pack: distances.get(pack, math.inf))
    return [by_pack[pack] for pack in ordered if pack in by_pack]
