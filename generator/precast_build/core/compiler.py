"""The compile loop: emits programs and compiles their modules, on every core, through the cache."""

from __future__ import annotations

import functools
import importlib.metadata
import json
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from precast_build.core.cache import cache_folder, digest, read_entry, write_entry
from precast_build.core.errors import BuildError, UnsuitedError
from precast_build.core.folders import code_digest
from precast_build.core.program import Module, Program, Target
from precast_build.core.workers import on_every_core, report

Unit = tuple[Program, Target]  # what one image is compiled from, and for


class Compiled(NamedTuple):
    module: Module
    image: bytes


class Outcome(NamedTuple):
    compiled: dict[Unit, Compiled]
    failures: dict[Unit, BuildError]  # only of optional units


def emit(program: Program) -> Module:
    """The program's module, from the cache or else from this process."""
    if (module := _cached_module(program)) is None:
        module = program.emit()
        _store_module(program, module)
    return module


def emit_all(
    programs: Iterable[Program], optional: Collection[Program] = ()
) -> dict[Program, Module | BuildError]:
    """Each program's module, or its error if it is optional and cannot be emitted."""
    modules: dict[Program, Module | BuildError] = {}
    jobs = []
    for program in dict.fromkeys(programs):
        if module := _cached_module(program):
            modules[program] = module
        else:
            jobs.append((program, program in optional))
    for (program, _), result in on_every_core(_emit, jobs, "emitted"):
        modules[program] = result
        if isinstance(result, Module):
            _store_module(program, result)
        elif not isinstance(result, UnsuitedError):
            _report_failure(program, result)
    return modules


def compile_all(units: Iterable[Unit], optional: Collection[Unit] = ()) -> Outcome:
    """An optional unit may fail in a way that its program excuses. Other failures are raised."""
    wanted = list(dict.fromkeys(units))
    programs = [program for program, _ in wanted]
    required = {program for program, target in wanted if (program, target) not in optional}
    modules = emit_all(programs, optional=set(programs) - required)
    outcome = Outcome(compiled={}, failures={})
    # Programs that differ only in their launches have one image.
    missing: dict[Path, dict[Unit, Module]] = defaultdict(dict)
    for unit in wanted:
        program, target = unit
        module = modules[program]
        if isinstance(module, BuildError):
            outcome.failures[unit] = module
        elif image := read_entry(image_path(module, target)):
            outcome.compiled[unit] = Compiled(module, image)
        else:
            missing[image_path(module, target)][unit] = module
    if wanted:
        report(f"{len(wanted)} kernels, {len(outcome.compiled)} of them cached")

    jobs = []
    for sharing in missing.values():
        (program, target), module = next(iter(sharing.items()))
        jobs.append((program, target, module, all(unit in optional for unit in sharing)))
    for (program, target, module, _), result in on_every_core(_compile, jobs, "compiled"):
        path = image_path(module, target)
        if isinstance(result, BuildError):
            _report_failure(program, result)
            outcome.failures.update(dict.fromkeys(missing[path], result))
        else:
            write_entry(path, result)
            for unit, own_module in missing[path].items():
                outcome.compiled[unit] = Compiled(own_module, result)
    return outcome


def image_path(module: Module, target: Target) -> Path:
    key = digest(module.source, target.name, target.compiler_version(), *target.flags(module))
    return cache_folder() / "cubins" / f"{key}.cubin"


@functools.cache
def _tvm_version() -> str:
    return importlib.metadata.version("apache-tvm")


def _module_path(program: Program) -> Path:
    key = digest(_tvm_version(), code_digest(type(program).__module__), program.recipe())
    return cache_folder() / "sources" / f"{key}.json"


def _cached_module(program: Program) -> Module | None:
    entry = read_entry(_module_path(program))
    return Module.from_json(json.loads(entry)) if entry else None


def _store_module(program: Program, module: Module) -> None:
    write_entry(_module_path(program), json.dumps(asdict(module)).encode())


def _emit(program: Program, is_optional: bool) -> Module | BuildError:
    try:
        return program.emit()
    except program.excusable_error as error:
        if not is_optional:
            raise
        return error


def _compile(
    program: Program, target: Target, module: Module, is_optional: bool
) -> bytes | BuildError:
    try:
        return program.compile(module, target)
    except program.excusable_error as error:
        if not is_optional:
            raise
        return error


def _report_failure(program: Program, error: BuildError) -> None:
    """Reports one line. The whole text is shown only if the failure ends the build."""
    first, *rest = str(error).splitlines()
    cause = next((line for line in rest if "error" in line or "spill" in line), "")
    report(f"left out {program.name}: {first} {cause.strip()}".rstrip())
