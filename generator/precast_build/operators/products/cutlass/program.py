"""The two CUTLASS programs: one multiplies, and one adds the partial sums of a split K."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from precast_build.core.launch import Argument, Launch
from precast_build.core.program import Module, Program
from precast_build.operators.products.cutlass.tiles import STAGING_PADDING, Tile
from precast_build.operators.products.sizes import image_axes, sizes_of
from precast_build.operators.routines.problem import DTYPE_BYTES
from precast_build.spec.expression import Expression, ceil_div

_ELEMENTS = {"float16": "cutlass::half_t", "bfloat16": "cutlass::bfloat16_t", "float32": "float"}
# CUTLASS's unit, instruction shape and operation.
_MULTIPLIERS = {
    "float16": ("TensorOp", (16, 8, 16), "MultiplyAdd"),
    "bfloat16": ("TensorOp", (16, 8, 16), "MultiplyAdd"),
    "tf32": ("TensorOp", (16, 8, 8), "MultiplyAdd"),
    "3xtf32": ("TensorOp", (16, 8, 8), "MultiplyAddFastF32"),
    "ieee": ("Simt", (1, 1, 1), "MultiplyAdd"),
}
_FLAGS = ("-std=c++17", "--expt-relaxed-constexpr", "-DNDEBUG")
_FUNCTIONS = Path(__file__).parents[3] / "targets/cuda/functions.cuh"
_ADDING_THREADS = 128
_SPLIT = Expression("split")

# A kernel's parameters by name: the C type, and the launch's value.
_Parameters = Mapping[str, tuple[str, Any]]
_OUTPUT: _Parameters = {
    "bias": ("const float*", "bias"),
    "operand": ("const Element*", "operand"),
    "y": ("Element*", "y"),
    "epilogue": ("int", "epilogue"),
    "operand_kind": ("int", "operand 0 +"),  # the lone word is the address
}


@dataclass(frozen=True)
class Multiply(Program):
    """Its variant's constant `split` says how many blocks share a tile's K."""

    kind: str
    dtype: str
    arithmetic: str  # a key of TILES
    transposed: bool
    tile: Tile
    alignment: int  # elements in a load from x or the weight
    vector: int  # elements in a store
    fast_math: bool
    keeps_partial_sums: bool = False  # in scratch, for `Add`. The source is the same either way

    @property
    def kernel_name(self) -> str:
        form = "conv" if self.kind == "conv2d" else "gemm" if self.transposed else "gemm_kn"
        parts = ("cutlass", form, self.arithmetic, self.tile.name)
        return "_".join(parts) + f"_load{self.alignment}_store{self.vector}" + _suffix(self)

    @property
    def name(self) -> str:
        return f"{self.kernel_name}_{self.kind}" + "_partial" * self.keeps_partial_sums

    @property
    def load_bytes(self) -> int:
        return self.alignment * DTYPE_BYTES[self.dtype]

    @property
    def resident(self) -> int:
        """Many small loads need more registers."""
        return min(self.tile.resident, 2) if self.load_bytes < 8 else self.tile.resident

    def emit(self) -> Module:
        batch, m, n, k = sizes_of(self.kind)
        rows, columns, depth = self.tile.shape
        partial = self.keeps_partial_sums
        # A convolution's pixels are the rows of one matrix, so it needs no count of row tiles.
        row_tiles = 1 if self.kind == "conv2d" else ceil_div(m, rows)
        problem = {
            **{name: ("int", size) for name, size in sizes_of(self.kind)._asdict().items()},
            **_divisor("column_tiles", ceil_div(n, columns)),
            **_divisor("row_tiles", row_tiles),
            "columns_per_part": ("int", ceil_div(ceil_div(k, depth), _SPLIT) * depth),
            "partial": ("float*", "scratch" if partial else 0),
        }
        output = {name: (type, 0 if partial else value) for name, (type, value) in _OUTPUT.items()}
        inputs = {name: ("const Element*", name) for name in ("x", "weight")}
        parameters: dict[str, tuple[str, Any]] = {**inputs, **problem, **output}
        call = "multiply(x, weight)"
        if self.kind == "conv2d":
            parameters |= (convolution := _convolution())
            call = f"convolve(x, weight, {_braced(convolution)})"
        launch = Launch(
            symbol=self.kernel_name,
            arguments=_arguments(parameters),
            grid=[str(batch * ceil_div(m, rows) * ceil_div(n, columns)), "1", "split"],
            cluster=["1", "1", "1" if partial else "split"],
            threads=self.tile.threads,
            shared_bytes=self.tile.shared_bytes(DTYPE_BYTES[self.dtype]),
        )
        body = f"precast::Tile<Config>({_braced(problem)}, {_braced(output)})\n      .{call};"
        headers = ["common", "iterators", *["unaligned"] * (self.load_bytes == 2), "multiply"]
        source = _preamble(launch, self.dtype, headers)
        source += self._config(launch) + _kernel(launch, self.resident, parameters, body)
        return Module(
            source,
            [launch],
            scratch=str(batch * m * n * _SPLIT * 4) if partial else "0",
            flags=_flags(self),
            instruction=None if self.arithmetic == "ieee" else "HMMA",
            waits=True,
        )

    def _config(self, launch: Launch) -> str:
        unit, instruction, operation = _MULTIPLIERS[self.arithmetic]
        shapes = {"Shape": self.tile.shape, "Warp": self.tile.warp, "Instruction": instruction}
        constants = {
            "kStages": self.tile.stages,
            "kThreads": int(launch.block[0]),
            "kSharedBytes": int(launch.shared_bytes),
            "kPadding": STAGING_PADDING,
            "kAlignment": self.alignment,
            "kVector": self.vector,
            "kTransposed": self.transposed,
            "kCachesX": self.tile.caches_x,
        }
        lines = [
            f"using Element = {_ELEMENTS[self.dtype]};",
            f"using Unit = cutlass::arch::OpClass{unit};",
            f"using Operation = cutlass::arch::Op{operation};",
            *(
                f"using {name} = cutlass::gemm::GemmShape<{', '.join(map(str, sizes))}>;"
                for name, sizes in shapes.items()
            ),
            *(f"static constexpr int {name} = {int(value)};" for name, value in constants.items()),
        ]
        return "struct Config {\n" + "".join(f"  {line}\n" for line in lines) + "};\n\n"


@dataclass(frozen=True)
class Add(Program):
    kind: str
    dtype: str
    vector: int
    fast_math: bool

    @property
    def kernel_name(self) -> str:
        return f"cutlass_add_{self.dtype}_store{self.vector}" + _suffix(self)

    @property
    def name(self) -> str:
        return f"{self.kernel_name}_{self.kind}"

    def emit(self) -> Module:
        batch, m, n, _ = sizes_of(self.kind)
        sums = {
            "partial": ("const float*", "scratch"),
            "elements": ("int", batch * m * n),
            "n": ("int", n),
            "split": ("int", _SPLIT),
        }
        parameters = {**sums, **_OUTPUT}
        grid = [str(ceil_div(batch * m * n, self.vector * _ADDING_THREADS)), "1", "1"]
        launch = Launch(
            self.kernel_name, _arguments(parameters), grid, ["1"] * 3, _ADDING_THREADS, 0
        )
        function = f"precast::add_partial_sums<Element, {self.vector}>"
        body = f"{function}({', '.join(sums)}, {_braced(_OUTPUT)});"
        source = _preamble(launch, self.dtype, ("common", "add"))
        source += _kernel(launch, 1, parameters, body)
        return Module(source, [launch], flags=_flags(self), waits=True)


def _divisor(name: str, value: Any) -> _Parameters:
    return {name: ("unsigned", value), f"{name}_inverse": ("long long", (2**32 - 1) // value)}


def _convolution() -> _Parameters:
    """The fields of `Convolution` in iterators.cuh."""
    fields: dict[str, tuple[str, Any]] = {}
    height, width = image_axes()
    for name, axis in (("height", height), ("width", width)):
        plain = ("size", "stride", "padding", "dilation")
        fields |= {f"{name}_{field}": ("int", getattr(axis, field)) for field in plain}
        fields |= _divisor(f"result_{name}", axis.results)
    return {
        **fields,
        **_divisor("channels", Expression("channels")),
        **_divisor("kernel_width", width.kernel),
    }


def _suffix(program: Multiply | Add) -> str:
    return "_fast" * program.fast_math


def _flags(program: Multiply | Add) -> tuple[str, ...]:
    return _FLAGS + ("--use_fast_math",) * program.fast_math


def _braced(parameters: _Parameters) -> str:
    """An inverse comes as 64 bits, since a launch has no unsigned type."""
    names = (f"unsigned({name})" if name.endswith("_inverse") else name for name in parameters)
    return f"{{{', '.join(names)}}}"


def _arguments(parameters: _Parameters) -> list[Argument]:
    return [
        Argument(name, "int32" if type in ("int", "unsigned") else "int64", str(value))
        for name, (type, value) in parameters.items()
    ]


def _preamble(launch: Launch, dtype: str, headers: Sequence[str]) -> str:
    """Names TVM's version, so that the source changes when the CUTLASS inside it may have."""
    tvm = importlib.metadata.version("apache-tvm")
    title = f"// {launch.symbol}, generated by precast-build for the CUTLASS in TVM {tvm}\n"
    paths = (_FUNCTIONS, *(Path(__file__).with_name(f"{name}.cuh") for name in headers))
    texts = (path.read_text() for path in paths)
    return "\n".join((title, *texts, f"using Element = {_ELEMENTS[dtype]};\n\n"))


def _kernel(launch: Launch, resident: int, parameters: _Parameters, body: str) -> str:
    declarations = ",\n".join(f"    {type} {name}" for name, (type, _) in parameters.items())
    return (
        f'extern "C" __global__ void __launch_bounds__({launch.threads}, {resident})\n'
        f"{launch.symbol}(\n{declarations}) {{\n  {body}\n}}\n"
    )
