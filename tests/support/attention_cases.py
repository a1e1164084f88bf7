"""Cases of attention that every device runs. They need `device`, `format` and `variant`."""

import functools
import math

import pytest
import torch

import precast
from support.attention_batches import LAYOUTS, TURNS, Batch, Turn, nan_caches, nan_tensor
from support.attention_oracle import assert_attention, assert_same_bits, raw

# Each sequence's queries and length. They lie on both sides of the edges of pages and of tiles.
DECODING = (1, 1), (1, 15), (1, 16), (2, 17), (0, 40), (1, 64), (4, 130), (1, 0), (3, 2), (1, 777)
MIXED = (1, 257), (33, 33), (4, 64), (0, 9), (129, 300), (1, 0), (9, 520), (70, 50), (1, 1)


@pytest.fixture
def batch_of(device, format, variant):
    sizes = DECODING if variant == "decode" else MIXED
    return functools.partial(Batch, device, format, sizes=sizes, variant=variant)


@pytest.mark.parametrize("page_size", [1, 5, 8, 16, 48, 256, None])
def test_page_sizes(batch_of, page_size):
    batch_of(page_size=page_size).check()


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_any_layout_gives_the_same_bits(batch_of, layout):
    assert_same_bits(batch_of(layout=layout, appends=True).check(), batch_of(appends=True).run())


def test_keys_and_values_with_other_strides_and_a_strided_table_and_result(batch_of):
    batch = batch_of()
    expected, (q, v, table) = batch.check(), map(batch.call.get, ("q", "v", "page_table"))
    _, other_v = nan_caches(v.shape, v.dtype, v.device, "hpt2d")
    raw(other_v).copy_(raw(v))
    wide = nan_tensor((q.shape[1] + 1, len(q) + 1, q.shape[2] + 8), q.dtype, q.device)
    out = wide[:-1, :-1, :-8].transpose(0, 1)
    assert batch.run(v=other_v, page_table=table.T.contiguous().T, out=out) is out
    assert_same_bits(out, expected)
    assert wide.isnan().sum() == wide.numel() - out.numel()


@pytest.mark.parametrize("group", range(1, 17))
def test_every_group(batch_of, group):
    batch_of(group=group, kv_heads=1 + group % 3, sinks="float32").check()


@pytest.mark.parametrize(
    "options",
    [
        {"causal": False},
        {"causal": False, "window": 20},
        {"causal": False, "window": 2**31 - 2},
        {"window": 1},
        {"window": 100},
        {"window": 10**30},
        {"scale": 0.5},
        {"soft_cap": 2.0},
        {"soft_cap": 50.0, "scale": 1.0},
        {"sinks": "float32"},
        {"sinks": "narrow", "window": 33, "soft_cap": 5.0},
        {"key_starts": (0, 7, 16, 3, 140, 0, 70, 9, 1, 300)},
        {"key_starts": (200, 7, 15, 3, 40, 0, 517, 0, 1, 64), "causal": False, "page_size": None},
        {"has_wide_indices": True, "key_starts": (1,) * 10},
        {"spare_rows": 150},
        {"scales": None},
        {"scales": "one"},
        {"group": 40, "kv_heads": 1},
    ],
    ids=lambda options: "-".join(f"{key}={value}"[:22] for key, value in options.items()),
)
def test_options(batch_of, options):
    sizes = batch_of.keywords["sizes"]
    if "key_starts" in options:
        options = options | {"key_starts": options["key_starts"][: len(sizes)]}
    batch_of(**options).check()


@pytest.mark.parametrize("queries", [1, 4, 9, 130])
@pytest.mark.parametrize("page_size", [16, None])
def test_queries_with_four_axes(device, format, queries, page_size):
    sizes = (queries, queries), (queries, 0), (queries, 333)
    for turn in (None, Turn()):
        Batch(device, format, sizes, is_packed=False, page_size=page_size, turn=turn).check()


@pytest.mark.parametrize("causal", [False, True])
def test_tensors_with_their_heads_first_and_no_lengths(device, format, causal):
    torch.manual_seed(0)
    fused = torch.randn(2, 10, 150, format.head_size, device=device).transpose(1, 2)
    q, k, v = map(torch.Tensor.to, fused.split([6, 2, 2], dim=2), [*format.types, format.types[1]])
    call = {"q": q, "k": k, "v": v, "causal": causal}
    assert_attention(precast.attention(**call), call)


@pytest.mark.parametrize("turn", [None, *TURNS], ids=lambda turn: "-".join(map(str, turn or "_")))
def test_appending_is_rope_and_then_attention(batch_of, turn):
    batch_of(appends=True, turn=turn).check()


def test_appending_after_padding_and_with_a_window(batch_of):
    count = len(batch_of.keywords["sizes"])
    starts = (0, 7, 16, 16, 200, 0, 128, 9, 1, 300)[:count]
    batch_of(turn=Turn(), key_starts=starts, window=40, page_size=5, spare_rows=2).check()


