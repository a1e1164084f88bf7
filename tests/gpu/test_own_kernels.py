"""Users' operators in the pack under test, such as one built from examples/kernels."""

import pytest

from precast import _driver
from precast._bench.check import check_operator
from precast._bench.custom.examiner import CustomExaminer
from precast._bench.named import time_operator
from support.gpu import pack_under_test

PATIENCE = 120  # seconds until a kernel counts as hung


@pytest.fixture
def examiner():
    examiner = CustomExaminer(pack_under_test(), _driver.device(0))
    if not examiner.subjects([]):
        pytest.skip('the pack has no `kind = "custom"` for this GPU: set PRECAST_TEST_PACK to one')
    return examiner


def test_every_variant_on_its_cases_and_on_ragged_ones(examiner):
    """In a worker, so that a kernel that crashes is named, and spoils no other test."""
    reports = []
    omissions = check_operator(
        examiner, [], PATIENCE, lambda *report: reports.append(report), may_run_python=True
    )
    assert (omissions, len(reports)) == ([], len(examiner.subjects([])))
    faults = [f"{operator}: {fault}" for operator, _, faults in reports for fault in faults]
    assert not faults, "\n".join(faults)
    assert all(variants for _, variants, _ in reports)


def test_each_choice_passes_its_check_and_replays_in_a_graph(examiner):
    for _, operator in examiner.subjects([]):
        signature = operator.signature
        case = signature.case_of(min(operator.row.cases))
        settings = signature.attribute_values() | case
        (subject,) = time_operator(signature.name, [examiner.pack], examiner.device, settings)
        assert [timing.case for timing in subject.timings] == [case]
