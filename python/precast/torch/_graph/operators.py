"""One name and one set of arguments for an operator, however a graph spells it.

Dynamo records functions, methods and Python's operators. torch.export records ATen's.
"""

from __future__ import annotations

import functools
import inspect
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional

from precast._spec.epilogues import FUNCTIONS
from precast.torch._graph.values import SYMBOLIC, example, is_last_axis, is_tensor

UNARY = (
    *("neg", "abs", "sqrt", "rsqrt", "exp", "log", "tanh", "erf", "sin", "cos"),
    *FUNCTIONS,
    *("square", "reciprocal"),
)
BINARY = ("add", "sub", "mul", "div", "maximum", "minimum")
REDUCTIONS = ("sum", "mean", "amax")
NORMS = ("softmax", "layer_norm", "rms_norm")
MAX_POOLS, AVERAGE_POOLS, ADAPTIVE_POOLS = (
    tuple(f"{kind}_pool{rank}d" for rank in (1, 2, 3)) for kind in ("max", "avg", "adaptive_avg")
)
POOLS = (*MAX_POOLS, *AVERAGE_POOLS, *ADAPTIVE_POOLS)
QUANTIZED = "precast::matmul"
ATTENTION = "scaled_dot_product_attention"

_POOLED = "input kernel_size stride padding"
_PARAMETERS = {  # in order, for the builtins and methods that have no signature to inspect
    **dict.fromkeys(UNARY, "input"),
    **dict.fromkeys((*BINARY, "rsub", "matmul"), "input other"),
    **dict.fromkeys(REDUCTIONS, "input dim keepdim"),
    "pow": "input exponent",
    "clamp": "input min max",
    "hardtanh": "input min max",
    "relu6": "input",
    "softmax": "input dim dtype",
    "layer_norm": "input normalized_shape weight bias eps cudnn_enable",
    "rms_norm": "input normalized_shape weight eps",
    "batch_norm": "input weight bias running_mean running_var training momentum eps cudnn_enabled",
    "dropout": "input p training",
    "cat": "tensors dim",
    "linear": "input weight bias",
    "addmm": "input mat1 other",
    "conv2d": "input weight bias stride padding dilation groups",
    **dict.fromkeys(MAX_POOLS, f"{_POOLED} dilation ceil_mode return_indices"),
    **dict.fromkeys(AVERAGE_POOLS, f"{_POOLED} ceil_mode count_include_pad divisor_override"),
    **dict.fromkeys(ADAPTIVE_POOLS, "input output_size"),
    "embedding": "weight indices padding_idx scale_grad_by_freq sparse",
    "getitem": "input index",
    "getattr": "input name",
    "transpose": "input dim0 dim1",
    ATTENTION: "query key value attn_mask dropout_p is_causal",
}
_SYNONYMS = {
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("mm", "bmm"), "matmul"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **dict.fromkeys(("to", "_to_copy", "type", "type_as", "float", "half", "bfloat16"), "cast"),
    **dict.fromkeys(("dropout1d", "dropout2d", "dropout3d", "feature_dropout"), "dropout"),
    **dict.fromkeys(("t", "numpy_T", "mT"), "transposed"),
    **{"multiply": "mul", "subtract": "sub", "negative": "neg", "absolute": "abs"},
    **{"clip": "clamp", "_softmax": "softmax", "alias": "identity"},
}
_ARGUMENT_SYNONYMS = {
    **{"self": "input", "train": "training", "axis": "dim", "keepdims": "keepdim"},
    **{"mat2": "other", "min_val": "min", "max_val": "max"},
}
_PYTHON_IN_PLACE = {
    f"i{name.rstrip('_')}": name
    for name in (
        *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"),
        *("and_", "or_", "xor", "lshift", "rshift"),
    )
}
_PURE_OUTSIDE_ATEN = {
    *("getattr", "_log_api_usage_once", "cpu", "cuda", "long", "int", "bool", "double"),
    *("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"),
}
_WRITE_UNANNOUNCED = ("batch_norm", "instance_norm", "embedding_bag", "backward", "record_stream")
_WHOLE = slice(None)


