"""The worker's side of measuring: finding its cards, and running `precast measure` on one."""

from __future__ import annotations

import fcntl
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from precast_build.commands.cluster.crew import Seat
from precast_build.commands.cluster.versions import UnfitWorkerError
from precast_build.core.errors import BuildError
from precast_build.packing.pack import with_description
from precast_build.spec.processes import module_command

_PRECAST = module_command("precast")
_FORWARD_SECONDS = 0.1


def find_cards() -> list[Seat]:
    answer = subprocess.run([*_PRECAST, "info", "--json"], capture_output=True, text=True)
    if answer.returncode:
        raise UnfitWorkerError(f"{_last_line(answer.stderr)}: install the precast wheel there")
    info = json.loads(answer.stdout)
    if not info["gpus"]:
        raise UnfitWorkerError(f"it has no GPU ({info['driver_error']})")
    return [Seat(gpu["uuid"], gpu["name"], gpu) for gpu in info["gpus"]]


def measure(
    card: Seat, part: dict[str, Any], finished: str, topic: str, key: str, candidates: bytes
) -> str:
    """Gives all the results. Each is also sent as it appears, in case this worker is lost."""
    import distributed

    worker = distributed.get_worker()
    with tempfile.TemporaryDirectory(dir=worker.local_directory) as folder:
        pack, results = Path(folder, "candidates.pack"), Path(folder, "results.jsonl")
        pack.write_bytes(with_description(candidates, part))
        results.write_text(finished)
        _run_alone(card, pack, results, lambda text: worker.log_event(topic, (key, text)))
        return results.read_text()


def _run_alone(card: Seat, pack: Path, results: Path, send: Callable[[str], None]) -> None:
    """The child shares the card's lock, so one that outlives its worker still keeps others off."""
    command = [*_PRECAST, "measure", str(pack), "-o", str(results)]
    command += ["--device", card.detail["device"].removeprefix("cuda:")]
    lock_path = Path(tempfile.gettempdir(), f"precast-{os.getuid()}-{card.identity}.lock")
    sent = results.stat().st_size
    with lock_path.open("a") as lock, tempfile.TemporaryFile("w+") as errors:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with subprocess.Popen(command, stderr=errors, pass_fds=[lock.fileno()]) as child:
            status = None
            while status is None:
                time.sleep(_FORWARD_SECONDS)
                status = child.poll()
                new = results.read_bytes()[sent:]
                if whole := new[: new.rfind(b"\n") + 1]:
                    send(whole.decode())
                    sent += len(whole)
        if status:
            errors.seek(0)
            raise BuildError(_last_line(errors.read()) or f"`precast measure` ended with {status}")


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
