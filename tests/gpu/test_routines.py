"""Every routine that the pack holds for this GPU."""

import pytest

from precast import _driver
from precast._bench.check import check_operator
from precast._bench.routines.examiner import RoutineExaminer
from precast._operators.routines.finding import routines_for
from precast._operators.routines.operands import case_text, routine_text
from precast._operators.routines.precision import Precision
from support.gpu import pack_under_test, torch

# isort: split
# These need torch, and so follow the import that skips without it.
from precast._bench.routines.trial import RoutineTrial, bench_on
from precast._operators.routines.operands import result_shape
from precast.torch._routines import find

PATIENCE = 20  # seconds until a kernel counts as hung
ENTRIES = routines_for(pack_under_test(), _driver.device(0))
if not ENTRIES:
    pytest.skip("the pack has no routines for this GPU", allow_module_level=True)


@pytest.fixture
def bench():
    with bench_on(_driver.device(0)) as bench:
        yield bench


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: routine_text(entry.identity))
def test_the_chosen_variants_run_in_a_graph_and_out_of_one(bench, entry):
    """A kernel that nothing has used yet is loaded during the capture."""
    identity, faults = entry.identity, []
    routine = find(identity, bench.place, Precision(tf32=True, fast_math=True))
    for case in map(entry.signature.case_of, entry.row.cases):
        trial, graph = RoutineTrial(bench, entry, case), torch.cuda.CUDAGraph()
        given, dtype = dict(trial.inputs), getattr(torch, identity["dtype"])
        replayed, eager = (
            torch.full(result_shape(identity, case), torch.nan, dtype=dtype, device=bench.place)
            for _ in range(2)
        )
        # torch.cuda.graph would collect garbage for each case, which takes longer than the rest.
        graph.capture_begin()
        try:
            call = routine.bind(case)
            if call.layout is not None:
                given["weight"] = call.lay_out(given["weight"], bias=given["bias"])
            call(replayed, **given)
        finally:
            graph.capture_end()
        graph.replay()
        call(eager, **given)
        if fault := trial.wrong_outputs(eager) or trial.wrong_outputs(replayed):
            faults.append(f"{call.variant}, {case_text(case)}: {fault}")
    assert not faults, "\n".join(faults)


def test_every_variant_on_ragged_cases_with_every_epilogue():
    """In a worker, so that a kernel that crashes is named, and spoils no other test."""
    reports = []
    examiner = RoutineExaminer(pack_under_test(), _driver.device(0))
    skipped = check_operator(examiner, [], PATIENCE, lambda *report: reports.append(report))
    assert (skipped, len(reports)) == ([], len(ENTRIES))
    faults = [f"{routine}: {fault}" for routine, _, faults in reports for fault in faults]
    assert not faults, "\n".join(faults)
    assert all(variants for _, variants, _ in reports)
