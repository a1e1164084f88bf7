"""Faults of other kernel libraries that show only in time or memory, or in a sum over ranks."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest

import precast
from support import resident_bytes
from support.gpu import bounds, dense, random_weight, random_x, require, torch

pytestmark = pytest.mark.usefixtures("plain_format")

FIRST_CALLS = """
import json, time, numpy, torch

def seconds(step):
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start

def ones(n, k):
    packed, scales = numpy.full((n, k // 2), 0x99, "uint8"), numpy.ones((n, -(-k // 128)), "f4")
    return precast.QuantizedWeight._from_packed(
        packed, scales, None, dtype="int4", k=k, group_size=128
    )

x = torch.ones(4097, 4096, device="cuda", dtype=torch.bfloat16)
out = x.new_empty(4097, 1000)
torch.cuda.synchronize()
start = seconds(lambda: __import__("precast"))
import precast
weight = ones(14336, 4096)
start += seconds(lambda: precast.matmul(x[:1], precast.prepare(weight)))

ready, calls = precast.prepare(ones(1000, 1056)), {}
for m in (1, 2, 3, 17, 33, 257, 4097):
    calls[m] = [seconds(lambda: precast.matmul(x[:m, :1056], ready, out=out[:m])) for _ in "12"]
assert (out == 1056).all()
print(json.dumps([start, calls]))
"""


def test_first_calls_are_quick_with_no_compiler_and_a_read_only_home(tmp_path):
    tmp_path.chmod(0o555)
    bare = {"HOME": str(tmp_path), "PATH": str(tmp_path), "CUDA_DISABLE_PTX_JIT": "1"}
    printed = subprocess.check_output([sys.executable, "-c", FIRST_CALLS], env=os.environ | bare)
    start, calls = json.loads(printed)
    assert start < 1
    assert {m: pair for m, pair in calls.items() if pair[0] > pair[1] + 0.005} == {}
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_an_eager_call_takes_less_time_than_a_float16_linear():
    weight, x = random_weight(1024, 1024), random_x(1, 1024)
    ready, halves = precast.prepare(weight), (x.half(), dense(weight).half())

    def seconds(function, *arguments):
        start = time.perf_counter()
        for _ in range(1000):
            function(*arguments)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    linear = torch.nn.functional.linear
    turns = [(seconds(precast.matmul, x, ready), seconds(linear, *halves)) for _ in range(10)]
    ours, theirs = np.median(turns, axis=0)
    assert ours < theirs


def test_a_million_calls_take_no_memory():
    """The driver counts every process's memory, so this needs the card to itself."""
    k, warm_up, count = 128, 20_000, 1_000_000
    ready, pool = precast.prepare(random_weight(64, k)), random_x(8 * (warm_up + count) + 300 * k)

    def used_after(indices):
        """No two calls share an address, and some need a workspace."""
        for index in indices:
            start = 8 * index + (index % 16 == 0)
            precast.matmul(pool.as_strided((index % 293 + 1, k), (k, 1), start), ready)
        torch.cuda.synchronize()
        return np.array(
            [resident_bytes(), -torch.cuda.mem_get_info()[0], torch.cuda.memory_allocated()]
        )

    before = used_after(range(warm_up))
    host, gpu, tensors = used_after(range(warm_up, warm_up + count)) - before
    assert host < 2**20, "that is a byte a call"
    assert (max(gpu, 0), max(tensors, 0)) == (0, 0)


@pytest.mark.parametrize(
    ("k", "world", "size", "shuffled"),
    [(512, 4, 32, True), (384, 2, 128, False), (29568, 8, 128, False)],
)
def test_the_ranks_results_add_up_to_the_whole(k, world, size, shuffled):
    require("uint4_g32_float16")
    random, groups = np.random.default_rng(0), (72, k // size)
    weight = precast.QuantizedWeight.from_codes(
        random.integers(0, 16, (72, k)),
        (random.integers(32, 256, groups) * 2.0**-14).astype(np.float32),
        random.integers(0, 16, groups),
        dtype="uint4",
        group_size=size,
        group_index=random.permutation(np.arange(k) // size) if shuffled else None,
    )
    x = random_x(5, k, dtype=torch.float16)
    total = sum(
        precast.matmul(
            part,
            precast.prepare(weight.shard(1, rank, world), activation="float16"),
            out_dtype="float32",
        )
        for rank, part in enumerate(x.chunk(world, 1))
    )
    exact, slack = bounds(x, dense(weight))
    assert ((total - exact).abs() <= slack).all()
