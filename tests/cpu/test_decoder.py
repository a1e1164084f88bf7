"""The CPU's kernels of a decoder's step against the reference, on seeded cases."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import precast
from precast._operators.matmul.activations import quantize_activations
from precast._spec.dtypes import HALF_TYPES
from precast._spec.epilogues import FUNCTIONS
from support.cpu_cases import assert_within, normal, pick, reference, scattered
from support.decoder_arrays import angle_table, bits

FP8_TYPES = ("float8_e4m3fn", "float8_e5m2")
SEEDS = range(40)


def assert_next_to(result, expected, slack):
    """Both were rounded once, from values that are at most `slack` apart."""
    info, exact = ml_dtypes.finfo(result.dtype), expected.astype(np.float64)
    assert result.dtype == expected.dtype
    assert_array_equal(np.isnan(result.astype(np.float32)), np.isnan(exact))
    is_number = ~np.isnan(exact)
    step = np.abs(exact[is_number]) * float(info.eps) + float(info.smallest_subnormal)
    assert_within(result[is_number], exact[is_number], step + slack)
    assert (result[is_number] != expected[is_number]).sum() <= 2 + result.size // 20


def copies(arrays):
    return {name: a.copy() if isinstance(a, np.ndarray) else a for name, a in arrays.items()}


@pytest.mark.parametrize("seed", SEEDS)
def test_rms_norm(instructions, seed):
    random = np.random.default_rng(seed)
    dtype, n = pick(random, HALF_TYPES), pick(random, (1, 7, 16, 33, 576))
    shape = *pick(random, [(), (1,), (5,), (2, 9), (0,)]), n
    ours = {"x": normal(random, shape, dtype), "eps": pick(random, (0, 1e-6, 0.5))}
    ours["weight"] = normal(random, [n], pick(random, (dtype, "float32")))
    ours["residual"] = pick(random, (None, normal(random, shape, dtype)))
    if dtype == "bfloat16":  # whose squares may be beyond float32
        ours["x"] *= ml_dtypes.bfloat16(pick(random, (1, 1e30, 1e-30)))
    theirs = copies(ours)
    y = precast.rms_norm(**ours, out=pick(random, (None, ours["x"], normal(random, shape, dtype))))
    assert_next_to(y, reference(precast.rms_norm, **theirs), slack=0)
    if ours["residual"] is not None:
        assert bits(ours["residual"]) == bits(theirs["residual"])


@pytest.mark.parametrize("result", ["int8", "fp8_e4m3"])
def test_a_quantised_norm_has_the_codes_of_the_plain_one(instructions, result):
    random = np.random.default_rng(0)
    x, weight = normal(random, (5, 300), "bfloat16"), normal(random, [300], "float32")
    found = precast.rms_norm(x, weight, out_dtype=result, group_size=128)
    expected = quantize_activations(precast.rms_norm(x, weight), result, 128, 0)
    assert list(map(bits, found)) == list(map(bits, expected))


def random_rotary(random, dtype, heads, kv_heads, size, positions):
    def norm(count):
        shape = [pick(random, (size, count * size))]
        return pick(random, (None, normal(random, shape, pick(random, (dtype, "float32")))))

    table = scattered(random, angle_table(positions, pick(random, (2, size // 4 * 2, size))))
    options = {"interleaved": bool(random.integers(2)), "eps": 1e-5}
    return precast.Rotary(table, q_norm=norm(heads), k_norm=norm(kv_heads), **options)


def random_caches(random, dtype, shape):
    """Two caches, and their scales."""
    stored = pick(random, (dtype, dtype, *FP8_TYPES))
    caches = [normal(random, shape, stored) for _ in "kv"]
    if stored == dtype:
        return caches, {}
    shapes = (pick(random, [(), (1,), shape[2:3]]) for _ in "kv")
    scales = (np.array(random.uniform(0.5, 2, item), np.float32) for item in shapes)
    return caches, dict(zip(("k_scale", "v_scale"), scales, strict=True))


def indices(random, values):
    return scattered(random, np.array(values, pick(random, (np.int32, np.int64))))


@pytest.mark.parametrize("seed", SEEDS)
def test_rope(instructions, seed):
    random = np.random.default_rng(seed)
    dtype, tokens, size = (
        pick(random, HALF_TYPES),
        pick(random, (1, 6, 9)),
        pick(random, (6, 40, 64)),
    )
    heads, kv_heads = pick(random, [(1, 1), (6, 2), (2, 3)])
    ours = {"q": normal(random, (tokens, heads, size), dtype)}
    ours["k"] = normal(random, (tokens, kv_heads, size), dtype)
    ours["positions"] = indices(random, random.integers(-1, 21, tokens))
    ours["rotary"] = random_rotary(random, dtype, heads, kv_heads, size, 20)
    if seed % 4:
        (ours["k_cache"], ours["v_cache"]), scales = random_caches(
            random, dtype, (3, 5, kv_heads, size)
        )
        ours |= scales | {"v": normal(random, ours["k"].shape, dtype)}
        ours["slots"] = indices(random, random.permutation(17)[:tokens] - 1)
    theirs = copies(ours)
    precast.rope(**ours)
    reference(precast.rope, **theirs)
    for name in ours.keys() & {"q", "k", "k_cache", "v_cache"}:
        assert_next_to(ours[name], theirs[name], slack=2**-19)


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("stored", FP8_TYPES)
def test_every_value_is_stored_as_the_reference_stores_it(instructions, dtype, stored):
    v = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(1, 1, -1)
    ours = {name: np.zeros_like(v) for name in "qk"} | {
        "v": v,
        "rotary": precast.Rotary(angle_table(1, 2)),
    }
    ours |= {name: np.zeros((1, *v.shape), stored) for name in ("k_cache", "v_cache")}
    ours |= {name: np.zeros(1, np.int32) for name in ("positions", "slots")}
    theirs = copies(ours)
    precast.rope(**ours)
    reference(precast.rope, **theirs)
    assert_array_equal(ours["v_cache"].astype(np.float32), theirs["v_cache"].astype(np.float32))


def random_attention(random):
    dtype, size = pick(random, HALF_TYPES), pick(random, (6, 40, 64, 128))
    heads, kv_heads = pick(random, [(1, 1), (6, 2), (3, 3)])
    count, is_paged = pick(random, (1, 2, 4)), bool(random.integers(3))
    page_size, width = pick(random, [(1, 50), (5, 12), (16, 4)]) if is_paged else (50, 1)
    (k, v), call = random_caches(random, dtype, (count * width, page_size, kv_heads, size))
    call |= {"k": k, "v": v, "causal": bool(random.integers(4))}
    if random.integers(2):
        starts = np.cumsum(
            [pick(random, (0, 1)), *(pick(random, (0, 1, 1, 3, 17, 35)) for _ in range(count))]
        )
        tokens, call["query_starts"] = [starts[-1] + pick(random, (0, 2))], indices(random, starts)
    else:
        tokens = [count, pick(random, (1, 2, 20))]
    call["q"] = normal(random, (*tokens, heads, size), dtype)
    if is_paged or random.integers(2):
        call["lengths"] = indices(random, random.integers(-2, page_size * width + 5, count))
    if is_paged:  # Some of its pages are outside the cache.
        table = random.permutation(count * width + 2)[: count * width] - 1
        call["page_table"] = indices(random, table.reshape(count, width))
    options = {
        "key_starts": indices(random, random.integers(-1, 20, count)),
        "scale": 0.3,
        "window": pick(random, (1, 5, 18, 2**40)),
        "soft_cap": pick(random, (2.0, 1e3)),
        "sinks": normal(random, [heads], pick(random, (dtype, "float32"))),
        "out": normal(random, call["q"].shape, dtype),
    }
    call |= {name: value for name, value in options.items() if random.integers(3) == 0}
    if random.integers(2):
        call |= {
            name: normal(random, (*tokens, kv_heads, size), dtype) for name in ("new_k", "new_v")
        }
    return call


@pytest.mark.parametrize("seed", range(150))
def test_attention(instructions, seed):
    ours = random_attention(np.random.default_rng(seed))
    theirs = copies(ours)
    assert_next_to(precast.attention(**ours), reference(precast.attention, **theirs), slack=2**-17)
    assert (bits(ours["k"]), bits(ours["v"])) == (bits(theirs["k"]), bits(theirs["v"]))


@pytest.mark.parametrize("seed", SEEDS)
def test_attention_rotates_as_rope_does(instructions, seed):
    random = np.random.default_rng(seed)
    dtype, tokens, length = pick(random, HALF_TYPES), pick(random, (1, 5, 20)), 30
    (k, v), scales = random_caches(random, dtype, (1, length, 2, 40))
    q, new_k, new_v = (normal(random, (1, tokens, heads, 40), dtype) for heads in (4, 2, 2))
    rotary, before = random_rotary(random, dtype, 4, 2, 40, length), (bits(q), bits(new_k))
    twins = {"k_cache": k.copy(), "v_cache": v.copy()}
    y = precast.attention(q, k, v, new_k=new_k, new_v=new_v, rotary=rotary, **scales)
    assert (bits(q), bits(new_k)) == before

    places = np.arange(length - tokens, length)
    precast.rope(q[0], new_k[0], places, rotary, v=new_v[0], slots=places, **twins, **scales)
    assert [bits(k), bits(v)] == list(map(bits, twins.values()))
    assert bits(y) == bits(precast.attention(q, k, v, **scales))


@pytest.mark.parametrize("seed", range(8))
def test_keys_that_are_divided_between_tasks_give_the_same_bits(instructions, seed):
    """A call with few queries divides its keys, and one with many does not."""
    random = np.random.default_rng(seed)
    dtype, size, queries = pick(random, HALF_TYPES), pick(random, (8, 20, 64)), 70
    lengths = np.array([pick(random, (256, 257, 600, 1400)), pick(random, (70, 513))], np.int32)
    q = random.standard_normal((2, queries, 4, size)).astype(dtype)
    k, v = random.standard_normal((2, 180, 16, 2, size)).astype(dtype)
    options = {
        "lengths": lengths,
        "page_table": random.permutation(180).reshape(2, 90).astype(np.int32),
        "window": pick(random, (None, 300)),
        "sinks": pick(random, (None, random.standard_normal(4, np.float32))),
    }
    whole = precast.attention(q, k, v, **options)
    assert_next_to(whole, reference(precast.attention, q, k, v, **options), slack=2**-17)
    for count in (1, 3):
        assert bits(precast.attention(q[:, -count:], k, v, **options)) == bits(whole[:, -count:])


def test_a_query_has_the_same_bits_alone_and_reads_no_slot_beyond_its_keys(instructions):
    random = np.random.default_rng(0)
    q, k, v = (normal(random, (1, 45, heads, 64), "bfloat16") for heads in (4, 2, 2))
    whole = precast.attention(q, k, v, window=20)
    for place in (44, 30, 17, 0):
        k[:, place + 1 :] = v[:, place + 1 :] = np.nan
        lengths = np.array([place + 1], np.int32)
        alone = precast.attention(q[:, place : place + 1], k, v, lengths=lengths, window=20)
        assert bits(alone) == bits(whole[:, place])


@pytest.mark.parametrize("function", FUNCTIONS)
def test_gated_activation(instructions, function):
    random = np.random.default_rng(FUNCTIONS.index(function))
    for dtype, shape in zip(HALF_TYPES * 2, [(1, 7), (5, 100), (3, 0), (2, 64)], strict=True):
        gate, up, out = (normal(random, shape, dtype) for _ in range(3))
        y = precast.gated_activation(gate, up, out, function=function)
        assert_next_to(y, reference(precast.gated_activation, gate, up, function=function), 2**-18)
