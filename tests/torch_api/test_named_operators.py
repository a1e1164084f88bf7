"""`precast.torch.operator` on CPU tensors, with plain torch in place of the launch."""

import math
import os
import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad

import precast.torch
from precast import InputError, UnsupportedError
from precast._operators.named.call import Operator
from precast_build.spec.signature import (
    OUTPUT,
    UPDATED,
    Attribute,
    Operand,
    Scalar,
    Signature,
    Size,
)
from support.routine_packs import TWICE, launch, operator, routine, variant, write_pack

IS_TORCH_2_4 = torch.__version__ < "2.5"
ROWS, N = Size("rows", varies=True), Size("n")
X = Operand("x", "float32", ("rows", "n"))
STATE = Operand("state", "float32", ("rows", "n"), UPDATED)
Y = Operand("y", "float32", ("rows", "n"), OUTPUT)
MIXED = (
    X,
    Operand("bias", "float32", ("n",), is_optional=True),
    STATE,
    Y,
    Operand("best", "int64", ("rows 1 + 2 / 1 max",), OUTPUT),
)
SCALARS = (Scalar("eps", "float32", "1e-05"), Scalar("shift", "int32"))
SIGNATURES = {
    "scale": ((X, Y), (Scalar("factor", "float32", "2"), Scalar("least", "float32", "-Infinity"))),
    "bump": ((STATE, X), (Scalar("step", "int64", "-1"),)),
    "mixed": (MIXED, SCALARS),
    "fill": ((Y,), ()),
}


def scale(x, y, factor, least):
    return (x * factor).clamp(min=least)


def bump(state, x, step):
    state.add_(x * step)


def mixed(x, bias, state, y, best, eps, shift):
    y = x * state + eps + (0 if bias is None else bias)
    state.add_(x)
    return y, x[::2].argmax(1) + shift


def stand_in(found, first):
    """As strict about memory as the kernels are."""

    def run(first, values):
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        if any(not tensor.is_contiguous() or tensor.data_ptr() % 16 for tensor in tensors):
            raise InputError("an operand must be contiguous and aligned")
        if len({tensor.data_ptr() for tensor in tensors}) < len(tensors):
            raise InputError("an operand overlaps another")
        with torch.no_grad():
            return {"scale": scale, "bump": bump, "mixed": mixed}[found.name](*values)

    return run


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    only = variant("only", launch("total", "1", "1", "1"))
    own = [
        operator(Signature(name, "custom", (), (ROWS, N), scalars, operands), only)
        for name, (operands, scalars) in SIGNATURES.items()
    ]
    products = [
        routine({"kind": "conv2d", "dtype": "float16"}, only),
        routine({"kind": "conv2d", "dtype": "bfloat16"}, only),
        routine({"kind": "batch_matmul", "dtype": "float16", "transposed": True}, only),
        routine({"kind": "batch_matmul", "dtype": "float16", "transposed": False}, only),
    ]
    path = tmp_path_factory.mktemp("named") / "made.pack"
    return str(write_pack(path, *own, *products, routine(TWICE, only)))


@pytest.fixture
def get(pack, monkeypatch):
    monkeypatch.setattr(Operator, "_call_for", stand_in)
    torch._dynamo.reset()
    with torch.enable_grad():
        yield lambda name, **settings: precast.torch.operator(name, pack=pack, **settings)


def randoms(count, rows=5, n=4):
    generator = torch.Generator().manual_seed(rows)
    return [torch.randn(rows, n, generator=generator) for _ in range(count)]


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("name", "schema"),
    [
        ("scale", "(Tensor x, float factor=2., float? least=None) -> Tensor"),
        ("bump", "(Tensor(a0!) state, Tensor x, SymInt step=-1) -> ()"),
        (
            "mixed",
            "(Tensor x, Tensor? bias=None, Tensor(a2!)? state=None, float eps=1e-05, "
            "SymInt? shift=None) -> (Tensor, Tensor)",
        ),
    ],
)
def test_the_schema_follows_the_signature(get, name, schema):
    assert get(name)._schema == torch._C.parse_schema(get(name).name() + schema)


def test_equal_requests_give_one_operator(get):
    assert get("conv2d", dtype=torch.float16, stride=(1, 2)) is get(
        "conv2d", stride=[1, 2], dtype="float16"
    )
    assert get("conv2d", stride=2) is not get("conv2d")


def write_scale(path, *operands, kernel="only", scalars=()):
    """A pack whose `scale` has each of these pairs of an input and an output."""
    only = variant(kernel, launch("total", "1", "1", "1"))
    signatures = (
        Signature("scale", "custom", (Attribute("dtype", x.dtype),), (ROWS, N), scalars, (x, y))
        for x, y in operands
    )
    written = write_pack(path.with_suffix(".new"), *(operator(item, only) for item in signatures))
    return precast.torch.operator("scale", pack=written.replace(path))


