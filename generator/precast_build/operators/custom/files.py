"""Reads the source files that a catalog names, as text. Nothing here runs them."""

from __future__ import annotations

import ast
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from precast_build.core.errors import BuildError
from precast_build.operators.custom.tvm import DefinitionError
from precast_build.spec.catalog_text import as_toml

MOST_BYTES = 2**22  # of one file
MOST_FILES = 1000  # of one catalog


class File(NamedTuple):
    path: Path  # as messages show it
    text: str


class Function(NamedTuple):
    """A name at the top level of a Python file."""

    file: File
    written_path: str  # from the catalog's folder
    name: str
    module: ast.Module


class Folder:
    """A catalog's folder. Each file is read once, so all its operators see the same text."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files: dict[Path, File] = {}

    @property
    def paths(self) -> tuple[Path, ...]:
        """The files that have been read."""
        return tuple(self._files)

    def named(self, value: object, key: str) -> File:
        if not isinstance(value, str) or not value.isprintable():
            raise BuildError(f"{key}: expected a file's name, not {as_toml(value)}")
        path = self.path / value
        if not is_file(path):
            raise BuildError(f"{key}: there is no file {path}; give its path from the catalog")
        return self.read(path)

    def read(self, path: Path) -> File:
        if path not in self._files:
            if len(self._files) == MOST_FILES:
                raise DefinitionError(f"{path}: a catalog may use {MOST_FILES:,} files; use fewer")
            self._files[path] = File(path, _read_text(path))
        return self._files[path]

    def function(self, value: object, key: str) -> Function:
        """Reads `file.py:name`."""
        path, _, name = str(value).rpartition(":")
        if not isinstance(value, str) or not path.endswith(".py") or not name.isidentifier():
            raise BuildError(f'{key}: expected "FILE.py:FUNCTION", not {as_toml(value)}')
        file = self.named(path, key)
        return Function(file, path, name, parse_python(file))

    def modules_of(self, main: File) -> list[tuple[str, str]]:
        """The Python files beside `main` that it may import, by their paths from its folder."""
        found, waiting, top = {}, [(main, Path(main.path.name))], main.path.parent
        while waiting:
            file, place = waiting.pop()
            for path in _paths_imported_by(parse_python(file), place):
                if path not in found and top / path != main.path and is_file(top / path):
                    found[path] = self.read(top / path)
                    waiting.append((found[path], path))
        return [(path.as_posix(), found[path].text) for path in sorted(found)]


def is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - Path.is_file raises for a name that is too long


@functools.lru_cache(maxsize=MOST_FILES)
def parse_python(file: File) -> ast.Module:
    try:
        return ast.parse(file.text, str(file.path))
    except SyntaxError as error:
        raise DefinitionError(f"{file.path}:{error.lineno or 1}: {error.msg}") from None
    except (RecursionError, MemoryError):
        raise DefinitionError(f"{file.path}: its code nests too deeply; simplify it") from None


def without_comments(text: str, mark: str) -> str:
    """The text without blank lines, and without the lines that start with a comment's mark."""
    lines = (line.rstrip() for line in text.split("\n"))
    return "\n".join(line for line in lines if line and not line.lstrip().startswith(mark))


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise DefinitionError(f"{path}: cannot read it: {error.strerror}") from None
    if len(content) > MOST_BYTES:
        raise DefinitionError(f"{path}: it is over the limit of {MOST_BYTES:,} bytes; split it")
    try:
        text = content.decode("utf-8-sig")
        fault = content.find(b"\0")
    except UnicodeDecodeError as error:
        content, fault = error.object, error.start
    if fault >= 0:
        line = content.count(b"\n", 0, fault) + 1
        raise DefinitionError(f"{path}:{line}: not UTF-8 text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _paths_imported_by(module: ast.Module, place: Path) -> Iterator[Path]:
    """Each file that the imports of the module at `place` could mean."""
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = list(place.parts[: -node.level]) if node.level else []
            package += node.module.split(".") if node.module else []
            names = [[*package, alias.name] for alias in node.names]
        else:
            continue
        for parts in names:
            for count in range(1, len(parts) + 1):
                yield Path(*parts[:count], "__init__.py")
                yield Path(*parts[:count]).with_suffix(".py")
