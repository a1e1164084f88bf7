"""Finds the headers that a user's CUDA file includes from its own folders."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from precast_build.operators.custom.files import File, Folder, is_file
from precast_build.operators.custom.tvm import DefinitionError

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:"([^"\n]+)"|<(/[^>\n]+)>)', re.MULTILINE)


@dataclass(frozen=True)
class Sources:
    """A CUDA file and its headers, as plain data that a worker on another machine can compile."""

    top: str  # the folder that holds them all, as messages show it
    main: str  # its path from there
    text: str
    headers: tuple[tuple[str, str], ...]  # each one's path from there, and its text


def read_sources(main: File, folder: Folder) -> Sources:
    """A name that is no file here is left to the compiler, which has CUDA's own headers."""
    found: dict[Path, File] = {}
    waiting = [main]
    while waiting:
        file = waiting.pop()
        for include in _INCLUDE.finditer(file.text):
            name = include[1] or include[2]
            if name.startswith("/"):
                line = file.text.count("\n", 0, include.start()) + 1
                raise DefinitionError(
                    f"{file.path}:{line}: a build cannot follow the absolute path {name}; "
                    "give the header's path from this file"
                )
            places = (_normal(item.path.parent / name) for item in (file, main))
            if (path := next(filter(is_file, places), None)) and path not in found:
                found[path] = folder.read(path)
                waiting.append(found[path])

    def absolute(path: Path) -> Path:
        return _normal(path.absolute())

    top = os.path.commonpath([absolute(path).parent for path in (main.path, *found)])
    headers = {str(absolute(path).relative_to(top)): file.text for path, file in found.items()}
    return Sources(
        top=top if main.path.is_absolute() else os.path.relpath(top),
        main=str(absolute(main.path).relative_to(top)),
        text=main.text,
        headers=tuple(sorted(headers.items())),
    )


def _normal(path: Path) -> Path:
    return Path(os.path.normpath(path))
