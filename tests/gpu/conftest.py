"""support.gpu skips whatever imports it where there is no GPU, so the fixtures import it late."""

import pytest

from precast._operators.matmul import preparation


@pytest.fixture(autouse=True)
def prepare_uses_the_pack_under_test(monkeypatch):
    from support.gpu import pack_under_test

    monkeypatch.setattr(preparation, "built_in_pack", pack_under_test)


@pytest.fixture(autouse=True)
def results_on_the_cpu_are_the_oracle(cpu_reference):
    return


@pytest.fixture
def plain_format():
    """What `random_weight` and `prepare` give by default."""
    from support.gpu import require

    require("int4_g128_bfloat16")


@pytest.fixture
def device():
    """With the next two, it is for the cases in support/ that the CPU runs too."""
    return "cuda"


@pytest.fixture
def backend():
    return "inductor"


@pytest.fixture
def preamble():
    from support.gpu import pack_preamble

    return pack_preamble()
