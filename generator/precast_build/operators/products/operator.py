"""The products' entries in the table of operators, and their keys in a catalog."""

from __future__ import annotations

import functools

from precast_build.core.errors import BuildError
from precast_build.core.toml_values import Vocabulary, read_flag, read_list, read_size
from precast_build.operators.case import Case
from precast_build.operators.products.problem import ProductCase, ProductIdentity
from precast_build.operators.products.request import Product
from precast_build.operators.routines.catalog import (
    Reader,
    RoutineOperator,
    check_operands,
    read_case,
    read_keys,
    read_name,
    read_options,
)
from precast_build.spec.catalog_text import CASE_DEFAULTS, as_toml
from precast_build.spec.epilogues import CASE_CODES
from precast_build.spec.routines import CONV_PAIRS, SIZES, result_size

_TRANSPOSED = {"transposed": "`transposed = false`, or true for a weight [batch, n, k]"}


class ProductOperator(RoutineOperator):
    def __init__(self, name: str) -> None:
        self.name = name

    def read_table(self, written: dict[str, object], key: str) -> Product:
        table = read_keys(written, key, own_keys=_TRANSPOSED if self.name == "batch_matmul" else {})
        transposed = read_flag(table.get("transposed", False), f"{key}.transposed")
        return Product(
            ProductIdentity(self.name, table["dtype"], transposed),
            read_list(table["cases"], f"{key}.cases", self._read_case),
            read_options(table, SIZES[self.name], key),
            read_name(table, key),
        )

    def _read_case(self, value: object, key: str) -> Case:
        readers: dict[str, Reader] = dict.fromkeys(SIZES[self.name], read_size)
        if self.name == "conv2d":
            readers |= dict.fromkeys(CONV_PAIRS, _read_pair)
            readers["padding"] = functools.partial(_read_pair, least=0)
        readers |= {name: Vocabulary(name, names).read for name, names in CASE_CODES.items()}
        values = read_case(value, key, readers, CASE_DEFAULTS, examples={"kernel": "[3, 3]"})
        case = ProductCase.of(values)
        check_operands(_shapes(self.name, case, key), key)
        return case


def _read_pair(value: object, key: str, least: int = 1) -> tuple[int, int]:
    """One number stands for both axes."""
    if not isinstance(value, list):
        return (read_size(value, key, least),) * 2
    if len(value) != 2:
        raise BuildError(f"{key}: expected [height, width], not {as_toml(value)}")
    return read_size(value[0], f"{key}[0]", least), read_size(value[1], f"{key}[1]", least)


def _shapes(kind: str, case: Case, key: str) -> list[tuple[int, ...]]:
    """The shapes of x, the weight and y."""
    batch = case.get("batch", 1)
    if kind != "conv2d":
        return [(batch, case[rows], case[columns]) for rows, columns in ("mk", "nk", "mn")]
    image, channels, filters = (case["height"], case["width"]), case["channels"], case["filters"]
    result = tuple(map(result_size, image, *(case[name] for name in CONV_PAIRS)))
    if min(result) < 1:
        raise BuildError(
            f"{key}: the dilated kernel is larger than the padded image; "
            "add padding, or use a smaller kernel"
        )
    return [
        (batch, *image, channels),
        (filters, *case["kernel"], channels),
        (batch, *result, filters),
    ]


OPERATORS = tuple(ProductOperator(name) for name in SIZES)
