"""Tokens a second of `precast.llm` on the CPU, beside transformers on the same cores.

python benchmarks/cpu/generate.py --threads 2 -o results.csv
"""

from __future__ import annotations

import argparse
import csv
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

MODEL, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "Write a long story about a lighthouse."
TOKENS, RUNS = 64, 3

# It calls back with each new token of a greedy answer.
Generate = Callable[[Callable[[], object]], object]


def with_precast(model: str, weights: str | None) -> Generate:
    import precast

    loaded = precast.llm.load(model, device="cpu", weights=weights, progress=False)
    settings = {"max_tokens": TOKENS + 1, "temperature": 0, "stop_tokens": []}
    return lambda note: [note() for _ in loaded.stream(PROMPT, **settings)]


def with_transformers(model: str, dtype: str) -> Generate:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    prompt = AutoTokenizer.from_pretrained(model).apply_chat_template(
        [{"role": "user", "content": PROMPT}], add_generation_prompt=True, return_tensors="pt"
    )
    settings = {"min_new_tokens": TOKENS + 1, "max_new_tokens": TOKENS + 1, "do_sample": False}
    return lambda note: loaded.generate(
        **prompt, **settings, logits_processor=[lambda _, scores: (note(), scores)[1]]
    )


def tokens_a_second(generate: Generate, clock: Callable[[], float]) -> float:
    """From the first new token to the last, so without the prompt."""
    times: list[float] = []
    generate(lambda: times.append(clock()))
    return TOKENS / (times[TOKENS] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("-o", "--output", type=Path, help="a CSV file to add the results to")
    arguments = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": str(arguments.threads), "OPENBLAS_NUM_THREADS": "1"}
    model, threads = arguments.model, arguments.threads
    contenders = {
        ("Precast", "int4"): with_precast(model, "int4"),
        ("Precast", "bfloat16"): with_precast(model, None),
        ("transformers", "bfloat16"): with_transformers(model, "bfloat16"),
        ("transformers", "float32"): with_transformers(model, "float32"),
    }
    # One thread is timed by its own clock, which other programs on the machine disturb less.
    clock = time.process_time if threads == 1 else time.perf_counter
    rates: dict[tuple[str, str], list[float]] = {key: [] for key in contenders}
    for _ in range(RUNS):
        for key, generate in contenders.items():
            rates[key].append(tokens_a_second(generate, clock))
    rows = [(threads, *key, round(statistics.median(found), 1)) for key, found in rates.items()]
    for _, contender, weights, rate in rows:
        print(f"{contender} with {weights} weights: {rate} tokens a second")
    if arguments.output:
        header = [("threads", "contender", "weights", "tokens_a_second")]
        lines = rows if arguments.output.exists() else [*header, *rows]
        with arguments.output.open("a") as file:
            csv.writer(file, lineterminator="\n").writerows(lines)


if __name__ == "__main__":
    main()
