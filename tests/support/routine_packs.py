"""Packs of made-up operators, whose kernels do nothing but take their arguments."""

import functools
import json

from precast_build.core.launch import Argument, Launch
from precast_build.packing import pack
from precast_build.spec import operator_table as rows
from precast_build.spec import pack_index, routines
from precast_build.spec.rows import join
from precast_build.targets.cuda import toolchain
from support.machine import HOPPER

LINEAR = {"kind": "linear", "dtype": "bfloat16"}
PLAIN = {"epilogue": "none", "operand": "none"}
# The fake driver imitates the kernels whose names start with `twice`.
TWICE = {"kind": "chain", "dtype": "float32", "inputs": ["float32[a]"], "steps": ["add v0 v0"]}

_THREE = ("int32", "int64", "int64")
_KERNELS = {
    "product": ("int64",) * 6 + ("int32",) * 4,
    "mixed": ("float32", "float64", "int64", "int32"),
    **dict.fromkeys(["total", "large", "twice_a", "twice_b", "twice_c", "twice_d"], _THREE),
}
ROWS = {name: row for row, name in enumerate(_KERNELS)}


@functools.cache
def kernel_rows():
    """All in one cubin. A kernel's grid is as tall as its last int32 argument."""
    types = {"int32": "int", "int64": "long long", "float32": "float", "float64": "double"}
    source = "".join(
        f'extern "C" __global__ void {name}({", ".join(types[kind] for kind in kinds)}) {{}}\n'
        for name, kinds in _KERNELS.items()
    )
    cubin = toolchain.compile_cubin("made_up", source, "sm_90a", None)
    found = []
    for name, kinds in _KERNELS.items():
        arguments = [Argument("", kind, f"value{at}") for at, kind in enumerate(kinds)]
        height = [argument.value for argument in arguments if argument.type == "int32"][-1]
        shared_bytes = HOPPER.shared_bytes + 1 if name == "large" else 64 * 1024
        threads = 128
        if name == "mixed":  # Its block and its shared memory follow that argument too.
            threads, shared_bytes = ["32", height, "2"], f"{height} 1024 *"
        launch = Launch(name, arguments, ["1", height, "1"], ["1"] * 3, threads, shared_bytes)
        found.append(pack.Row(name, launch, cubin))
    return found


def launch(kernel, *values, dependent=False):
    given = tuple(rows.Value(f"value{at}", value) for at, value in enumerate(values))
    return rows.Step(ROWS[kernel], None, given, str(int(dependent)))


def variant(name, *steps, **facts):
    steps = steps or (launch("total", "m", "x", "y"),)
    return rows.Variant(name, "cutlass", "0" * 16, "0", "", "1", "0", steps)._replace(**facts)


def template(name, schedule, dtype="bfloat16", **facts):
    """A variant of `linear` that runs the dense matmul."""
    step = routines.matmul_step(rows.Matmul("dense", dtype, schedule, 1))
    return variant(name, step, prepared=routines.prepared_operands(dtype), **facts)


def record(variant, case, gpu=HOPPER, current=True):
    return variant, case, gpu, current


def operator(signature, *variants, cases=(), records=(), **facts):
    def sizes(case):
        return signature.in_order(signature.sizes_of(case))

    names = [item.name for item in variants]
    winners = tuple(
        rows.Record(gpu.name, gpu.processors, sizes(case), names.index(name), current)
        for name, case, gpu, current in records
    )
    row = rows.Operator("sm_90a", 90, True, signature, variants, winners, tuple(map(sizes, cases)))
    return row._replace(**facts)


def routine(identity, *variants, float32="ieee", fast_math=False, name=None, **facts):
    precision = {"float32": float32, "fast_math": fast_math}
    attributes = {key: value for key, value in identity.items() if key != "kind"} | precision
    signature = routines.signature_of(identity, precision, name)
    return operator(signature, *variants, recorded_as=json.dumps(attributes), **facts)


def write_pack(path, *operators, kernels=None, **description):
    """It has no matmul."""
    kernels = kernels or kernel_rows()
    usual = {"cuda": "13.0", "architectures": ["sm_90a"], "formats": {}, "families": []}
    usual["kernels"] = len(kernels)
    path.write_bytes(pack.serialize(usual | description, kernels, operators=operators))
    return path


def with_operators(content, *operators, in_place_of=()):
    """A pack that had none or just `in_place_of`, with operators that use only its own kernels."""
    version, description, tables, images = pack_index.read_sections(content)
    tables = tables.removesuffix(rows.encode_operators(in_place_of))
    tables += rows.encode_operators(operators)
    return pack._with_header(join(json.dumps(description), tables), version) + images
