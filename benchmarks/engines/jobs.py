"""What one engine is asked to do, and how engines that run side by side take turns."""

from __future__ import annotations

import fcntl
import json
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines.shapes import Shape, shape_of

FOLDER_VARIABLE = "PRECAST_BENCHMARK_JOB"  # tells an engine's processes their job's folder
_WHOLE = {"quantization": "precast", "attention_backend": "precast"}
_NGRAMS = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 2}
KERNELS: dict[str, dict[str, Any]] = {
    "precast": {"quantization": "precast"},
    "whole": _WHOLE,
    "prefixes": _WHOLE | {"enable_prefix_caching": True},
    "fp8cache": _WHOLE | {"kv_cache_dtype": "fp8"},
    "drafts": _WHOLE | {"speculative_config": _NGRAMS | {"num_speculative_tokens": 3}},
    "attention": {"attention_backend": "precast"},  # around vLLM's own linear layers
    "vllm": {},  # its own choice
    "humming": {"linear_backend": "humming", "moe_backend": "humming"},
    "triton": {"moe_backend": "triton"},  # for compressed-tensors; vLLM refuses it for GPTQ
}
TURN = "turn"  # the mark of the job for which the others idle
_COMMON_VOCABULARY = range(3, 8192)


@dataclass(frozen=True)
class Job:
    size: str  # as `shape_of` takes it
    form: str  # a key of random_models.FORMATS
    kernels: str

    @classmethod
    def parse(cls, text: str) -> Job:
        return cls(*text.split(":"))

    def __str__(self) -> str:
        return f"{self.size}:{self.form}:{self.kernels}"

    @property
    def is_timed(self) -> bool:
        return self.size.partition("-")[0] in ("8b", "30b")

    @property
    def shape(self) -> Shape:
        return shape_of(self.size)

    @property
    def checked_prompts(self) -> list[list[int]]:
        """For the prefix cache, each starts as the others do, and most end just after a page."""
        if self.kernels != "prefixes":
            return random_prompts(list(range(5, 160, 10)))
        (text,) = random_prompts([160])
        return [text[:length] for length in (33, 33, 40, *[17, 49, 65, 97, 129, 145] * 2, 160)]

    @property
    def allowed_tokens(self) -> list[int] | None:
        """A random model repeats itself, as drafts need, only if it has few tokens to choose."""
        return [3, 4, 5] if self.kernels == "drafts" else None

    def checkpoint(self, work: Path) -> Path:
        return work / f"{self.size}-{self.form}"


def random_prompts(lengths: list[int]) -> list[list[int]]:
    generator = random.Random(0)
    return [generator.choices(_COMMON_VOCABULARY, k=length) for length in lengths]


class Folder:
    """A job's files. Those of the other jobs lie beside it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def record(self, **findings: Any) -> None:
        with (self.path / "findings.jsonl").open("a") as file:
            print(json.dumps(findings), file=file)

    def findings(self) -> dict[str, Any]:
        path, found = self.path / "findings.jsonl", {}
        text = path.read_text() if path.exists() else ""
        for line in text.split("\n")[:-1]:  # The last may still be being written.
            found |= json.loads(line)
        return found

    def mark(self, stage: str) -> None:
        (self.path / stage).touch()

    def has(self, stage: str) -> bool:
        return (self.path / stage).exists()

    def seconds_since(self, stage: str) -> float:
        """It is 0 if the job has not reached the stage."""
        try:
            return time.time() - (self.path / stage).stat().st_mtime
        except FileNotFoundError:
            return 0

    def wait_for_all(self, stage: str) -> None:
        """Returns once every job has reached this stage, or has ended."""
        self.mark(stage)
        others = [Folder(path) for path in self.path.parent.iterdir()]
        while not all(other.has(stage) or other.has("ended") for other in others):
            time.sleep(0.05)

    @contextmanager
    def alone(self, stage: str) -> Iterator[None]:
        """Every job runs its block while the others idle."""
        self.wait_for_all(f"before {stage}")
        with (self.path.parents[1] / "turn.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.mark(TURN)
            yield
            (self.path / TURN).unlink()
        self.wait_for_all(f"after {stage}")
