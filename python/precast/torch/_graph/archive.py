"""Reads a saved program's graph, and runs nothing that the file holds.

`torch.export.load` unpickles the weights and the sample inputs, which are not even opened here.
torch also evaluates the graph's sizes and writes its names into Python source, so those are
checked first.
"""

from __future__ import annotations

import ast
import json
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import sympy
from torch._export.serde import schema, serialize
from torch.export import ExportGraphSignature
from torch.fx import GraphModule
from torch.utils._sympy import functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from precast._spec.errors import InputError

_MOST_GRAPH_BYTES = 2**29
_GRAPH_PATTERNS = ("models/model.json", "serialized_exported_program.json")  # from 2.8, and before
_OPERATOR = re.compile(r"torch\.ops(\.\w+){2,3}|torch\._?sym_\w+|(_operator|math)\.[a-z]\w*")
_SYMBOL = re.compile(r"[a-z]{1,3}[0-9]+|int_oo")
_NUMBER = re.compile(r"[-+]?([0-9.]+(e[-+]?[0-9]+)?|Infinity)")
# These hold a user's own text, which torch keeps as data.
_TEXT_KEYS = frozenset(
    {"as_string", "as_strings", "class_fqn", "parameter_name", "buffer_name"}
    | {"tensor_constant_name", "custom_obj_name", "user_input_name"}
)
_ARITHMETIC = (
    *(ast.Expression, ast.Load, ast.Call, ast.keyword, ast.Name, ast.Constant, ast.Tuple),
    *(ast.BinOp, ast.operator, ast.UnaryOp, ast.unaryop, ast.Compare, ast.cmpop),
)


@dataclass(frozen=True)
class Program:
    """The parts of an `ExportedProgram` that a catalog is made from."""

    graph_module: GraphModule
    graph_signature: ExportGraphSignature
    range_constraints: dict[Any, Any]
    result_tree: str = ""  # JSON of how its results nest, as torch's pytrees write it
    guards: tuple[str, ...] = ()  # conditions on its inputs, as Python text


def load_program(path: Path) -> Program:
    saved = _read_graph(path)
    if (major := saved["schema_version"]["major"]) != schema.SCHEMA_VERSION[0]:
        raise InputError(f"its graph has version {major!r}, not {schema.SCHEMA_VERSION[0]}")
    module = {key: _checked(saved["graph_module"][key], key) for key in ("graph", "signature")}
    # The calls of modules name the classes of inputs and results, which torch would import.
    module["module_call_graph"] = []
    ranges = {
        name: ValueRanges(_bound(bounds["min_val"], -int_oo), _bound(bounds["max_val"], int_oo))
        for name, bounds in saved["range_constraints"].items()
    }
    result = serialize.GraphModuleDeserializer().deserialize(
        serialize._dict_to_dataclass(schema.GraphModule, module),
        serialized_state_dict={},
        constants={},
        symbol_name_to_range=ranges,
    )
    symbols = result.names_to_symbols
    by_symbol = {symbols[name]: bounds for name, bounds in ranges.items() if name in symbols}
    calls = saved["graph_module"].get("module_call_graph") or [{}]
    result_tree = (calls[0].get("signature") or {}).get("out_spec", "")
    guards = tuple(map(str, saved.get("guards_code") or ()))
    return Program(result.graph_module, result.signature, by_symbol, result_tree, guards)


def _read_graph(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if not any(map(PurePosixPath(entry.filename).match, _GRAPH_PATTERNS)):
                continue
            if entry.file_size > _MOST_GRAPH_BYTES:
                raise InputError(f"its graph takes more than {_MOST_GRAPH_BYTES >> 20} MiB")
            return json.loads(archive.read(entry))
    raise InputError("it holds no graph")


def _bound(value: int | None, otherwise: Any) -> Any:
    return otherwise if value is None else sympy.Integer(int(value))


def _checked(value: Any, key: str) -> Any:
    """A copy without metadata. Raises InputError for any text that could be taken as code."""
    if isinstance(value, list):
        return [_checked(item, key) for item in value]
    if isinstance(value, dict):
        if key == "metadata":
            return {}
        return {_checked(name, "name"): _checked(item, name) for name, item in value.items()}
    if not isinstance(value, str) or key in _TEXT_KEYS:
        return value
    if key == "expr_str":
        is_plain, wanted = _is_arithmetic(value), "a size"
    elif key in ("target", "as_operator"):
        is_plain, wanted = bool(_OPERATOR.fullmatch(value)), "an operator"
    else:
        is_plain, wanted = not value or value.isidentifier() or value == "-Infinity", "a name"
    if not is_plain:
        raise InputError(f"its graph has {value[:80]!r} in place of {wanted}")
    return value


def _is_arithmetic(text: str) -> bool:
    """Whether it only applies sympy's and torch's functions of numbers to numbers and symbols."""
    try:
        nodes = list(ast.walk(ast.parse(text, mode="eval")))
    except (SyntaxError, ValueError):
        return False
    # Other functions would evaluate a string.
    spelled = {
        node.args[0]
        for node in nodes
        if isinstance(node, ast.Call)
        and node.args
        and getattr(node.func, "id", None) in ("Symbol", "Float")
    }
    for node in nodes:
        if not isinstance(node, _ARITHMETIC):
            return False
        if isinstance(node, ast.Name) and not _is_mathematical(node.id):
            return False
        if isinstance(node, ast.Constant) and not isinstance(node.value, int | float):
            word = node.value if node in spelled and isinstance(node.value, str) else ""
            if not (_SYMBOL.fullmatch(word) or _NUMBER.fullmatch(word)):
                return False
    return True


def _is_mathematical(name: str) -> bool:
    if name == "ExprCondPair":  # a case of a `Piecewise`, and not among sympy's public names
        return True
    found = getattr(functions, name, getattr(sympy, name, None))
    if found is None:
        return bool(_SYMBOL.fullmatch(name))
    return issubclass(found if isinstance(found, type) else type(found), sympy.Basic)