def test_a_wrong_hint_gives_right_results(device, format):
    Batch(device, format, MIXED, "decode").check()
    Batch(device, format, MIXED, "decode", turn=Turn(q_norm="head")).check()


@pytest.mark.parametrize("count", [33, 70])
def test_more_sequences_than_a_warp_has_lanes(batch_of, variant, count):
    queries = (1, 0, 2) if variant == "decode" else (1, 0, 20)
    batch_of(sizes=tuple((queries[b % 3], 37 * b % 101) for b in range(count))).check()


# The inputs on which users have seen other libraries fail.


@pytest.mark.parametrize("window", [16, 64, 128])
def test_window_and_sinks_with_four_queries_around_the_window(batch_of, window):
    sizes = tuple((4, window + more) for more in (-1, 0, 1, 2, 3, 4, 5, 19, 67, 500))
    batch_of(sizes=sizes, window=window, sinks="float32").check()


@pytest.mark.parametrize("soft_cap", [None, 50.0])
def test_scores_of_ten_thousand(batch_of, format, soft_cap):
    sizes = (4, 300), (4, 200), (40, 200)
    batch = batch_of(sizes=sizes, page_size=None, soft_cap=soft_cap, scales=None)
    q, k = batch.call["q"], batch.call["k"]
    q.fill_(100)
    signs = torch.where(torch.arange(k.shape[1], device=k.device) < 198, -1.0, 1.0)
    raw(k).copy_(raw(signs[:, None, None].expand(k.shape).to(k.dtype)))
    batch.call["scale"] = 100 / format.head_size
    batch.check()
    sinks = [0, 10_000, -10_000, -math.inf, 50, -50, 20_000, 9_999]
    batch.call["sinks"] = torch.tensor(sinks, dtype=torch.float32, device=q.device)
    batch.check()


@pytest.mark.parametrize("length", [65, 2**31 - 1, 2**32 + 5, 2**63 - 1])
def test_a_length_beyond_the_table_reads_only_the_table(batch_of, length):
    batch = batch_of(sizes=((1, 64), (40, 64)), has_wide_indices=length > 2**31)
    batch.call["page_table"] = batch.call["page_table"][:, :4]
    batch.call["lengths"][:] = length
    batch.check()


@pytest.mark.parametrize("is_wide", [False, True])
def test_a_page_outside_the_cache_holds_no_keys(batch_of, is_wide):
    batch = batch_of(sizes=((1, 200), (40, 200), (2, 30)), has_wide_indices=is_wide)
    table, pages = batch.call["page_table"], len(batch.call["k"])
    table[:, 0], table[:, 1], table[:2, 11] = -1, pages, 2**32 + 1 if is_wide else 2**31 - 1
    assert not batch.check()[-2:].any()


def test_a_call_stores_nothing_outside_the_cache_or_the_table(batch_of):
    batch = batch_of(sizes=((2, 32), (40, 40), (2, 32)), appends=True)
    table, lengths, k, v = map(batch.call.get, ("page_table", "lengths", "k", "v"))
    table[0], table[1], lengths[2] = -1, len(k), 2**31 - 1
    before = raw(k).clone(), raw(v).clone()
    batch.run()
    assert_same_bits(raw(k), before[0])
    assert_same_bits(raw(v), before[1])


def test_starts_that_fall_back_and_lengths_below_zero(batch_of):
    batch = batch_of(sizes=((1, 50), (2, 60), (40, 70), (1, 5), (1, 5)), sinks="float32")
    starts = batch.call["query_starts"]
    for values in ((0, 1, 3, 0, 0, 0), (-5, 1, 3, 43, 44, 999), (1, 1, 3, 2, 3, 3)):
        starts.copy_(torch.tensor(values))
        batch.call["lengths"][4] = -3
        batch.check()


def test_no_queries_no_sequences_or_no_keys(batch_of):
    batch = batch_of(sizes=((2, 5), (40, 50)), page_size=None)
    q, k, starts = map(batch.call.get, ("q", "k", "query_starts"))
    assert batch.run(q=q[:0], out=None).shape == (0, *q.shape[1:])
    assert not batch.run(k=k[:, :0], v=k[:, :0]).any()
    assert not batch.run(k=k[:0], v=k[:0], query_starts=starts[:1], lengths=None).any()


@pytest.mark.parametrize("options", [{}, {"window": 70, "sinks": "float32", "soft_cap": 9.0}])
def test_batch_invariance(device, format, options):
    """A token has the same bits alone, in other chunks of its prompt, and when it is decoded."""
    batch = Batch(device, format, ((5, 90), (400, 400), (1, 700)), "prompt", group=3, **options)
    whole = batch.check()[5:405]
    q, table = batch.call["q"][None, 5:405], batch.call["page_table"][1:2]
    for first, stop in ((0, 400), (0, 1), (37, 300), (127, 129), (256, 257), (399, 400)):
        alone = batch.run(
            q=q[:, first:stop],
            query_starts=None,
            page_table=table,
            lengths=table.new_full((1,), stop),
        )
        assert_same_bits(alone[0], whole[first:stop], f"tokens {first}:{stop}")
