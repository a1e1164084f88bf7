"""Finds convolutions and matrix products, and what follows them that an epilogue can do."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace
from typing import Any

from torch.fx import Node

from precast._spec.epilogues import FUNCTION_CODES
from precast.torch._graph.analysis import SAME_VALUES, Analysis
from precast.torch._graph.grouped_tasks import WIDEST_GROUP, Grouped, is_limit
from precast.torch._graph.operators import QUANTIZED, Operator
from precast.torch._graph.product_tasks import BatchProduct, Convolution, Linear, Norm, Product
from precast.torch._graph.quantized_tasks import QuantizedProduct
from precast.torch._graph.tasks import Unfit
from precast.torch._graph.values import FLOATS, as_traced, example, expression, is_tensor, shape_of

_WINDOW = {"stride": 1, "padding": 0, "dilation": 1}


def match_product(first: Node, analysis: Analysis, taken: Set[Node]) -> Product | None:
    """The product at this node, with its epilogue. Raises Unfit if it must stay in PyTorch."""
    found = analysis.operators[first]
    if found.name not in _READERS:
        return None
    if reason := analysis.obstacle(first, any_dtype=found.name == QUANTIZED):
        raise Unfit(reason)
    if found.in_place:
        raise Unfit("it adds to its input in place")
    product = _READERS[found.name](first, found, analysis)
    passed: tuple[Node, ...] = ()  # nodes that change no value, which count only if more follows
    while (node := _only_user((*product.nodes, *passed)[-1], analysis, taken)) is not None:
        last, found = (*product.nodes, *passed)[-1], analysis.operators[node]
        if found.only_rounds:  # which an epilogue cannot do
            break
        if found.name in SAME_VALUES and found.input is last:
            passed += (node,)
        elif changes := _absorb(product, found, last, analysis):
            product, passed = replace(product, nodes=(*product.nodes, *passed, node), **changes), ()
        else:
            break
    return replace(product, constants=frozenset(analysis.constants.intersection(product.inputs)))


def _convolution(node: Node, found: Operator, analysis: Analysis) -> Product:
    given = found.arguments
    is_grouped, weight = expression(example(given.get("groups", 1))) != 1, given["weight"]
    if is_grouped and as_traced(example(weight).shape[1]) > WIDEST_GROUP:
        raise Unfit(f"PyTorch is faster for groups of over {WIDEST_GROUP} channels")
    if example(node).ndim != 4:
        raise Unfit("its input has no batch axis")
    window = {key: given.get(key, default) for key, default in _WINDOW.items()}
    kind = Grouped if is_grouped else Convolution
    return kind((node,), found.input, weight, given.get("bias"), window=window)


def _linear(node: Node, found: Operator, analysis: Analysis) -> Product:
    weight, bias = found.arguments["weight"], found.arguments.get("bias")
    if example(weight).ndim != 2 or not (bias is None or _is_bias(bias, node)):
        raise Unfit("its weight is not a matrix, or its bias is not one row")
    return Linear((node,), found.input, weight, bias)


def _addmm(node: Node, found: Operator, analysis: Analysis) -> Product:
    given = found.arguments
    if given.get("alpha", 1) != 1 or given.get("beta", 1) != 1 or not _is_bias(found.input, node):
        raise Unfit("it scales its terms, or adds more than one row")
    return _matrix_product(node, given["mat1"], given["other"], found.input, analysis)


def _matmul(node: Node, found: Operator, analysis: Analysis) -> Product:
    x, weight = found.input, found.arguments["other"]
    if min(example(x).ndim, example(weight).ndim) < 2:
        raise Unfit("it multiplies a vector")
    return _matrix_product(node, x, weight, None, analysis)


def _matrix_product(node: Node, x: Node, weight: Node, bias: Any, analysis: Analysis) -> Product:
    """`x @ weight + bias`. It is a linear layer if the weight is a parameter, or one transposed."""
    source = analysis.operators[weight]
    if example(weight).ndim == 2 and weight in analysis.constants:
        return Linear((node,), x, weight, bias, is_transposed=True)
    if (
        example(weight).ndim == 2
        and source.name == "transposed"
        and source.input in analysis.constants
        and len(weight.users) == 1
        and weight is not x
    ):
        return Linear((weight, node), x, source.input, bias)
    return BatchProduct((node,), x, weight, bias)


def _quantized(node: Node, found: Operator, analysis: Analysis) -> Product:
    given = found.arguments
    role = next((key for key in ("residual", "gate") if given.get(key) is not None), "none")
    return QuantizedProduct(
        *((node,), given["x"], given["weight"], given.get("bias")),
        function=given.get("epilogue") or "none",
        role=role,
        operand=given.get(role),
        layout=given["layout"],
        options={key: given.get(key) for key in ("x_scale", "out_dtype")},
    )


_READERS = {
    "conv2d": _convolution,
    "linear": _linear,
    "addmm": _addmm,
    "matmul": _matmul,
    QUANTIZED: _quantized,
}


def _only_user(node: Node, analysis: Analysis, taken: Set[Node]) -> Node | None:
    if len(node.users) != 1:
        return None
    (user,) = node.users
    is_free = (
        user not in taken
        and analysis.stretch[user] == analysis.stretch[node]
        and is_tensor(user)
        and not analysis.obstacle(user)
        and example(user).dtype == example(node).dtype
        and example(node).dtype in FLOATS
        and shape_of(user) == shape_of(node)
    )
    return user if is_free else None


def _absorb(product: Product, found: Operator, last: Node, analysis: Analysis) -> dict[str, Any]:
    """What changes if the epilogue, `function(sums + bias + residual) * gate`, does this too."""
    given = found.arguments
    if isinstance(product, Grouped):
        limits = given.get("min"), given.get("max")
        if product.limits:  # Nothing follows its clamp.
            return {}
        if found.name == "clamp" and all(map(is_limit, limits)):
            return {"limits": limits}
    is_open = product.function == "none" and product.role == "none"
    if found.name == "batch_norm" and is_open and product.takes_norm():
        tensors = tuple(given.get(key) for key in ("running_mean", "running_var", "weight", "bias"))
        if all(item in analysis.constants for item in (product.weight, *tensors) if item):
            return {"norm": Norm(tensors, given.get("eps", 1e-5))}
    if found.name in FUNCTION_CODES and product.function == "none" and product.role != "gate":
        return {"function": found.name}
    if found.name not in ("add", "mul") or given.get("alpha", 1) != 1:
        return {}
    other = given["other"] if found.input is last else found.input
    if other is last or not is_tensor(other) or example(other).dtype != example(last).dtype:
        return {}
    if found.name == "add" and is_open and product.takes_bias() and _is_bias(other, last):
        return {"bias": other}
    if shape_of(other) != shape_of(last) or product.role != "none":
        return {}
    if found.name == "mul":
        return {"role": "gate", "operand": other}
    return {"role": "residual", "operand": other} if is_open else {}


def _is_bias(node: Node, result: Node) -> bool:
    return shape_of(node) == shape_of(result)[-1:]
