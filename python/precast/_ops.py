"""`explain`: which kernel an operator uses. Pickles name `Choice` in this module."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

from precast import _driver
from precast._operators.matmul.cpu_weight import CpuWeight
from precast._operators.matmul.preparation import PreparedWeight, refuse_unprepared
from precast._operators.moe.cpu import CpuExperts
from precast._operators.moe.flat import decision_at
from precast._operators.moe.gpu import chunk_tokens
from precast._operators.moe.preparation import PreparedExperts
from precast._packs.cpu import processor_name
from precast._spec.errors import InputError
from precast._spec.experts import KIND


@dataclass(frozen=True)
class Choice:
    """What runs at one M. Names of kernels and schedules may change between releases."""

    kernel: str
    schedule: str
    split: int  # how many blocks share a tile's K
    architecture: str
    origin: str  # measured, inherited or modelled; or reference, for NumPy on the CPU
    tuned_gpu: str | None  # where, and at which M, the choice won
    tuned_m: int | None
    pack: str | None = None  # "built-in", or an installed pack's name; None for the reference


_REFERENCE = Choice("numpy", "", 1, "cpu", "reference", None, None)


def explain(weight: PreparedWeight | PreparedExperts, m: int, top_k: int | None = None) -> Choice:
    """Which kernels take `m` rows of x, and where that choice came from. Experts need `top_k`."""
    if isinstance(weight, PreparedExperts):
        slots = _count(top_k, "top_k", "the number of experts for each token")
        return _explain_experts(weight, _count(m, "m", "the number of rows of x"), slots)
    if type(weight) is not PreparedWeight:
        refuse_unprepared(weight)
    if top_k is not None:
        raise InputError("top_k is only for experts: leave it out")
    m = _count(m, "m", "the number of rows of x")
    if (on_cpu := weight._on_cpu) is not None:
        return _cpu_choice(on_cpu, m) if isinstance(on_cpu, CpuWeight) else _REFERENCE
    facts = weight._site.plan.explain(m) | {"pack": weight._site.pack.name}
    return Choice(**{key: value or None for key, value in facts.items()})  # type: ignore[arg-type]


def _cpu_choice(weight: CpuWeight, rows: int) -> Choice:
    packed, (variant, _, record, _) = weight.operator.packed, weight.decision_at(rows)
    origin, processor, tuned_m = "modelled", None, None
    if record is not None:
        processor, tuned_m = record.device, packed.signature.case_of(record.sizes)["rows"]
        is_own = record.is_current and (processor, tuned_m) == (processor_name(), rows)
        origin = "measured" if is_own else "inherited"
    schedule = variant.name.rpartition(f"_{packed.identity['inputs']}_")[2]
    architecture, pack = packed.row.architecture, packed.pack.name
    return Choice(variant.name, schedule, 1, architecture, origin, processor, tuned_m, pack)


def _count(value: Any, name: str, meaning: str) -> int:
    if not hasattr(value, "__index__") or not 1 <= operator.index(value) < 2**31:
        raise InputError(f"{name} is {value!r}: pass {meaning}, from 1 to 2**31 - 1")
    return operator.index(value)


def _explain_experts(experts: PreparedExperts, tokens: int, top_k: int) -> Choice:
    if (on_cpu := experts._on_cpu) is not None:
        if not isinstance(on_cpu, CpuExperts):
            return _REFERENCE
        return _cpu_choice(on_cpu.down, tokens * top_k)
    site, device = experts._site, _driver.device(experts._site.ordinal)
    row = site.offer.rows(device)[0]
    sizes = site.sizes | {"tokens": chunk_tokens(site, tokens, top_k), "top_k": top_k}
    variant, origin, record, _ = decision_at(row, device, sizes)
    gpu, tuned_m = (record.device, record.sizes[0]) if record else (None, None)
    kernel, architecture = f"{KIND}_{site.offer.format}_{variant.name}", row.row.architecture
    return Choice(kernel, variant.name, 1, architecture, origin, gpu, tuned_m, row.pack.name)
