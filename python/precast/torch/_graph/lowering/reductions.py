"""The rules for sums and peaks, and for the norms and the softmax that are made of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from precast._spec.model_graph import CPU
from precast.torch._graph.lowering import checks, terms
from precast.torch._graph.lowering.calls import Calls
from precast.torch._graph.lowering.rules import Declined, Site, rule
from precast.torch._graph.lowering.sizes import Size, Unsupported, at, product, quotient
from precast.torch._graph.lowering.tensors import Tensor, constant
from precast.torch._graph.lowering.terms import FLOAT, Term, apply, reduced, to

# One thread adds up to so many elements by itself, if they are not neighbours in memory.
_LONGEST_WINDOW = {CPU: 2**14, "cuda": 64}


def _without_reductions(calls: Calls, x: Tensor) -> Tensor:
    has_any = any(part.operation in terms.REDUCTIONS for part in terms.parts_of(x.term))
    return calls.stored(x) if has_any else x


def _as_rows(calls: Calls, x: Tensor, axes: Sequence[int]) -> Tensor:
    """With those axes merged into one, which comes last."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    shape = (*(x.shape[axis] for axis in kept), product(x.shape[axis] for axis in axes))
    return calls.reshaped(_without_reductions(calls, x).permuted([*kept, *axes]), shape)


def _axes_of(x: Tensor, axes: int | Sequence[int] | None) -> list[int]:
    if not x.rank or axes is None or axes == []:
        return list(range(x.rank))
    return sorted(axis % x.rank for axis in ([axes] if isinstance(axes, int) else axes))


def reduce(
    site: Site, x: Tensor, axes: int | Sequence[int] | None, total: Callable[[Term, Term], Term]
) -> Tensor:
    """`total` gives the result from a row's axis and its element."""
    calls = site.calls
    rows = _as_rows(calls, x, _axes_of(x, axes))
    *outer, row = rows.axes
    result = Tensor(site.dtype, tuple(outer), total(row, rows.term))
    is_short = at(row.word, calls.dimensions.usual) <= _LONGEST_WINDOW[calls.target]
    is_single = sum(part.word is row for part in terms.parts_of(result.term)) == 1
    if is_short and is_single and calls.order_of(rows)[-1] is not row:
        return calls.reshaped(result, site.shape)
    return calls.reshaped(calls.stored(result, row), site.shape)


def _mean_of(row: Term, term: Term) -> Term:
    return apply("div", reduced("sum", row, to(FLOAT, term)), row.word)


@rule("sum.default")
def _sum_of_all(site: Site, x: Tensor, *_: Any) -> Any:
    return _sum(site, x, None)


@rule("sum.dim_IntList")
def _sum(site: Site, x: Tensor, axes: Any, *_: Any) -> Tensor:
    def total(row: Term, term: Term) -> Term:
        whole = reduced("sum", row, term)
        return whole if site.dtype.is_floating_point else terms.rounded(site.dtype, whole)

    return reduce(site, x.cast(site.dtype), axes, total)


@rule("mean.default")
def _mean_of_all(site: Site, x: Tensor, *_: Any) -> Any:
    return mean(site, x, None)


@rule("mean.dim")
def mean(site: Site, x: Tensor, axes: Any, *_: Any) -> Tensor:
    return reduce(site, x.cast(site.dtype), axes, _mean_of)


@rule("amax max.default amin min.default any all")
def peak(site: Site, x: Tensor, axes: Any = None, *_: Any) -> Tensor:
    def total(row: Term, term: Term) -> Term:
        term = to(terms.BOOL, term) if site.name in ("any", "all") else term
        if site.name in ("amax", "max", "any"):
            return to(terms.TYPES[site.dtype], reduced("max", row, term))
        return to(terms.TYPES[site.dtype], reduced("max", row, term * -1) * -1)

    if axes == [] and site.name in ("any", "all"):  # which then reduce nothing
        return x.cast(torch.bool).cast(site.dtype)
    return reduce(site, x, axes, total)


@rule("multilabel_margin_loss multilabel_margin_loss_forward")
def _margin_loss(site: Site, *_: Any) -> Tensor:
    raise Unsupported("torch's own definition of it gives a wrong result for targets with -1")


@rule("binary_cross_entropy")
def _cross_entropy(site: Site, x: Tensor, target: Tensor, *_: Any) -> Tensor:
    """torch's kernel checks both, and its definition by simpler operators does not."""
    for values in (x, target):
        checks.require_probabilities(site.calls, site.calls.reusable(values))
    raise Declined


@rule("isin.Tensor_Tensor")
def _is_in(site: Site, x: Tensor, choices: Tensor, _: bool, inverts: bool) -> Tensor:
    choices = site.calls.reshaped(site.calls.reusable(choices), (product(choices.shape),))

    def element(term: Term) -> Term:
        choice = terms.new_axis(choices.shape[0])
        is_it = apply("equal", term, choices.at(terms.position(choice)))
        return apply("xor", to(terms.BOOL, reduced("max", choice, is_it)), inverts)

    return site.elementwise(element, site.calls.stored(x))


@rule("var.correction")
def _variance(site: Site, x: Tensor, axes: Any, correction: Any, _: bool) -> Tensor:
    def total(row: Term, term: Term) -> Term:
        centred = term - _mean_of(row, term)
        count = to(FLOAT, row.word) - (1 if correction is None else correction)
        return reduced("sum", row, centred * centred) / apply("maximum", count, 0)

    return reduce(site, x, axes, total)


