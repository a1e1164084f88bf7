"""An installed pack serves real calls. It is a copy of the built-in one, with another catalog."""

import copy
import io
import sys

import pytest

import precast
from precast import _driver
from precast._operators.matmul import preparation
from precast._operators.routines.finding import routines_for
from precast._packs import installed
from precast._packs.pack import built_in_pack
from support.gpu import assert_product, assert_same, random_weight, random_x, torch
from support.pack_files import built_in_bytes, described, install

# isort: split
# These need torch, and so follow the import that skips without it.
import precast.torch
from precast._bench.routines.trial import RoutineTrial, bench_on
from precast._operators.routines.operands import result_shape
from precast.torch._routines import find

N, K = 328, 1152


def forget_packs():
    installed.installed_packs.cache_clear()
    installed.serving_packs.cache_clear()


@pytest.fixture
def install_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "built_in_pack", built_in_pack)

    def install_copy():
        matmuls = [{"formats": ["int4_g128_bfloat16"], "shapes": [[N, K]]}]
        install(tmp_path, mine=described(built_in_bytes(), matmuls=matmuls))
        monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
        forget_packs()

    yield install_copy
    forget_packs()


def test_a_listed_shape_runs_on_it_and_another_does_not(install_copy, plain_format):
    install_copy()
    for n, name in ((N, "mine"), (N + 8, "built-in")):
        ready = precast.prepare(weight := random_weight(n, K))
        for m in (1, 300):
            assert precast.explain(ready, m).pack == name
            assert_product(precast.matmul(x := random_x(m, K), ready), x, weight)


def test_a_layer_keeps_its_pack_until_it_is_prepared_again(install_copy, plain_format):
    first, second, x = random_weight(N, K), random_weight(N, K, seed=1), random_x(5, K)
    old = precast.torch.Linear.from_weight(first, None, "cuda", torch.bfloat16)
    layout = old.layout
    install_copy()
    new = precast.torch.Linear.from_weight(second, None, "cuda", torch.bfloat16)
    assert "of pack mine " in new.layout
    assert_product(new(x), x, second)

    old.load_state_dict(new.state_dict())
    assert old.layout == layout != new.layout
    assert_product(old(x), x, second)
    assert copy.deepcopy(old).layout == new.layout  # as with pickle

    torch.export.save(torch.export.export(new, (x,)), saved := io.BytesIO())
    saved.seek(0)
    assert_same(torch.export.load(saved).module()(x), new(x))


def test_a_listed_routine_runs_on_it(install_copy):
    install_copy()
    device = _driver.device(0)
    if not (entry := next(iter(routines_for(built_in_pack(), device)), None)):
        pytest.skip("the built-in pack has no routines for this GPU")
    identity, case = entry.identity, entry.signature.case_of(entry.row.cases[0])
    with bench_on(device) as bench:
        trial, call = RoutineTrial(bench, entry, case), find(identity, bench.place).bind(case)
        given, dtype = dict(trial.inputs), getattr(torch, identity["dtype"])
        if call.layout is not None:
            given["weight"] = call.lay_out(given["weight"], bias=given["bias"])
        y = torch.full(result_shape(identity, case), torch.nan, dtype=dtype, device=bench.place)
        call(y, **given)
        assert call.pack == "mine"
        assert not trial.wrong_outputs(y)
