"""The norm, sampling and a decoder's other small kernels, with what only a real GPU shows."""

import numpy as np
import pytest

import precast
from precast._operators.decoder import gather, route, soft_cap
from support.decoder_arrays import floats
from support.decoder_kernels import needs_a_large_gpu, write_late
from support.decoder_part_cases import *  # noqa: F403
from support.gpu import assert_same, on_gpu, pack_under_test, random_x, torch
from support.layers import Layer, kind_of, one_format_for_each_narrow_activation
from support.norm_cases import *  # noqa: F403
from support.norm_cases import assert_norm
from support.sampling_cases import *  # noqa: F403
from support.sampling_cases import FILTERS, assert_as_reference

KINDS = {row.signature.kind for row in pack_under_test().operators}
pytestmark = pytest.mark.skipif(
    not KINDS.issuperset({"rms_norm", "sample", "llm"}), reason="the pack lacks these kernels"
)


def assert_near_reference(y, x, weight):
    """Both are rounded, so they differ by one step at most."""
    right = precast.rms_norm(x.cpu(), weight.cpu())
    steps = y.cpu().view(torch.int16).int() - right.view(torch.int16).int()
    assert steps.abs().max() <= 1 and steps.count_nonzero() <= 1 + steps.numel() // 1000


@pytest.mark.parametrize("format", one_format_for_each_narrow_activation())
def test_a_matmul_of_the_norms_codes_has_the_bits_of_one_that_quantises(format):
    layer = Layer.of_format(format, 520, 1024)
    activation, group_size = layer.activation, kind_of(format).activation_group_size
    if activation == "int4":
        pytest.skip("the norm has no 4-bit result")
    x, weight = random_x(33, 1024), random_x(1024, seed=1)
    codes, scales = precast.rms_norm(x, weight, out_dtype=activation, group_size=group_size)
    whole = precast.matmul(precast.rms_norm(x, weight), layer.ready)
    assert_same(precast.matmul(codes, layer.ready, x_scale=scales), whole)


@needs_a_large_gpu
def test_a_norm_of_more_than_2_to_the_31_elements():
    rows, weight = random_x(4, 4096), random_x(4096, seed=1)
    x, right = rows.repeat(2**17 + 1, 1), precast.rms_norm(rows, weight)
    assert_near_reference(right, rows, weight)
    precast.rms_norm(x, weight, x)
    words = x.view(torch.int64).view(-1, 4096)
    assert (words == right.view(torch.int64).flatten()).all()


def test_a_norm_of_four_axes_that_cannot_be_merged():
    x, residual = (random_x(2, 5, 3, 64, seed=seed).transpose(1, 2) for seed in (0, 1))
    weight, total = random_x(128)[::2], x + residual
    assert precast.rms_norm(x, weight, x, residual=residual) is x
    assert_same(residual, total)
    assert_near_reference(x, total, weight)


@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_arrays_of_other_libraries(library):
    arrays = pytest.importorskip(library)
    x, weight = floats(2, 3, 2, 200, dtype=np.float16), floats(200, dtype=np.float32)
    given = arrays.asarray(x), arrays.asarray(weight)
    y = np.array(precast.rms_norm(*given).tolist(), np.float16)
    assert_norm(y, x, weight)
    codes, scales = precast.rms_norm(*given, out_dtype="int8", group_size=128)
    assert (codes.shape, scales.shape) == (x.shape, (2, 3, 2, 2))
    settings = {"temperature": 1.0, "top_p": 0.8, "seed": 1}
    chosen = precast.sample(arrays.asarray(x[0, 0]), **settings)
    assert chosen.tolist() == precast.sample(x[0, 0], **settings).tolist()


@pytest.mark.parametrize("filters", [*FILTERS, {"top_k": 100_000, "top_p": 0.99}], ids=str)
@pytest.mark.parametrize(
    ("dtype", "vocabulary", "spread"),
    [("float32", 128_256, 4), ("bfloat16", 262_144, 2), ("float16", 50_257, 0.1)],
)
def test_draws_from_real_vocabularies(dtype, vocabulary, spread, filters):
    logits = (floats(4, vocabulary, dtype=np.float32) * spread).astype(dtype)
    assert_as_reference(logits, temperature=0.9, seed=11, counter=7, **filters)
    assert_as_reference(logits)


