"""A model file raises for the inputs that its program raises for, and for no others."""

import re

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import precast
from precast_build.core.errors import BuildError
from support import check_cases
from support.lowering import Function, build_in_this_process, compiled, lowered, saved
from support.simulator.models import SimulatedModel

pytestmark = pytest.mark.usefixtures("no_gradients")
SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def building_in_this_process(monkeypatch):
    build_in_this_process(monkeypatch)


def assert_raises_as_torch_does(name, run):
    twin, (_, refused, words) = check_cases.Checked(name), check_cases.CASES[name]
    for ids in map(torch.tensor, refused):
        with pytest.raises((IndexError, RuntimeError, ZeroDivisionError)):
            twin(ids)
        with pytest.raises(precast.InputError, match=rf"node \w+: .*{re.escape(words)}"):
            run(ids)
    for ids in map(torch.tensor, [check_cases.GOOD, *check_cases.ALSO_GOOD.get(name, ())]):
        torch.testing.assert_close(run(ids), twin(ids))


@pytest.mark.parametrize(
    "name", [*check_cases.USUAL, *(pytest.param(name, marks=SLOW) for name in check_cases.RARE)]
)
def test_a_model_raises_where_torch_does(tmp_path, name):
    assert_raises_as_torch_does(name, compiled(check_cases.save(name, tmp_path / "m.pt2")))


@SLOW
@pytest.mark.parametrize("name", ["embedding", "branches"])
def test_a_simulated_gpu_raises_where_torch_does(tmp_path, name):
    model = SimulatedModel(lowered(check_cases.save(name, tmp_path / "m.pt2"), "sm_90a")[0])
    assert_raises_as_torch_does(name, lambda ids: model(ids)["output"])


def test_a_bad_id_in_a_later_stage_reaches_the_caller_of_map(tmp_path):
    model = Function(lambda self, x: self.table((x * 2).long()).tanh(), table=nn.Embedding(5, 16))
    stages = {"cuts": ["mul", "embedding"], "devices": ["cpu"] * 3}
    run = compiled(saved(tmp_path, model, torch.ones(3)), **stages)
    results = run.map([torch.ones(3), torch.full((3,), 2.5)])
    torch.testing.assert_close(next(results), model(torch.ones(3)))
    with pytest.raises(precast.InputError, match="node embedding: an id or an index is out of"):
        next(results)


def test_what_is_sure_to_hold_has_no_check(tmp_path):
    def forward(self, x):
        length = x.shape[0]
        torch._check(length <= 8)
        rows = self.table(torch.arange(length)) + self.table(self.places[:length])
        wide = F.interpolate(x[None, None].float(), scale_factor=2, mode="linear")
        return rows + self.table(x.clamp(0, 7)), x // 3, F.pad(wide, (1, 1), "reflect")

    model = Function(forward, table=nn.Embedding(8, 16), places=torch.arange(8).flip(0))
    _, graph = lowered(saved(tmp_path, model, torch.arange(4), {0: Dim("n", min=2, max=8)}), "cpu")
    assert graph.calls and not any(call.failure for call in graph.calls)


@SLOW
def test_a_float_item_is_compared_as_python_does(tmp_path):
    def forward(self, x):
        first = x[0].item()
        torch._check(first > 0.1)
        torch._check(first < 0.7)
        return x + 1

    run = compiled(saved(tmp_path, Function(forward), torch.tensor([0.5])))
    for inside, outward in ((torch.tensor([0.1]), 0.0), (torch.tensor([0.7]), 1.0)):
        assert run(inside) == forward(None, inside)
        with pytest.raises(precast.InputError, match="assertion"):
            run(inside.nextafter(torch.tensor(outward)))


def test_an_assertion_that_no_kernel_can_check_is_refused(tmp_path):
    def forward(self, x):
        torch._check(x.sum().item() % 3 == 0)
        return x + 1

    with pytest.raises(BuildError, match=r"_assert_scalar.* no kernel can work out its condition"):
        lowered(saved(tmp_path, Function(forward), torch.arange(3)), "cpu")


@SLOW
@pytest.mark.parametrize("size", [lambda n: torch.sym_ite(n > 4, n, 2 * n), lambda n: 2**n])
def test_a_size_that_no_kernel_can_work_out_is_refused_at_its_node(tmp_path, size):
    model = Function(lambda self, x: x.new_ones(size(x.shape[0])) + x[0])
    path = saved(tmp_path, model, torch.ones(8), {0: Dim("n", min=2, max=16)})
    with pytest.raises(BuildError, match=r"new_ones.* more than whole-number arithmetic"):
        lowered(path, "cpu")


def test_a_branch_on_sizes_that_tracing_left_as_an_assertion_is_checked(tmp_path):
    model = Function(lambda self, x: x * 2 if x.shape[0] % 2 == 0 else x + 1)
    program = torch.export.export(
        model,
        (torch.ones(8),),
        dynamic_shapes=({0: Dim.AUTO},),
        prefer_deferred_runtime_asserts_over_guards=True,
    )
    torch.export.save(program, tmp_path / "m.pt2")
    run = compiled(tmp_path / "m.pt2")
    assert run(torch.full((4,), 3.0)).tolist() == [6] * 4
    with pytest.raises(precast.InputError, match=r"assertion, .*Mod\(s\d+, 2\).* fails"):
        run(torch.ones(5))
