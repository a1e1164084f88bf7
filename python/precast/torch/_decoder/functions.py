"""The public calls, which become their operators where torch traces or watches them.

An operator makes its own results, so there an `out` costs a copy.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from precast._operators.attention.call import attention as plain_attention
from precast._operators.norm.call import rms_norm as plain_norm
from precast._operators.rope.call import rope as plain_rope
from precast._operators.rope.rotary import Rotary
from precast._operators.sampling.call import sample as plain_sample
from precast._spec.errors import InputError
from precast.torch._decoder import operators
from precast.torch._named.dispatching import concerns_dispatcher

_is_compiling = torch.compiler.is_compiling


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None = None,
    *,
    new_k: Tensor | None = None,
    new_v: Tensor | None = None,
    rotary: Rotary | None = None,
    **options: Any,
) -> Tensor:
    """`precast.attention`. A trace has the operator `attention`, or `appending_attention`."""
    turns = {} if rotary is None else _fields_of(rotary)
    if _is_plain(q, k, v, out, new_k, new_v, *turns.values(), *options.values()):
        return plain_attention(q, k, v, out, new_k=new_k, new_v=new_v, rotary=rotary, **options)
    if new_k is not None and new_v is not None:
        y = operators.appending_operator(q, k, v, new_k, new_v, **turns, **options)
    elif new_k is None and new_v is None and rotary is None:
        y = operators.attention_operator(q, k, v, **options)
    else:
        raise InputError("a call that appends or rotates needs both new_k and new_v: pass them")
    return _placed(y, out, "out")


def rope(q: Tensor, k: Tensor, positions: Tensor, rotary: Rotary, **options: Any) -> None:
    """`precast.rope`. A trace has the operator `rope`."""
    turns = _fields_of(rotary)
    if _is_plain(q, k, positions, *turns.values(), *options.values()):
        plain_rope(q, k, positions, rotary, **options)
    else:
        operators.rope_operator(q, k, positions, **turns, **options)


def rms_norm(
    x: Tensor,
    weight: Tensor,
    out: Tensor | None = None,
    *,
    out_dtype: Any = None,
    out_scale: Tensor | None = None,
    **options: Any,
) -> Any:
    """`precast.rms_norm`. A trace has the operator `rms_norm`."""
    if _is_plain(x, weight, out, out_scale, *options.values()):
        return plain_norm(x, weight, out, out_dtype=out_dtype, out_scale=out_scale, **options)
    if out_dtype is None:
        out_dtype = (x if out is None else out).dtype
    type_name = str(out_dtype).removeprefix("torch.")
    y, scales = operators.norm_operator(x, weight, out_dtype=type_name, **options)
    static_scale = options.get("static_scale")
    if out_scale is not None and (y.dtype == x.dtype or static_scale is not None):
        raise InputError("the call makes no scales: leave out_scale out")
    y = _placed(y, out, "out")
    if y.dtype == x.dtype:
        return y
    return y, _placed(scales, out_scale, "out_scale") if static_scale is None else static_scale


def sample(logits: Tensor, out: Tensor | None = None, **settings: Any) -> Tensor:
    """`precast.sample`. A trace has the operator `sample`."""
    if _is_plain(logits, out, *settings.values()):
        return plain_sample(logits, out, **settings)
    arguments = {
        operators.BY_ROW + name if isinstance(value, Tensor) and name != "seen" else name: value
        for name, value in settings.items()
    }
    tokens = operators.sample_operator(logits, **arguments)
    is_wide = out is not None and out.dtype == torch.int64
    return _placed(tokens.long() if is_wide else tokens, out, "out")


def _is_plain(*values: Any) -> bool:
    return not _is_compiling() and not concerns_dispatcher(values)


def _fields_of(rotary: object) -> dict[str, Any]:
    if not isinstance(rotary, Rotary):
        raise InputError(f"rotary is a {type(rotary).__name__}: pass a precast.Rotary")
    return {name: getattr(rotary, name) for name in operators.ROTARY_FIELDS}


def _placed(result: Tensor, target: Tensor | None, name: str) -> Tensor:
    if target is None:
        return result
    if target.shape != result.shape or target.dtype != result.dtype:
        raise InputError(
            f"{name} is {target.dtype} of shape {list(target.shape)}: pass a tensor of "
            f"{result.dtype} and of shape {list(result.shape)}"
        )
    return target.copy_(result)