@dataclass(frozen=True)
class Operator:
    name: str
    arguments: dict[str, Any]
    in_place: bool = False  # whether it writes to `input`
    has_other_effects: bool = False  # or may have: it writes elsewhere, or changes a mode
    reshapes: bool = False  # whether it changes the sizes or strides of the tensor that it writes

    @property
    def input(self) -> Any:
        return self.arguments.get("input")

    @property
    def only_rounds(self) -> bool:
        """Whether it casts a 16-bit tensor to its own type. A partition holds it in float32."""
        is_half = self.arguments.get("dtype") in (torch.float16, torch.bfloat16)
        return self.name == "identity" and is_half


def read_operator(node: Node) -> Operator:
    if node.op not in ("call_function", "call_method"):
        return Operator(node.op, {}, has_other_effects=node.op == "call_module")
    if isinstance(example(node), SYMBOLIC) and not any(map(is_tensor, node.all_input_nodes)):
        return Operator("arithmetic", {})
    described = _describe(node.target)
    name, parameters, in_place = described.name, described.parameters, described.in_place
    given = {"input": node.args[0]} if node.args and not parameters else {}
    given |= dict(zip(parameters, node.args, strict=False))
    given |= {_ARGUMENT_SYNONYMS.get(key, key): value for key, value in node.kwargs.items()}
    in_place = (bool(given.get("inplace")) or in_place) and is_tensor(given.get("input"))
    has_out = given.get("out") is not None
    is_deprecated = name in _PARAMETERS and len(node.args) > len(parameters)  # as add(x, 2, y) is
    if not described.is_known or has_out or is_deprecated or _writes_unannounced(name, given):
        return Operator(name, given, in_place, has_other_effects=True, reshapes=has_out)
    name, given = _simplify(node, name, given)
    return Operator(name, given, in_place and name != "identity", reshapes=described.reshapes)


