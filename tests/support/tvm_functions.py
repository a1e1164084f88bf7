"""Functions as users write them with TVM. Tests hand this file's text to the builder."""

import tvm
from tvm import te, topi
from tvm.script import tirx as T


def _row_sums(x, term=lambda value: value):
    k = te.reduce_axis((0, x.shape[-1]))
    return te.compute(x.shape[:-1], lambda *i: te.sum(term(x(*i, k)), axis=k))


def _normalised(wide, weight, eps):
    squares = _row_sums(wide, lambda value: value * value)
    scale = te.compute(squares.shape, lambda i: te.rsqrt(squares[i] / wide.shape[1] + eps))
    return te.compute(
        wide.shape, lambda i, j: (wide[i, j] * scale[i] * weight[j]).astype(weight.dtype)
    )


def rms_norm(x, weight, eps):
    return _normalised(topi.cast(x, "float32"), weight, eps)


def add_rms_norm(x, residual, weight, eps):
    wide = topi.cast(x, "float32") + topi.cast(residual, "float32")
    return {"y": _normalised(wide, weight, eps), "residual": topi.cast(wide, x.dtype)}


def rms_norm_script(m, n):
    dtype = "bfloat16"

    @T.prim_func(s_tir=True)
    def main(
        x: T.Buffer((m, n), dtype),
        weight: T.Buffer((n,), dtype),
        y: T.Buffer((m, n), dtype),
        eps: T.float32,
    ):
        squares = T.sblock_alloc_buffer((m,), "float32")
        for row in range(m):
            for column in range(n):
                with T.sblock("squares"):
                    i, k = T.axis.remap("SR", [row, column])
                    with T.init():
                        squares[i] = T.float32(0)
                    value: T.let = T.float32(x[i, k])
                    squares[i] += value * value
            for column in range(n):
                with T.sblock("y"):
                    i, j = T.axis.remap("SS", [row, column])
                    scale: T.let = T.rsqrt(squares[i] / n + eps)
                    y[i, j] = T.Cast(dtype, T.float32(x[i, j]) * scale * T.float32(weight[j]))

    return main


def layer_norm(x, n):
    sums = _row_sums(x)
    mean = te.compute(sums.shape, lambda i: sums[i] / n)
    centred = te.compute(x.shape, lambda i, j: x[i, j] - mean[i])
    squares = _row_sums(centred, lambda value: value * value)
    return te.compute(x.shape, lambda i, j: centred[i, j] * te.rsqrt(squares[i] / n)), mean


def softmax(x, scale):
    return topi.nn.softmax(topi.cast(x, "float32") * scale).astype(x.dtype)


def rotary(x, positions, cosines, sines):
    half = x.shape[2] // 2

    def element(token, head, j):
        other = te.if_then_else(j < half, -x[token, head, j + half], x[token, head, j - half])
        place = positions[token], j % half
        return x[token, head, j] * cosines[place] + other * sines[place]

    return te.compute(x.shape, element)


def swiglu(x, m, n):
    def element(i, j):
        gate = x[i, j].astype("float32")
        return (gate * te.sigmoid(gate) * x[i, n + j]).astype(x.dtype)

    return te.compute((m, n), element)


def embedding(table, ids, offset):
    shape = (ids.shape[0], table.shape[1])
    return te.compute(shape, lambda i, j: table[ids[i] + offset, j])


