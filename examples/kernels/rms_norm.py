"""An unscheduled function says only what is computed."""

from tvm import te


def rms_norm(x: te.Tensor, weight: te.Tensor, eps: float) -> te.Tensor:
    rows, width = x.shape
    wide = te.compute((rows, width), lambda i, j: x[i, j].astype("float32"))
    k = te.reduce_axis((0, width))
    squares = te.compute((rows,), lambda i: te.sum(wide[i, k] * wide[i, k], axis=k))
    scale = te.compute((rows,), lambda i: te.rsqrt(squares[i] / width + eps))
    return te.compute(
        (rows, width),
        lambda i, j: (wide[i, j] * scale[i] * weight[j].astype("float32")).astype(x.dtype),
    )
