"""The torch.compile backend on the pack's float16 routines."""

import copy

import pytest

from support.gpu import require, torch  # first, because it skips this module where there is no GPU

# isort: split
import precast
from precast.torch import Linear, _routines, coverage
from support import weight_changes
from support.compiling import compile_anew, conv_norm, error, left, taken

nn, F = torch.nn, torch.nn.functional

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def routines():
    for kind in ("linear", "conv2d"):
        if _routines.find({"kind": kind, "dtype": "float16"}, torch.device("cuda")) is None:
            pytest.skip(f"the pack has no float16 {kind} routine for this GPU")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = conv_norm(3, 64, 7, stride=2, padding=3)
        self.wide, self.point = conv_norm(64, 64, padding=1), conv_norm(64, 64, 1, bias=False)
        self.head = nn.Linear(64, 1000)

    def forward(self, image):
        skip = F.max_pool2d(self.stem(image).relu(), 3, 2, 1)
        h = self.point(self.wide(skip).relu())
        h += skip
        h = h.relu_()
        return h, self.head(h.view(*h.shape[:2], -1).mean(-1))


def random_image(batch, size=32):
    return torch.randn(batch, 3, size, size, device="cuda", dtype=torch.float16)


def assert_as_good_as_eager(results, model, x):
    exact = copy.deepcopy(model).cpu().float()(x.cpu().float())
    for got, eager, wanted in zip(results, model(x), exact, strict=True):
        assert (got.dtype, got.stride()) == (eager.dtype, eager.stride())
        assert error(got.cpu(), wanted) <= 2 * error(eager.cpu(), wanted)


def capture(compiled, x):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        compiled(x)
    with torch.cuda.graph(graph):
        results = compiled(x)
    return graph, results


@pytest.mark.usefixtures("routines")
def test_dynamic_sizes_and_coverage():
    model = Block().eval().half().cuda()
    compiled = compile_anew(model, dynamic=True, fullgraph=True)
    for batch, size in ((2, 32), (5, 45), (1, 224)):
        x = random_image(batch, size)
        assert_as_good_as_eager(compiled(x), model, x)
    report = coverage(compiled)
    assert report.share == 1, str(report)
    assert set(left(report)) == {"max_pool2d", "mean"}
    assert {row.origin for row in report.rows} <= {"measured", "inherited", "modelled", None}


@pytest.mark.usefixtures("routines")
@pytest.mark.parametrize("change", weight_changes.ALL)
def test_every_write_is_followed(change):
    model, x = Block().eval().half().cuda(), random_image(4)
    compiled = compile_anew(model)
    first = compiled(x)  # which copies the weights one by one
    graph, results = capture(compiled, x)
    graph.replay()
    assert all(map(torch.equal, results, first))
    for part in (model.stem, model.wide):
        change(part)
    model.point[0].weight.data.mul_(2)
    model.head.weight.data.neg_()
    model.head.bias.data.add_(1)
    if change in weight_changes.IN_PLACE:
        graph.replay()
        assert_as_good_as_eager(results, model, x)
    assert_as_good_as_eager(compiled(x), model, x)
    assert not any(row.reason for row in coverage(compiled).rows if row.variant)


@pytest.mark.usefixtures("routines")
@pytest.mark.parametrize(
    ("m", "n", "k"), [(4096, 768, 768), (128, 768, 3072), (1, 1000, 2048), (4096, 1000, 200)]
)
def test_new_and_frozen_copies_give_one_product(m, n, k):
    """Small integers make it exact. The first and the last are laid out for a template."""
    layer = nn.Linear(k, n).half().cuda()
    x = torch.randint(-2, 3, (m, k), device="cuda").half()
    for freeze in (False, True):
        compiled = compile_anew(layer, options={"freeze": freeze})
        for _ in range(2):
            for tensor in (layer.weight, layer.bias):
                tensor.copy_(torch.randint(-2, 3, tensor.shape))
            exact = F.linear(x.double(), layer.weight.double(), layer.bias.double())
            assert torch.equal(compiled(x), exact.half())
        assert coverage(compiled).share == 1


