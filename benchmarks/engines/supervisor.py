"""Starts the engines side by side, writes their checkpoints, and ends any that delays the rest."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from engines.figures import Figures
from engines.jobs import FOLDER_VARIABLE, KERNELS, TURN, Folder, Job
from engines.random_models import FORMATS, write_checkpoint
from engines.shapes import SHAPES

_DENSE = ("8b:gptq:precast", "8b:gptq:vllm", "8b:fp8:precast", "8b:fp8:vllm")
_SMALL = (
    "small:awq:precast",
    "small:fp8block:precast",
    "mistral:actorder:precast",
    "moe:w4a16:precast",
)
GROUPS = {
    "dense": _DENSE,
    "experts": tuple(f"30b:w4a16:{name}" for name in ("precast", "vllm", "humming", "triton")),
    "decoder": ("8b:gptq:whole", "8b:gptq:humming", "mistral:fp8block:whole"),
    "features": (
        "small:gptq:prefixes",
        "small:awq:fp8cache",
        "window:actorder:whole",
        "mistral:w4a16:drafts",
    ),
}
# These fill most of an 80 GB card, and so do the first two groups together.
USUAL_JOBS = (*_DENSE, "8b:float:precast", *_SMALL)
USUAL_SECONDS = 900
WORKER = "engines.worker"

# What is kept back of the time, for each engine: to check it, and to time it for one round.
CHECKING_SECONDS, ROUND_SECONDS = 3.5, 3.0
LONGEST_WAIT = 60  # seconds. A turn may take as long for every 8 layers of experts.
_SHOWN_OF_A_LOG = 4000

# The engines stay on this machine, and use no library that would compile for minutes.
_ENVIRONMENT = {
    **dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP"), "127.0.0.1"),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1"),
    **dict.fromkeys(("VLLM_USE_FLASHINFER_SAMPLER", "VLLM_USE_DEEP_GEMM"), "0"),
    "PYTHONUNBUFFERED": "1",
}
_CACHES = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "HUMMING_CACHE_DIR")


def jobs_of(names: Sequence[str]) -> list[Job]:
    """Each name is SIZE:FORMAT:KERNELS, or a key of GROUPS."""
    jobs = []
    for name in dict.fromkeys(job for given in names for job in GROUPS.get(given, [given])):
        try:
            job = Job.parse(name)
            is_known = job.shape.layers > 0 and job.form in FORMATS and job.kernels in KERNELS
        except (KeyError, TypeError, ValueError):
            is_known = False
        if not is_known:
            sizes, forms, kernels = (", ".join(table) for table in (SHAPES, FORMATS, KERNELS))
            raise ValueError(
                f"{name!r} is no engine: use {' or '.join(GROUPS)}, or SIZE:FORMAT:KERNELS with "
                f"one of ({sizes}), one of ({forms}) and one of ({kernels})"
            )
        jobs.append(job)
    return jobs


class _Engines:
    def __init__(self, folders: dict[Job, Folder], work: Path, log: Path | None) -> None:
        self._folders, self._work, self._log = folders, work, log
        self._began = self._written = time.monotonic()
        self.running: dict[Job, subprocess.Popen[bytes]] = {}

    def start(self, job: Job) -> None:
        folder, benchmarks = self._folders[job].path, str(Path(__file__).parents[1])
        search_path = os.pathsep.join(filter(None, [benchmarks, os.environ.get("PYTHONPATH")]))
        variables = {name: str(folder / name) for name in _CACHES}
        variables |= {FOLDER_VARIABLE: str(folder), "PYTHONPATH": search_path}
        if not job.is_timed:
            variables["OMP_NUM_THREADS"] = "1"
        with (folder / "log").open("w") as log:
            self.running[job] = subprocess.Popen(
                [sys.executable, "-m", WORKER, str(job), job.checkpoint(self._work)],
                env=os.environ | _ENVIRONMENT | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def write_checkpoints(self) -> None:
        for job in list(self.running):
            try:
                if not job.checkpoint(self._work).exists():
                    write_checkpoint(job.checkpoint(self._work), job.shape, job.form)
            except Exception:  # The other engines can still run.
                traceback.print_exc()
                self.end(job, "its checkpoint could not be written")
        torch.cuda.empty_cache()
        self._written = time.monotonic()

    def end_finished_and_stuck(self, is_late: bool) -> None:
        for job, process in list(self.running.items()):
            if self._folders[job].has("done"):
                self.end(job)
            elif process.poll() is not None:
                self.end(job, f"it stopped with status {process.returncode}")
            elif trouble := self._delay_by(job, is_late):
                self.end(job, trouble)

    def _delay_by(self, job: Job, is_late: bool) -> str | None:
        """How an engine holds up the others. Compiling may take until it `is_late`."""
        folder = self._folders[job]

        def awaited(stage: str) -> float:
            waits = (self._folders[other].seconds_since(stage) for other in self.running)
            return 0 if folder.has(stage) else min(max(waits), time.monotonic() - self._written)

        scale = max(job.shape.layers / 8, 1) if job.shape.experts else 1
        if folder.seconds_since(TURN) > LONGEST_WAIT * scale:
            return "it kept its turn for too long"
        if awaited("before loading") > LONGEST_WAIT or (is_late and awaited("before round 0")):
            return "it had not started in time"
        return None

    def end(self, job: Job, trouble: str = "") -> None:
        process, folder = self.running.pop(job), self._folders[job]
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        folder.mark("ended")
        heading = f"===== {job}, after {time.monotonic() - self._began:.0f} s: {trouble or 'done'}"
        text = (folder.path / "log").read_text(errors="replace")
        print(heading, *[text[-_SHOWN_OF_A_LOG:]] * bool(trouble), sep="\n", flush=True)
        if self._log:
            with self._log.open("a") as file:
                print(heading, text, sep="\n", file=file)


def measure(
    names: Sequence[str],
    path: Path,
    card: str,
    seconds: float = USUAL_SECONDS,
    log: Path | None = None,
) -> int:
    """Replaces these engines' figures in `path` as they come, and returns how many engines failed.

    It takes about `seconds` at most. Each engine's output is added to `log`.
    """
    jobs = jobs_of(names)
    last_moment = time.monotonic() + seconds - CHECKING_SECONDS * len(jobs)
    last_start = last_moment - ROUND_SECONDS * len(jobs)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        work = Path(temporary)
        folders = {job: Folder(work / "jobs" / str(number)) for number, job in enumerate(jobs)}
        for folder in folders.values():
            folder.path.mkdir(parents=True)
        engines, figures = _Engines(folders, work, log), Figures(folders, path, card)
        try:
            for job in jobs:
                engines.start(job)
            engines.write_checkpoints()
            while engines.running and time.monotonic() < last_moment:
                time.sleep(0.2)
                engines.end_finished_and_stuck(is_late=time.monotonic() > last_start)
                figures.write()
        finally:
            for job in list(engines.running):
                engines.end(job, "the time ran out")
        for job in jobs:
            figures.check(job)
        return figures.failures
