"""Runs a user's file from its text, and turns its mistakes into messages with a file and a line."""

from __future__ import annotations

import builtins
import importlib.abc
import importlib.util
import linecache
import re
import sys
import traceback
import types
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import PurePosixPath
from typing import Any

from precast_build.core.errors import UnsuitedError
from precast_build.operators.custom.tvm.definition import Definition, DefinitionError
from precast_build.targets.cuda import intrinsics

_MODULE_NAME = "precast_definition"
_PACKAGES = sys.stdlib_module_names | {"tvm", "tvm_ffi", "numpy", "ml_dtypes"}
# How TVMScript's parser reports a mistake. A picture of the line follows it.
_DIAGNOSTIC = re.compile(r"(?:error: )?(?P<cause>.*?)\n --> (?P<place>[^\n]*:\d+):\d+\n", re.DOTALL)
_VERIFIER_PREFACE = re.compile(r"Program is not well-formed\..*?Traceback: ", re.DOTALL)


@contextmanager
def running(definition: Definition) -> Iterator[Any]:
    """Yields what the definition names. Meanwhile it can import the files that came with it."""
    if any("tensor_intrin" in text for text in _texts(definition).values()):
        intrinsics.load_those_left_out()
    files = _Files(definition)
    sys.meta_path.insert(0, files)
    try:
        module = sys.modules[_MODULE_NAME] = types.ModuleType(_MODULE_NAME)
        with reporting_mistakes(definition):
            files.exec_module(module)
        if not hasattr(module, definition.function):
            raise DefinitionError(
                f"{definition.path}:1: the file defines no {definition.function}: "
                "correct the function's name, here or in the catalog"
            )
        yield getattr(module, definition.function)
    finally:
        sys.meta_path.remove(files)
        files.forget()


@contextmanager
def reporting_mistakes(definition: Definition, advice: str = "") -> Iterator[None]:
    """Blames the last line of the user's that was running, or else the function's first."""
    try:
        yield
    except (DefinitionError, UnsuitedError):
        raise
    except (Exception, SystemExit) as error:
        raise DefinitionError(_message(definition, error) + advice) from None


def mistake(definition: Definition, cause: str, span: Any = None) -> DefinitionError:
    """`span` is where TVMScript found the thing at fault, if it did."""
    if hasattr(span, "line") and span.source_name.name in _texts(definition):
        return DefinitionError(f"{span.source_name.name}:{span.line}: {cause}")
    return DefinitionError(f"{definition.place}: {cause}")


def cause_of(error: BaseException) -> str:
    """An error on one line. TVM puts the gist of its own first, and whole programs after it."""
    text = _VERIFIER_PREFACE.sub("", str(error)).partition("\nFunction:")[0]
    gist = " ".join(text.strip().partition("\n\n")[0].split())
    return gist if len(gist) <= 500 else f"{gist[:500]}..."


def _message(definition: Definition, error: BaseException) -> str:
    texts = _texts(definition)
    if isinstance(error, SyntaxError) and error.filename in texts:
        return f"{error.filename}:{error.lineno}: {error.msg}"
    if found := _DIAGNOSTIC.match(str(error)):
        return f"{found['place']}: {cause_of(Exception(found['cause']))}"
    frames = [item for item in traceback.extract_tb(error.__traceback__) if item.filename in texts]
    if not frames:
        return f"{definition.place}: {definition.function} cannot be built: {cause_of(error)}"
    return f"{frames[-1].filename}:{frames[-1].lineno}: {type(error).__name__}: {cause_of(error)}"


def _texts(definition: Definition) -> dict[str, str]:
    """The text of each file, by the path that messages show."""
    folder = PurePosixPath(definition.path).parent
    beside = {str(folder / path): text for path, text in definition.modules}
    return beside | {definition.path: definition.text}


class _Files(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports from the definition's texts, since a worker may not have the files."""

    def __init__(self, definition: Definition) -> None:
        self._texts = _texts(definition)
        self._paths = {_MODULE_NAME: definition.path}
        self._packages: set[str] = set()
        folder = PurePosixPath(definition.path).parent
        for path, _ in definition.modules:
            parts = PurePosixPath(path).with_suffix("").parts
            self._packages |= {".".join(parts[:end]) for end in range(1, len(parts))}
            self._paths[".".join(parts).removesuffix(".__init__")] = str(folder / path)
        self._loaded: list[str] = []

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._paths and name not in self._packages:
            return None
        return importlib.util.spec_from_loader(name, self, is_package=name in self._packages)

    def exec_module(self, module: types.ModuleType) -> None:
        self._loaded.append(module.__name__)
        if path := self._paths.get(module.__name__):
            text = self._texts[path].removeprefix("\ufeff").replace("\r\n", "\n")
            # TVMScript reads a function's source from here. An entry without a time never expires.
            linecache.cache[path] = (len(text), None, f"{text}\n".splitlines(True), path)
            module.__file__ = path
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
            exec(compile(text, path, "exec", dont_inherit=True), vars(module))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> types.ModuleType:
        """The cache knows a function by its texts, and so would miss an edit to any other file."""
        module = builtins.__import__(name, globals, locals, fromlist, level)
        package = name.partition(".")[0]
        if not level and package not in _PACKAGES and package not in self._loaded:
            raise ImportError(
                f"a build would not notice edits to {package}; import only TVM, NumPy, ml_dtypes, "
                "the standard library, and files from this kernel's own folder"
            )
        return module

    def forget(self) -> None:
        """Another definition may have other files under the same names."""
        for name in self._loaded:
            sys.modules.pop(name, None)
        for path in self._texts:
            linecache.cache.pop(path, None)
