"""The formats that are benchmarked, and the shapes and values of M that they are timed on."""

from typing import NamedTuple

LLAMA_3_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
LLAMA_3_70B = [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)]
SHAPES = LLAMA_3_8B + LLAMA_3_70B
BATCHES = (1, 16, 64, 256, 1024, 4096)


class Format(NamedTuple):
    weight: str  # Precast's name for the type
    bits: int
    group_size: int | None
    scale_bytes: float  # of a group, with its zero point
    activation: str = "bfloat16"
    block_rows: int = 1
    activation_group_size: int | None = None
    scale_unit: float | None = None  # where the scales are E4M3 numbers, in this unit

    @property
    def is_dense(self) -> bool:
        return self.bits == 16

    @property
    def activation_bytes(self) -> int:
        return 2 if self.activation in ("float16", "bfloat16") else 1


FORMATS = {
    "w4a16": Format("int4", 4, 128, 2),
    "w4a16_zp": Format("uint4", 4, 128, 2.5),
    "w4a16_fp16": Format("int4", 4, 128, 2, "float16"),
    "w2a16": Format("int2", 2, 128, 2),
    "w2a8_int8": Format("int2", 2, None, 2, "int8"),
    "mxfp4": Format("mxfp4", 4, 32, 1),
    "nvfp4": Format("nvfp4", 4, 16, 1, scale_unit=2.0**-14),
    "w4a8_fp8": Format("int4", 4, 128, 1, "fp8_e4m3", scale_unit=2.0**-10),
    "nf4": Format("nf4", 4, 64, 4),
    "w4a8_int8": Format("int4", 4, 128, 2, "int8"),
    "w8a16": Format("int8", 8, 128, 2),
    "wfp8a16": Format("fp8_e4m3", 8, None, 2),
    "int8": Format("int8", 8, None, 4, "int8"),
    "fp8": Format("fp8_e4m3", 8, None, 4, "fp8_e4m3"),
    "fp8_block": Format("fp8_e4m3", 8, 128, 4, "fp8_e4m3", 128, activation_group_size=128),
    "bf16": Format("bfloat16", 16, None, 0),
    "fp16": Format("float16", 16, None, 0, "float16"),
    "w1a16": Format("int1", 1, 128, 2),
    "ternary": Format("ternary", 2, 128, 2),
    "w3a16": Format("int3", 3, 128, 2),
    "w1a8_int8": Format("int1", 1, None, 2, "int8"),
    "ternary_int8": Format("ternary", 2, None, 2, "int8"),
}