def aten_overloads(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return []
    return [getattr(packet, overload) for overload in packet.overloads()]


@dataclass(frozen=True)
class _Target:
    name: str
    is_known: bool  # whether it has no effects but those that are named here
    parameters: tuple[str, ...] = ()
    in_place: bool = False
    reshapes: bool = False


@functools.lru_cache(maxsize=1024)
def _describe(target: Any) -> _Target:
    if isinstance(target, torch._ops.OpOverloadPacket) and (
        target.overloads() == ["default"] or target.__name__ in ("numpy_T", "mT")
    ):
        target = target.default
    spelling = target if isinstance(target, str) else getattr(target, "__name__", str(target))
    parameters = None
    if isinstance(target, torch._ops.OpOverload):
        schema = target._schema
        spelling = schema.name.removeprefix("aten::")
        parameters = [argument.name for argument in schema.arguments]
        written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        is_known = (target.namespace == "aten" and written in ([], ["self"])) or (
            spelling == QUANTIZED
        )
        in_place = bool(written)
    elif getattr(operator, spelling, None) is target:
        in_place = spelling in _PYTHON_IN_PLACE
        spelling = _PYTHON_IN_PLACE.get(spelling, spelling)
        is_known = spelling not in ("setitem", "delitem")
    else:
        in_place = spelling.endswith("_") and not spelling.endswith("__")
        is_known = _is_torch_math(target, spelling)
        if is_known and inspect.isfunction(target):
            found = inspect.signature(target).parameters.values()
            parameters = [p.name for p in found if p.kind is p.POSITIONAL_OR_KEYWORD]
    if not is_known:  # under a name that no pattern has
        return _Target(spelling if "::" in spelling else f"{spelling}()", is_known=False)
    reshapes = in_place and any(torch.Tag.inplace_view in o.tags for o in aten_overloads(spelling))
    spelling = spelling.removesuffix("_") if in_place else spelling
    name = _SYNONYMS.get(spelling, spelling)
    parameters = parameters or _PARAMETERS.get(name, "").split()
    names = tuple(_ARGUMENT_SYNONYMS.get(parameter, parameter) for parameter in parameters)
    return _Target(name, True, names, in_place, reshapes)


def _is_torch_math(target: Any, spelling: str) -> bool:
    if spelling in _PURE_OUTSIDE_ATEN or spelling in _SYNONYMS:
        is_plain = True
    else:
        is_plain = not spelling.startswith("_") and (
            hasattr(torch.ops.aten, spelling) or getattr(functional, spelling, None) is target
        )
    homes = (torch, functional, torch.Tensor, torch._C, torch._C._nn)
    return is_plain and (
        isinstance(target, str)
        or target is getattr
        or any(getattr(home, spelling, None) is target for home in homes)
    )


def _writes_unannounced(name: str, arguments: dict[str, Any]) -> bool:
    if name == "batch_norm":
        return bool(arguments.get("training"))
    if name == "embedding":
        return arguments.get("max_norm") is not None
    return any(word in name for word in _WRITE_UNANNOUNCED)


def _simplify(node: Node, name: str, given: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Turns the operators that are special cases of others into those."""
    source = given.get("input")
    if name == "rsub":
        return "sub", given | {"input": given["other"], "other": source}
    if not (is_tensor(source) and is_tensor(node)):
        return name, given
    if name == "gelu" and given.get("approximate", "none") == "tanh":
        return "gelu_tanh", given
    if name == "relu6":
        return "clamp", {"input": source, "min": 0, "max": 6}
    if name == "hardtanh":
        return "clamp", {"min": -1, "max": 1} | given
    if name == "convolution" and given.get("transposed") is False and example(node).ndim == 4:
        return "conv2d", given
    if name == "dropout" and (given.get("training") is False or given.get("p") == 0):
        return "identity", given
    if name == "cast" and example(source).device != example(node).device:
        return "move", given
    if name == "cast" and example(source).dtype == example(node).dtype:
        return "identity", given | {"dtype": example(node).dtype if _names_a_type(node) else None}
    if name in ("getitem", "slice"):
        return _simplify_slice(name, given)
    if _swaps_last_axes(node, name, given):
        return "transposed", given
    return name, given


def _names_a_type(cast: Node) -> bool:
    """Whether the program gave it a type, and not only a device or a memory format."""
    if "layout" in cast.kwargs:  # torch.export's form of `to(device)`, which fills in the type
        return False
    arguments = (*cast.args[1:], *cast.kwargs.values())
    return cast.target != "to" or any(isinstance(a, torch.dtype) or is_tensor(a) for a in arguments)


def _simplify_slice(name: str, given: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    source, rank = given["input"], example(given["input"]).ndim
    if name == "slice":
        cut = slice(given.get("start"), given.get("end"), given.get("step"))
        index: Any = (*[_WHOLE] * (given.get("dim", 0) % rank), cut)
    else:
        index = given["index"] if isinstance(given["index"], tuple) else (given["index"],)
    if any(is_tensor(item) or isinstance(item, list) for item in index):
        return "index", given
    if not all(item is Ellipsis or isinstance(item, slice) for item in index):
        return "getitem", given
    cuts = [item for item in index if item is not Ellipsis and not _is_whole(item)]
    if not cuts:
        return "identity", given
    reaches_last = index[-1] is cuts[0] and (Ellipsis in index or len(index) == rank)
    if len(cuts) == 1 and reaches_last and cuts[0].step in (None, 1):
        return "slice", {"input": source, "start": cuts[0].start, "stop": cuts[0].stop}
    return "getitem", given


def _is_whole(cut: slice) -> bool:
    return cut.start in (None, 0) and cut.stop in (None, 2**63 - 1) and cut.step in (None, 1)


def _swaps_last_axes(node: Node, name: str, given: dict[str, Any]) -> bool:
    rank = example(given["input"]).ndim
    if name == "getattr":
        return bool(given["name"] == "mT" or (given["name"] == "T" and rank == 2))
    if name == "transpose" and rank == 2:
        axes = (given["dim0"], given["dim1"])
        return sum(is_last_axis(axis, given["input"]) for axis in axes) == 1
    return name == "permute" and node.args[1:] in ((1, 0), ((1, 0),), ([1, 0],))