def test_the_name_changes_with_all_that_a_trace_holds(tmp_path):
    path = tmp_path / "mine.pack"
    half_x, half_y = (item._replace(dtype="float16") for item in (X, Y))
    first = write_scale(path, (X, Y))
    assert write_scale(path, (X, Y), kernel="tuned") is first
    assert write_scale(path, (X, Y), (half_x, half_y)) is first
    others = [
        write_scale(path, (X, Y._replace(shape=("rows",)))),
        write_scale(path, (X, half_y)),
        write_scale(path, (X, Y), (half_x, Y)),
        write_scale(path, (X, half_y), (half_x, half_y)),
        write_scale(path, (X._replace(role=UPDATED), Y)),
        write_scale(path, (X, Y), scalars=(Scalar("factor", "float32", "2"),)),
        write_scale(path, (X, Y), scalars=(Scalar("factor", "float32", "3"),)),
    ]
    assert len({item.name() for item in (first, *others)}) == 8
    assert others[0](meta(5, 4)).shape == (5,)
    assert others[1](meta(5, 4)).dtype == torch.float16


def test_what_torch_cannot_express_is_refused(get):
    with pytest.raises(UnsupportedError, match="fill has only outputs"):
        get("fill")
    x, y = randoms(2)
    with pytest.raises(InputError, match="has no `out`"):
        get("scale")(x, out=y)


@pytest.mark.parametrize("name", ["scale", "bump", "mixed"])
def test_opcheck(get, name):
    x, state = randoms(2)
    arguments = {"scale": (x,), "bump": (state, x, 3), "mixed": (x, None, state, 0.5, 2)}
    assert set(torch.library.opcheck(get(name), arguments[name]).values()) == {"SUCCESS"}


def test_opcheck_finds_autograd_registered(get):
    x, state = randoms(2)
    arguments = (x.requires_grad_(), None, state, 0.5, 2)
    report = torch.library.opcheck(get("mixed"), arguments, test_utils="test_autograd_registration")
    assert report == {"test_autograd_registration": "SUCCESS"}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
def test_defaults_are_the_same_with_and_without_the_dispatcher(get, mode):
    x = torch.tensor([[-math.inf, 1.0]], requires_grad=True)
    with mode():
        assert get("scale")(x).tolist() == [[-math.inf, 2.0]]
        assert get("scale")(x, 3, None).tolist() == [[-math.inf, 3.0]]
        assert get("scale")(least=0.5, x=x).tolist() == [[0.5, 2.0]]


def test_any_strides_alignment_and_overlap_will_do(get):
    x, wide = randoms(1, 4, 5)[0].T, randoms(1, 5, 9)[0]
    misaligned = torch.arange(21.0)[1:].view(5, 4)
    assert torch.equal(get("scale")(misaligned), misaligned * 2)
    expected = wide.clone()
    expected[:, 1:5] += x * 3
    get("bump")(wide[:, 1:5], x, 3)
    assert torch.equal(wide, expected)
    get("bump")(wide, wide, 1)
    assert torch.equal(wide, expected * 2)
    with pytest.raises(InputError, match="must be contiguous"):
        get("bump")(torch.zeros(4).expand(5, 4), x)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor", "precast"])
def test_one_compiled_graph_serves_every_size(get, backend):
    ours = [get(name) for name in ("scale", "bump", "mixed")]

    # Inductor of torch 2.4 cannot update a view at a dynamic offset.
    part = slice(None, -1) if IS_TORCH_2_4 else slice(1, None)

    def model(x, state):
        ours[1](state[part], ours[0](x)[part], x.shape[0])
        return ours[2](x, state=state, shift=1)

    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for rows in (5, 8, 13):
        (x, state), (_, expected_state) = randoms(2, rows, 3), randoms(2, rows, 3)
        with torch.no_grad():
            torch.testing.assert_close(compiled(x, state), model(x, expected_state))
        torch.testing.assert_close(state, expected_state)
    assert counter.frame_count == 1


def test_compiled_code_may_be_the_first_to_get_it(get, pack):
    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def model(x):
        return precast.torch.operator("scale", pack=pack, n=x.shape[1])(x, 3.0)

    for n in (7, 11):
        (x,) = randoms(1, n=n)
        assert torch.equal(model(x), x * 3)


LOAD = """
import sys, torch, precast.torch
name, pack, path = sys.argv[1:]
precast.torch.operator(name, pack=pack)
x, state = torch.empty(9, 4, device="meta"), torch.empty(9, 4, device="meta")
print(list(torch.export.load(path).module()(x, state).shape))
"""