def test_frequencies_of_many_draws():
    chances, count = np.array([0.1, 0.4, 0.05, 0.25, 0.2]), 200_000
    logits = on_gpu(np.log(chances).astype(np.float32)).expand(count, 5)
    chosen = precast.sample(logits, temperature=1.0, top_p=0.8, seed=0)
    kept = chances * [0, 1, 0, 1, 1] / 0.85
    errors = np.abs(chosen.bincount(minlength=5).cpu().numpy() - count * kept)
    assert (errors <= 4 * np.sqrt(count * kept * (1 - kept))).all()


def chain(table, tokens, weight, dependent_launch=True):
    """Each kernel reads what the one before it wrote, and some overwrite what that one read."""
    options, count = {"dependent_launch": dependent_launch}, len(tokens)
    x, residual = table.new_empty(2, count, table.shape[1])
    ids, shares = tokens.new_empty(count, 4), weight.new_empty(count, 4)
    gather(table, tokens, residual, **options)
    for step in range(8):
        gather(table, tokens, x, 3.0, **options)
        precast.rms_norm(x, weight, x, residual=residual, **options)
        precast.sample(x, tokens, temperature=2, top_k=99, top_p=0.9, seed=step, **options)
    codes, scales = precast.rms_norm(x, weight, out_dtype="int8", group_size=128, **options)
    soft_cap(scales, 0.05, **options)
    route(scales, ids, shares, True, **options)
    return tokens, residual, codes, ids, shares


@pytest.mark.parametrize("count", [1, 64, 700])
def test_a_chain_has_the_same_bits_with_ordinary_launches_and_in_a_graph(count):
    table, weight = random_x(2048, 2048), random_x(2048, dtype=torch.float32)
    tokens, graph = torch.zeros(count, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = chain(table, tokens, weight)
    for seed in range(5):
        start = torch.randint(2048, (count,), generator=torch.manual_seed(seed)).int().cuda()
        right = chain(table, start.clone(), weight, dependent_launch=False)
        tokens.copy_(start)
        graph.replay()
        assert_same(replayed, right)
        assert_same(chain(table, start.clone(), weight), right)


def norm_of(x, residual, weight, scale):
    codes, _ = precast.rms_norm(x, weight, residual=residual, out_dtype="int8", static_scale=scale)
    return codes


def sample_of(logits, temperature, top_p, seed):
    return precast.sample(logits, temperature=temperature, top_p=top_p, seed=seed)


def gather_of(table, rows, out):
    gather(table, rows, out)
    return out


def route_of(logits, ids, weights):
    route(logits, ids, weights, True)
    return ids, weights


def soft_cap_of(logits):
    soft_cap(logits, 0.5)
    return logits


def filled(value, *shape, dtype=None):
    return torch.full(shape, value, dtype=dtype, device="cuda")


OPERANDS = {
    norm_of: lambda: [random_x(8, 512), random_x(8, 512, seed=1), random_x(512), filled(0.1, 1)],
    sample_of: lambda: [random_x(8, 512), filled(2.0, 8), filled(0.7, 8), filled(5, 8)],
    gather_of: lambda: [random_x(8, 512), filled(3, 2, dtype=torch.int32), random_x(2, 512)],
    route_of: lambda: [random_x(8, 64).float(), filled(0, 8, 2).int(), filled(0.0, 8, 2)],
    soft_cap_of: lambda: [random_x(8, 512).float()],
}


@pytest.mark.parametrize("call", OPERANDS)
def test_nothing_is_touched_before_the_previous_kernel_ends(call):
    right = call(*OPERANDS[call]())
    for late in range(len(OPERANDS[call]())):
        operands = OPERANDS[call]()
        write_late(operands[late])
        assert_same(call(*operands), right)