def test_a_cast_rounds_in_a_norm():
    def norm(x, weight):
        h = x.float()
        return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-5)).half()

    x, weight = (torch.randn(size, device="cuda").half() for size in ((128, 576), 576))
    compiled = compile_anew(norm)
    y = compiled(x, weight)
    if not taken(coverage(compiled)):
        pytest.skip("the pack has no float16 RMSNorm for this GPU")
    # Only the order of the mean's sum differs. Without the rounding, a quarter would.
    assert (y != norm(x, weight)).float().mean() < 0.01
    torch.testing.assert_close(y, norm(x, weight), rtol=2**-9, atol=2**-24)


@pytest.mark.parametrize("name", ["dense_channel_float16", "uint4f_g128_float16"])
def test_layers_whose_kernels_have_another_name_than_their_type(name):
    require(name)
    weight = precast.quantize(torch.randn(64, 256), "float16", group_size=None)
    if name.startswith("uint4f"):
        codes, terms = torch.randint(0, 16, (64, 256)), torch.rand(2, 64, 2)
        weight = precast.QuantizedWeight.from_codes(codes, *terms, dtype="uint4", group_size=128)
    layer = Linear.from_weight(weight, device="cuda", dtype=torch.float16)
    x, compiled = torch.randn(3, 256, device="cuda").half(), compile_anew(layer)
    assert torch.equal(compiled(x), layer(x))
    assert name.startswith(coverage(compiled).rows[0].identity["format"])


@pytest.mark.usefixtures("routines")
def test_a_captured_graph_reads_new_inputs_and_refreshed_frozen_weights():
    model, x = Block().eval().half().cuda(), random_image(4)
    compiled = compile_anew(model, options={"freeze": True})
    graph, results = capture(compiled, x)
    x.copy_(random_image(4))
    graph.replay()
    assert_as_good_as_eager(results, model, x)
    model.load_state_dict(Block().state_dict())
    expected = compiled(x)  # which refreshes the folded weights
    graph.replay()
    assert_as_good_as_eager(results, model, x)
    assert all(map(torch.equal, results, expected))


@pytest.mark.usefixtures("routines")
def test_an_encoder_layer():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(768, 3072), nn.Linear(3072, 768)
            self.norm = nn.LayerNorm(768, 1e-12)

        def forward(self, x):
            return (self.norm(self.down(F.gelu(self.up(x))) + x),)

    model = Layer().half().cuda()
    x = torch.randn(128 * 768 + 1, device="cuda").half()[1:].view(1, 128, 768)  # misaligned
    compiled = compile_anew(model)
    graph, results = capture(compiled, x)
    graph.replay()
    assert_as_good_as_eager(results, model, x)
    assert taken(coverage(compiled))[:2] == ["linear gelu", "linear add"]


def test_quantised_layers_take_their_epilogues():
    require("int4_g128_float16")
    gate, up, down = (Linear.from_linear(nn.Linear(256, 256).half().cuda()) for _ in range(3))

    def mlp(x):
        return x + down(F.silu(gate(x)) * up(x))

    x, compiled = torch.randn(2, 9, 256, device="cuda").half(), compile_anew(mlp)
    graph, result = capture(compiled, x)
    graph.replay()
    assert error(result, mlp(x).float()) < 2**-10
    assert [row.source for row in coverage(compiled).rows] == ["template"] * 3


def test_attention_with_a_shared_mask_and_shared_heads():
    def attend(q, k, v, mask):
        k, v = (
            [t[:, :, None].expand(2, 3, 3, 128, 64).reshape(q.shape) for _ in "ab"] for t in (k, v)
        )
        return [F.scaled_dot_product_attention(q, *pair, mask) for pair in zip(k, v, strict=True)]

    q, k, v = (torch.randn(2, 128, n, 64, device="cuda").half().transpose(1, 2) for n in (9, 3, 3))
    mask = torch.ones(2, 1, 128, 128, device="cuda", dtype=torch.bool).tril()
    mask[0, :, :, :4] = False  # padding on the left, whose rows attend to nothing
    exact = attend(q.float(), k.float(), v.float(), mask)[0][:, :, 4:]
    eager = attend(q, k, v, mask)[0]
    for got in compile_anew(attend)(q, k, v, mask):
        assert got.isfinite().all()
        assert error(got[:, :, 4:], exact) <= 2 * error(eager[:, :, 4:], exact)
