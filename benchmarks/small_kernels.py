"""The norms, RoPE with the cache write, and sampling, back to back, at Llama-3 8B's sizes."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import precast
import timing
import vllm_library
from floor import attention_floor_microseconds
from operands import WrongResultError
from records import Outcome, StepCase

HIDDEN, VOCABULARY, EPS = 4096, 128_256, 1e-5
HEADS, KV_HEADS, HEAD_SIZE, PAGE_SIZE = 32, 8, 128, 16
TOKENS = (1, 64, 4096)
# More than this is rotated past L2. Less would still be there from the kernel before.
WARM_BYTES = 40 * 2**20
NORMS = {  # the type of the result, its group size, and the relative error that it may have
    "norm": (torch.bfloat16, None, 4e-3),
    "norm to int8": (torch.int8, None, 3e-2),
    "norm to FP8": (torch.float8_e4m3fn, None, 3e-2),
    "norm to FP8 by 128": (torch.float8_e4m3fn, 128, 3e-2),
}
SAMPLERS = {
    "greedy": {},
    "temperature": {"temperature": 0.8},
    "top-p": {"temperature": 0.8, "top_p": 0.95},
    "top-k and top-p": {"temperature": 0.8, "top_k": 50, "top_p": 0.95},
}

Way = Callable[..., Any]  # a function of the operands


class Job(NamedTuple):
    operands: list[Tensor]
    moved_bytes: int
    ways: dict[str, Way]
    is_right: Callable[[Any], bool]  # of what a way returns


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _ours(way: Way) -> dict[str, Way]:
    names = {"precast": False, "precast_dependent": True}
    return {name: functools.partial(way, dependent_launch=flag) for name, flag in names.items()}


def _if_installed(way: Way) -> dict[str, Way]:
    return {"vllm": way} if importlib.util.find_spec("vllm") else {}


def _is_close(result: Tensor, exact: Tensor, tolerance: float) -> bool:
    return bool((result.float() - exact).norm() < tolerance * exact.norm())


def _normalized(total: Tensor, weight: Tensor) -> Tensor:
    return total * (total.square().mean(dim=1, keepdim=True) + EPS).rsqrt() * weight


def _norm(name: str, tokens: int, compiles: bool) -> Job:
    dtype, group_size, tolerance = NORMS[name]
    x, residual, weight = _random(tokens, HIDDEN), _random(tokens, HIDDEN), _random(HIDDEN)
    columns, is_wide = group_size or HIDDEN, dtype == x.dtype
    scales = torch.ones(tokens, HIDDEN // columns, device="cuda")
    exact = _normalized(x.float() + residual, weight)

    def ours(x: Tensor, residual: Tensor, y: Tensor, scales: Tensor, **options: Any) -> Any:
        options |= {} if is_wide else {"group_size": group_size, "out_scale": scales}
        precast.rms_norm(x, weight, y, eps=EPS, residual=residual, **options)
        return y, scales

    def of_vllm(x: Tensor, residual: Tensor, y: Tensor, scales: Tensor) -> Any:
        library, rest = vllm_library.operators(), (weight, scales, EPS, None, residual)
        if is_wide:
            library.fused_add_rms_norm(x, residual, weight, EPS)
        elif group_size:
            library.rms_norm_per_block_quant(y, x, *rest, group_size, False)
        else:
            library.rms_norm_dynamic_per_token_quant(y, x, *rest)
        return x if is_wide else y, scales

    def plain(x: Tensor, residual: Tensor, y: Tensor, scales: Tensor) -> Any:
        values = _normalized(residual.add_(x).float(), weight)
        if not is_wide:
            groups = values.unflatten(1, (-1, columns))
            scales.copy_(groups.abs().amax(dim=2) / (127 if dtype == torch.int8 else 448))
            values = (groups / scales[..., None]).flatten(1)
        return y.copy_(values.round() if dtype == torch.int8 else values), scales

    def is_right(result: Any) -> bool:
        y, scales = result
        return _is_close(y.float() * scales.repeat_interleave(columns, 1), exact, tolerance)

    ways = _ours(ours) | _if_installed(of_vllm)
    if compiles:
        torch.compiler.reset()
        ways["compiled"] = torch.compile(plain, dynamic=False, fullgraph=True)
    y = torch.empty_like(x, dtype=dtype)
    return Job([x, residual, y, scales], 3 * x.nbytes + y.nbytes, ways, is_right)


def _rope(tokens: int) -> Job:
    fused, counts = _random(tokens, HEADS + 2 * KV_HEADS, HEAD_SIZE), [HEADS, KV_HEADS, KV_HEADS]
    cache = _random(-(-tokens // PAGE_SIZE), PAGE_SIZE, KV_HEADS, 2 * HEAD_SIZE)
    positions, one = torch.arange(tokens, device="cuda"), torch.ones(1, device="cuda")
    angles = positions[:, None] * 5e5 ** -(torch.arange(0, HEAD_SIZE, 2).cuda() / HEAD_SIZE)
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    rotary, narrow_table = precast.Rotary(table), table.bfloat16()
    first, second = fused[:, :-KV_HEADS].float().chunk(2, dim=2)
    cosines, sines = table[:, None].chunk(2, dim=2)
    turned = torch.cat([first * cosines - second * sines, second * cosines + first * sines], dim=2)
    stored = torch.cat([turned[:, HEADS:], fused[:, -KV_HEADS:]], dim=2)

    def ours(fused: Tensor, cache: Tensor, **options: Any) -> Any:
        (q, k, v), (k_cache, v_cache) = fused.split(counts, dim=1), cache.chunk(2, dim=3)
        options |= {"v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": positions}
        precast.rope(q, k, positions, rotary, **options)
        return q, cache

    def of_vllm(fused: Tensor, cache: Tensor) -> Any:
        q, k, v = fused.split(counts, dim=1)
        turn = vllm_library.operators().rotary_embedding
        turn(positions, q.flatten(1), k.flatten(1), HEAD_SIZE, narrow_table, True)
        write = torch.ops._C_cache_ops.reshape_and_cache_flash
        write(k, v, *cache.chunk(2, dim=3), positions, "auto", one, one)
        return q, cache

    def is_right(result: Any) -> bool:
        q, cache = result
        pairs = (q, turned[:, :HEADS]), (cache.flatten(0, 1)[:tokens], stored)
        return all(_is_close(*pair, tolerance=6e-3) for pair in pairs)

    return Job([fused, cache], 2 * fused.nbytes, _ours(ours) | _if_installed(of_vllm), is_right)


def _sampler(name: str, tokens: int) -> Job:
    """The logits are normal with a deviation of 3, so top-p keeps some hundreds of tokens."""
    settings, logits = SAMPLERS[name], torch.randn(tokens, VOCABULARY, device="cuda") * 3
    checked, ids = logits[:8], torch.empty(tokens, dtype=torch.int32, device="cuda")
    right = precast.sample(checked.cpu(), **settings, seed=1)

    def ours(logits: Tensor, **options: Any) -> Tensor:
        return precast.sample(logits, ids, **settings, seed=1, **options)

    def is_right(chosen: Tensor) -> bool:
        return chosen[: len(checked)].tolist() == right.tolist()

    ways = _ours(ours) | ({} if settings else {"torch": functools.partial(torch.argmax, dim=1)})
    return Job([logits], logits.nbytes, ways, is_right)


def _race(job: Job, work: str, tokens: int) -> Iterator[Outcome]:
    def copy() -> list[Tensor]:
        return [operand.clone() for operand in job.operands]

    checked = {}
    for name, way in job.ways.items():
        try:
            if not job.is_right(way(*copy())):
                raise WrongResultError("its result is wrong")
            checked[name] = way
        except Exception as error:  # One contender's failure must not cost the others their times.
            yield Outcome(StepCase(name, work, tokens), None, f"{error!r:.200}")
    count = timing.copies_for_cold_l2(job.moved_bytes) if job.moved_bytes > WARM_BYTES else 1
    copies = [copy() for _ in range(count)]
    calls = {
        name: [functools.partial(way, *operands) for operands in copies]
        for name, way in checked.items()
    }
    floor = attention_floor_microseconds(job.moved_bytes, 0)
    times = {"floor": floor} | timing.race(calls, rough_microseconds=floor + 5, rounds=3)
    for name, microseconds in times.items():
        yield Outcome(StepCase(name, work, tokens), microseconds)


def measure(compiles: bool = True) -> Iterator[Outcome]:
    """vLLM's kernels take part where it is installed."""
    torch.manual_seed(0)
    for tokens in TOKENS:
        for name in NORMS:
            yield from _race(_norm(name, tokens, compiles), name, tokens)
        for name in SAMPLERS:
            yield from _race(_sampler(name, tokens), name, tokens)
        yield from _race(_rope(tokens), "RoPE", tokens)
