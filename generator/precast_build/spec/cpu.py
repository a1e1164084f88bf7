"""What the CPU's kernels and their callers agree on: instruction sets, names and a weight's layout.

A weight's rows are cut into *panels*, and its columns into *runs*, each of which has one scale for
each row. A vector's lanes are rows, so one layout serves every instruction set and every M:

    codes   uint32 [matrices, panels, words, PANEL_ROWS]: the words of each row's bit stream
    terms   [matrices, panels, runs, PANEL_ROWS]: the scales, and any zero points or offsets
"""

from .experts import FUNCTION_CODES

KIND = "cpu"  # of the catalog's table that asks for the kernels
REVISION = 1  # of all that this file says. A runtime uses only kernels of its own revision.

# A processor runs its own capability's kernels, and on x86 the lower one's too. No GPU has these.
# csrc/runtime/targets/cpu/processor.cc finds a processor's.
CAPABILITIES = {"avx512": 3, "avx2": 2, "neon": 1}
MACHINES = {"x86_64": ("avx512", "avx2"), "aarch64": ("neon",)}

MATMUL, NORM, ROPE = "_cpu_matmul", "_cpu_rms_norm", "_cpu_rope"
PLACE, ATTEND = "_cpu_place_queries", "_cpu_attend"
SORT, ACTIVATE, COMBINE = "_cpu_sort_pairs", "_cpu_activate", "_cpu_combine"

PANEL_ROWS = 64
COLUMN_MULTIPLE, LONGEST_RUN = 16, 128  # Only the last run may be shorter than the others.
BLOCK_TOKENS = 64  # the most that one task multiplies by a panel

# The kinds of code that kernels read, with their bits. An integer's level is its code less a zero.
CODING_BITS = {
    "int2": 2,
    "int4": 4,
    "int8": 8,
    "table4": 4,
    "fp8_e4m3": 8,
    "fp8_e5m2": 8,
    "float16": 16,
    "bfloat16": 16,
}
INTEGER_CODINGS = ("int2", "int4", "int8")

# The values of ACTIVATE's `function`: those of experts, and the matmul's other epilogues.
ACTIVATE_CODES = FUNCTION_CODES | {"sigmoid": -1, "hardswish": -2}

# What PLACE writes for each query. A *place* is a key's number in its sequence.
QUERY_FACTS = ("position", "slot", "sequence", "place", "first_key", "end_key", "block_queries")
