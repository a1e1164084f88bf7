"""The GPU tests' reading of racecheck must not excuse a real race."""

from support import racecheck

REPORT = """
========= Error: Race reported between Write access at k+0x10
=========     and Read access at k+0x30 [512 hazards]
=========     and Read access at k+0x0 [8 hazards]
"""
BARRIER = "BAR.SYNC.DEFER_BLOCKING 0x0 "
CODE = {0x0: "LDS R0, [R1]", 0x10: "STS [R1], R0", 0x20: BARRIER, 0x30: "LDS R0, [R2]"}


def test_a_store_then_a_block_wide_barrier_then_a_load_is_excused():
    (_, *after), (_, *before) = racecheck.races(REPORT)
    assert after == [("Write", 0x10), ("Read", 0x30)]
    assert racecheck.is_ordered(CODE, *after)
    assert not racecheck.is_ordered(CODE, *before)
    for change in ({0x10: "LDGSTS [R1], [R4]"}, {0x20: "NOP"}, {0x20: f"{BARRIER}, 0x40"}):
        assert not racecheck.is_ordered(CODE | change, *after)


def test_a_load_then_that_barrier_then_a_store_is_excused_too():
    code = {0x0: "LDS R0, [R1]", 0x10: "@P0 BRA loop", 0x20: BARRIER, 0x30: "STS [R1], R0"}
    accesses = ("Write", 0x30), ("Read", 0x0)
    assert racecheck.is_ordered(code, *accesses)
    assert not racecheck.is_ordered(code | {0x10: BARRIER, 0x20: "@P0 BRA past"}, *accesses)


def test_the_architecture_is_read_from_either_compilers_code():
    flags = '.headerflags @"EF_CUDA_64BIT_ADDRESS {}EF_CUDA_SM90 EF_CUDA_VIRTUAL_SM(EF_CUDA_SM90)"'
    assert racecheck.architecture_of(flags.format("EF_CUDA_ACCELERATORS ")) == "sm_90a"
    assert racecheck.architecture_of(flags.format("")) == "sm_90"
    assert racecheck.architecture_of("\t.target\tsm_100\n") == "sm_100"
