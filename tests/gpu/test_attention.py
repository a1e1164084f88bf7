"""Attention's kernels, against float64. The cases that need no GPU come from support/."""

import os

import pytest

import precast
from precast import _driver
from precast._arrays.device import Lane
from precast._arrays.host import to_numpy
from support.decoder_kernels import formats_of, needs_a_large_gpu, write_late
from support.gpu import torch

# isort: split
from support.attention_batches import VARIANTS, Batch, Format, Turn, nan_tensor, random_batch
from support.attention_cases import *  # noqa: F403
from support.attention_cases import DECODING, MIXED
from support.attention_oracle import assert_attention, assert_same_bits, raw

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

FORMATS = formats_of("attention")
LEADING = [
    Format("bfloat16", "bfloat16", 128),
    Format("bfloat16", "fp8_e4m3", 128),
    Format("float16", "float16", 64),
]
with_every_format = pytest.mark.parametrize("format", FORMATS, ids=str)
with_one_format = pytest.mark.parametrize(
    "format", [f for f in LEADING[:1] if f in FORMATS], ids=str
)


@pytest.fixture(params=[item for item in LEADING if item in FORMATS], ids=str)
def format(request):
    return request.param


@pytest.fixture(params=VARIANTS)
def variant(request):
    return request.param


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


@with_every_format
@pytest.mark.parametrize("sizes", [(1, 1), (1, 16), (1, 200), (16, 16), (200, 200)], ids=str)
def test_one_plain_sequence(batch_of, sizes):
    batch_of(sizes=(sizes,), group=1, kv_heads=1, scales=None).check()


@with_every_format
@pytest.mark.parametrize("seed", range(8))
def test_random_calls(device, format, variant, seed):
    random_batch(device, format, variant, seed).check()


@with_every_format
def test_long_and_ragged_sequences(batch_of, variant):
    queries = (1, 1, 3) if variant == "decode" else (1, 150, 3)
    sizes = tuple((queries[b % 3], int(20_000 * 0.6 ** (5 * b % 12))) for b in range(12))
    batch_of(sizes=sizes, sinks="float32", turn=Turn(k_norm="head")).check()


@pytest.mark.parametrize("window", [None, 1000])
@pytest.mark.parametrize("length", [1023, 4097, 33_000])
def test_one_sequence_that_is_split_over_the_gpu(batch_of, length, window):
    batch_of(sizes=((4, length),), window=window, sinks="float32", spare_rows=9).check()


@with_every_format
@pytest.mark.parametrize("window", [None, 1500])
@pytest.mark.parametrize("sizes", [((200, 20_000),), ((150, 513), (1, 7000), (170, 4000))], ids=str)
def test_few_rows_of_a_prompt_whose_keys_are_cut_into_pieces(device, format, sizes, window):
    options = {"window": window, "sinks": "float32", "spare_rows": 9, "turn": Turn()}
    batch = Batch(device, format, sizes, **options)
    assert_same_bits(batch.check(), batch.run())


def test_a_long_prompt_with_llamas_heads(device, format):
    Batch(device, format, ((1100, 1500),), kv_heads=8, is_packed=False).check()


def test_more_than_a_thousand_sequences(batch_of, variant):
    queries = (1, 1, 0, 2) if variant == "decode" else (1, 1, 0, 11)
    batch_of(sizes=tuple((queries[b % 4], 37 * b % 151) for b in range(1100)), appends=True).check()


def test_128k_tokens_whose_values_have_a_mean_of_one(batch_of):
    batch = batch_of(sizes=((2, 2**17),), scale=0.02, spare_rows=9)
    v = batch.call["v"]
    raw(v).copy_(raw((v.float() + 1).to(v.dtype)))
    batch.check()


