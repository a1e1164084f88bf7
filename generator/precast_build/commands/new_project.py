"""`precast-build new`: writes a small project that builds as it stands."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path

from precast_build.core.errors import BuildError
from precast_build.core.outputs import check_output_folder
from precast_build.packing.pack_wheel import pack_name
from precast_build.packing.wheel_facts import read_distribution

STARTER = Path(__file__).parents[1] / "starter"
FILES = ("catalog.toml", "kernel.py", "reference.py", "test_kernel.py")
_USUAL_NAME = "my-kernels"  # as it stands in the starter's files


def write_project(folder: Path) -> str:
    """Writes all of its files or none, and returns the commands that come next."""
    check_output_folder(folder, "`new`")
    if taken := [name for name in FILES if os.path.lexists(folder / name)]:
        raise BuildError(
            f"{folder} already has {', '.join(taken)}, and nothing was written: give another folder"
        )
    name = _distribution_for(folder)
    folder.mkdir(parents=True, exist_ok=True)
    written = []
    try:
        for file_name in FILES:
            text = (STARTER / file_name).read_text().replace(_USUAL_NAME, name)
            text = text.replace(pack_name(_USUAL_NAME), pack_name(name))
            with (folder / file_name).open("x") as file:
                written.append(folder / file_name)
                file.write(text)
    except OSError:
        for path in written:
            path.unlink()
        raise
    return _next_steps(folder)


def _distribution_for(folder: Path) -> str:
    """The folder's name, as far as a wheel can have it."""
    words = re.findall("[a-z0-9]+", Path(os.path.realpath(folder)).name.lower())
    # With this ending, a folder called `numpy` does not make a wheel that replaces NumPy.
    if words[-1:] != ["kernels"] or words == ["kernels"]:
        words = [word for word in words if word != "kernels"] or ["my"]
        words.append("kernels")
    try:
        return read_distribution("-".join(words), "name")
    except BuildError:
        return _USUAL_NAME


def _next_steps(folder: Path) -> str:
    return (
        f"Wrote {', '.join(FILES)}. To build, install and test its kernel:\n"
        f"  cd {shlex.quote(str(folder.absolute()))}\n"
        "  precast-build pack catalog.toml -o dist\n"
        "  pip install dist/*.whl\n"
        "  pytest"
    )
