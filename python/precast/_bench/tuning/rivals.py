"""The few of a pack's kernels that are worth timing on a problem."""

from __future__ import annotations

from collections import Counter

from precast._bench.examiner import Candidate
from precast._bench.matmul.examiner import POWER_HUNGRY_M
from precast._driver import Device
from precast._operators.moe import flat
from precast._packs.operators import PackedOperator, operators_for
from precast._packs.pack import Pack, shared_site
from precast._packs.tuned import Kernel, Line, Problem
from precast._spec import experts
from precast._spec.errors import UnsupportedError
from precast._spec.expression import evaluate

# These bound the time that a model takes.
MOST_RIVALS, MOST_SLOW_RIVALS = 32, 16  # The second is for many tokens.
MOST_SPLITS = 3  # of one schedule, so that many schedules get their turn
SLOWEST_RIVAL = 2  # times the fastest, by the model

Offers = list[tuple[float, Line]]  # the modelled cost and the fields of each choice


def rivals_for(problem: Line, pack: Pack, device: Device) -> list[Candidate]:
    """The dispatcher's present choice comes first. No kernel that has failed is among them."""
    find_offers = _expert_offers if "routine" in problem else _matmul_offers
    chosen, offers = find_offers(problem, pack, device)
    ranked = [(cost, problem | fields) for cost, fields in sorted(offers, key=lambda item: item[0])]
    present = problem | chosen
    rivals = [present]
    most = MOST_RIVALS if Problem.of(problem).batch < POWER_HUNGRY_M else MOST_SLOW_RIVALS
    splits = Counter[Kernel]()
    for cost, candidate in ranked:
        if len(rivals) == most or cost > SLOWEST_RIVAL * ranked[0][0]:
            break
        splits[kernel := Kernel.of(candidate)] += 1
        if splits[kernel] <= MOST_SPLITS and candidate != present:
            rivals.append(candidate)
    return rivals


def _matmul_offers(problem: Line, pack: Pack, device: Device) -> tuple[Line, Offers]:
    kind = pack.kind(problem["format"], problem["n"], problem["k"])
    plan = shared_site(pack, kind, device.ordinal).plan
    sources = pack.family(kind, device.ordinal)["sources"]

    def fields(schedule: str, split: int) -> Line:
        return {"schedule": schedule, "split": split, "source": sources[schedule]}

    choice, estimates = plan.explain(problem["m"]), plan.estimates(problem["m"])
    offers = [(cost, fields(schedule, split)) for schedule, split, cost in estimates]
    return fields(choice["schedule"], choice["split"]), offers


def _expert_offers(problem: Line, pack: Pack, device: Device) -> tuple[Line, Offers]:
    rows = (row for row in operators_for(pack, device) if row.signature.kind == experts.KIND)
    (row,) = (row for row in rows if row.identity == problem["routine"])
    case = problem["case"]
    values = {size.name: size.default or 0 for size in row.signature.sizes}
    values |= case | {"processors": device.processors}
    failed = row.failed_variants(device)
    offers: Offers = [
        (evaluate(variant.cost, values), {"variant": variant.name, "source": variant.source_hash})
        for number, variant in enumerate(row.row.variants)
        if number not in failed and _can_run(row, number, case, device)
    ]
    chosen = flat.decision_at(row, device, case).variant
    return {"variant": chosen.name, "source": chosen.source_hash}, offers


def _can_run(row: PackedOperator, variant: int, case: dict[str, int], device: Device) -> bool:
    try:
        flat.bind(row, device, case, pinned=variant)
    except UnsupportedError:
        return False  # It is too large for this card.
    return True
