"""`precast check` of a decoder's operators, and the programs of docs/attention.md."""

from types import SimpleNamespace

import pytest

from precast import _driver
from precast._bench.decoder.checker import DecoderChecker
from support.decoder_kernels import formats_of
from support.gpu import pack_under_test, require, torch
from support.pages import python_blocks

CHECKER = DecoderChecker(pack_under_test(), _driver.device(0))
SUBJECTS = dict(CHECKER.subjects(()))


@pytest.mark.parametrize("title", SUBJECTS)
def test_check_passes(title):
    faults = []
    channel = SimpleNamespace(announce=id, report=lambda work, fault: faults.append((work, fault)))
    CHECKER.check(SUBJECTS[title], (), channel)
    assert faults
    assert [f"{work['text']}: {fault}" for work, fault in faults if fault] == []


def test_the_programs_of_the_manual():
    if ("bfloat16", "bfloat16", 128) not in formats_of("attention"):
        pytest.skip("the pack lacks their kernels")
    require("int8_channel_int8")
    torch.manual_seed(0)
    exec("\n".join(python_blocks("attention.md")), names := {})
    assert names["y"].is_cuda
    assert names["y"].isfinite().all()
