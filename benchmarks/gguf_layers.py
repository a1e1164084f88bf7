"""GGUF's Q4_K and Q4_0 beside `w4a16`, on Llama-3 8B's shapes: python benchmarks/gguf_layers.py"""

from __future__ import annotations

import argparse
import functools
import json
import statistics
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch

import precast
import timing
from formats import BATCHES, LLAMA_3_8B

KINDS = ("w4a16", "Q4_0", "Q4_K")
CHECKED_ROWS = 256
TOLERANCE = 0.01  # of a result's norm
FLOPS_PER_MICROSECOND, BYTES_PER_MICROSECOND = 4e8, 2e6  # only to guess how many calls to time


def random_layer(kind: str, n: int, k: int) -> precast.QuantizedWeight:
    """Its blocks are random bytes, but for the float16 factors with which each begins."""
    generator = np.random.default_rng(0)
    if kind == "w4a16":
        codes = generator.integers(-8, 8, (n, k), np.int8)
        scales = generator.uniform(0.001, 0.002, (n, k // 128)).astype(np.float16)
        return precast.QuantizedWeight.from_codes(codes, scales, dtype="int4", group_size=128)
    file_type = gguf.GGMLQuantizationType[kind]
    columns, block_bytes = gguf.GGML_QUANT_SIZES[file_type]
    blocks = generator.integers(0, 256, (n, k // columns, block_bytes), np.uint8)
    factors = np.float16([1e-4, 7e-4] if kind == "Q4_K" else [1e-3]).view(np.uint8)
    blocks[..., : len(factors)] = factors
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "layer.gguf"), "llama")
        writer.add_tensor("blk.0.ffn_up.weight", blocks.reshape(n, -1), raw_dtype=file_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        (weight,) = precast.load_checkpoint(path).values()
    return weight


def checked_calls(kind: str, n: int, k: int, xs: list[torch.Tensor]) -> list[list[timing.Call]]:
    """For each x, a call for each copy of the weight."""
    weight = random_layer(kind, n, k)
    count = timing.copies_for_cold_l2(n * k // 2)
    copies = [precast.prepare(weight, "cuda:0", "bfloat16") for _ in range(count)]
    values = torch.from_numpy(weight.shard(0, 0, n // CHECKED_ROWS).dequantize()).cuda()
    for x in xs:
        right = x.float() @ values.T
        error = (precast.matmul(x, copies[0])[:, :CHECKED_ROWS] - right).norm() / right.norm()
        if not error < TOLERANCE:
            raise SystemExit(f"{kind} at {n} x {k} and M = {len(x)} is wrong by {error:.3g}")
    return [[functools.partial(precast.matmul, x, copy) for copy in copies] for x in xs]


def measure() -> dict[str, dict[int, float]]:
    """Microseconds, as the geometric mean over the shapes."""
    timing.start()
    times: dict[int, list[dict[str, float]]] = {m: [] for m in BATCHES}
    for n, k in LLAMA_3_8B:
        xs = [torch.randn(m, k, device="cuda", dtype=torch.bfloat16) for m in BATCHES]
        calls = {kind: checked_calls(kind, n, k, xs) for kind in KINDS}
        for index, m in enumerate(BATCHES):
            rough = 5 + n * k * max(2 * m / FLOPS_PER_MICROSECOND, 0.5 / BYTES_PER_MICROSECOND)
            times[m].append(timing.race({kind: calls[kind][index] for kind in KINDS}, rough, 3))
    return {
        kind: {m: statistics.geometric_mean(race[kind] for race in times[m]) for m in BATCHES}
        for kind in KINDS
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, help="a JSON file for the figures")
    output, figures = parser.parse_args().output, measure()
    print(f"| Microseconds, at M | {' | '.join(map(str, BATCHES))} |")
    print("|---" * (len(BATCHES) + 1) + "|")
    for kind, times in figures.items():
        print(f"| `{kind}` | {' | '.join(f'{time:.1f}' for time in times.values())} |")
    if output:
        facts = {"card": torch.cuda.get_device_name(), "microseconds": figures}
        output.write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    main()
