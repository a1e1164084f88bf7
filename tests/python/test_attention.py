"""`precast.attention` on the CPU, against a formula that takes one query and head at a time."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

import precast
from precast._arrays.host import untouched_zeros
from precast._operators.attention import reference
from support.decoder_arrays import angle_table, assert_rounded, bits, floats, indices

pytestmark = pytest.mark.usefixtures("cpu_reference")

PAGE = 4


def exact(q, k, v, causal=True, scale=None, window=None, soft_cap=None, sinks=None):
    """For one sequence: q [Q, heads, D], and k and v [L, KV heads, D]."""
    q, k, v = (array.astype(np.float64) for array in (q, k, v))
    y, group = np.zeros(q.shape), q.shape[1] // k.shape[1]
    for i, head in np.ndindex(q.shape[:2]):
        own = len(k) - len(q) + i
        seen = [j for j in range(len(k)) if j <= own or not causal]
        seen = [j for j in seen if window is None or abs(own - j) < window]
        scores = k[seen, head // group] @ q[i, head] * (scale or q.shape[2] ** -0.5)
        if soft_cap:
            scores = soft_cap * np.tanh(scores / soft_cap)
        total = np.logaddexp.reduce([*scores, -math.inf if sinks is None else float(sinks[head])])
        y[i, head] = np.exp(scores - total) @ v[seen, head // group]
    return y


class Batch:
    """Sequences of (queries, keys) in shuffled pages. Page 0 and every unused slot hold NaN."""

    def __init__(self, *sizes, heads=4, kv_heads=2, size=8, dtype=bfloat16, order=(0, 1, 2, 3)):
        self.starts = np.cumsum([0, *(queries for queries, _ in sizes)], dtype=np.int32)
        self.lengths = indices(*(length for _, length in sizes))
        self.q = floats(int(self.starts[-1]), heads, size, dtype=dtype)
        width = -(-int(self.lengths.max()) // PAGE) + 1
        shape = np.array([len(sizes) * width + 1, PAGE, kv_heads, 2 * size])
        memory = np.full(shape[list(order)], np.nan, dtype).transpose(np.argsort(order))
        self.k, self.v = memory[..., :size], memory[..., size:]
        pages = np.random.default_rng(0).permutation(len(sizes) * width) + 1
        self.table, self.rows = pages.reshape(-1, width).astype(np.int32), []
        for b, length in enumerate(self.lengths.tolist()):
            k, v = floats(2, length, kv_heads, size, dtype=dtype, seed=b + 1)
            self.k[self.places(b, range(length))], self.v[self.places(b, range(length))] = k, v
            self.table[b, -(-length // PAGE) :] = 0
            self.rows.append((k, v))

    def places(self, b, keys):
        keys = np.array(keys, int)
        return self.table[b, keys // PAGE], keys % PAGE

    def run(self, **options):
        where = {"page_table": self.table, "lengths": self.lengths, "query_starts": self.starts}
        return precast.attention(self.q, self.k, self.v, **where | options)

    def exact(self, **options):
        queries = np.split(self.q, self.starts[1:-1])
        pairs = zip(queries, self.rows, strict=True)
        return np.concatenate([exact(q, *rows, **options) for q, rows in pairs])


MIXED = (1, 9), (4, 16), (7, 19), (13, 13), (0, 5), (1, 1)


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": False},
        {"causal": False, "window": 3},
        {"window": 1},
        {"window": 10**30},
        {"scale": 1.5, "soft_cap": 2.0},
        {"sinks": floats(4, dtype=np.float32), "window": 5},
    ],
    ids=lambda options: " ".join(options),
)
def test_decoding_speculation_chunks_and_prompts_in_one_batch(dtype, options):
    batch = Batch(*MIXED, dtype=dtype)
    assert_rounded(batch.run(**options), batch.exact(**options))


@pytest.mark.parametrize("options", [{}, {"window": 3}, {"window": 3, "causal": False}])
def test_a_prompt_that_is_taken_in_pieces(options, monkeypatch):
    monkeypatch.setattr(reference, "_SCORES_AT_ONCE", 200)
    batch = Batch((19, 19), (9, 4))
    assert_rounded(batch.run(**options), batch.exact(**options))


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3), (1, 2, 0, 3), (3, 2, 1, 0)])
def test_any_order_of_the_cache_gives_the_same_bits(order):
    assert bits(Batch(*MIXED, order=order).run()) == bits(Batch(*MIXED).run())


@pytest.mark.parametrize("size", [64, 96, 128, 256])
def test_head_sizes(size):
    batch = Batch((2, 7), size=size)
    assert_rounded(batch.run(), batch.exact())


@pytest.mark.parametrize("kv_heads", [1, 3])
def test_every_group(kv_heads):
    for group in range(1, 17):
        batch = Batch((2, 6), heads=group * kv_heads, kv_heads=kv_heads)
        assert_rounded(batch.run(), batch.exact())


def test_a_sequence_has_the_same_bits_in_any_batch():
    batch = Batch(*MIXED)
    whole = batch.run()
    alone = precast.attention(
        batch.q[None, 5:12], batch.k, batch.v, page_table=batch.table[2:3], lengths=indices(19)
    )
    assert bits(alone) == bits(whole[5:12])


def test_an_encoder_with_views_of_a_fused_projection():
    q, k, v = np.split(floats(2, 6, 8, 16), [4, 6], axis=2)
    y = precast.attention(q, k, v, causal=False)
    for b in range(2):
        assert_rounded(y[b], exact(q[b], k[b], v[b], causal=False))


def test_padding_on_either_side_is_not_read():
    q, (k, v) = floats(2, 6, 2, 8), floats(2, 2, 7, 2, 8)
    k[0, :2] = v[0, :2] = k[:, 6] = v[:, 6] = np.nan
    y = precast.attention(q, k, v, lengths=indices(6, 6), key_starts=indices(2, 0))
    assert not y[0, :2].any()
    assert_rounded(y[0, 2:], exact(q[0, 2:], k[0, 2:6], v[0, 2:6]))
    assert_rounded(y[1], exact(q[1], k[1, :6], v[1, :6]))


def test_nan_and_stale_pages_behind_the_window_are_not_read():
    batch = Batch((2, 19))
    for cache in (batch.k, batch.v):
        cache[batch.places(0, range(13))] = np.nan
    batch.table[0, :3] = 0, -7, 2**31 - 1
    assert_rounded(batch.run(window=5), batch.exact(window=5))


def test_padding_gets_zeros_and_the_same_arrays_take_other_lengths():
    batch = Batch((1, 9), (1, 3), (1, 6), (1, 0))
    out = np.full_like(batch.q, np.nan)
    assert batch.run(out=out, sinks=floats(4)) is out
    assert_rounded(out, batch.exact(sinks=floats(4)))
    assert not out[3].any()

    out[...], batch.lengths[:], batch.starts[:] = np.nan, (5, -1, 0, 0), (0, 1, 2, 0, 0)
    batch.run(out=out)
    assert_rounded(out[:1], exact(batch.q[:1], *(rows[:5] for rows in batch.rows[0])))
    assert not out[1:].any()


def test_the_last_of_70000_pages():
    cache = untouched_zeros((70_000, 16, 8, 2 * 128 * 2)).view(bfloat16)
    assert cache.size > 2**31
    q, (k, v) = floats(1, 1, 8, 128), floats(2, 1, 1, 8, 128)
    cache[-1, :15] = floats(15, 8, 256)
    halves = cache[..., :128], cache[..., 128:]
    where = {"page_table": indices([69_999]), "lengths": indices(16)}
    y = precast.attention(q, *halves, new_k=k, new_v=v, **where)
    assert bits(cache[-1, 15, :, :128]) == bits(k)
    assert_rounded(y[0], exact(q[0], halves[0][-1], halves[1][-1]))


@pytest.mark.parametrize("length", [9, 2**31 - 1, 2**63 - 1])
def test_a_length_beyond_the_table_reads_only_the_table(length):
    batch = Batch((1, 8))
    y = batch.run(page_table=batch.table[:, :2], lengths=np.array([length]))
    assert_rounded(y, batch.exact())


def test_a_page_outside_the_cache_holds_no_keys():
    batch = Batch((1, 12))
    batch.table[0, :2] = -1, len(batch.k)
    assert_rounded(batch.run(), exact(batch.q, *(rows[8:] for rows in batch.rows[0])))


def test_window_and_sinks_with_four_queries_at_every_length():
    batch = Batch(*((4, length) for length in range(4, 20)))
    options = {"window": 8, "sinks": floats(4)}
    assert_rounded(batch.run(**options), batch.exact(**options))


@pytest.mark.parametrize("soft_cap", [None, 50.0])
@pytest.mark.parametrize("sink", [0, 10_000, -10_000, -np.inf])
def test_scores_of_ten_thousand(soft_cap, sink):
    q, v = np.full((1, 4, 1, 4), 100, bfloat16), floats(1, 6, 1, 4)
    k = np.full((1, 6, 1, 4), -50, bfloat16)
    k[0, 4:] = 50
    options = {"soft_cap": soft_cap, "sinks": np.array([sink], np.float32)}
    assert_rounded(precast.attention(q, k, v, **options)[0], exact(q[0], k[0], v[0], **options))


@pytest.mark.parametrize("dtype", [float8_e4m3fn, float8_e5m2])
def test_a_long_fp8_cache_whose_values_have_a_mean_of_one(dtype):
    k_scale, v_scale = np.array([0.3, 0.05], np.float32), np.array(0.25, np.float32)
    q, (k, v) = floats(1, 1, 2, 8), floats(2, 1, 2**17, 2, 8, dtype=np.float32)
    k, v = k.astype(dtype), (4 * (v + 1)).astype(dtype)
    y = precast.attention(q, k, v, k_scale=k_scale, v_scale=v_scale)
    keys, values = k[0].astype(float) * k_scale[:, None], v[0].astype(float) * v_scale
    assert_rounded(y[0], exact(q[0], keys, values))
    assert abs(y.astype(float).mean() - 1) < 0.02


@pytest.mark.parametrize("cache_type", [bfloat16, float8_e4m3fn])
def test_new_tokens_are_rotated_and_stored_as_rope_does(cache_type):
    batch = Batch((1, 9), (3, 6), (1, 0))
    k, v = batch.k.astype(cache_type), batch.v.astype(cache_type)
    new_k, new_v = floats(2, 5, 2, 8)
    rotary = precast.Rotary(angle_table(9, 8), q_norm=floats(8), k_norm=floats(8, seed=1))
    scales = {}
    if cache_type is not bfloat16:
        scales = {"k_scale": np.array([0.5, 2], np.float32), "v_scale": np.array(3, np.float32)}
    batch.k, batch.v, before = k.copy(), v.copy(), (bits(batch.q), bits(new_k))
    fused = batch.run(new_k=new_k, new_v=new_v, rotary=rotary, **scales)
    assert (bits(batch.q), bits(new_k)) == before

    slots = [
        *np.dot((PAGE, 1), batch.places(0, [8])),
        *np.dot((PAGE, 1), batch.places(1, [3, 4, 5])),
    ]
    caches = {"v": new_v, "k_cache": k, "v_cache": v, "slots": indices(*slots, -1)}
    precast.rope(batch.q, new_k, indices(8, 3, 4, 5, 0), rotary, **caches, **scales)
    assert (bits(batch.k), bits(batch.v)) == (bits(k), bits(v))
    assert bits(batch.run(**scales)) == bits(fused)


def test_positions_count_from_the_first_key():
    q, new_k, new_v = floats(3, 1, 5, 2, 8)
    rotary, (k, v) = precast.Rotary(angle_table(3, 8)), np.zeros((2, 1, 5, 2, 8), bfloat16)
    y = precast.attention(q, k, v, key_starts=indices(2), new_k=new_k, new_v=new_v, rotary=rotary)
    precast.rope(q[0, 2:], new_k[0, 2:], indices(0, 1, 2), rotary)
    assert_rounded(y[0, 2:], exact(q[0, 2:], new_k[0, 2:], new_v[0, 2:]))
    assert not k[0, :2].any()


def test_no_queries_or_no_keys():
    q, k = floats(2, 3, 2, 8), floats(2, 5, 2, 8)
    assert precast.attention(q[:, :0], k, k).shape == (2, 0, 2, 8)
    assert precast.attention(q[:0], k[:0], k[:0]).shape == (0, 3, 2, 8)
    assert not precast.attention(q, k[:, :0], k[:, :0]).any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": None}, "without lengths"),
        ({"lengths": [9, 3]}, "lengths is a list"),
        ({"lengths": indices(9)}, r"shape \[2\]"),
        ({"page_table": None}, "2 sequences, but k has 9"),
        ({"query_starts": None}, "pass query_starts"),
        ({"query_starts": indices()}, "is empty"),
        ({"window": 0}, "window is 0"),
        ({"soft_cap": 0}, "above 0"),
        ({"soft_cap": 1e9}, "at most 1000, or leave it out"),
        ({"scale": math.nan}, "finite"),
        ({"sinks": floats(2)}, r"shape \[4\]"),
        ({"k_scale": np.ones(1, np.float32)}, "is for FP8"),
        ({"new_k": floats(2, 2, 8)}, "without new_v"),
        ({"rotary": precast.Rotary(angle_table(9, 8))}, "without new_k"),
        ({"out": floats(2, 4, 8, dtype=np.float16)}, "convert it to bfloat16"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(precast.InputError, match=message):
        Batch((1, 9), (1, 3)).run(**changes)


def test_a_cache_of_bytes_is_to_be_viewed_and_not_converted():
    q, codes = floats(2, 3, 2, 8), np.zeros((2, 5, 2, 8), np.uint8)
    with pytest.raises(precast.InputError, match=r"k is uint8.*a view of it as float8_e4m3fn"):
        precast.attention(q, codes, codes)


def test_heads_that_do_not_divide():
    with pytest.raises(precast.InputError, match="q has 3 heads of size 8, and k has 2"):
        Batch((1, 3), heads=3).run()


def test_a_refused_call_writes_nothing():
    batch, (new_k, new_v) = Batch((1, 3)), floats(2, 1, 2, 8)
    before = bits(batch.k), bits(batch.q)
    with pytest.raises(precast.InputError, match="out overlaps q"):
        batch.run(out=batch.q, new_k=new_k, new_v=new_v)
    assert (bits(batch.k), bits(batch.q)) == before
