"""A catalog's [wheel] table: what `precast-build pack` says about the wheel that it writes."""

from __future__ import annotations

import re
from dataclasses import asdict, dataclass

from precast_build.core.errors import BuildError
from precast_build.core.toml_values import Vocabulary, read_table
from precast_build.spec.catalog_text import as_toml

LONGEST_NAME = 64
_LONGEST_LINE = 512  # PyPI's limit for a summary


@dataclass(frozen=True)
class WheelFacts:
    name: str | None = None  # of the distribution
    version: str | None = None
    summary: str | None = None
    license: str | None = None  # an SPDX expression

    def as_table(self) -> str:
        """The text of the table, which is empty if it has no keys."""
        lines = [f"{key} = {as_toml(value)}\n" for key, value in asdict(self).items() if value]
        return "".join(["\n[wheel]\n", *lines]) if lines else ""


def read_wheel_table(written: object, key: str) -> WheelFacts:
    if not isinstance(written, dict):
        raise BuildError(f"{key}: expected a table [wheel], not {as_toml(written)}")
    readers = {
        "name": read_distribution,
        "version": read_version,
        "summary": _read_line,
        "license": _read_license,
    }
    table = read_table(written, f"{key}.", Vocabulary("key", readers), required={})
    return WheelFacts(**{name: readers[name](table[name], f"{key}.{name}") for name in table})


def read_distribution(value: object, key: str) -> str:
    is_valid = isinstance(value, str) and len(value) <= LONGEST_NAME
    if not is_valid or not re.fullmatch(r"[A-Za-z0-9]+([-_.][A-Za-z0-9]+)*", str(value)):
        raise BuildError(
            f"{key}: {as_toml(value)} cannot name a wheel; use up to {LONGEST_NAME} ASCII letters "
            'and digits, with hyphens between words, as in "my-kernels"'
        )
    if re.fullmatch(r"precast([-_.](build|cu\d+))?", str(value), re.IGNORECASE):
        raise BuildError(f"{key}: pip would put {value} in the place of Precast; choose another")
    return str(value)


def read_version(value: object, key: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9}){0,3}", value):
        raise BuildError(f'{key}: {as_toml(value)} is not a version; write one such as "1.2"')
    return ".".join(str(int(part)) for part in value.split("."))


def _read_line(value: object, key: str) -> str:
    if not isinstance(value, str) or not value.isprintable() or len(value) > _LONGEST_LINE:
        raise BuildError(f"{key}: expected one line of up to {_LONGEST_LINE} characters")
    return value


def _read_license(value: object, key: str) -> str:
    line = _read_line(value, key)
    if not re.fullmatch(r"\(*[\w.+-]+\)*( (AND|OR|WITH) \(*[\w.+-]+\)*)*", line, re.ASCII):
        raise BuildError(f'{key}: {as_toml(value)} is not an SPDX expression such as "MIT"')
    return line