@pytest.mark.parametrize(("name", "shape"), [("scale", [9, 4]), ("mixed", [5])])
def test_another_process_loads_an_exported_program(get, pack, tmp_path, name, shape):
    ours = get(name)

    class Model(torch.nn.Module):
        def forward(self, x, state):
            return ours(x + state) if name == "scale" else ours(x, state=state, shift=1)[1]

    rows = {0: torch.export.Dim("rows", min=4, max=1000)}
    program = torch.export.export(Model(), tuple(randoms(2)), dynamic_shapes=(rows, rows))
    torch.testing.assert_close(program.module()(*randoms(2, 8)), Model()(*randoms(2, 8)))
    if name == "mixed" and IS_TORCH_2_4:
        pytest.skip("torch 2.4 cannot load an operator that updates an operand")
    torch.export.save(program, tmp_path / "model.pt2")
    command = [sys.executable, "-c", LOAD, name, pack, tmp_path / "model.pt2"]
    output = subprocess.check_output(command, text=True, env=os.environ | {"PYTHONHASHSEED": "1"})
    assert output == f"{shape}\n"


def test_fake_gpu_tensors_give_a_convolutions_shape(get):
    convolve = get("conv2d", stride=(1, 2), padding=1, epilogue="relu")
    with FakeTensorMode():
        x, weight, gate = (
            torch.empty(shape, dtype=torch.bfloat16, device="cuda")
            for shape in ((2, 9, 9, 8), (16, 3, 5, 8), (2, 9, 4, 16))
        )
        y = convolve(x, weight, gate=gate)
        assert (y.shape, y.dtype, y.device) == (gate.shape, gate.dtype, gate.device)
        with pytest.raises(InputError, match="gate was given, but operand is residual"):
            convolve(x, weight, None, gate, gate)
        with pytest.raises(InputError, match=r"y would have shape \[2, -5, 5, 16\]"):
            get("conv2d", dilation=(7, 1))(x, weight)


def test_attributes_choose_among_products(get):
    x, weight = meta(2, 3, 8, dtype=torch.float16), meta(2, 8, 8, dtype=torch.float16)
    with pytest.raises(InputError, match="several of batch_matmul"):
        get("batch_matmul")(x, weight)
    assert get("batch_matmul", transposed=True)(x, weight[:, :5]).shape == (2, 3, 5)
    assert get("chain")(meta(7)).shape == (7,)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": meta(5, 4, dtype=torch.float16)}, "x is float16, but mixed takes float32"),
        ({"x": meta(20)}, r"x has shape \[20\], but mixed takes 2 axes"),
        ({"bias": meta(3)}, r"bias has shape \[3\], .* of shape \[4\]"),
        ({"bias": torch.zeros(4)}, "bias is on cpu, but the call is on meta"),
        ({"state": None}, "state is missing"),
        ({"shift": None}, "shift is missing"),
    ],
)
def test_tracing_refuses_a_wrong_call(get, changes, message):
    with pytest.raises(InputError, match=message):
        get("mixed")(**{"x": meta(5, 4), "state": meta(5, 4), "shift": 1} | changes)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("written", ["output", "updated", "updated view"])
def test_backward_raises_for_all_that_was_written(get, written, is_compiled):
    scaled, bumped = get("scale"), get("bump")

    def model(x, state):
        if written == "output":
            return scaled(x) + x
        state = state.clone()
        if written == "updated":
            bumped(state, x)
        else:
            bumped(state[1:], x[1:])
        return state + x

    x, state = randoms(2)
    expected = model(x, state)
    if is_compiled:
        model = torch.compile(model, backend="aot_eager", fullgraph=True)
    result = model(x.requires_grad_(), state)
    assert torch.equal(result, expected)
    with pytest.raises(UnsupportedError, match="a gradient was asked of the Precast operator"):
        result.sum().backward()


def test_an_update_spoils_no_other_gradient(get):
    x, state = randoms(2)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        get("bump")(state.requires_grad_(), x)
    assert torch.equal(state, randoms(2)[1])
    changed = state * 2
    get("bump")(changed, x)
    with pytest.raises(UnsupportedError, match="a gradient was asked"):
        changed.sum().backward()


def test_other_derivatives_are_refused(get):
    x, tangent = randoms(2)
    with forward_ad.dual_level(), pytest.raises(UnsupportedError, match="a gradient was asked"):
        get("scale")(forward_ad.make_dual(x, tangent))
    with pytest.raises(UnsupportedError, match="a gradient was asked"):
        torch.func.grad(lambda x: get("scale")(x).sum())(x)
    with pytest.raises(UnsupportedError, match="a gradient was asked"):
        torch.func.jvp(get("scale"), (x,), (tangent,))
