"""What the kernel computes. Precast chooses how, and the tuner measures the other ways."""

from tvm import te


def add_rms_norm(x: te.Tensor, residual: te.Tensor, weight: te.Tensor, eps: float) -> dict:
    """Adds `x` to `residual` in place, and normalises each row of the sum."""
    rows, width = x.shape
    total = te.compute(
        (rows, width), lambda i, j: x[i, j].astype("float32") + residual[i, j].astype("float32")
    )
    k = te.reduce_axis((0, width))
    squares = te.compute((rows,), lambda i: te.sum(total[i, k] * total[i, k], axis=k))
    scale = te.compute((rows,), lambda i: te.rsqrt(squares[i] / width + eps))

    def normalised(i: int, j: int) -> object:
        return (total[i, j] * scale[i] * weight[j].astype("float32")).astype(x.dtype)

    return {
        "residual": te.compute((rows, width), lambda i, j: total[i, j].astype(x.dtype)),
        "y": te.compute((rows, width), normalised),
    }
