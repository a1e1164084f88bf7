"""A user's TVM function, as plain data that a worker on another machine can run."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from precast_build.core.cache import digest
from precast_build.spec.errors import PrecastError
from precast_build.spec.signature import Signature

_FINGERPRINT_DIGITS = 8


class DefinitionError(PrecastError):
    """A mistake in a user's function. It is no `BuildError`, so no other variant excuses it."""


@dataclass(frozen=True)
class Definition:
    path: str  # the Python file, as messages show it
    text: str
    function: str
    signature: Signature
    # The files that it may import: each one's path from its folder, such as `a/b.py`, and its text.
    modules: tuple[tuple[str, str], ...] = ()
    attributes: tuple[tuple[str, Any], ...] = ()  # keywords beside the signature's attributes
    knobs: tuple[tuple[str, tuple[Any, ...]], ...] = ()
    is_scheduled: bool = False
    scratch: str = "0"  # postfix: the bytes of a scheduled function's parameter `scratch`
    fast_math: bool = False

    @property
    def place(self) -> str:
        """The file and the line at which the function is defined."""
        start = re.compile(rf"(def\s+)?{re.escape(self.function)}\s*[(=:]")
        lines = [n for n, line in enumerate(self.text.splitlines(), 1) if start.match(line)]
        return f"{self.path}:{lines[-1] if lines else 1}"

    @property
    def fingerprint(self) -> str:
        """Tells apart the definitions of one name. An edit to the function leaves it as it is."""
        parts = (self.function, self.signature, self.attributes, self.fast_math)
        return digest(repr(parts))[:_FINGERPRINT_DIGITS]
