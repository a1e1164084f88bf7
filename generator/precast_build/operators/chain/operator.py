"""The chain's entry in the table of operators, its keys in a catalog, and its request."""

from __future__ import annotations

import json

from precast_build.core.errors import BuildError
from precast_build.core.record import Record
from precast_build.core.toml_values import read_list, read_size
from precast_build.operators.case import Case
from precast_build.operators.chain import variants
from precast_build.operators.chain.chain import ChainIdentity, parse
from precast_build.operators.interface import Caption, Failures, Search
from precast_build.operators.routines.catalog import (
    RoutineOperator,
    check_operands,
    read_case,
    read_keys,
    read_name,
    read_options,
)
from precast_build.operators.routines.request import Routine, RoutineSearch, Source
from precast_build.targets.cuda.architectures import Architecture

_KEYS = {"inputs": '`inputs = ["float16[a,b]"]`', "steps": '`steps = ["softmax v0"]`'}
_SOURCES: dict[str, Source] = {"dlight": variants}


class ChainRoutine(Routine[ChainIdentity]):
    def search(self, architecture: Architecture, failures: Failures) -> Search:
        return _Search(self, architecture, failures)


class _Search(RoutineSearch):
    sources = _SOURCES


class ChainOperator(RoutineOperator):
    name = "chain"

    def read_table(self, written: dict[str, object], key: str) -> ChainRoutine:
        table = read_keys(written, key, own_keys=_KEYS, has_dynamic=True)
        inputs, steps, dtype = table["inputs"], table["steps"], table["dtype"]
        try:
            chain = parse(inputs, steps, dtype)
        except BuildError as error:
            raise BuildError(f"{key}.{error}") from None
        readers = dict.fromkeys(chain.symbols, read_size)

        def read_sizes(value: object, key: str) -> Case:
            case = Case.of(read_case(value, key, readers, defaults={}, examples={}))
            check_operands(chain.sizes(case), key)
            return case

        return ChainRoutine(
            ChainIdentity(self.name, dtype, tuple(inputs), tuple(steps)),
            read_list(table["cases"], f"{key}.cases", read_sizes),
            read_options(table, chain.symbols, key),
            read_name(table, key),
        )

    def caption(self, record: Record) -> Caption:
        """Adds the steps' operations, which tell one chain from another."""
        caption, steps = Caption.of(record), json.loads(record.attributes).get("steps")
        if not isinstance(steps, list):
            return caption
        operations = " ".join(str(step).partition(" ")[0] for step in steps)
        return caption._replace(case=f"{caption.case} ({operations})")


OPERATORS = (ChainOperator(),)
