"""Attention and RoPE in torch's float64, on any device, with the errors that a kernel may have.

It is written from docs/attention.md, and shares no code with the NumPy references.
"""

import itertools
import math

import torch

import precast
from precast._operators.matmul.bounds import AVERAGE_ROUNDING, DEVIATIONS, UNIT_ROUNDOFF

LONGEST = 2**31 - 1
FLOAT32_ERROR = 2.0**-20  # of a few float32 operations, as a part of their operands' size
FLOAT16_STEP = 2.0**-24  # between its subnormal numbers
SUM_ERROR_PER_KEY = 2.0**-27  # Tensor cores cut a sum short by up to 2**-23 after each 16 terms.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def raw(tensor):
    """A view as integers, which torch can index and compare whatever the type."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def roundoff(dtype):
    return UNIT_ROUNDOFF[str(dtype).removeprefix("torch.")]


def places_of(is_wrong):
    """Each axis's indices that have a wrong element, as runs."""

    def runs(axis):
        marks = is_wrong.movedim(axis, 0).reshape(is_wrong.shape[axis], -1).any(1)
        indices = marks.nonzero().flatten().tolist()
        groups = itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
        spans = [[index for _, index in group] for _, group in groups]
        texts = [f"{span[0]}:{span[-1] + 1}" for span in spans]
        return ",".join(texts if len(texts) <= 5 else [*texts[:4], "...", texts[-1]])

    axes = " | ".join(map(runs, range(is_wrong.ndim)))
    return f"{int(is_wrong.sum())} of {list(is_wrong.shape)} in [{axes}]"


def assert_same_bits(result, expected, what=""):
    __tracebackhide__ = True
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype), what
    if (differs := raw(result) != raw(expected)).any():
        first = tuple(differs.nonzero()[0].tolist())
        values = f"{result[first].float():.6g}, not {expected[first].float():.6g}"
        raise AssertionError(f"{what}: other bits: {places_of(differs)}; the first is {values}")


def _wrong(result, exact, slack):
    return ~((result.double() - exact).abs() <= slack) & ~(result.isnan() & exact.isnan())


def _fault(result, exact, slack):
    is_wrong = _wrong(result, exact, slack)
    ratios = torch.where(is_wrong, (result.double() - exact).abs() / slack, 0).nan_to_num(0)
    worst = int((ratios + is_wrong).argmax())
    got, right, ratio = (float(t.flatten()[worst]) for t in (result, exact, ratios))
    return (
        f"{places_of(is_wrong)}, {int((is_wrong & result.isnan()).sum())} NaN, "
        f"{int((is_wrong & (result == 0)).sum())} zeros; the worst is {got:.5g}, not {right:.5g} "
        f"({ratio:.3g} times the bound)"
    )


def sequences_of(q, k, query_starts=None, lengths=None, key_starts=None, **others):
    """Each one's rows among all of q's, its length, and its first key."""
    if query_starts is None:
        edges = [b * q.shape[1] for b in range(len(q) + 1)]
    else:
        edges = query_starts.clamp(0, len(q)).cummax(0).values.tolist()

    def places(given, usual):
        values = [usual] * (len(edges) - 1) if given is None else given.tolist()
        return [min(max(value, 0), LONGEST) for value in values]

    rows = [slice(*pair) for pair in itertools.pairwise(edges)]
    return list(zip(rows, places(lengths, k.shape[1]), places(key_starts, 0), strict=True))


def exact_attention(q, k, v, page_table=None, causal=True, window=None, **call):
    """The result [all tokens, heads, D], and how far from it a right one may lie."""
    queries = q.flatten(0, -3).double()
    exact, slack = torch.zeros_like(queries), torch.zeros_like(queries)
    pages, page_size = k.shape[:2]
    table = torch.arange(pages, device=q.device)[:, None] if page_table is None else page_table
    reach = min(window or math.inf, 2**40)
    for b, (rows, length, start) in enumerate(sequences_of(q, k, **call)):
        first_own = length - (rows.stop - rows.start)
        first, stop = max(start, first_own - reach + 1), min(length, table.shape[1] * page_size)
        if first >= stop or first_own == length:
            continue
        places = torch.arange(first, stop, device=q.device)
        page = table[b, places // page_size].long()
        is_held = (page >= 0) & (page < pages)
        where = page.clamp(0, pages - 1), places % page_size
        keys, values = (
            _read(cache, where, is_held, call.get(scale))
            for cache, scale in ((k, "k_scale"), (v, "v_scale"))
        )
        ahead = places - torch.arange(first_own, length, device=q.device)[:, None]
        is_seen = is_held & (ahead > -reach) & (ahead < (1 if causal else reach))
        exact[rows], slack[rows] = _attend(queries[rows], keys, values, is_seen, q.dtype, **call)
    return exact, slack


def _read(cache, where, is_held, scale):
    """[KV heads, 1, keys, D]"""
    rows = raw(cache)[where].view(cache.dtype).double()
    if scale is not None:
        rows = rows * scale.reshape(-1, 1)
    return torch.where(is_held[:, None, None], rows, 0).transpose(0, 1)[:, None]


def _attend(q, keys, values, is_seen, dtype, scale=None, soft_cap=None, sinks=None, **others):
    """A kernel has its scores in float32, and rounds each weight to 16 bits, and then the result.

    The weights' errors are independent, so they add up as the root of a sum of squares.
    """
    kv_heads, _, count, size = keys.shape
    grouped = q.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3) * (scale or size**-0.5)
    scores = grouped @ keys.transpose(2, 3)
    largest = grouped.norm(dim=3, keepdim=True) * keys.norm(dim=3, keepdim=True).amax(2, True)
    if soft_cap:
        scores = soft_cap * (scores / soft_cap).tanh()
    scores = scores.masked_fill(~is_seen, -math.inf)
    total = scores.logsumexp(3, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.double().view(kv_heads, -1, 1, 1))
    weights = torch.where(is_seen, (scores - total).exp(), 0)
    exact, squares = weights @ values, weights.square()
    spread = (squares @ values.square()).sqrt() + exact.abs() * squares.sum(3, True).sqrt()
    score_error = FLOAT32_ERROR * (1 + largest + (soft_cap or 0))
    error = (DEVIATIONS * AVERAGE_ROUNDING * roundoff(dtype) + score_error) * spread
    error += (count * SUM_ERROR_PER_KEY + FLOAT32_ERROR) * (exact.abs() + spread)
    if dtype == torch.float16:  # whose small weights, and small results, are subnormal
        error += FLOAT16_STEP * (weights.amax(3, True) * values.norm(dim=2, keepdim=True) + 1)
    error += roundoff(dtype) * (exact.abs() + error) + 2.0**-120
    return [t.permute(2, 0, 1, 3).flatten(1, 2) for t in (exact, error)]


