"""By default every call copies its weights anew. The kernel for that runs in the simulator."""

import ctypes
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from precast._operators.routines.binding import WeightLayout
from precast._operators.routines.operands import operand_names, operands_of
from precast._operators.routines.reference import reference
from precast._spec.routines import signature_of
from precast.torch import _routines, coverage
from precast.torch._graph import copies
from precast_build.operators.matmul.layout import Layout
from precast_build.operators.products.templates import dense_format
from support import weight_changes
from support.compiling import assert_same, check_call, compile_anew, conv_norm, error, made_up_bound
from support.simulator.copying import simulated_copier

CPU = torch.device("cpu")
IMAGE = torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(0))


pytestmark = pytest.mark.usefixtures("no_gradients")


def tensor_at(address, dtype, count):
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype)


def read_tiles(address, dtype, n, k):
    """By the rule of `prepare_codes`, in which a lane writes 16 words of a block."""
    layout = Layout(dense_format(str(dtype).removeprefix("torch.")))
    assert (layout.step_columns, layout.planes, layout.headroom) == (64, (2048,), None)
    tiles, steps = -(-n // 16), -(-k // 64)
    blocks = tensor_at(address, dtype, steps * tiles * 1024).view(steps, tiles, 512, 2)
    weight = torch.empty(tiles, 16, steps, 32, 2, dtype=dtype)
    word, lane = torch.arange(16)[:, None], torch.arange(32)
    byte = (word % 2 * 8 + lane // 4) * 128 + (word // 2 ^ lane // 4) * 16 + lane % 4 * 4
    weight[:, lane // 4 * 2 + word % 2, :, word // 2 * 4 + lane % 4] = blocks[
        :, :, byte // 4
    ].permute(2, 3, 1, 0, 4)
    weight = weight.view(tiles * 16, steps * 64)
    scales = address + layout.row_scales_offset(tiles, steps)
    assert (tensor_at(scales, torch.float32, tiles * 16) == 1).all()
    assert not weight[n:].any() and not weight[:, k:].any()
    return weight[:n, :k]


class Product:
    """A product's kernel, which knows only addresses."""

    def __init__(self, identity, case, layout):
        self.identity, self.case, self.layout = identity, case, layout

    def run(self, values, scratch, scratch_bytes, stream):
        expected = operands_of(self.identity, self.case)
        names = operand_names(signature_of(self.identity), self.case)
        addresses = [v.data_ptr() if isinstance(v, torch.Tensor) else v for v in values]
        given, tensors = dict(zip(names, addresses, strict=True)), {}
        dtype = getattr(torch, self.identity["dtype"])
        if self.layout:
            n = self.case["n"]
            tensors["weight"] = read_tiles(given.pop("weight"), dtype, n, self.case["k"])
            if bias := given.pop("bias"):
                tensors["bias"] = tensor_at(bias, dtype, n)
        for name, address in given.items():
            if address:
                type_name, shape = expected[name]
                tensors[name] = tensor_at(address, getattr(torch, type_name), math.prod(shape))
        y = tensors.pop("y")
        y.copy_(reference(self.identity, self.case, **tensors).flatten())


@pytest.fixture(scope="module")
def copier(tmp_path_factory):
    return simulated_copier(tmp_path_factory.mktemp("copying"))


@pytest.fixture
def pack(copier, monkeypatch):
    """If it `tiles`, its 16-bit linear routines take the templates' layout."""
    pack = SimpleNamespace(tiles=False, launches=copier.launches)

    def bind(identity, case):
        layout = None
        if pack.tiles and identity["kind"] == "linear":
            size = Layout(dense_format(identity["dtype"])).total_bytes(case["n"], case["k"])
            n, k = case["n"], case["k"]
            layout = WeightLayout("tiled", None, 2 * n * k, -(-size // 256) * 256, 2 * n)
        run = Product(identity, case, layout).run
        return _routines.Call(made_up_bound(identity, case, run, layout=layout, copier=copier), CPU)

    def find(identity, *_, **__):
        if identity["kind"] != "chain":
            return SimpleNamespace(bind=lambda case: bind(identity, case))

    monkeypatch.setattr(_routines, "find", find)
    monkeypatch.setattr(_routines, "current_stream", lambda place: 0)
    copier.launches.clear()
    return pack


@pytest.mark.parametrize("change", weight_changes.ALL)
def test_every_write_is_followed(pack, change):
    model = conv_norm()
    compiled = compile_anew(model)
    before = [compiled(IMAGE) for _ in range(2)]
    assert pack.launches == ["copy_one", "copy_many"] and torch.equal(*before)
    change(model)
    assert not torch.allclose(before[0], model(IMAGE))
    for _ in range(2):
        check_call(compiled, model, IMAGE)


class Transposed(nn.Module):
    def __init__(self, k, n):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(k, n) / 8), nn.Parameter(torch.randn(n))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


def mixed_layers():
    """Padded channels, both orders of filters, ragged sizes, a second strip, a lone bias."""
    return nn.Sequential(
        conv_norm(3, 8, 3, padding=1),
        conv_norm(8, 24, (3, 2), bias=False).to(memory_format=torch.channels_last),
        conv_norm(24, 18, 1),
        nn.Conv2d(18, 26, 1, bias=False),
        nn.Flatten(),
        nn.Linear(520, 35),
        nn.BatchNorm1d(35, affine=False),
        Transposed(35, 16),
        nn.Linear(16, 1),
    ).eval()


@pytest.mark.parametrize(
    ("dtype", "tiles", "autocast"),
    [
        (torch.float32, False, False),
        (torch.float16, False, False),
        (torch.float16, True, False),
        (torch.bfloat16, True, False),
        (torch.bfloat16, True, True),
    ],
)
def test_one_launch_copies_every_kind_of_weight(pack, dtype, tiles, autocast):
    pack.tiles, model, x = tiles, mixed_layers(), IMAGE.to(dtype)
    compiled = compile_anew(model if autocast else model.to(dtype))
    with torch.autocast("cpu", dtype, enabled=autocast):
        alone = compiled(x)
        pack.launches.clear()
        together = compiled(x)
    assert pack.launches == ["copy_many"] and torch.equal(alone, together)
    assert not any(row.reason for row in coverage(compiled).rows if row.flops)
    assert error(together, model.float()(x.float())) < 8 * torch.finfo(dtype).eps


def test_batches_are_bounded_and_serve_new_sizes(pack, monkeypatch):
    monkeypatch.setattr(copies, "BATCH_BYTES", 6000)  # two of these layers
    model = nn.Sequential(*(conv_norm(8, 8, padding=1) for _ in range(5)))
    compiled = compile_anew(model, dynamic=True)
    check_call(compiled, model, torch.randn(2, 8, 5, 5))
    pack.launches.clear()
    check_call(compiled, model, torch.randn(3, 8, 4, 4))
    assert pack.launches == ["copy_many"] * 3


def test_modules_that_share_a_graph_have_their_own_weights(pack):
    models = [conv_norm() for _ in range(2)]
    compiled = compile_anew(lambda model, x: model(x))
    for index in (0, 1, 0, 1):
        assert_same(compiled(models[index], IMAGE), models[index](IMAGE))
    assert pack.launches == ["copy_one"] + ["copy_many"] * 3


def test_a_write_inside_the_graph_comes_before_the_copies_that_follow_it(pack):
    first, second = conv_norm(), conv_norm()

    def function(x, alias):
        y = first(x)
        alias.mul_(2)
        return y, second(x)

    compiled = compile_anew(function)
    for _ in range(3):
        assert_same(compiled(IMAGE, second[0].weight.data), (first(IMAGE), second(IMAGE)))


def test_a_weight_that_is_an_argument_is_copied_where_it_is_used(pack):
    compiled = compile_anew(lambda x, weight: F.conv2d(x, weight.sin()))
    for weight in torch.randn(2, 4, 3, 3, 3):
        assert_same(compiled(IMAGE, weight), F.conv2d(IMAGE, weight.sin()))
    assert pack.launches == ["copy_one"] * 2
