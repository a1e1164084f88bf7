"""From an exported program to a model file's results, with each target's own kernels."""

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import precast
from precast._packs.cpu import supported_instruction_sets
from precast._survey import lower_file
from precast.torch._graph.archive_weights import load_weights
from precast_build.core.errors import BuildError
from precast_build.packing.build import build_pack
from precast_build.packing.catalog import load_catalog
from precast_build.spec.model_graph import CATALOG_FILE
from support import exported_cases as cases
from support.lowering import BEST, Function, build_in_this_process, compiled, lowered, saved
from support.simulator.models import SimulatedModel

pytestmark = [
    pytest.mark.usefixtures("no_gradients"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]
SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def building_in_this_process(monkeypatch, request):
    """Only the slow tests start children."""
    if not request.node.get_closest_marker("slow"):
        build_in_this_process(monkeypatch)


def assert_right(name, dtype, run):
    for sizes in cases.made(name).sizes:
        assert cases.faults_of(name, sizes, dtype, run) == {}, sizes


@pytest.mark.parametrize(
    ("name", "dtype", "instructions"),
    [
        *((name, "float32", BEST) for name in ("images", "text", "elements")),
        *(pytest.param(n, "float32", BEST, marks=SLOW) for n in ("windows", "rows", "imported")),
        *(pytest.param(name, "float32", BEST, marks=SLOW) for name in ("changes", "rare")),
        pytest.param("images", "bfloat16", BEST, marks=SLOW),
        pytest.param("text", "float16", BEST, marks=SLOW),
        *(
            pytest.param(name, "float32", other, marks=SLOW)
            for other in supported_instruction_sets()[1:]
            for name in ("images", "text", "rows", "elements")
        ),
    ],
)
def test_the_cpu_is_as_exact_as_eager(tmp_path, name, dtype, instructions):
    dtype = getattr(torch, dtype)
    assert_right(name, dtype, compiled(cases.save(name, tmp_path / "m.pt2", dtype), instructions))


@SLOW
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *(("images", "float16"), ("text", "float16"), ("text", "bfloat16")),
        *(("windows", "float32"), ("rows", "float32"), ("elements", "float32")),
        *(("changes", "float32"), ("rare", "float32")),
    ],
)
def test_a_simulated_gpu_is_as_exact_as_eager(tmp_path, name, dtype):
    dtype = getattr(torch, dtype)
    folder, _ = lowered(cases.save(name, tmp_path / "m.pt2", dtype), "sm_90a")
    assert_right(name, dtype, SimulatedModel(folder))


@SLOW
def test_the_kernels_compile_for_arm(tmp_path):
    folder, _ = lowered(cases.save("text", tmp_path / "m.pt2"), "neon")
    assert b"neon_dense_attention_float32_24" in build_pack(load_catalog(folder / CATALOG_FILE), [])


def test_a_transformers_layer_takes_few_launches(tmp_path):
    """q, k and v are one product, and no head is copied on its way into or out of attention."""
    _, graph = lowered(cases.save("text", tmp_path / "m.pt2", torch.float16), "sm_90a")
    check, *others = graph.calls
    assert "an id or an index is out of range" in check.failure
    names = ["formula" if call.operator[1] == "f" else call.operator for call in others]
    attention = ["formula", "linear", "formula", "_dense_attention", "linear"]
    assert names[:8] == [*attention, "formula", "linear", "linear"]


def test_both_targets_write_the_same_outputs(tmp_path):
    _, graph = lowered(cases.save("images", tmp_path / "m.pt2"), "sm_90a", "cpu")
    for target in ("cpu", "cuda"):
        written = {call.operands["y"].buffer for call in graph.calls if call.targets == (target,)}
        assert written >= {port.buffer for port in graph.outputs}