@rule("var_mean.correction")
def _variance_and_mean(site: Site, x: Tensor, axes: Any, *others: Any) -> list[Tensor]:
    return [_variance(site, x, axes, *others), mean(site, x, axes)]


def softmax(calls: Calls, x: Tensor, axis: int, dtype: torch.dtype, name: str) -> Tensor:
    x = _without_reductions(calls, x)
    row = x.axes[axis] if x.rank else terms.new_axis(1)
    most = reduced("max", row, to(FLOAT, x.term))
    weight = apply("exp", x.term - most)
    total = reduced("sum", row, weight)
    term = x.term - most - apply("log", total) if "log" in name else weight * (1.0 / total)
    if name == "_safe_softmax":
        term = terms.where(apply("equal", most, -math.inf), 0, term)
    return calls.stored(Tensor(dtype, x.axes, term), row)


@rule("softmax.int _softmax _safe_softmax log_softmax.int _log_softmax")
def _softmax(site: Site, x: Tensor, axis: int, *_: Any) -> Tensor:
    return softmax(site.calls, x.cast(site.dtype), axis, site.dtype, site.name)


def _normalized(
    site: Site, x: Tensor, count: int, eps: float, scale: Tensor | None, shift: Tensor | None
) -> Tensor:
    """Over the last `count` axes."""
    calls = site.calls
    rows = _as_rows(calls, x, range(x.rank - count, x.rank))
    row, term = rows.axes[-1], to(FLOAT, rows.term)
    if "rms" not in site.name:
        term -= _mean_of(row, term)
    term *= 1.0 / apply("sqrt", _mean_of(row, term * term) + eps)
    for operation, operand in (("mul", scale), ("add", shift)):
        if operand is not None:
            flat = calls.reshaped(calls.reusable(operand), (row.word,))
            term = apply(operation, term, flat.at(terms.position(row)))
    return calls.reshaped(calls.stored(Tensor(site.dtype, rows.axes, term), row), x.shape)


@rule("layer_norm native_layer_norm")
def _layer_norm(
    site: Site, x: Tensor, shape: Sequence[Size], scale: Any, shift: Any, eps: float, *_: Any
) -> Any:
    return site.only_first(_normalized(site, x, len(shape), eps, scale, shift))


@rule("rms_norm")
def _rms_norm(site: Site, x: Tensor, shape: Sequence[Size], scale: Any, eps: Any) -> Tensor:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _normalized(site, x, len(shape), eps, scale, None)


def _in_groups(site: Site, x: Tensor, groups: Size, eps: float, scale: Any, shift: Any) -> Tensor:
    calls, (batch, channels, *image) = site.calls, x.shape
    rows = calls.reshaped(x, (batch, groups, product((quotient(channels, groups), *image))))
    y = calls.reshaped(_normalized(site, rows, 1, eps, None, None), x.shape)
    scale, shift = (
        item and calls.reshaped(item, (channels, *[1] * len(image))) for item in (scale, shift)
    )
    return site.elementwise(lambda t, a, b: t * a + b, y, scale or 1.0, shift or 0.0)


@rule("group_norm")
def _group_norm(site: Site, x: Tensor, groups: int, scale: Any, shift: Any, *others: Any) -> Tensor:
    return _in_groups(site, x, groups, others[0], scale, shift)


@rule("native_group_norm")
def _native_group_norm(site: Site, x: Tensor, scale: Any, shift: Any, *others: Any) -> Any:
    groups, eps = others[-2:]
    return site.only_first(_in_groups(site, x, groups, eps, scale, shift))


@rule("instance_norm")
def _instance_norm(site: Site, x: Tensor, *arguments: Any) -> Any:
    scale, shift, mean, variance, is_of_input, momentum, eps = arguments[:7]
    if is_of_input and mean is None:
        return _in_groups(site, x, x.shape[1], eps, scale, shift)
    return _batch_norm(site, x, scale, shift, mean, variance, is_of_input, momentum, eps)


def folded_norm(parts: Sequence[Any], eps: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The float32 factor and addend that a batch norm in eval mode comes to."""
    mean, variance, scale, shift = parts
    factor = torch.rsqrt(variance.float() + eps) * (1 if scale is None else scale.float())
    return factor, (0 if shift is None else shift.float()) - mean.float() * factor


@rule("_native_batch_norm_legit_no_training")
def _eval_batch_norm(site: Site, x: Tensor, *arguments: Any) -> Any:
    scale, shift, mean, variance, _, eps = arguments
    given, shape = (mean, variance, scale, shift), (x.shape[1], *[1] * (x.rank - 2))
    if all(part.data is not None for part in given if part):
        folded = folded_norm([part and part.data for part in given], eps)
        factor, addend = (constant(item.view(shape)) for item in folded)
        return site.only_first(site.elementwise(lambda t, a, b: t * a + b, x, factor, addend))

    def element(term: Term, mean: Term, variance: Term, scale: Any, shift: Any) -> Any:
        return (term - mean) * apply("rsqrt", variance + eps) * scale + shift

    mean, variance, scale, shift = (part and site.calls.reshaped(part, shape) for part in given)
    return site.only_first(site.elementwise(element, x, mean, variance, scale or 1.0, shift or 0.0))


@rule("batch_norm native_batch_norm")
def _batch_norm(site: Site, x: Tensor, *arguments: Any) -> Any:
    scale, shift, mean, variance, is_training, momentum, eps = arguments[:7]
    if mean is None:
        raise Declined
    if is_training:
        raise Unsupported("it is in training mode: call model.eval() before exporting")
    return _eval_batch_norm(site, x, scale, shift, mean, variance, momentum, eps)