@needs_a_large_gpu
@with_one_format
def test_the_last_of_70000_pages_and_rows_that_are_far_apart(batch_of):
    batch = batch_of(sizes=((1, 30), (10, 40)), kv_heads=8, appends=True)
    q, k, v, table = map(batch.call.get, ("q", "k", "v", "page_table"))
    memory = torch.empty(70_000, *k.shape[1:3], 2 * k.shape[3], dtype=k.dtype, device="cuda")
    assert memory.numel() > 2**31
    far_k, far_v = memory.chunk(2, dim=3)
    far_k[-len(k) :], far_v[-len(k) :] = k, v
    far_q, far_out = (memory[first:69_990:6900, :4].flatten(1, 2) for first in (0, 1))
    far_q, far_out = far_q[..., : q.shape[2]].copy_(q), far_out[..., : q.shape[2]]
    expected = batch.check()
    assert_same_bits(batch.run(k=far_k, v=far_v, page_table=table + 70_000 - len(k)), expected)
    assert_same_bits(far_k[-len(k) :], k)
    assert_same_bits(batch.run(q=far_q, out=None), expected)
    assert_same_bits(batch.run(out=far_out), expected)
    del memory, far_k, far_v, far_q, far_out
    torch.cuda.empty_cache()


@pytest.mark.parametrize("appends", [False, True])
def test_a_first_call_in_a_graph_replays_with_other_lengths(batch_of, appends):
    """Sequences that are left out are padding, as in an engine's graph for four."""
    batch = batch_of(sizes=((10, 3000),) * 4, kv_heads=3, page_size=8)
    call, new = batch.call, {}
    if appends:
        new["new_k"], new["new_v"] = torch.randn_like(call["q"][:, :6]).chunk(2, dim=1)
    graph, y = captured(lambda: batch.run(**new))
    for starts, lengths in (
        ((0, 10, 20, 30, 40), (3000, 17, 900, 2999)),
        ((0, 10, 20, 30, 40), (3000, 17, 900, 2999)),
        ((0, 1, 2, 3, 3), (1, 3000, 64, 0)),
        ((0, 0, 0, 0, 0), (0, 0, 0, 0)),
        ((0, 37, 38, 39, 40), (37, 2000, 1, 700)),
    ):
        call["query_starts"].copy_(torch.tensor(starts))
        call["lengths"].copy_(torch.tensor(lengths))
        call["q"].copy_(torch.randn_like(call["q"]))
        graph.replay()
        assert_attention(y, call, f"{batch}: replayed with {starts} and {lengths}")


def test_the_contents_of_scratch_do_not_matter(batch_of):
    batch = batch_of(sizes=((1, 9000), (1, 0), (2, 700), (100, 900)))
    expected, out = batch.check(), torch.empty_like(batch.call["q"])
    torch.cuda.reset_peak_memory_stats()
    batch.run(out=out)
    scratch_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    for byte in (0xFF, 0x00, 0x01, 0x7F):
        out.fill_(torch.nan)
        torch.full((scratch_bytes,), byte, dtype=torch.uint8, device="cuda")  # for torch to reuse
        assert_same_bits(batch.run(out=out), expected, f"scratch full of {byte:#x}")


def test_a_hundred_runs_give_the_same_bits(batch_of):
    batch = batch_of(sizes=((1, 9000), (3, 2000), (100, 900), (1, 5)), turn=Turn())
    expected = batch.check()
    runs = torch.stack([batch.run(out=None, dependent_launch=run % 4 > 0) for run in range(100)])
    assert_same_bits(runs, expected.expand_as(runs))


def test_a_chain_in_which_each_call_reads_the_result_before(batch_of):
    batch = batch_of(sizes=((1, 5000), (2, 300), (100, 900)), turn=Turn(), scale=1.0)

    def chain(wait):
        results = [batch.call["q"]]
        for _ in range(8):
            results.append(batch.run(q=results[-1], out=None))
            wait()
        return torch.stack(results)

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(10**7)  # so that all the launches are queued before the first begins
    assert_same_bits(chain(lambda: None), expected, "on a stream")
    graph, results = captured(lambda: chain(lambda: None))
    for _ in range(3):
        graph.replay()
        assert_same_bits(results, expected, "in a graph")