def assert_attention(y, call, what=""):
    """A failure lists the wrong sequences, each with its wrong [queries | heads | columns]."""
    __tracebackhide__ = True
    assert (y.shape, y.dtype) == (call["q"].shape, call["q"].dtype), what
    y, (exact, slack) = y.flatten(0, -3), exact_attention(**call)
    if not (is_wrong := _wrong(y, exact, slack)).any():
        return
    sequences, wrong_rows = sequences_of(**call), is_wrong.flatten(1).any(1).tolist()
    wrong = [b for b, (rows, _, _) in enumerate(sequences) if any(wrong_rows[rows])]
    lines = [f"{what}: {len(wrong)} of {len(sequences)} sequences are wrong: {wrong[:20]}"]
    for b in wrong[:3]:
        rows, length, start = sequences[b]
        fault = _fault(y[rows], exact[rows], slack[rows])
        lines.append(f"{b} has keys {start}:{length}, and [queries | heads | columns] {fault}")
    if not wrong:
        lines.append(f"rows of no sequence: {_fault(y, exact, slack)}")
    raise AssertionError("\n".join(lines))


def exact_rope(x, norm, positions, rotary):
    """The result, and how far from it one may lie that is computed in float32 and rounded once."""
    values, table = x.double(), rotary.table
    if norm is not None:
        runs = values.reshape(-1, len(norm))
        factors = (runs.square().mean(1, keepdim=True) + rotary.eps).rsqrt()
        values = (runs * factors * norm.double()).view(x.shape)
    is_inside = (positions >= 0) & (positions < len(table))
    rows = torch.where(is_inside[:, None], table[positions.clamp(0, len(table) - 1)], math.nan)
    cosines, sines = rows.double()[:, None].chunk(2, dim=2)
    columns = torch.arange(table.shape[1], device=x.device)
    firsts, seconds = columns.view(-1, 2).T if rotary.interleaved else columns.view(2, -1)
    first, second, sizes = values[..., firsts], values[..., seconds], values.abs()
    values[..., firsts] = first * cosines - second * sines
    values[..., seconds] = first * sines + second * cosines
    sizes[..., firsts] = sizes[..., seconds] = first.abs() + second.abs()
    error = FLOAT32_ERROR * sizes + (FLOAT16_STEP if x.dtype == torch.float16 else 0)
    return values, error + roundoff(x.dtype) * (values.abs() + error)


def store(cache, slots, rows, scale=None):
    """Does to a cache, bit for bit, what a kernel must."""
    pages, page_size = cache.shape[:2]
    if cache.dtype != rows.dtype:
        factor = 1 if scale is None else 1 / scale.reshape(-1, 1)
        largest = torch.finfo(cache.dtype).max
        rows = (rows.float() * factor).clamp(-largest, largest).to(cache.dtype)
    (inside,) = ((slots >= 0) & (slots < pages * page_size)).nonzero(as_tuple=True)
    slots = slots[inside].long()
    raw(cache)[slots // page_size, slots % page_size] = raw(rows)[inside]


def checked_rope(q, k, positions, rotary, what="", **options):
    """Calls `precast.rope`, and checks all that it writes."""
    __tracebackhide__ = True
    expected = {
        "q": exact_rope(q, rotary.q_norm, positions, rotary),
        "k": exact_rope(k, rotary.k_norm, positions, rotary),
    }
    caches = {name: raw(options[name]).clone() for name in options if name.endswith("_cache")}
    precast.rope(q, k, positions, rotary, **options)
    for name, result in (("q", q), ("k", k)):
        if _wrong(result, *expected[name]).any():
            fault = _fault(result, *expected[name])
            raise AssertionError(f"{what}: rope's {name} [tokens | heads | columns]: {fault}")
    for name, before in caches.items():
        cache, rows = options[name], k if name == "k_cache" else options["v"]
        store(before.view(cache.dtype), options["slots"], rows, options.get(f"{name[0]}_scale"))
        assert_same_bits(cache, before.view(cache.dtype), f"{what}: rope's {name}")
