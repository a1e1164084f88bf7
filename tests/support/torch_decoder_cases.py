"""A decoder's operators in torch, on any device. They use the fixtures `device` and `backend`."""

import copy

import pytest
import torch

import precast
import precast.torch
from support.attention_batches import Batch, Format, Turn
from support.attention_oracle import assert_same_bits
from support.decoder_arrays import angle_table

HEADS, KV_HEADS, SIZE, PAGES = 4, 2, 128, 9
WIDTH = (HEADS + 2 * KV_HEADS) * SIZE


class Step(torch.nn.Module):
    """It makes each of the calls, through `precast` or `precast.torch`. Its buffers are updated."""

    def __init__(self, device, cache_type=torch.bfloat16):
        super().__init__()
        self.is_traceable = True
        self.weight = torch.nn.Parameter(torch.randn(WIDTH, device=device), requires_grad=False)
        self.register_buffer("table", torch.from_numpy(angle_table(64, SIZE)).to(device))
        cache = torch.randn(2, PAGES, 16, KV_HEADS, SIZE, device=device).to(cache_type)
        self.register_buffer("cache", cache)

    def forward(self, x, residual, page_table, lengths, query_starts, positions):
        calls = precast.torch if self.is_traceable else precast
        rotary = precast.Rotary(self.table, q_norm=self.weight[:SIZE])
        batch = {"page_table": page_table, "lengths": lengths, "query_starts": query_starts}
        fused = calls.rms_norm(x, self.weight, residual=residual).unflatten(1, (-1, SIZE))
        q, k, v = fused.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        keys, values = self.cache.unbind()
        first = calls.attention(q, keys, values, **batch, new_k=k, new_v=v, rotary=rotary, window=9)
        calls.rope(q, k, positions, rotary, v=v, k_cache=keys, v_cache=values, slots=positions)
        second = calls.attention(q, keys, values, **batch, soft_cap=5.0)
        codes, scales = calls.rms_norm(x, self.weight, out_dtype=torch.int8, group_size=128)
        tokens = calls.sample(first.flatten(1), temperature=0.8, seed=3, counter=positions)
        return first, second, codes, scales, tokens, fused


def step_inputs(device, *queries):
    tokens, indices = sum(queries), {"dtype": torch.int32, "device": device}
    return (
        *(torch.randn(tokens, WIDTH, device=device).bfloat16() for _ in range(2)),
        torch.randperm(PAGES, **indices)[: 2 * len(queries)].view(-1, 2).clone(),
        torch.tensor([20 + count for count in queries], **indices),
        torch.tensor([0, *queries], **indices).cumsum(0),
        torch.randperm(64, **indices)[:tokens].clone(),
    )


def assert_step(traced, step, plain, inputs):
    """`traced` updates the buffers of `step`."""
    theirs = [tensor.clone() for tensor in inputs]
    results = *traced(*inputs), inputs[1], step.cache
    for number, pair in enumerate(
        zip(results, (*plain(*theirs), theirs[1], plain.cache), strict=True)
    ):
        assert_same_bits(*pair, f"result {number}")


def twin_steps(device, **options):
    step = Step(device, **options)
    plain = copy.deepcopy(step)
    plain.is_traceable = False
    return step, plain


@pytest.mark.parametrize("cache_type", [torch.bfloat16, torch.float8_e4m3fn], ids=["same", "fp8"])
@pytest.mark.usefixtures("no_gradients")
def test_one_compiled_graph_serves_every_batch(device, backend, cache_type):
    torch.compiler.reset()
    step, plain = twin_steps(device, cache_type=cache_type)
    compiled = torch.compile(step, backend=backend, fullgraph=True, dynamic=True)
    assert_step(compiled, step, plain, step_inputs(device, 1, 9, 3))
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_step(compiled, step, plain, step_inputs(device, 2, 1, 11, 5))


@pytest.mark.usefixtures("no_gradients")
def test_eager_calls_and_an_exported_program(device):
    step, plain = twin_steps(device)
    assert_step(step, step, plain, step_inputs(device, 1, 9, 3))
    program = torch.export.export(step, step_inputs(device, 1, 9, 3))
    names = {str(node.target) for node in program.graph.nodes if "precast" in str(node.target)}
    kinds = ("attention", "appending_attention", "rope", "rms_norm", "sample")
    assert names == {f"precast.{kind}.default" for kind in kinds}
    module = program.module()
    assert_step(module, module, plain, step_inputs(device, 5, 5, 3))


@pytest.mark.usefixtures("no_gradients")
def test_compiled_calls_fill_their_outs(device, backend):
    batch = Batch(device, Format("bfloat16", "bfloat16", SIZE), ((2, 20), (9, 9)), turn=Turn())
    weight, static = torch.randn(SIZE, device=device), torch.full((), 0.1, device=device)

    def run(calls, y, codes, scales, tokens):
        assert calls.attention(**batch.call, out=y) is y
        calls.rms_norm(y, weight, codes, out_scale=scales)
        calls.sample(y.flatten(1), tokens)
        residual = y.clone()  # A compiler may drop this, and pass y for both.
        calls.rms_norm(y, weight, y, residual=residual)
        return calls.rms_norm(residual, weight, out_dtype="fp8_e4m3", static_scale=static)

    def outs():
        y = torch.zeros(batch.call["q"].shape, dtype=torch.bfloat16, device=device)
        return y, y.to(torch.int8), y[..., :1].float(), y[:, 0, 0].long()

    ours, theirs = outs(), outs()
    ours += torch.compile(run, backend=backend, fullgraph=True)(precast.torch, *ours)
    theirs += run(precast, *theirs)
    for number, pair in enumerate(zip(ours, theirs, strict=True)):
        assert_same_bits(*pair, f"result {number}")


def test_a_gradient_is_refused(device):
    q, k, v = (torch.randn(3, 2, SIZE, device=device).bfloat16() for _ in range(3))
    weight, residual = torch.ones(SIZE, device=device, requires_grad=True), v.clone()
    rotary = precast.Rotary(torch.ones(3, SIZE, device=device), q_norm=weight)
    precast.torch.rope(q, k, torch.arange(3, device=device), rotary)
    y = precast.torch.attention(q[None], v[None], v[None])
    for result in (q, y, precast.torch.rms_norm(v, weight, residual=residual), residual):
        with pytest.raises(precast.UnsupportedError, match=r"a gradient was asked of .* has none"):
            result.sum().backward(retain_graph=True)
