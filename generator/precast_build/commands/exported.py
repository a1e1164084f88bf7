"""Asks `precast survey` and `precast lower` about a `torch.export` program."""

from __future__ import annotations

import json
import subprocess
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from precast_build.core.errors import BuildError
from precast_build.spec.catalog_text import Problem, catalog_text, tables_of
from precast_build.spec.processes import ending_with_this_process, module_command

SUFFIX = ".pt2"
_MOST_NAMED = 3  # nodes on one line of a message


def catalog_for_program(
    path: Path, sizes: Sequence[str], architectures: Sequence[str]
) -> tuple[str, str]:
    """The catalog's text, and an account of what was taken and what was left."""
    found = _ask("survey", path, sizes, ["--json"])
    account = found["account"]
    if not found["problems"]:
        raise BuildError(
            f"{path}: Precast takes none of its operators, so it needs no catalog:\n{account}"
        )
    problems = [Problem(**fields) for fields in found["problems"]]
    return catalog_text(architectures, tables_of(problems)), account


def lower_program(
    path: Path,
    sizes: Sequence[str],
    architectures: Sequence[str],
    folder: Path,
    cuts: Sequence[str] = (),
    devices: Sequence[str] = (),
) -> str:
    """Fills the folder as spec/model_graph.py describes, and gives an account of the calls."""
    lists = {"architecture": architectures, "cut": cuts, "device": devices}
    options = [f"--{name}={value}" for name, values in lists.items() for value in values]
    found = _ask("lower", path, sizes, [str(folder.absolute()), *options])
    refused = found["refused"]
    if found["imported"]:
        from precast_build.commands import importing

        refused += importing.write_functions(found["imported"], folder)
    if refused:
        raise BuildError(
            f"{path}: these operators cannot be compiled. Change the model so that it does without "
            "them, or run them before or after it:\n" + "\n".join(map(_refusal, refused))
        )
    return str(found["account"])


def _refusal(found: dict[str, Any]) -> str:
    nodes = found["nodes"]
    others = f" and {len(nodes) - _MOST_NAMED} more" if len(nodes) > _MOST_NAMED else ""
    return f"  {found['operator']} at {', '.join(nodes[:_MOST_NAMED])}{others}: {found['reason']}"


def _ask(command: str, path: Path, sizes: Sequence[str], options: Sequence[str]) -> Any:
    if not zipfile.is_zipfile(path):
        cause = "not a program's archive" if path.exists() else "no such file"
        raise BuildError(f"{path}: {cause}: write it with torch.export.save")
    chosen = [f"--sizes={text}" for text in sizes]
    result = _run_precast([command, str(path.absolute()), *options, *chosen])
    if result.returncode:
        raise BuildError(_why_it_failed(command, path, result))
    return json.loads(result.stdout)


def _run_precast(arguments: Sequence[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [*module_command("precast"), *arguments],
        capture_output=True,
        text=True,
        preexec_fn=ending_with_this_process(),
    )


def _why_it_failed(command: str, path: Path, result: subprocess.CompletedProcess[str]) -> str:
    last_line = result.stderr.strip().rpartition("\n")[2]
    for prefix in (f"precast {command}: error: ", "precast: "):
        if last_line.startswith(prefix) and "invalid choice" not in last_line:
            return last_line.removeprefix(prefix)
    otherwise = ", or write the catalog with precast.torch.coverage" * (command == "survey")
    return (
        f"{path}: `precast {command}` failed ({last_line or f'status {result.returncode}'}). "
        "Reading a program needs torch and the precast wheel of this release beside "
        f"precast-build: install both{otherwise}"
    )