def test_a_cut_ends_an_epilogue(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    path = saved(tmp_path, Function(lambda self, x: self.layers(x), layers=model), torch.ones(2, 8))
    _, graph = lowered(path, "cpu", "sm_90a", cuts=["linear"], devices=["cpu", "cuda"])
    first, *others = graph.calls
    assert (first.nodes, first.targets, first.sizes["epilogue"]) == (("linear",), ("cpu",), "0")
    assert [call.targets for call in others] == [("cuda",), ("cuda",)]
    with pytest.raises(precast.InputError, match=r"no node linear_7 .* such as linear, linear_1"):
        lower_file(path, {}, ["cpu"], tmp_path, ["linear_7"], ["cpu", "cpu"])


def test_all_that_is_unsupported_is_listed_at_once(tmp_path):
    def forward(self, x):
        h = F.dropout(x + torch.rand_like(x), training=True)
        h.reshape(-1)[0] = 1
        return h[:, 1].as_strided((2,), (2,)), x.double().sum(), x.nonzero() * 2

    with pytest.raises(BuildError) as caught:
        lowered(saved(tmp_path, Function(forward), torch.ones(3, 4)), "cpu")
    for line in (
        "aten.rand_like.default at rand_like: its result is random",
        "aten.dropout.default at dropout: it is in training mode: call model.eval()",
        "it updates a tensor that is read under another name: save program.run_decompositions({})",
        "aten.as_strided.default at as_strided",
        "at to: its result is float64",
        "aten.nonzero.default at nonzero: a size or a number depends on the values of a tensor",
    ):
        assert line in str(caught.value)


@pytest.mark.parametrize(
    ("update", "advice"),
    [
        (lambda h: torch.einsum("ii->i", h).zero_(), "make the view"),
        (lambda h: torch.atleast_3d(h).zero_(), "make the view"),
        (lambda h: torch.meshgrid(torch.ones(1), h[0], indexing="ij")[1].zero_(), "make the view"),
        (lambda h: torch._foreach_add_([h], 1), "write a loop"),
    ],
)
def test_an_update_that_a_schema_hides_is_not_lost(tmp_path, update, advice):
    def forward(self, x):
        update(h := x * 2)
        return h + 1

    with pytest.raises(BuildError, match=f"it updates .*: {advice}"):
        lowered(saved(tmp_path, Function(forward), torch.ones(3, 3)), "cpu")


def test_a_split_into_a_varying_number_of_parts_is_refused(tmp_path):
    model = Function(lambda self, x: x.split(3)[-1] + 1)
    with pytest.raises(BuildError, match="its number of parts depends on a dynamic size"):
        lowered(saved(tmp_path, model, torch.ones(8, 4), {0: Dim.AUTO}), "cpu")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_advice_for_updates_in_place_works(tmp_path):
    def forward(self, x):
        h = x * 2
        h[:, 1:3] += x[:, :2]
        h.flatten()[0] = 1
        h.diagonal(1).mul_(3)
        h.view(3, 2, 2).diagonal(-1, -1, 0).neg_()
        return h

    x, path = torch.randn(3, 4), tmp_path / "model.pt2"
    torch.export.save(torch.export.export(Function(forward), (x,)).run_decompositions({}), path)
    torch.testing.assert_close(compiled(path)(x), forward(None, x))


@pytest.mark.filterwarnings("ignore:No complete tensor")
def test_weights_are_read_with_their_strides_and_offsets(tmp_path):
    conv = nn.Conv2d(3, 4, 2).to(torch.bfloat16, memory_format=torch.channels_last)
    model, whole = Function(lambda self, x: self.conv(x), conv=conv), torch.randn(4, 6)
    model.register_buffer("part", whole[1:, ::2])
    model.register_buffer("whole", whole)
    model.register_buffer("unsaved", torch.arange(3), persistent=False)
    found = load_weights(saved(tmp_path, model, torch.ones(1, 3, 2, 2).bfloat16()))
    wanted = dict(model.named_parameters()) | dict(model.named_buffers())
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_gelus_tail_keeps_its_digits_on_the_cpu(tmp_path):
    x = torch.linspace(-4, 4, 1024)
    y = compiled(saved(tmp_path, Function(lambda self, x: F.gelu(x)), x))(x)
    torch.testing.assert_close(y.double(), F.gelu(x.double()), rtol=2e-6, atol=0)


def test_circular_padding_wraps_only_once(tmp_path):
    model = Function(lambda self, x: F.pad(x[None], (2, 2), "circular"))
    _, graph = lowered(saved(tmp_path, model, torch.ones(4), {0: Dim.AUTO}), "cpu")
    assert graph.dimensions[0].least == 2


@SLOW
def test_lone_constants_and_a_divisor_of_zero(tmp_path):
    def forward(self, x):
        return x.index_fill(0, torch.tensor([1]), 0.0), x.long() // 0.0, x / -0.0

    x = torch.tensor([-2.0, 3.0, 0.0])
    results = compiled(saved(tmp_path, Function(forward), x))(x)
    torch.testing.assert_close(results, forward(None, x), equal_nan=True)


def test_the_largest_floats_become_the_right_integers(tmp_path):
    x = torch.tensor([-(2.0**63), -5e18, 5e18, 2.0**63 - 2.0**39])
    assert torch.equal(compiled(saved(tmp_path, Function(lambda _, x: x.long()), x))(x), x.long())


def test_a_loss_that_torch_defines_wrongly_is_refused(tmp_path):
    model = Function(lambda self, x: F.multilabel_margin_loss(x, torch.tensor([[0, 1, -1]])))
    with pytest.raises(BuildError, match="wrong result for targets with -1"):
        lowered(saved(tmp_path, model, torch.ones(1, 3)), "cpu")


def test_a_size_of_1_is_refused_where_tracing_assumed_more(tmp_path):
    model = Function(lambda self, x: x[:, 1] * 2)
    path = saved(tmp_path, model, torch.ones(3, 4), {0: Dim.AUTO, 1: Dim.AUTO})
    _, graph = lowered(path, "cpu")
    least = {item.name: item.least for item in graph.dimensions}
    assert [least[axis] for axis in graph.inputs[0].shape] == [1, 2]


@pytest.mark.parametrize(
    "condition",
    [lambda a, b: a % 2 == 0, lambda a, b: b != 5000, lambda a, b: a * b < 900, lambda a, b: a > b],
)
def test_a_branch_that_the_bounds_do_not_decide_is_refused(tmp_path, condition):
    model = Function(lambda self, x: x * 2 if condition(*x.shape) else x + 1)
    path = saved(tmp_path, model, torch.ones(8, 6), {0: Dim.AUTO, 1: Dim.AUTO})
    with pytest.raises(precast.InputError, match=r"traced for sizes with `.*size\(\).*named Dims"):
        lowered(path, "cpu")


def test_a_branch_that_only_small_sizes_take_raises_the_least(tmp_path):
    model = Function(lambda self, x: x * 2 if x.shape[1] != 5 else x + 1)
    _, graph = lowered(saved(tmp_path, model, torch.ones(8, 9), {1: Dim.AUTO}), "cpu")
    assert [item.least for item in graph.dimensions] == [6]


def test_a_result_whose_extent_comes_from_two_dynamic_sizes(tmp_path):
    model = Function(lambda self, x: F.max_pool2d(F.avg_pool2d(x, 3, 2), 2).flatten(2))
    run = compiled(saved(tmp_path, model, torch.ones(2, 3, 20, 20), {2: Dim.AUTO, 3: Dim.AUTO}))
    for x in (torch.randn(2, 3, 9, 31), torch.randn(2, 3, 40, 11)):
        torch.testing.assert_close(run(x), model(x))


def test_a_definition_that_needs_two_rows_raises_the_least(tmp_path):
    model = Function(lambda self, x: F.interpolate(x[:, :, ::4], x.shape[2:], mode="linear"))
    _, graph = lowered(saved(tmp_path, model, torch.ones(1, 2, 20), {2: Dim.AUTO}), "cpu")
    assert [item.least for item in graph.dimensions] == [5]
    assert all(call.operator.startswith("_f") for call in graph.calls)


def test_a_branch_may_hold_several_conds(tmp_path):
    def twice(t):
        t = torch.cond(t.max() > 1, lambda u: u + 1, lambda u: u - 1, (t,))
        return torch.cond(t.min() > 0, lambda u: u * 2, lambda u: u * 3, (t,))

    model = Function(lambda self, x: torch.cond(x.sum() > 0, twice, lambda t: t * 5, (x,)))
    run = compiled(saved(tmp_path, model, torch.ones(2)))
    for x in torch.tensor([[2.0, 1], [-1, 4], [0.5, 0.25], [1, -3]]):
        assert torch.equal(run(x), model(x))


@SLOW
def test_long_rows_are_sorted_by_merging(tmp_path):
    model = Function(lambda self, x: tuple(x.sort(stable=True, descending=True)))
    run = compiled(saved(tmp_path, model, torch.ones(2, 9), {1: Dim("length", max=5000)}))
    for length in (2, 333, 4096, 5000):
        x = torch.randn(2, length).mul(50).round()
        x[0, ::97] = torch.nan
        torch.testing.assert_close(run(x), model(x), rtol=0, atol=0, equal_nan=True)


@SLOW
def test_what_tvm_lacks_or_gets_wrong_is_listed(tmp_path):
    def forward(self, x):
        return x.kthvalue(2).values, F.avg_pool2d(x.long(), 2, divisor_override=1)

    with pytest.raises(BuildError) as caught:
        lowered(saved(tmp_path, Function(forward), torch.ones(1, 2, 9, 9)), "cpu")
    assert "kthvalue: neither Precast nor TVM's importer knows it" in str(caught.value)
    assert "TVM's importer gives other results for it than torch does" in str(caught.value)


@SLOW
@pytest.mark.parametrize("family", ["llama", "gpt2", "roberta", "convnext", "swin"])
def test_models_of_transformers_compile_as_they_are(tmp_path, family):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 48, "vocab_size": 99, "use_cache": False}
    options = {
        "convnext": {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1]},
        "swin": {"image_size": 32, "embed_dim": 16, "depths": [2], "num_heads": [2]}
        | {"window_size": 4},
    }
    config = transformers.AutoConfig.for_model(family, **options.get(family, sizes))
    model = transformers.AutoModel.from_config(config).eval()

    def inputs(batch, tokens):
        if family in options:
            return {"pixel_values": torch.randn(batch, 3, 32, 32)}
        mask = torch.arange(tokens) < tokens - torch.arange(batch)[:, None]
        return {"input_ids": torch.randint(3, 99, mask.shape), "attention_mask": mask.long()}

    axes = {0: Dim("batch", max=8)} | ({} if family in options else {1: Dim("tokens", max=48)})
    example, path = inputs(3, 11), tmp_path / "model.pt2"
    shapes = dict.fromkeys(example, axes)
    torch.export.save(torch.export.export(model, (), example, dynamic_shapes=shapes), path)
    run = compiled(path)
    for given in (inputs(1, 5), inputs(4, 33)):
        torch.testing.assert_close(run(**given), dict(model(**given)))