def quantize(x, m, n):
    k = te.reduce_axis((0, 32))
    largest = te.compute((m, n // 32), lambda i, g: te.max(te.abs(x[i, g * 32 + k]), axis=k))
    scales = te.compute(largest.shape, lambda i, g: largest[i, g].astype("float32") / 127)
    codes = te.compute((m, n), lambda i, j: te.round(x[i, j] / scales[i, j // 32]).astype("int8"))
    return codes, scales


def masked_fp8(x, mask):
    def element(i, j):
        return te.if_then_else(mask[i, j], x[i, j].astype("float32") * 0.75, 0.0).astype(x.dtype)

    return te.compute(x.shape, element), te.compute(x.shape, lambda i, j: mask[i, j] == 0)


def padded_windows(x, m, n):
    def pad(i, j):
        return te.if_then_else(te.all(j >= 1, j <= n), x[i, j - 1], te.min_value(x.dtype))

    padded, k = te.compute((m, n + 2), pad), te.reduce_axis((0, 3))
    return te.compute((m, n), lambda i, j: te.max(padded[i, j + k], axis=k))


def swap(a, b):
    return b, a


def doubled_and_old(x):
    return x * 2.0, x


def total_without_axes(x):
    return topi.sum(x)


def row_maxima(x):
    return topi.max(x, axis=1)


def largest_magnitudes(x, m, n):
    """TVM cannot share this reducer among threads."""
    larger = te.comm_reducer(lambda a, b: te.max(te.abs(a), te.abs(b)), lambda _: T.float32(0))
    k = te.reduce_axis((0, n))
    return te.compute((m,), lambda i: larger(x[i, k], axis=k))


def by_steps(x, other, steps, results):
    """Each step makes a further tensor of the operands' shape from two earlier ones."""
    (m, n), values = x.shape, [x, other]

    def apply(step, a, b):
        k = te.reduce_axis((0, n))
        if step in ("sum", "max"):
            row = te.compute((m,), lambda i: getattr(te, step)(a[i, k], axis=k))
        formulas = {
            "add": lambda i, j: a[i, j] + b[i, j],
            "tanh": lambda i, j: te.tanh(a[i, j]) * b[i, j],
            "sum": lambda i, j: b[i, j] - row[i] / n,
            "max": lambda i, j: b[i, j] - row[i],
            "mirror": lambda i, j: a[i, n - 1 - j],
            "roll": lambda i, j: a[i, (j + 4) % n],
            "shift": lambda i, j: te.if_then_else(j + 4 < n, a[i, j + 4], b[i, j]),
            "above": lambda i, j: te.if_then_else(i > 0, a[i - 1, j], b[i, j]),
            "first": lambda i, j: a[i, 0] + b[0, j],
            "where": lambda i, j: te.if_then_else(x[i, j] > 0, a[i, j], b[i, j]),
        }
        return te.compute((m, n), formulas[step])

    for step, left, right in steps:
        values.append(apply(step, values[left], values[right]))
    return [values[number] for number in results]


def doubling(x):
    """Inlined, its last stage would have millions of terms."""
    for _ in range(24):
        x = x + topi.abs(x)
    return x


def linear(x, weight, m, n, k):
    depth = te.reduce_axis((0, k))

    def element(i, j):
        term = x[i, depth].astype("float32") * weight[j, depth].astype("float32")
        return te.sum(term, axis=depth)

    sums = te.compute((m, n), element)
    return te.compute((m, n), lambda i, j: te.max(sums[i, j], 0).astype(x.dtype))


def attention(q, keys, values):
    return topi.matmul(topi.nn.softmax(topi.matmul(q, keys, transp_b=True)), values)


def column_sums(x):
    return topi.sum(x, axis=0)


def total(x):
    return topi.sum(x, keepdims=True)


def argmax(x):
    return topi.argmax(x, axis=1)


def transpose(x):
    return topi.transpose(x)


def reverse_rows(x, m):
    return te.compute(x.shape, lambda i, j: x[m - 1 - i, j])


@T.prim_func(s_tir=True)
def store_rows(source: T.handle, places: T.handle, target: T.handle):
    tokens, width, length = T.int64(), T.int64(), T.int64()
    x = T.match_buffer(source, (tokens, width), "float16")
    slots = T.match_buffer(places, (tokens,), "int64")
    cache = T.match_buffer(target, (length, width), "float16")
    for token, column in T.grid(tokens, width):
        with T.sblock("cache"):
            i, j = T.axis.remap("SS", [token, column])
            cache[slots[i], j] = x[i, j]


def add_rows(m, n, v):
    @T.prim_func(s_tir=True)
    def main(
        x: T.Buffer((m, n), "int32"), ids: T.Buffer((m,), "int32"), y: T.Buffer((v, n), "int32")
    ):
        for i, j in T.grid(m, n):
            y[ids[i], j] += x[i, j]

    return main


def running_sums(m, n):
    @T.prim_func(s_tir=True)
    def main(x: T.Buffer((m, n), "int64")):
        for row, column in T.grid(m, n - 1):
            with T.sblock("x"):
                i, j = T.axis.remap("SS", [row, column])
                x[i, j + 1] += x[i, j]

    return main


def scaled_by_template(m, n, threads, each):
    if threads * each > 256:
        return None

    @T.prim_func
    def main(x: T.Buffer((m, n), "float16"), y: T.Buffer((m, n), "float16"), scale: T.float32):
        T.device_entry()
        row, part = T.cta_id([m, T.ceildiv(n, threads * each)])
        thread = T.thread_id([threads])
        for turn in T.unroll(each):
            column: T.let = (part * each + turn) * threads + thread
            if column < n:
                y[row, column] = T.float16(T.float32(x[row, column]) * scale)

    return main


def centred_by_schedule(x, n, rows):
    k = te.reduce_axis((0, n))
    sums = te.compute(x.shape[:1], lambda i: te.sum(x[i, k], axis=k), name="sums")
    y = te.compute(x.shape, lambda i, j: x[i, j] - sums[i] / n, name="y")
    schedule = tvm.s_tir.Schedule(te.create_prim_func([x, y]))
    for name in ("sums", "y"):
        row, column = schedule.get_loops(schedule.get_sblock(name))
        block, line = schedule.split(row, [None, rows])
        _, thread = schedule.split(column, [None, 32])
        schedule.bind(block, "blockIdx.x")
        schedule.bind(line, "threadIdx.y")
        schedule.bind(thread, "threadIdx.x")
    return schedule


def doubled_by_resident_blocks(m):
    @T.prim_func
    def main(x: T.Buffer((m,), "uint8"), processors: T.int32):
        T.device_entry()
        block = T.cta_id([processors])
        thread = T.thread_id([32])
        for turn in range(T.ceildiv(m, processors * 32)):
            index: T.let = (turn * processors + block) * 32 + thread
            if index < m:
                x[index] += x[index]

    return main


def reversed_through_scratch(m):
    @T.prim_func(s_tir=True)
    def main(x: T.Buffer((m,), "int32"), scratch: T.Buffer((m,), "int32")):
        for i in T.thread_binding(m, "blockIdx.x"):
            scratch[i] = x[i]
        for i in T.thread_binding(m, "threadIdx.x"):
            x[i] = scratch[m - 1 - i]

    return main