def test_calls_on_two_streams_at_once(batch_of):
    batches = [batch_of(sizes=((1, 30_000), (100, 4000)), seed=seed) for seed in (0, 1)]
    expected, streams = [batch.check() for batch in batches], [torch.cuda.Stream() for _ in "ab"]
    torch.cuda.synchronize()
    results = []
    for batch, stream in zip(batches, streams, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(5 * 10**6)
            results.append(torch.stack([batch.run(out=None) for _ in range(20)]))
    torch.cuda.synchronize()
    for runs, right in zip(results, expected, strict=True):
        assert_same_bits(runs, right.expand_as(runs))


@pytest.mark.parametrize("format", [item for item in LEADING[1:2] if item in FORMATS], ids=str)
def test_nothing_is_touched_before_the_previous_kernel_ends(batch_of):
    count = len(batch_of.keywords["sizes"])
    for turn in (None, Turn(q_norm="head", k_norm="all")):
        batch = batch_of(turn=turn, key_starts=(3,) * count, sinks="float32")
        expected = batch.check()
        tensors = batch.call | (vars(batch.call["rotary"]) if turn else {}) | {"out": None}
        for name, tensor in tensors.items():
            out = nan_tensor(expected.shape, expected.dtype, "cuda")
            if isinstance(tensor, torch.Tensor) or name == "out":
                write_late(out if name == "out" else tensor)
                assert_same_bits(batch.run(out=out), expected, f"{batch}: {name} came late")


def test_reading_ahead_waits_for_the_new_tokens_and_before_it_writes(batch_of):
    for sizes in (batch_of.keywords["sizes"], ((1, 5000),), ((1, 130),) * 64):
        batch = batch_of(sizes=sizes, turn=Turn(q_norm="head"), sinks="float32")
        for late in ("q", "out"):  # new_k and new_v lie beside q.
            batch.call["q"].neg_()
            new_v = batch.call["new_v"].neg_()
            out = nan_tensor(batch.call["q"].shape, new_v.dtype, "cuda")
            write_late(out if late == "out" else batch.call["q"])
            batch.run(out=out, read_ahead=True)
            assert_same_bits(out, batch.check(), f"{batch}: {late} came late")


def test_layers_that_read_ahead_one_after_another(batch_of):
    sizes = (1, 5000), (2, 300), (1, 17)
    layers = [batch_of(sizes=sizes, turn=Turn(), scale=1.0, seed=seed) for seed in (0, 1)]

    def chain(**options):
        q = layers[0].call["q"]
        for layer in layers * 5:
            q = layer.run(q=q, out=None, **options)
        return q

    expected = chain(dependent_launch=False)
    graph, y = captured(lambda: chain(read_ahead=True))
    for _ in range(3):
        graph.replay()
        assert_same_bits(y, expected)


@with_one_format
def test_small_inputs_may_have_any_strides_but_a_cache_may_not(batch_of):
    def shifted(tensor):
        wider = tensor.new_empty(*tensor.shape[:-1], tensor.shape[-1] + 1)
        return wider[..., 1:].copy_(tensor)

    batch = batch_of(turn=Turn(q_norm="head"))
    expected, call, rotary = batch.check(), batch.call, batch.call["rotary"]
    odd = {name: shifted(call[name]) for name in ("q", "new_k", "new_v")}
    odd["lengths"] = call["lengths"].repeat_interleave(2)[::2]
    odd["rotary"] = precast.Rotary(rotary.table, q_norm=shifted(rotary.q_norm), eps=rotary.eps)
    assert_same_bits(batch.run(**odd), expected)
    for name, tensor in (("k", call["k"]), ("v", call["v"]), ("out", expected)):
        with pytest.raises(precast.InputError, match=f"{name} has a stride of .* multiples of 16"):
            batch.run(**{name: shifted(tensor)})


@with_one_format
@pytest.mark.parametrize("library", ["cupy", "jax", "precast"])
@pytest.mark.parametrize("sizes", [DECODING, MIXED], ids=["decoding", "mixed"])
def test_other_libraries_give_the_same_bits(device, format, library, sizes):
    batch = Batch(device, format, sizes, sinks="float32", appends=library != "jax")
    expected = to_numpy(batch.check(), "y")
    if library == "precast":
        convert = Lane(_driver.device(0), _driver.Stream(_driver.device(0))).upload
    else:
        convert = pytest.importorskip("jax.numpy" if library == "jax" else library).asarray
    tensors = {name: value for name, value in batch.call.items() if torch.is_tensor(value)}
    call = batch.call | {n: convert(to_numpy(t.contiguous(), n)) for n, t in tensors.items()}
    y = precast.attention(**call)
    assert type(y) is type(call["q"])
    assert (to_numpy(y, "y") if library == "jax" else y.get()).tobytes() == expected.tobytes()
