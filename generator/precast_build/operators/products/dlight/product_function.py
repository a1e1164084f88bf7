"""linear, batch_matmul and conv2d as one batched matrix product, with their epilogue."""

from __future__ import annotations

from typing import Any

from tvm import te, tirx

from precast_build.operators.case import Case
from precast_build.operators.products.problem import ProductIdentity
from precast_build.operators.products.sizes import Axis, image_axes, sizes_of
from precast_build.operators.routines import stages
from precast_build.spec.expression import evaluate
from precast_build.targets.cuda.kernels import Call


def product_call(identity: ProductIdentity, fixed: Case) -> Call:
    """`fixed` lacks m and batch, which stay run-time sizes."""
    sizes, dtype = sizes_of(identity.kind), identity.dtype
    n, k = (evaluate(str(size), fixed.variables()) for size in (sizes.n, sizes.k))
    m, batch = tirx.Var("m", "int32"), tirx.Var("batch", "int32")
    bias = tirx.Var("bias", "int64")
    products = batch if identity.kind == "batch_matmul" else 1
    if identity.kind == "conv2d":
        image = (fixed["height"], fixed["width"], fixed["channels"])
        x = te.placeholder((batch, *image), dtype, "x")
        left = _windows(x, fixed, m, k)
    else:
        x = left = te.placeholder((products, m, k), dtype, "x")
    by_rows = identity.transposed or identity.kind != "batch_matmul"
    weight = te.placeholder((products, n, k) if by_rows else (products, k, n), dtype, "weight")
    operand = te.placeholder((products, m, n), dtype, "operand")
    depth = te.reduce_axis((0, k), "depth")

    def multiply(product: Any, row: Any, column: Any) -> Any:
        right = weight[product, column, depth] if by_rows else weight[product, depth, column]
        term = left[product, row, depth].astype("float32") * right.astype("float32")
        return te.sum(term, axis=depth)

    def finish(*index: Any) -> Any:
        value = sums(*index) + stages.call("bias", bias, index[-1])
        if fixed["operand"] == "residual":
            value += operand(*index).astype("float32")
        value = stages.apply(fixed["epilogue"], value)
        if fixed["operand"] == "gate":
            value *= operand(*index).astype("float32")
        return value.astype(dtype)

    sums = te.compute(operand.shape, multiply, name="sums")
    y = te.compute(operand.shape, finish, name="y")
    function = te.create_prim_func([x, weight, operand, y, bias, m, batch])
    batches = "1" if identity.kind == "linear" else "batch"
    values = ["x", "weight", "operand", "y", "bias", str(sizes.m), batches]
    return Call(function, dict(zip(function.params, values, strict=True)))


def _windows(x: Any, fixed: Case, m: Any, k: int) -> Any:
    """A row for each pixel of the result. dlight inlines it into its loads."""
    down, across = (
        Axis(*(evaluate(str(field), fixed.variables()) for field in axis)) for axis in image_axes()
    )
    channels = fixed["channels"]

    def position(axis: Axis, result: Any, tap: Any) -> Any:
        return result * axis.stride + tap * axis.dilation - axis.padding

    def element(_: Any, pixel: Any, depth: Any) -> Any:
        line, tap = pixel // across.results, depth // channels
        top = position(down, line % down.results, tap // across.kernel)
        left = position(across, pixel % across.results, tap % across.kernel)
        inside = tirx.all(top >= 0, top < down.size, left >= 0, left < across.size)
        value = x[line // down.results, top, left, depth % channels]
        return tirx.if_then_else(inside, value, tirx.const(0, x.dtype))

    return te.compute((1, m, k), element, name="windows")
