"""Reads a model's config strictly, and remembers which of its keys were read."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from typing import Any

from precast._spec.errors import InputError, UnsupportedError
from precast._spec.quantization import Settings


class Config(Settings):
    def __init__(self, values: object, name: str = "the config") -> None:
        super().__init__(values, name)
        self._read: set[str] = set()

    @property
    def unread(self) -> list[str]:
        return sorted(self.values.keys() - self._read)

    def get(self, *keys: str) -> Any:
        self._read.update(keys)
        return super().get(*keys)

    def size(self, *keys: str, default: int | None = None) -> int:
        size = self.integer(*keys, default=default)
        if not 0 < size < 2**31:
            raise InputError(f"{keys[0]} is {size}, but must be from 1 to 2**31 - 1: correct it")
        return size

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key)
        if value is None and default is not None:
            return default
        if value is None:
            raise InputError(f"the config has no {key}: add it")
        if type(value) not in (int, float) or not 0 < value <= sys.float_info.max:
            raise InputError(f"{key} is {value!r:.60}, but must be a number above 0: correct it")
        return float(value)

    def refuse(self, neutral_values: Mapping[str, Any], advice: str) -> None:
        """Raises unless each key is absent, empty, or has the value with which it does nothing."""
        for key, neutral in neutral_values.items():
            if (value := self.get(key)) not in (None, neutral, [], {}):
                raise UnsupportedError(
                    f"{key} is {json.dumps(value):.60}, which is not supported: {advice}"
                )
