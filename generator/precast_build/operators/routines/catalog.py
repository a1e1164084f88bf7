"""Reads the keys that every routine's [[operator]] table has."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from typing import Any

from precast_build.core.errors import BuildError
from precast_build.core.record import Record
from precast_build.core.toml_values import (
    Vocabulary,
    read_flag,
    read_identifier,
    read_list,
    read_size,
    read_table,
)
from precast_build.operators.interface import Operator, Request
from precast_build.operators.routines.problem import DTYPE_BYTES, FLOAT32_MODES, SOURCES, Options
from precast_build.spec.catalog_text import as_toml

MOST_SLICES = 64
MOST_ELEMENTS = 2**31 - 1

Reader = Callable[[object, str], Any]
_DTYPES = Vocabulary(
    "dtype",
    DTYPE_BYTES,
    {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"},
)


class RoutineOperator(Operator):
    group = "routines"

    def request_for(self, record: Record) -> Request:
        """Reads the record as a catalog's table, in which an open attribute has its default."""
        attributes = json.loads(record.attributes)
        table = {name: value for name, value in attributes.items() if value is not None}
        table["cases"] = [json.loads(record.case)]
        (request,) = self.read_table(table, "record").requests()
        return request


def read_keys(
    written: dict[str, object], key: str, own_keys: Mapping[str, str], has_dynamic: bool = False
) -> dict[str, Any]:
    """The table under its canonical keys, with its dtype read.

    `own_keys` are those that the operator requires beside the usual ones, each with an example.
    """
    required = {
        "dtype": '`dtype = "float16"`',
        **own_keys,
        "cases": "`cases = [{ ... }]` with the sizes to tune for",
    }
    optional = [item.name for item in fields(Options) if item.name != "dynamic" or has_dynamic]
    keys = Vocabulary("key", ("kind", *required, *optional, "name"))
    table = read_table(written, f"{key}.", keys, required)
    return table | {"dtype": _DTYPES.read(table["dtype"], f"{key}.dtype")}


def read_name(table: Mapping[str, object], key: str) -> str | None:
    """The name by which an operator is called, if its table gives one."""
    if "name" not in table:
        return None
    return read_identifier(table["name"], f"{key}.name")


def read_options(table: Mapping[str, object], sizes: Iterable[str], key: str) -> Options:
    def set_of(read_item: Reader) -> Reader:
        return lambda value, key: tuple(sorted(read_list(value, key, read_item)))

    def read_sources(value: object, key: str) -> tuple[str, ...]:
        names = read_list(value, key, Vocabulary("source", SOURCES).read)
        return tuple(name for name in SOURCES if name in names)

    def read_dynamic(value: object, key: str) -> Any:
        return () if value == [] else set_of(Vocabulary("size", sizes).read)(value, key)

    readers: dict[str, Reader] = {
        "split_k": set_of(lambda value, key: read_size(value, key, most=MOST_SLICES)),
        "float32": Vocabulary("float32 arithmetic", FLOAT32_MODES).read,
        "fast_math": read_flag,
        "alignments": Vocabulary("choice of alignments", ("widest", "all")).read,
        "search": Vocabulary("search", ("first", "full")).read,
        "sources": read_sources,
        "dynamic": read_dynamic,
    }
    written = readers.keys() & table.keys()
    return Options(**{n: readers[n](table[n], f"{key}.{n}") for n in sorted(written)})


def read_case(
    value: object,
    key: str,
    readers: Mapping[str, Reader],
    defaults: Mapping[str, Any],
    examples: Mapping[str, str],
) -> dict[str, Any]:
    """The value of each name in `readers`. `examples` show the values that are not plain sizes."""
    required = {
        name: f"`{name} = {examples.get(name, 'SIZE')}`" for name in readers if name not in defaults
    }
    if not isinstance(value, dict) or (value and not readers):
        example = ", ".join(text.strip("`") for text in required.values())
        raise BuildError(f"{key}: expected {{ {example} }}, not {as_toml(value)}")
    table = read_table(value, f"{key}.", Vocabulary("key", readers), required)
    return {
        name: read(table[name], f"{key}.{name}") if name in table else defaults[name]
        for name, read in readers.items()
    }


def check_operands(shapes: Iterable[tuple[int, ...]], key: str) -> None:
    if (elements := max(map(math.prod, shapes))) > MOST_ELEMENTS:
        raise BuildError(
            f"{key}: an operand has {elements} elements, and the limit is {MOST_ELEMENTS}; "
            "use a smaller batch"
        )
