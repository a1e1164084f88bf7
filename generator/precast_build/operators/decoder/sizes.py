"""The sizes on which the kernels and their launches agree."""

WARP = 32
RUN = 8  # adjacent elements, which one thread loads at once
MOST_THREADS = 1024

HELD_RUNS = 2  # of a row that a thread of the norm keeps in registers
HALF_WARP = WARP // 2  # the threads that share a narrow row, or a group of 128 columns
NARROW_ROWS_THREADS = 128  # in a block that has several rows

CHUNK = WARP * RUN  # the tokens that a warp summarises for sampling
TOP_BYTES, DRAW_BYTES = 8, 16  # of a chunk's two summaries
