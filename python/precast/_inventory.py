"""What `precast info` says of a pack."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from precast import _driver
from precast._operators import kernels
from precast._operators.routines.precision import inexact_options
from precast._packs.pack import Pack
from precast._packs.tuned import Results
from precast._spec import experts
from precast._spec.expression import readable
from precast._spec.routines import KINDS
from precast._spec.signature import OUTPUT, UPDATED, Operand, Scalar, Signature


def contents_of(pack: Pack) -> dict[str, Any]:
    description = pack.description
    kinds = Counter(signature.kind for signature in _signatures(pack) if signature.kind in KINDS)
    layers = [signature for signature in _signatures(pack) if signature.kind == experts.KIND]
    return {key: description[key] for key in ("cuda", "architectures", "kernels")} | {
        "instruction_sets": description.get("instruction_sets", []),
        "formats": sorted(description["formats"]),
        "experts": sorted({item.attribute_values()["format"] for item in layers}),
        "routines": dict(sorted(kinds.items())),
    }


def pack_facts(pack: Pack) -> dict[str, Any]:
    place = {"name": pack.name, "path": pack.path and str(pack.path), "error": None}
    facts = place | contents_of(pack) | {"choices": pack.description.get("choices", {})}
    routines = [signature for signature in _signatures(pack) if signature.kind in KINDS]
    if inexact := Counter(option for item in routines for option in inexact_options(item)):
        facts["inexact_routines"] = dict(sorted(inexact.items()))
    return facts


def operator_facts(pack: Pack) -> list[dict[str, Any]]:
    """All that a caller must know of each operator but the matmul."""
    return [
        {
            "name": signature.name,
            "kind": signature.kind,
            "pack": pack.name,
            "architectures": architectures,
            "attributes": signature.attribute_values(),
            "sizes": [size._asdict() for size in signature.sizes],
            "operands": list(map(_operand_facts, signature.operands)),
            "scalars": list(map(_scalar_facts, signature.scalars)),
        }
        for signature, architectures in _signatures(pack).items()
    ]


def tuning_facts(packs: Sequence[Pack], gpu_count: int) -> list[dict[str, Any]]:
    """The files of `precast tune` that apply to these packs on the visible GPUs."""
    devices = [_driver.device(ordinal) for ordinal in range(gpu_count)]
    found = {pack.tuned(device): (pack, device) for pack in packs for device in devices}
    return [
        {"pack": pack.name, "gpu": device.name, "path": str(results.path)}
        | {"choices": len(results.winners), "failed": _failure_facts(results)}
        for results, (pack, device) in found.items()
        if results.winners or results.failures
    ]


def _failure_facts(results: Results) -> list[dict[str, Any]]:
    return [
        {"format": kernel.subject.format, "kernel": kernel.name, "error": line["error"]}
        for kernel, line in results.failures.items()
    ]


def print_pack(title: str, pack: Pack, indent: str = "") -> None:
    facts = pack_facts(pack)
    lines = [f"formats: {', '.join(facts['formats']) or 'none'}"]
    if facts["experts"]:
        lines.append(f"experts: {', '.join(facts['experts'])}")
    lines += _decoder_lines(pack)
    if routines := [f"{count} {kind}" for kind, count in facts["routines"].items()]:
        lines.append(f"routines: {', '.join(routines)}")
    if inexact := [f"{n} with {option}" for option, n in facts.get("inexact_routines", {}).items()]:
        lines.append(f"routines that run only where the caller allows it: {', '.join(inexact)}")
    others = (item for item in _signatures(pack) if item.kind not in kernels.KINDS)
    if named := [item for item in others if item.name != item.kind]:
        lines += ["operators:", *(f"  {_call_text(signature)}" for signature in named)]
    if facts["instruction_sets"]:
        lines.append(f"the CPU's instruction sets: {', '.join(facts['instruction_sets'])}")
    if facts["choices"]:
        lines.append("architectures, and where the choices for the catalog's problems came from:")
    for name, counts in facts["choices"].items():
        lines.append(f"  {name}: {', '.join(f'{n} {origin}' for origin, n in counts.items())}")
    heading = f"{title}: {facts['kernels']} kernels, built with CUDA {facts['cuda']}"
    for line in (heading, *(indent + line for line in lines)):
        print("".join(filter(str.isprintable, line)))  # A pack's text must not steer a terminal.


def _decoder_lines(pack: Pack) -> list[str]:
    """A line for each kind that has formats, and one for all the other kinds."""
    signatures = (row.signature for row in pack.operators if row.signature.kind in kernels.KINDS)
    groups = defaultdict(list)
    for title in sorted(set(map(kernels.title_of, signatures))):
        kind, _, format = title.partition(" ")
        groups[kind if format else "a decoder's other steps"].append(format or kind)
    return [f"{heading}: {', '.join(names)}" for heading, names in groups.items()]


def _signatures(pack: Pack) -> dict[Signature, list[str]]:
    """Each with the architectures that it was built for."""
    found = defaultdict(list)
    for row in pack.operators:
        if row.signature.is_public:
            found[row.signature].append(row.architecture)
    return found


def _operand_facts(operand: Operand) -> dict[str, Any]:
    return {
        "name": operand.name,
        "dtype": operand.dtype,
        "shape": list(map(readable, operand.shape)),
        "role": operand.role,
        "optional": operand.is_optional or operand.chosen_by is not None,
        "strided": operand.is_strided,
        "alignment": operand.alignment,
    }


def _scalar_facts(scalar: Scalar) -> dict[str, Any]:
    return scalar._asdict() | {"default": scalar.default and json.loads(scalar.default)}


def _call_text(signature: Signature) -> str:
    """Such as `rms_norm(x: float16[rows, n], eps: float32) -> y: float16[rows, n]`."""

    def text(operand: Operand) -> str:
        words = ["optional"] if operand.is_optional else []
        words += ["updated"] if operand.role == UPDATED else []
        words += [f"{operand.dtype}[{', '.join(map(readable, operand.shape))}]"]
        return f"{operand.name}: {' '.join(words)}"

    given = [text(operand) for operand in signature.operands if operand.role != OUTPUT]
    given += [f"{scalar.name}: {scalar.dtype}" for scalar in signature.scalars]
    outputs = [text(operand) for operand in signature.operands if operand.role == OUTPUT]
    return f"{signature.name}({', '.join(given)}) -> {', '.join(outputs) or 'None'}"
