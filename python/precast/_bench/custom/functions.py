"""Runs the Python functions that a pack carries. Each mistake in one names its file and line."""

from __future__ import annotations

import functools
import inspect
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import is_float, is_integer
from precast._bench.supervisor import SetupError
from precast._spec.checks import Function


class UserFunction:
    def __init__(self, function: Function, occasion: str) -> None:
        """`occasion` tells messages for what it is run, as in `scale at n=5`."""
        self._function, self._occasion = function, occasion
        self._line = 1
        with self._blamed():
            self._callable = getattr(_module(function.file, function.source), function.name)
            self._parameters = inspect.signature(self._callable).parameters
        if code := getattr(inspect.unwrap(self._callable), "__code__", None):
            self._line = code.co_firstlineno

    def takes(self, name: str) -> bool:
        return name in self._function.parameters

    def has_default(self, name: str) -> bool:
        parameter = self._parameters.get(name)
        return parameter is not None and parameter.default is not parameter.empty

    def __call__(self, values: Mapping[str, Any]) -> Any:
        """It is passed those of `values` that it takes."""
        with self._blamed(), np.errstate(all="ignore"):
            return self._callable(**{name: values[name] for name in values if self.takes(name)})

    def as_array(self, value: Any, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """What it returned for the operand `name`."""
        with self._blamed():
            array = np.asarray(value)
        if not (is_float(array.dtype) or is_integer(array.dtype) or array.dtype == np.bool_):
            raise self.mistake(
                f"returned a {type(value).__name__} for {name}", "return an array of real numbers"
            )
        if array.shape != shape:
            raise self.mistake(
                f"returned the shape {list(array.shape)} for {name}", f"return {list(shape)}"
            )
        return array

    def mistake(self, deed: str, fix: str, line: int | None = None) -> SetupError:
        place = f"{self._function.file}:{line or self._line}"
        return SetupError(
            f"{place}: for {self._occasion}, {self._function.name} {deed}: {fix}, and build again"
        )

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            frames = traceback.walk_tb(error.__traceback__)
            lines = [at for frame, at in frames if frame.f_code.co_filename == self._function.file]
            if isinstance(error, SyntaxError) and not lines:
                lines = [error.lineno or 1]
            deed = f"raised {type(error).__name__} ({' '.join(str(error).split())})"
            fix = "correct it, or rule out such sizes with `requires`"
            raise self.mistake(deed, fix, lines[-1] if lines else None) from None


@functools.cache
def _module(file: str, source: str) -> ModuleType:
    module = ModuleType(f"_precast_carried_{len(sys.modules)}")
    sys.modules[module.__name__] = module  # where dataclasses look for it
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return module
