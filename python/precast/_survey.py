"""`precast survey` and `precast lower`, which read a saved `torch.export` program."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from precast._spec.errors import InputError, PrecastError

_LONGEST_CAUSE = 300  # characters, since torch may quote a whole node


@contextmanager
def _loading(path: Path) -> Iterator[None]:
    try:
        import torch
    except ImportError as error:
        raise InputError(f"{path}: reading a program needs torch ({error}): install it") from None
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # torch raises many kinds for a graph that it does not understand
        last_line = str(error).strip().rpartition("\n")[2]
        cause = "".join(filter(str.isprintable, last_line))[:_LONGEST_CAUSE]
        raise InputError(
            f"{path}: torch {torch.__version__} cannot load it ({cause}): export it with this "
            "release, and for a model with custom operators use precast.torch.coverage"
        ) from None


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except PrecastError as error:
        raise InputError(f"{path}: {error}") from None


def survey_file(path: Path, sizes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """The program's problems, and an account of what was taken and what was left."""
    with _loading(path):
        from precast.torch._graph.archive import load_program
        from precast.torch._graph.exported import survey

        program = load_program(path)
    with _naming(path):
        found = survey(program, sizes)
    return {"problems": [asdict(problem) for problem in found.problems], "account": found.text}


def lower_file(
    path: Path,
    sizes: Mapping[str, Sequence[int]],
    architectures: Sequence[str],
    folder: Path,
    cuts: Sequence[str] = (),
    devices: Sequence[str] = (),
) -> dict[str, Any]:
    """Fills the folder with the program's calls, unless the result lists something as `refused`."""
    with _loading(path):
        from precast.torch._graph.archive import load_program
        from precast.torch._graph.archive_weights import load_weights
        from precast.torch._graph.lowering.command import lower_to_folder

        program, weights = load_program(path), load_weights(path)
    with _naming(path):
        return lower_to_folder(program, weights, sizes, architectures, folder, cuts, devices)
