"""A catalog for a `torch.export` program, from what `precast survey` finds in it."""

from __future__ import annotations

import json
import subprocess
import zipfile
from collections.abc import Sequence
from pathlib import Path

from precast_build.core.errors import BuildError
from precast_build.spec.catalog_text import Problem, catalog_text, tables_of
from precast_build.spec.processes import ending_with_this_process, module_command

SUFFIX = ".pt2"


def catalog_for_program(
    path: Path, sizes: Sequence[str], architectures: Sequence[str]
) -> tuple[str, str]:
    """The catalog's text, and an account of what was taken and what was left."""
    if not zipfile.is_zipfile(path):
        cause = "not a program's archive" if path.exists() else "no such file"
        raise BuildError(f"{path}: {cause}: write it with torch.export.save")
    options = [f"--sizes={text}" for text in sizes]
    result = _run_precast(["survey", str(path.absolute()), "--json", *options])
    if result.returncode:
        raise BuildError(_why_it_failed(path, result))
    found = json.loads(result.stdout)
    account = found["account"]
    if not found["problems"]:
        raise BuildError(
            f"{path}: Precast takes none of its operators, so it needs no catalog:\n{account}"
        )
    problems = [Problem(**fields) for fields in found["problems"]]
    return catalog_text(architectures, tables_of(problems)), account


def _run_precast(arguments: Sequence[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [*module_command("precast"), *arguments],
        capture_output=True,
        text=True,
        preexec_fn=ending_with_this_process(),
    )


def _why_it_failed(path: Path, result: subprocess.CompletedProcess[str]) -> str:
    last_line = result.stderr.strip().rpartition("\n")[2]
    for prefix in ("precast survey: error: ", "precast: "):
        if last_line.startswith(prefix) and "invalid choice" not in last_line:
            return last_line.removeprefix(prefix)
    return (
        f"{path}: `precast survey` failed ({last_line or f'status {result.returncode}'}). Reading "
        "a program needs torch and the precast wheel of this release beside precast-build: "
        "install both, or write the catalog with precast.torch.coverage"
    )
