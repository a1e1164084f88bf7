"""The torch.compile backend on the CPU: what it fuses, what it leaves, and that nothing changes."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.profiler import profile

import precast
from precast.torch import Linear, coverage
from support.compiling import (
    assert_same,
    check,
    check_call,
    compile_anew,
    conv_norm,
    error,
    left,
    taken,
)

torch.manual_seed(0)
X, Y, IMAGE = torch.randn(2, 5, 16), torch.randn(2, 5, 16), torch.randn(2, 3, 9, 7)
UP, DOWN, NORM = nn.Linear(16, 16), nn.Linear(16, 16, bias=False), nn.LayerNorm(16)
STEM, CONV = conv_norm(padding=1), conv_norm(8, 8, padding=1, bias=False)
ROW = nn.Parameter(torch.randn(16))

pytestmark = pytest.mark.usefixtures("no_gradients")


def calls_of(function, *inputs):
    """How often each ATen operator runs, once the caches are warm."""
    function(*inputs)
    with profile() as profiler:
        function(*inputs)
    return {event.key: event.count for event in profiler.key_averages()}


def rotate(q, cos, sin):
    half = q.shape[-1] // 2
    return q * cos + torch.cat((-q[..., half:], q[..., :half]), dim=-1) * sin


FUSED = {
    "linear relu": lambda x, y: UP(x).relu(),
    "linear gelu": lambda x, y: F.gelu(UP(x)),
    "linear gelu_tanh": lambda x, y: F.gelu(UP(x), approximate="tanh"),
    "linear hardswish": lambda x, y: F.hardswish(UP(x), True),
    "linear add sigmoid": lambda x, y: torch.sigmoid(y + F.dropout(UP(x), 0.5, False)),
    "linear add add": lambda x, y: DOWN(x) + ROW + y,
    "linear | linear silu mul": lambda x, y: F.silu(UP(x)) * DOWN(x),
    "linear relu | add mul": lambda x, y: (UP(x).relu() + y) * 2,
    "linear | sigmoid mul": lambda x, y: (h := UP(x)) * h.sigmoid(),
    "linear | add neg": lambda x, y: -(UP(x) + y[0]),
    "transposed matmul": lambda x, y: x @ UP.weight.T,
    "matmul relu": lambda x, y: (x @ UP.weight).relu(),
    "addmm": lambda x, y: torch.addmm(ROW, x[0], UP.weight),
    "matmul | div softmax": lambda x, y: (x @ y.transpose(1, 2) / 4).softmax(-1),
    "contiguous | matmul": lambda x, y: x[:, None] @ y.mT.contiguous(),
    "matmul add": lambda x, y: x @ y.new_ones(16, 16).triu() + y,
    "add layer_norm": lambda x, y: NORM(x + y),
    "layer_norm": lambda x, y: F.layer_norm(x, [16]),
    "div rms_norm": lambda x, y: F.rms_norm(x / 1000, [16], ROW),
    "softmax": lambda x, y: F.softmax(x, dim=2),
    "sub div clamp": lambda x, y: (2 / (1 - x)).clamp(-1, 3),
    "clamp pow maximum": lambda x, y: torch.maximum(F.relu6(x) ** 3, y),
    "amax sub exp sum": lambda x, y: (x - x.amax(-1, True)).exp().sum([-1], keepdim=True),
    "abs sqrt": lambda x, y: x[0, 0, 0].abs().sqrt(),
    "mul add": lambda x, y: x * ROW.expand_as(x) + y[:, :1],
    "mul slice neg slice cat mul add": lambda x, y: rotate(x.transpose(0, 1), ROW, y[:, 0]),
}


@pytest.mark.parametrize("partitions", FUSED)
def test_fusion(partitions):
    assert " | ".join(taken(check(FUSED[partitions], X, Y))) == partitions


LEFT = {
    "nothing to fuse": lambda x: x + x,
    "last axis alone": lambda x: x.softmax(1),
    "alpha": lambda x: torch.add(x, x, alpha=2).neg(),
    "works on float64": lambda x: x.double().exp().neg(),
    "too large for float32": lambda x: x * 1e300 + 1,
    "multiplies a vector": lambda x: x @ ROW,
    "is empty": lambda x: NORM(UP(x[:0])),
    "more kernels than it saves": lambda x: x[..., ::2].neg() * x[..., 1::2],
    "one side more": lambda x: F.conv2d(x[None], x[None, :, :2, :3], padding="same"),
    "unknown": lambda x: torch.add(x, 2, x).neg(),
    "no kernel": lambda x: F.dropout(x, 0.5, True),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:This overload of add")
@pytest.mark.parametrize("reason", LEFT)
def test_what_is_left_says_why(reason):
    report = check(LEFT[reason], X)
    assert not taken(report)
    assert reason in str(report)


@pytest.mark.parametrize(
    ("channels", "options", "case"),
    [
        (3, {"kernel": 7, "stride": 2, "padding": 3}, {"channels": 4, "stride": [2, 2]}),
        (
            5,
            {"kernel": (3, 1), "dilation": 2, "padding": "same"},
            {"channels": 8, "padding": [2, 0]},
        ),
        (9, {"kernel": 1, "stride": (2, 1), "bias": False}, {"channels": 9, "kernel": [1, 1]}),
        (3, {"kernel": 1}, {"m": 126, "n": 8, "k": 3}),
    ],
)
def test_convolutions_fold_their_norm(channels, options, case):
    model = nn.Sequential(conv_norm(channels, **options), nn.SiLU(inplace=True))
    (row,) = check(model, torch.randn(2, channels, 9, 7)).rows
    assert row.operators == "conv2d batch_norm silu"
    assert row.case.items() >= case.items()


def test_updates_of_private_values_are_fused():
    def block(x):
        skip = STEM(x)
        h = CONV(skip)
        h += skip
        h.relu_()
        return h

    assert taken(check(block, IMAGE)) == ["conv2d batch_norm", "conv2d batch_norm add relu"]


def update_input(x, y):
    x += UP(y)
    return x.relu_()


def update_between(x, y):
    h, g = UP(x), y.exp()
    x[0].zero_()
    y[1] = 0
    return h.relu(), g * 2 + 1


def update_after_a_read(x, y):
    h = UP(x)
    before = h.view(10, 16)
    return h.relu_().add_(y), before


def update_an_alias(x, y):
    h = F.dropout(x.to(torch.float32), 0.1, False)
    return h.mul_(2).add_(y)


def update_a_view_of_a_convolution(x, y):
    h = STEM(x[None].expand(3, -1, -1, -1).transpose(0, 1))
    h.transpose(1, 2).mul_(2)
    h.view(2, -1)[:, :50] = 0
    return CONV(h), h


def reshape_in_place(x, y):
    h = UP(x).relu()
    g = h * 2 + y
    return h.transpose_(0, 1), g, DOWN(x).unsqueeze_(0), UP(x[0]).t_()


def write_through_out(x, y):
    h = x.exp()
    torch.mul(y, 2, out=x)
    return h + 1


@pytest.mark.parametrize(
    "function",
    [
        *(update_input, update_between, update_after_a_read, update_an_alias),
        *(update_a_view_of_a_convolution, reshape_in_place, write_through_out),
    ],
)
def test_other_updates_keep_their_order_and_effect(function):
    check(function, X, Y)


def test_an_update_of_one_input_is_seen_through_another():
    def function(x, same):
        h = UP(x)
        same.zero_()
        return h.relu()

    x = X.clone()
    assert_same(compile_anew(function)(x, x[:]), UP(X).relu())


@torch.library.custom_op("precast_tests::double", mutates_args=["x"])
def double(x: torch.Tensor) -> None:
    assert x.is_contiguous()
    x.mul_(2)


def test_a_custom_operator_sees_eager_strides_and_its_writes_count():
    def function(x):
        h = STEM(x)
        g = CONV(h)
        double(h)
        return g.relu(), CONV(h)

    report = check(function, IMAGE)
    assert "unknown" in str(report)
    assert sum(row.calls for row in report.rows if row.variant) == 3


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_results_and_views_have_eager_strides(memory_format):
    def function(x):
        h = STEM(x)
        pooled = F.adaptive_avg_pool2d(h, 1)
        flat = h.as_strided([10], [3]), h.permute(0, 2, 3, 1), h.flatten(2)
        return h, pooled, CONV(h * pooled.sigmoid()), flat

    h, _, _, (_, permuted, _) = compile_anew(function)(IMAGE)
    assert permuted.data_ptr() == h.data_ptr()
    check(function, IMAGE.contiguous(memory_format=memory_format))


def test_channels_last_passes_through_other_operators_without_copies(kernels):
    between = (nn.MaxPool2d(2), nn.LeakyReLU(inplace=True), nn.Dropout().eval(), nn.Upsample(6))
    model = nn.Sequential(STEM, *between, CONV, nn.AdaptiveAvgPool2d(2), CONV)
    compiled = compile_anew(model, options={"freeze": True})  # which leaves only copies of images
    check_call(compiled, model, IMAGE)
    calls = calls_of(compiled, IMAGE)
    assert calls["aten::new_empty"] == calls["aten::new_empty_strided"] == 1  # in, and out


def test_a_rotary_embedding_reads_and_writes_transposed_views(kernels):
    q, cos = torch.randn(2, 5, 3, 16).transpose(1, 2), torch.randn(1, 1, 5, 16)
    compiled = compile_anew(rotate)
    check_call(compiled, rotate, q, cos, -cos)
    (row,) = coverage(compiled).rows
    assert row.identity["inputs"] == ["float32[a,b,c,16]", *["float32[1,b,1,16]"] * 2]
    assert row.case == {"a": 2, "b": 5, "c": 3}
    assert not {"aten::new_empty", "aten::new_empty_strided"} & set(
        calls_of(compiled, q, cos, -cos)
    )


def test_misaligned_and_strided_inputs_are_copied(kernels):
    def function(x, y):
        return NORM(UP(x) + y), NORM(y)

    compiled, memory = compile_anew(function), torch.randn(400)
    for start in (0, 1):
        x = memory[start : start + 320].view(2, 5, 32)[..., :16]
        check_call(compiled, function, x, memory[start : start + 160].view(2, 5, 16))
    assert not left(coverage(compiled))


def test_one_graph_serves_every_size_and_reads_floats_when_called():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.scale = STEM, 0.5

        def forward(self, x):
            h = self.stem(x)
            return h.view(len(x.shape) // 4, -1), (h * self.scale + x.shape[2]).tanh()

    model = Model()
    compiled = compile_anew(model, dynamic=True, fullgraph=True)
    check_call(compiled, model, IMAGE)
    with torch.compiler.set_stance("fail_on_recompile"):
        for model.scale, shape in ((0.5, (4, 3, 5, 6)), (-3.0, (4, 3, 5, 6)), (2.0, (3, 3, 8, 4))):
            check_call(compiled, model, torch.randn(shape))
        assert not left(coverage(compiled))
        for model.scale in torch.linspace(3, 4, 20).tolist():
            check_call(compiled, model, IMAGE)
    assert "keeps changing" in left(coverage(compiled))["mul add tanh"]


def test_sizes_that_depend_on_data():
    def function(x):
        return NORM(UP(x[x[..., 0] > 0]).relu())

    compiled = compile_anew(function, fullgraph=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for x in (X, X.abs(), -X.abs()):
            check_call(compiled, function, x)
    assert set(taken(coverage(compiled))) == {"linear relu", "layer_norm"}


def test_only_what_needs_no_gradient_is_taken(kernels):
    frozen, trained = conv_norm().requires_grad_(False), conv_norm(8, 8)
    model = nn.Sequential(frozen, nn.ReLU(), trained)
    compiled = compile_anew(model)
    with torch.enable_grad():
        ours, eager = (
            torch.autograd.grad(m(IMAGE).square().mean(), list(trained.parameters()))
            for m in (compiled, model)
        )
    torch.testing.assert_close(ours, eager)
    report = coverage(compiled)
    assert taken(report) == ["conv2d batch_norm relu"]
    assert "torch.no_grad()" in left(report)["conv2d"]
    assert report.share == pytest.approx(3 * 35 / (3 * 35 + 8 * 15))


def test_a_norm_in_training_mode_updates_its_statistics():
    models = []
    for _ in range(2):
        torch.manual_seed(1)
        models.append(conv_norm().train())
    compiled = compile_anew(models[0])
    assert_same(compiled(IMAGE), models[1](IMAGE))
    assert_same(models[0].state_dict(), models[1].state_dict())
    assert taken(coverage(compiled)) == ["conv2d"]


def test_rms_norm_has_the_default_epsilon_of_float32():
    x = (X / 1000).half()
    norm = nn.RMSNorm(16).half()
    torch.testing.assert_close(compile_anew(norm)(x), norm(x))


def test_autocast_regions():
    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            h = UP(x).relu()
            g = NORM(x)
        return h, DOWN(g)

    compiled = compile_anew(function)
    (h, g), (eager_h, eager_g) = compiled(X), function(X)
    assert_same(g, eager_g)
    assert h.dtype == torch.bfloat16
    assert error(h, UP(X).relu()) <= 2 * error(eager_h, UP(X).relu())
    kinds = [row.identity["dtype"] for row in coverage(compiled).rows if row.variant]
    assert kinds == ["bfloat16", "float32", "float32"]


def test_higher_order_operators_run_in_pytorch_and_count(kernels):
    def function(x):
        return torch.cond(x.sum() > 0, lambda h: DOWN(h), lambda h: h.sin(), (UP(x),))

    report = check(function, X.abs())
    assert (taken(report), report.share) == (["linear"], 0.5)


def test_transforms_and_subclasses_stay_in_pytorch():
    class Marked(torch.Tensor):
        pass

    assert not taken(check(torch.vmap(lambda x: UP(x).relu()), X))
    compiled = compile_anew(lambda x: UP(x).relu())
    assert type(compiled(X.as_subclass(Marked))) is Marked
    assert not taken(coverage(compiled))


def test_coverage_belongs_to_one_compiled_object_across_graph_breaks():
    class Model(nn.Module):
        def forward(self, x):
            h = STEM(x)
            torch._dynamo.graph_break()
            return h.view(2, -1), CONV(h).relu()

    first, second = compile_anew(Model()), Model()
    second.compile(backend="precast")
    check_call(first, Model(), IMAGE)
    with pytest.raises(precast.InputError, match="after calling it"):
        coverage(second)
    for _ in range(3):
        second(IMAGE)
    assert taken(coverage(first)) == ["conv2d batch_norm", "conv2d batch_norm relu"]
    assert [row.calls for row in coverage(first).rows] == [1, 1]
    assert [row.calls for row in coverage(nn.Sequential(second)).rows] == [3, 3]


def test_quantised_layers_take_their_epilogues():
    gate, up, down = (Linear.from_linear(nn.Linear(32, 32).half(), "int4", 32) for _ in range(3))

    def mlp(x):
        return x + down(F.silu(gate(x)) * up(x))

    x, compiled = torch.randn(3, 32).half(), compile_anew(mlp)
    assert error(compiled(x), mlp(x).float()) < 2**-10
    cases = [(row.case["epilogue"], row.case["operand"]) for row in coverage(compiled).rows]
    assert cases == [("none", "none"), ("silu", "gate"), ("none", "residual")]


@pytest.mark.parametrize("backends", ["FLASH_ATTENTION MATH", "FLASH_ATTENTION", "MATH"])
def test_attention_shares_its_mask_and_its_heads(backends):
    def repeat(x):
        return x[:, :, None].expand(2, 2, 3, 5, 16).reshape(2, 6, 5, 16)

    def function(q, k, v, mask):
        for _ in range(2):
            q = F.scaled_dot_product_attention(q, repeat(k), repeat(v), mask, scale=0.3)
        return q

    mask = torch.rand(2, 1, 5, 5) > 0.5
    mask[0, 0, 0] = False
    inputs = (*(torch.randn(2, 5, heads, 16).transpose(1, 2) for heads in (6, 2, 2)), mask)
    with nn.attention.sdpa_kernel([getattr(nn.attention.SDPBackend, n) for n in backends.split()]):
        compiled = compile_anew(function)
        check_call(compiled, function, *inputs)
        calls = calls_of(compiled, *inputs)
    assert calls["aten::masked_fill_"] == 1
    assert ("aten::clone" not in calls) == (backends == "FLASH_ATTENTION MATH")


@pytest.mark.parametrize("alias", ["base", "input"])
def test_a_mask_that_changes_under_another_name_is_not_shared(alias):
    def function(q, mask, other):
        view = (mask if alias == "input" else other)[:, :]
        first = F.scaled_dot_product_attention(q, q, q, view)
        other[:, 0] = False
        return first, F.scaled_dot_product_attention(q, q, q, view)

    def inputs(are_views):
        mask = torch.ones(5, 5, dtype=torch.bool)
        return q, mask, mask[:] if are_views else mask.clone()

    q, compiled = torch.randn(1, 2, 5, 16), compile_anew(function)
    for are_views in (False, True):
        torch.testing.assert_close(compiled(*inputs(are_views)), function(*inputs(are_views)))


def test_a_model_with_no_counted_flops_has_no_share():
    assert check(lambda x: torch.einsum("bik,bjk->bij", x, x), X).share == 0


def test_other_modes_are_refused():
    with pytest.raises(Exception, match=r"no mode 'max-autotune'.*reduce-overhead"):
        compile_anew(UP, mode="max-autotune")(X)
