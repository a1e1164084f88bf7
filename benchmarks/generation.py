"""`precast.llm` with a random Llama-3 8B: tokens a second, and the time to the first token.

    python benchmarks/generation.py FOLDER [--format gptq] [--head int8] [--profile] [-o FILE]

The checkpoint is written to FOLDER if that is absent. torch does this, checks the tokens and
profiles; it has no part in what is timed.
"""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch

import precast
from engines.random_models import FORMATS, reference, write_checkpoint
from engines.shapes import Shape, shape_of

BATCHES = (1, 16, 64)
PROMPT_TOKENS, STEPS, RUNS = 64, 128, 3
# 16-bit sums move a random model's logits enough to swap two tokens that are nearly tied.
LEAST_AGREEMENT = 0.75
_PROFILED_STEPS = 16


def write_tokenizer(folder: Path, vocabulary: int) -> None:
    """Like Llama 3's, it has more merges than tokens, so that it takes as long to read."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = (map("".join, itertools.product(letters, repeat=size)) for size in (1, 2, 3))
    tokens = list(itertools.islice(itertools.chain(*words), vocabulary))
    merges = [(token[:cut], token[cut:]) for token in tokens for cut in range(1, len(token))]
    numbers = {token: number for number, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def seconds_to_first_token(folder: Path, options: list[str]) -> float:
    """From the start of `precast generate` until it prints."""
    command = [sys.executable, "-m", "precast", "generate", str(folder), *options]
    command += [
        "--prompt",
        "The quick brown fox jumps over the lazy dog. " * 3,
        "--max-tokens",
        "2",
    ]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        _, errors = process.communicate()
    if process.returncode:
        raise SystemExit(errors.decode())
    return seconds


def prompts_for(batch: int, shape: Shape) -> list[list[int]]:
    ids = np.random.default_rng(batch).integers(shape.vocabulary, size=(batch, PROMPT_TOKENS))
    return list(ids.tolist())


def run(model: Any, prompts: list[list[int]], steps: int = STEPS) -> tuple[float, list[list[int]]]:
    """The seconds of `steps` steps in which every sequence decodes, and each prompt's tokens.

    The last prompt may be read a step after the first, so one more token is made at each end.
    """
    answers: list[list[int]] = [[] for _ in prompts]
    times = []
    for piece in model.stream(prompts, max_tokens=steps + 3, stop_tokens=[]):
        answers[piece.prompt].append(piece.token)
        if piece.prompt == len(prompts) - 1:
            times.append(time.perf_counter())
    return times[steps + 1] - times[1], answers


def agreement(model: Any, shape: Shape, form: str) -> float:
    """The least share of a batch's tokens that a float32 model finds likeliest too."""
    prompts, answers = [], []
    for batch in BATCHES:
        own = prompts_for(batch, shape)
        made = run(model, own)[1]
        prompts += [own[0], own[-1]]
        answers += [made[0], made[-1]]
    _, is_likeliest = reference(shape, form, prompts, answers)
    return float(is_likeliest.float().view(len(BATCHES), -1).mean(1).min())


def profile(model: Any, prompts: list[list[int]]) -> dict[str, float]:
    """Microseconds in a step. Launches overlap, so each gets the time from the end of the last."""
    pieces = model.stream(prompts, max_tokens=STEPS, stop_tokens=[])
    for _ in itertools.islice(pieces, len(prompts) * (STEPS // 2 - _PROFILED_STEPS // 2)):
        pass
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in itertools.islice(pieces, len(prompts) * (_PROFILED_STEPS + 4)):
            pass
    pieces.close()
    events = [e for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.end)
    uploads = [at for at, event in enumerate(events) if "HtoD" in event.name][1:]
    totals: dict[str, float] = defaultdict(float)
    for before, event in itertools.pairwise(events[uploads[0] - 1 : uploads[-1]]):
        name = f"{event.name} after {before.name.partition('_')[0]}"
        totals[name] += (event.time_range.end - before.time_range.end) / (len(uploads) - 1)
    return {name: round(total, 1) for name, total in totals.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", default="8b")
    parser.add_argument("--format", default="gptq", choices=FORMATS)
    parser.add_argument("--head", help="a type to round the head to")
    parser.add_argument("--profile", action="store_true", help="show each kernel's share of a step")
    parser.add_argument("-o", "--output", type=Path, help="a JSON file for the figures")
    arguments = parser.parse_args()
    folder, shape, head = arguments.folder, shape_of(arguments.size), arguments.head
    if not folder.exists():
        write_checkpoint(folder, shape, arguments.format)
        write_tokenizer(folder, shape.vocabulary)

    model = precast.llm.load(folder, head=head, max_batch=max(BATCHES))
    figures: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "size": arguments.size}
    figures |= {"format": arguments.format, "head": head}

    def report(name: str, value: Any) -> None:
        figures[name] = value
        print(
            f"{name}: {json.dumps(value, indent=1 if isinstance(value, dict) else None)}",
            flush=True,
        )

    report("agreement", share := agreement(model, shape, arguments.format))
    if not share >= LEAST_AGREEMENT:
        raise SystemExit("the tokens are wrong")
    for batch in BATCHES:
        prompts = prompts_for(batch, shape)
        seconds = statistics.median(run(model, prompts)[0] for _ in range(RUNS))
        report(f"tokens a second at batch {batch}", round(batch * STEPS / seconds))
    options = [] if head is None else ["--head", head]
    starts = [round(seconds_to_first_token(folder, options), 2) for _ in range(RUNS)]
    report("seconds to the first token", starts)
    for batch in BATCHES if arguments.profile else ():
        report(f"microseconds at batch {batch}", profile(model, prompts_for(batch, shape)))
    if arguments.output:
        arguments.output.write_text(json.dumps(figures, indent=1) + "\n")


if __name__ == "__main__":
    main()
