"""Loads the five tensor intrinsics that dlight's float16 matmul uses.

dlight would import TVM's module of them, which parses some hundreds for every kind of processor.
That takes up to a minute in each compile worker.
"""

from __future__ import annotations

import ast
import sys
import types
from pathlib import Path

from tvm import s_tir

_MODULE = "tvm.s_tir.tensor_intrin.cuda"
_NEEDED = {
    "WMMA_FILL_16x16x16_F32_INTRIN",
    "WMMA_LOAD_16x16x16_F16_A_DYN_INTRIN",
    "WMMA_LOAD_16x16x16_F16_B_TRANS_DYN_INTRIN",
    "WMMA_STORE_16x16x16_F32_SHARED_DYN_INTRIN",
    "WMMA_SYNC_16x16x16_f16f16f32_TRANS_INTRIN",
}
_left_out: list[ast.stmt] = []


def load_tensor_core_intrinsics() -> None:
    if _MODULE in sys.modules:
        return
    path = Path(s_tir.__file__).with_name("tensor_intrin") / "cuda.py"
    statements = ast.parse(path.read_text()).body
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = str(path)
    _run([statement for statement in statements if not _registers_another(statement)])
    _left_out.extend(filter(_registers_another, statements))


def load_those_left_out() -> None:
    """Completes the module, if this process has loaded only a part of it."""
    if _left_out:
        _run(_left_out)
        _left_out.clear()


def _run(statements: list[ast.stmt]) -> None:
    module = sys.modules[_MODULE]
    exec(compile(ast.Module(statements, []), str(module.__file__), "exec"), vars(module))


def _registers_another(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(attr="register"), [name, *_])):
            return ast.unparse(name) not in _NEEDED
    return False
