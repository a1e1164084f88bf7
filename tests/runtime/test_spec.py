"""The C header, the dispatcher and the kernels must agree with the tables in spec/."""

import re

from precast._operators.matmul import epilogues
from precast_build.spec import signature
from precast_build.spec.dtypes import DTYPE_CODES, OPERAND_BYTES, OPERAND_TYPE_CODES
from precast_build.spec.epilogues import FUNCTION_CODES
from precast_build.spec.weight_types import (
    INTEGER_BITS,
    KERNEL_WEIGHT_TYPES,
)
from support import ROOT

HEADER = (ROOT / "csrc/include/precast.h").read_text()


def enum_in_header(name):
    body = re.search(rf"typedef enum {name} {{(.*?)}} {name};", HEADER, re.S)[1]
    return {key: int(code) for key, code in re.findall(r"(PRECAST_\w+) = (\d+)", body)}


def test_dtypes_have_the_codes_of_the_header_and_the_names_of_the_dispatcher():
    source = (ROOT / "csrc/runtime/core/dtype.h").read_text()
    rows = re.findall(r'{"(\w+)", "(\w+)", (\d+)}', source)
    assert {name: code for code, (name, _, _) in enumerate(rows, start=1)} == DTYPE_CODES
    for name, code in OPERAND_TYPE_CODES.items():
        assert rows[code - 1][1:] == (name, str(8 * OPERAND_BYTES[name]))
    codes = enum_in_header("precast_dtype").items()
    names = {key.removeprefix("PRECAST_").lower().replace("float8", "fp8"): c for key, c in codes}
    assert names == DTYPE_CODES


def test_the_dispatcher_has_room_for_what_a_signature_may_have():
    source = (ROOT / "csrc/runtime/core/signature.h").read_text()
    assert {name: int(most) for name, most in re.findall(r"kMax(\w+) = (\d+)", source)} == {
        "Operands": signature.MOST_OPERANDS,
        "Scalars": signature.MOST_SCALARS,
        "Sizes": signature.MOST_SIZES,
        "OperandAxes": signature.MOST_AXES,
    }


def test_functions_have_the_codes_of_the_header():
    codes = {
        key.removeprefix("PRECAST_").lower().replace("no_function", "none"): code
        for key, code in enum_in_header("precast_epilogue").items()
    }
    assert codes == FUNCTION_CODES


def test_the_kernels_and_the_reference_have_every_function():
    (path,) = (ROOT / "generator").rglob("functions.cuh")
    names = re.search(r"enum Code { (.*) };", path.read_text())[1].split(", ")
    expected = {"k" + name.title().replace("_", ""): code for name, code in FUNCTION_CODES.items()}
    assert {name: code for code, name in enumerate(names)} == expected
    assert epilogues._FUNCTIONS.keys() == FUNCTION_CODES.keys()


def test_the_header_lists_every_weight_type():
    text = re.search(r"with N = (.*?):\n(.*?)\*/", HEADER, re.S)
    widths = re.findall(r"\d", text[1])
    listed = {name.replace("N", n) for name in re.findall(r'"(\w+)"', text[2]) for n in widths}
    assert tuple(map(int, widths)) == INTEGER_BITS
    assert listed == KERNEL_WEIGHT_TYPES.keys()


def test_only_the_cuda_target_names_cudas_types():
    sources = [path for path in (ROOT / "csrc").rglob("*") if path.suffix in (".h", ".cc")]
    pattern = re.compile(r"cuda\.h\b|\bCU[a-z]\w+|\bCU_\w+|\bcu[A-Z]\w+\(")
    without_comments = {path: re.sub(r"(?s)/\*.*?\*/", "", path.read_text()) for path in sources}
    folders = {path.parent for path, text in without_comments.items() if pattern.search(text)}
    assert folders == {ROOT / "csrc/runtime/targets/cuda"}
