"""The torch.compile backend on the pack's float16 routines."""

import copy

import pytest

from support.gpu import require, torch  # first, because it skips this module where there is no GPU

# isort: split
from precast.torch import Linear, _routines, coverage
from support.compiling import compile_anew, conv_norm, error, left, taken

nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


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
def test_a_captured_graph_reads_new_inputs_and_refreshed_weights():
    model, x = Block().eval().half().cuda(), random_image(4)
    compiled = compile_anew(model)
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
