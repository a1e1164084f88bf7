"""Random calls of attention in torch's tensors, with NaN wherever a kernel must not look."""

import dataclasses
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

import precast
from support.attention_oracle import assert_attention, assert_same_bits, checked_rope, raw, store
from support.decoder_arrays import angle_table

NAN_BYTE = 0xFF  # in every float type here
STALE_PAGES = (0, -7, 2**31 - 1)
# The order in memory of pages, tokens, heads, keys or values (2), layers, and a head's elements.
LAYOUTS = ("pth2d", "pht2d", "hpt2d", "htp2d", "tph2d", "thp2d", "plht2d", "2pthd", "p2thd")
# The options that give packed queries to each variant of the kernels.
VARIANTS = {"decode": {"max_queries": 1}, "prompt": {"batch_invariant": True}, "mixed": {}}
_TYPES = {"fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


class Format(NamedTuple):
    dtype: str
    cache: str
    head_size: int

    def __str__(self):
        return f"d{self.head_size}_{self.dtype}" + (f"_{self.cache}" if self.has_fp8_cache else "")

    @property
    def has_fp8_cache(self):
        return self.cache != self.dtype

    @property
    def types(self):
        """torch's, of the queries and of the cache."""
        return getattr(torch, self.dtype), getattr(torch, _TYPES.get(self.cache, self.cache))


class Turn(NamedTuple):
    """A `Rotary`, in words. A norm is None, "head" or "all"."""

    share: float = 1  # of a head
    interleaved: bool = False
    q_norm: str | None = None
    k_norm: str | None = None
    is_narrow: bool = False  # whether the norms' weights have q's type

    def rotary(self, positions, q, k):
        size = q.shape[-1]

        def norm(kind, heads):
            weight = torch.randn(size * (heads if kind == "all" else 1), device=q.device) / 4 + 1
            return kind and weight.to(q.dtype if self.is_narrow else torch.float32)

        table = angle_table(positions, max(int(size * self.share) // 16, 1) * 16)
        return precast.Rotary(
            torch.from_numpy(table).to(q.device),
            interleaved=self.interleaved,
            q_norm=norm(self.q_norm, q.shape[-2]),
            k_norm=norm(self.k_norm, k.shape[-2]),
            eps=0.01,
        )


TURNS = (
    Turn(),
    Turn(interleaved=True),
    Turn(share=0.5),
    Turn(share=0.25, interleaved=True, q_norm="head", k_norm="head"),
    Turn(q_norm="head", k_norm="head", is_narrow=True),
    Turn(share=0.75, q_norm="all", k_norm="all"),
    Turn(interleaved=True, q_norm="all", is_narrow=True),
    Turn(share=0.25, k_norm="all", is_narrow=True),
)


def nan_tensor(shape, dtype, device):
    *rows, columns = shape
    size = (*rows, columns * dtype.itemsize)
    return torch.full(size, NAN_BYTE, dtype=torch.uint8, device=device).view(dtype)


def nan_caches(shape, dtype, device, layout=LAYOUTS[0]):
    """Keys and values of this shape, as views of one tensor."""
    sizes = dict(zip("pthd", shape, strict=True)) | {"2": 2, "l": 3}
    memory = nan_tensor([sizes[axis] for axis in layout], dtype, device)
    if "l" in layout:
        memory, layout = memory.select(layout.index("l"), 1), layout.replace("l", "")
    return memory.permute(*map(layout.index, "2pthd")).unbind()


def memory_of(tensor):
    """All the bytes of its storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


@dataclass
class Batch:
    """`call` has the arguments of `precast.attention`."""

    device: str = field(repr=False)
    format: Format = field(repr=False)
    sizes: tuple = field(repr=False)  # each sequence's queries and length
    variant: str = "mixed"
    group: int = 4
    kv_heads: int = 2
    page_size: int | None = 16  # None for a cache without a table
    layout: str = LAYOUTS[0]
    is_packed: bool = True
    spare_rows: int = 0  # after the last sequence's
    has_wide_indices: bool = False
    key_starts: tuple | None = None
    causal: bool = True
    scale: float | None = None
    window: int | None = None
    soft_cap: float | None = None
    sinks: str | None = None  # "float32" or "narrow"
    scales: str | None = "heads"  # of an FP8 cache: None, "one" or "heads"
    appends: bool = False
    turn: Turn | None = None
    seed: int = 0

    def __post_init__(self):
        torch.manual_seed(self.seed)
        names = ("causal", "scale", "window", "soft_cap")
        self.call = {name: getattr(self, name) for name in names} | VARIANTS[self.variant]
        self._add_tokens()
        self._add_caches()
        self._add_terms()

    def __str__(self):
        pairs = ((item, getattr(self, item.name)) for item in dataclasses.fields(self))
        unusual = [f"{f.name}={value}"[:90] for f, value in pairs if f.repr and value != f.default]
        return " ".join([str(self.format), f"{len(self.sizes)}x{self.sizes}"[:130], *unusual])

    def _indices(self, values):
        dtype = np.int64 if self.has_wide_indices else np.int32
        return torch.from_numpy(np.array(values, dtype)).to(self.device)

    def _random(self, *shape, dtype):
        return torch.randn(shape, device=self.device).to(dtype)

    def _add_tokens(self):
        """They are views of one fused projection."""
        queries = [count for count, _ in self.sizes]
        tokens = [sum(queries) + self.spare_rows] if self.is_packed else [len(queries), queries[0]]
        heads = [self.group * self.kv_heads, self.kv_heads, self.kv_heads]
        fused = self._random(*tokens, sum(heads), self.format.head_size, dtype=self.format.types[0])
        self.call["q"], *self._new = fused.split(heads, dim=-2)
        self.call["q"] *= 2  # so that single keys matter
        if self.is_packed:
            self.call["query_starts"] = self._indices(np.cumsum([0, *queries]))
            fused[sum(queries) :] = 1
        if self.appends or self.turn:
            self.call["new_k"], self.call["new_v"] = self._new

    def _add_caches(self):
        """Page 0 is never used, and a page that no query sees has a stale number."""
        lengths = [length for _, length in self.sizes]
        page_size = self.page_size or max(lengths) + 3
        counts = [-(-length // page_size) for length in lengths]
        random = np.random.default_rng(self.seed)
        free = iter(1 + random.permutation(sum(counts)))
        table = random.choice(STALE_PAGES, (len(lengths), max(counts) + 1))
        filled, self._slots, self._positions = [], [], []
        for b, (queries, length) in enumerate(self.sizes):
            start, own = self.key_starts[b] if self.key_starts else 0, length - queries
            first = max(start, own - self.window + 1) if self.window else start
            seen = np.arange(first if queries else length, length)
            for column in np.unique(seen // page_size):
                table[b, column] = next(free) if self.page_size else b
            slots = table[b, seen // page_size] * page_size + seen % page_size
            filled.append(slots[seen < own] if "new_k" in self.call else slots)
            stored = slots[seen >= own].tolist()
            self._slots += [-1] * (queries - len(stored)) + stored
            self._positions += [max(place - start, 0) for place in range(own, length)]
        pages = sum(counts) + 1 if self.page_size else len(lengths)
        shape = (pages, page_size, self.kv_heads, self.format.head_size)
        cache_type = self.format.types[1]
        slots = torch.from_numpy(np.concatenate(filled)).to(self.device)
        caches = nan_caches(shape, cache_type, self.device, self.layout)
        for name, cache in zip("kv", caches, strict=True):
            rows = self._random(len(slots), *shape[2:], dtype=cache_type)
            raw(cache)[slots // page_size, slots % page_size] = raw(rows)
            self.call[name] = cache
        self.call["lengths"] = self._indices(lengths)
        if self.page_size:
            self.call["page_table"] = self._indices(table)
        if self.key_starts:
            self.call["key_starts"] = self._indices(self.key_starts)

    def _add_terms(self):
        q, k = self.call["q"], self.call["k"]
        if self.sinks:
            dtype = q.dtype if self.sinks == "narrow" else torch.float32
            self.call["sinks"] = self._random(q.shape[-2], dtype=dtype) * 2 + 3
        if self.format.has_fp8_cache and self.scales:
            shape = (self.kv_heads,) if self.scales == "heads" else ()
            for name in ("k_scale", "v_scale"):
                self.call[name] = torch.rand(shape, device=self.device) + 0.3
        if self.turn:
            self.call["rotary"] = self.turn.rotary(max([0, *self._positions]) + 1, q, k)

    def run(self, **changes):
        call = self.call | changes
        if "out" not in call:
            call["out"] = nan_tensor(call["q"].shape, call["q"].dtype, self.device)
        return precast.attention(**call)

    def check(self):
        """A call that appends must give the bits of `rope` and then attention. Returns y."""
        __tracebackhide__ = True
        if "new_k" not in self.call:
            assert_attention(y := self.run(), self.call, str(self))
            return y
        apart = self._after_rope()
        assert_attention(expected := precast.attention(**apart), apart, f"{self}: not appending")
        tokens = memory_of(self.call["q"]).clone()
        y = self.run()
        for name in "kv":
            assert_same_bits(self.call[name], apart[name], f"{self}: {name} after appending")
        assert_attention(y, apart, f"{self}: appending")
        assert_same_bits(y, expected, f"{self}: appending, beside rope and attention")
        assert_same_bits(memory_of(self.call["q"]), tokens, f"{self}: the inputs")
        return y

    def _after_rope(self):
        """The call over copies of q and of the caches, which hold the new tokens."""
        call = self.call | {name: self.call[name].clone() for name in ("q", "new_k")}
        call |= {name: raw(call[name]).contiguous().clone().view(call[name].dtype) for name in "kv"}
        new_k, new_v = (call.pop(name).flatten(0, -3) for name in ("new_k", "new_v"))
        slots = self._indices(self._slots + [-1] * self.spare_rows)
        scales = {name: call[name] for name in ("k_scale", "v_scale") if name in call}
        if rotary := call.pop("rotary", None):
            positions = self._indices(self._positions + [0] * self.spare_rows)
            caches = {"v": new_v, "k_cache": call["k"], "v_cache": call["v"], "slots": slots}
            q = call["q"].view(-1, *call["q"].shape[-2:])
            checked_rope(q, new_k, positions, rotary, str(self), **caches, **scales)
        else:
            store(call["k"], slots, new_k, scales.get("k_scale"))
            store(call["v"], slots, new_v, scales.get("v_scale"))
        return call


def random_batch(device, format, variant, seed):
    """Any mixture of the options."""
    random = np.random.default_rng([seed, format.head_size, len(str(format)), len(variant)])

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def count(most):
        return int(most ** random.random())

    most_queries = 6 if variant == "decode" else 300
    is_packed, same = variant == "mixed" or pick(True, False), count(most_queries)
    queries = [count(most_queries) if is_packed else same for _ in range(count(9))]
    sizes = tuple((n, pick(n, n + count(900), n + count(900), count(200) - 1)) for n in queries)
    return Batch(
        device,
        format,
        sizes,
        variant,
        group=count(17),
        kv_heads=pick(1, 2, 3),
        page_size=pick(None, 1, 5, 8, 16, 16, 32, 48, 64, 256),
        layout=pick(*LAYOUTS),
        is_packed=is_packed,
        spare_rows=pick(0, 3) if is_packed else 0,
        has_wide_indices=pick(False, True),
        key_starts=pick(None, None, tuple(count(length + 9) - 1 for _, length in sizes)),
        causal=pick(True, True, False),
        scale=pick(None, 0.03),
        window=pick(None, count(500)),
        soft_cap=pick(None, None, 3.0),
        sinks=pick(None, None, "float32", "narrow"),
        scales=pick(None, "one", "heads"),
        appends=pick(False, False, True),
        turn=pick(None, None, pick(*TURNS)),
        seed=seed,
    )
