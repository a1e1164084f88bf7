"""Short attention runs on the kernel that model files have, and the rest in PyTorch.

Both do without the kernels that only repeat heads, or turn one mask into numbers again and again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention

from precast._spec.catalog_text import Problem
from precast.torch import _model_kernels
from precast.torch._graph.analysis import Analysis
from precast.torch._graph.copies import Copies
from precast.torch._graph.layouts import dense, extent_of, starts_aligned
from precast.torch._graph.lowering.attention import HEAD_SIZES, kernel_for
from precast.torch._graph.lowering.calls import ALIGNMENT
from precast.torch._graph.operators import ATTENTION
from precast.torch._graph.serving import NO_KERNEL, checked_on_cpu, kernel_of
from precast.torch._graph.tasks import Context, Kernel, Match, Task, Unfit, check_counts
from precast.torch._graph.values import Values, is_tensor, resolve, shape_of

MOST_KEYS = 128  # Beyond them, PyTorch's larger tiles are faster.

_TAKES_GROUPS = torch.__version__ >= "2.5"  # which brought `enable_gqa`
_OPERANDS = ("query", "key", "value")
_HEADS_INSIDE = (0, 2, 1, 3)  # the order of the kernel's result


def match_attention(node: Node, analysis: Analysis, taken: Set[Node]) -> Attention | None:
    found = analysis.operators[node]
    if found.name != ATTENTION:
        return None
    if reason := analysis.obstacle(node, any_dtype=True):
        raise Unfit(reason)
    given = dict(found.arguments)
    mask = given.pop("attn_mask", None)
    key, value = (_repetition(given[name], node, analysis) for name in ("key", "value"))
    is_plain = not given.get("enable_gqa") and given.get("dropout_p", 0) == 0
    if key and value and is_plain and _TAKES_GROUPS:
        given |= {"key": key[-1].args[0], "value": value[-1].args[0]}
    else:
        key, value = [], []
    is_shared = (
        is_tensor(mask)
        and not analysis.may_change(mask)
        and sum(analysis.operators[user].name == ATTENTION for user in mask.users) > 1
    )
    nodes = sorted((*key, *value, node), key=analysis.position.__getitem__)
    return Attention(tuple(nodes), given, mask, is_shared)


def _repetition(node: Node, user: Node, analysis: Analysis) -> list[Node]:
    """The nodes, last first, of `x[:, :, None].expand(...).reshape(...)`, which repeats heads."""
    steps = []
    for names in (("reshape",), ("expand",), ("unsqueeze", "getitem")):
        found = analysis.operators[node]
        if (
            found.name not in names
            or len(node.users) > 1
            or analysis.obstacle(node)
            or analysis.stretch[node] != analysis.stretch[user]
            or node.args[:1] != (found.input,)
        ):
            return []
        steps.append(node)
        node = found.input
    repeated, expanded, widened = map(shape_of, steps)
    arguments = analysis.operators[user].arguments
    if len(shape_of(node)) != 4 or len(expanded) != 5 or arguments["key"] is arguments["value"]:
        return []
    batch, heads, *rest = shape_of(node)
    is_match = (
        widened == (batch, heads, 1, *rest)
        and expanded == (batch, heads, expanded[2], *rest)
        and repeated == (batch, heads * expanded[2], *rest)
        and shape_of(arguments["query"])[:-2] == repeated[:2]
        and steps[0] is not arguments["query"]
    )
    return steps if is_match else []


@dataclass(frozen=True)
class Attention(Match):
    arguments: dict[str, Any]  # by name, without the mask, and with any heads unrepeated
    mask: Node | None
    shares_mask: bool

    takes_any_numbers = True

    @property
    def takes_any_layout(self) -> bool:
        return False  # PyTorch chooses its kernel by the strides.

    def task(self, values: Values) -> Task:
        given = resolve(self.arguments, values)
        q, k, v = (given[name] for name in _OPERANDS)
        if reason := self._obstacle(q, k, v, given):
            raise Unfit(reason)
        (batch, heads, queries, size), (kv_heads, keys) = q.shape, k.shape[1:3]
        arrays = [q, k, v] if self.mask is None else [q, k, v, values[self.mask]]
        check_counts(q.shape, (batch, heads, queries, keys), *([extent_of(x)] for x in arrays))
        name, attributes, table = kernel_for(self.dtype, size)
        case = {"batch": batch, "heads": heads, "kv_heads": kv_heads}
        problem = Problem(table, case | {"queries": queries, "keys": keys})
        scale = size**-0.5 if given.get("scale") is None else float(given["scale"])
        return _AttentionTask(
            problem,
            tuple(q.shape),
            _HEADS_INSIDE,
            self.dtype,
            match=self,
            wanted=_model_kernels.Wanted(name, attributes),
            scalars={"scale": scale, "is_causal": int(given.get("is_causal", False))},
        )

    def _obstacle(self, q: Tensor, k: Tensor, v: Tensor, given: dict[str, Any]) -> str | None:
        flags = torch.backends.cuda
        if self.dtype not in (torch.float16, torch.bfloat16) or given.get("dropout_p"):
            return "the kernel takes only 16-bit tensors, and no dropout"
        if not (q.ndim == k.ndim == 4 and k.shape == v.shape and len(q) == len(k)):
            return "its operands do not all have four axes, one batch and one head size"
        if q.shape[3] not in HEAD_SIZES or not k.shape[1] or q.shape[1] % k.shape[1]:
            return "its head size is no multiple of 8 up to 128, or its queries are broadcast"
        if k.shape[2] > MOST_KEYS:
            return f"PyTorch is faster for over {MOST_KEYS} keys"
        if not (flags.flash_sdp_enabled() or flags.mem_efficient_sdp_enabled()):
            return "torch's fused attention has been turned off"
        return None

    def in_pytorch(self, values: Values, copies: Copies) -> Tensor:
        given = resolve(self.arguments, values)
        mask: Any = self.mask and values[self.mask]
        if self.shares_mask and mask.dtype == torch.bool:  # Each layer would convert it by itself.
            mask = self.mask_as(self.dtype, values, copies)
        is_grouped = len(self.nodes) > 1
        attend = _attend_in_groups if is_grouped else scaled_dot_product_attention
        return attend(**given, attn_mask=mask)

    def mask_as(self, dtype: torch.dtype, values: Values, copies: Copies) -> Tensor:
        """The numbers that are added to the scores."""
        assert self.mask is not None
        if (found := copies.masks.get((self.mask, dtype))) is None:
            mask = values[self.mask]
            if mask.dtype == torch.bool:
                found = mask.new_full(mask.shape, -math.inf, dtype=dtype).masked_fill_(mask, 0)
            else:
                found = mask.to(dtype).resolve_neg()
            if self.shares_mask:
                copies.masks[self.mask, dtype] = found
        return found


def _attend_in_groups(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Heads are repeated only if no fused kernel can share them."""
    options["enable_gqa"] = True
    if (
        query.device.type not in ("cuda", "cpu")
        or not torch.backends.cuda.math_sdp_enabled()  # the question would raise for want of one
        or torch._fused_sdp_choice(query, key, value, **options) == SDPBackend.MATH.value
    ):
        options["enable_gqa"] = False
        key, value = (
            item.unsqueeze(2).expand(-1, -1, query.shape[1] // item.shape[1], -1, -1).flatten(1, 2)
            for item in (key, value)
        )
    return scaled_dot_product_attention(query, key, value, **options)


@dataclass(frozen=True)
class _AttentionTask(Task):
    match: Attention
    wanted: _model_kernels.Wanted
    scalars: dict[str, Any]

    def bind(self, values: Values, context: Context) -> Kernel:
        match, case = self.match, self.problem.case
        device = values[match.arguments["query"]].device
        call, allocate = _model_kernels.bind(self.wanted, case, device), self.allocator(device)
        if call is None and device.type == "cpu":
            return checked_on_cpu(self.wanted, match.in_pytorch, allocate)
        if call is None:
            raise Unfit(NO_KERNEL)
        q, k, v = (self._reader(match.arguments[name], values) for name in _OPERANDS)
        scores = (*self.shape[:3], case["keys"])

        def run(values: Values, copies: Copies) -> Tensor:
            mask = match.mask and match.mask_as(torch.float32, values, copies).expand(scores)
            y = allocate()
            operands = {"q": q(values), "k": k(values), "v": v(values), "mask": mask}
            call(y.permute(_HEADS_INSIDE), **operands, **self.scalars)
            return y

        return kernel_of(run, call)

    def _reader(self, node: Node, values: Values) -> Callable[[Values], Tensor]:
        """The kernel reads a head where it lies, if its elements are neighbours, and aligned."""
        x, dtype = values[node], self.dtype
        axes = zip(x.shape[:3], x.stride()[:3], strict=True)
        has_heads = x.stride(3) == 1 and all(
            size == 1 or stride * dtype.itemsize % ALIGNMENT == 0 for size, stride in axes
        )

        def read(values: Values) -> Tensor:
            x: Tensor = values[node]
            is_usable = has_heads and x.dtype is dtype and starts_aligned(x) and not x.is_neg()
            return x if is_usable else dense(x, dtype)

        return read
