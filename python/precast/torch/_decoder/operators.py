"""The operators themselves. Their parameters are the public calls', as far as a schema allows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from precast._operators.attention.arguments import check_arrays as check_attention
from precast._operators.attention.call import attention
from precast._operators.norm.arguments import read_arguments as read_norm
from precast._operators.norm.call import rms_norm
from precast._operators.rope.arguments import check_arrays as check_rope
from precast._operators.rope.call import rope
from precast._operators.rope.rotary import Rotary
from precast._operators.sampling.arguments import check_arguments as check_sample
from precast._operators.sampling.call import sample
from precast._spec.errors import InputError
from precast.torch._named.dispatching import Dispatched

Arguments = dict[str, Any]  # by name, without those that are None
Kernel = Callable[[Arguments], Any]

BY_ROW = "row_"  # ahead of the name of one of `sample`'s settings, if that is a tensor
ROTARY_FIELDS = ("table", "interleaved", "q_norm", "k_norm", "eps")
_USUAL_EPS = 1e-6


class _Operator(Dispatched):
    def __init__(self, name: str, parameters: str, results: str, run: Kernel, fake: Kernel) -> None:
        declared = [text.partition("=")[0].split() for text in parameters.split(", ")]
        self._names, self._kernel, self._fake = [name for _, name in declared], run, fake
        updated = [name for kind, name in declared if "!" in kind]
        super().__init__(name, name, f"({parameters}) -> {results}", updated)

    def _run(self, /, *arguments: Any, **keywords: Any) -> Any:
        try:
            return self._kernel(self._by_name(arguments, keywords))
        except InputError:
            given = self._by_name(arguments, keywords)
            if not (copies := self._copies_apart(given)):
                raise
        given.pop("read_ahead", None)  # The copying kernels now come just before.
        return self._kernel(given | copies)

    def _copies_apart(self, given: Arguments) -> Arguments:
        """A compiler may drop the clone that kept an input apart from an updated operand."""
        tensors = _tensors(given)
        written = {tensors[name].data_ptr() for name in self._updated if name in tensors}
        return {
            name: tensor.clone()
            for name, tensor in tensors.items()
            if name not in self._updated and tensor.data_ptr() in written
        }

    def _describe(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._fake(self._by_name(arguments, keywords))

    def _by_name(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Arguments:
        if len(arguments) > len(self._names):
            raise InputError(
                f"{self._name} got {len(arguments)} arguments: pass {', '.join(self._names)}"
            )
        given = dict(zip(self._names, arguments, strict=False)) | keywords
        return {name: value for name, value in given.items() if value is not None}


def _tensors(given: Arguments) -> dict[str, Tensor]:
    return {name: value for name, value in given.items() if isinstance(value, Tensor)}


def _with_rotary(given: Arguments) -> Arguments:
    fields = {name: given.pop(name) for name in ROTARY_FIELDS if name in given}
    if "table" in fields:
        given["rotary"] = Rotary(**fields)
    elif _tensors(fields):
        raise InputError("q_norm and k_norm are a part of the rotation: pass a table too")
    return given


def _attend(given: Arguments) -> Any:
    return attention(**_with_rotary(given))


def _describe_attention(given: Arguments) -> Tensor:
    check_attention(_tensors(given))
    return given["q"].new_empty(given["q"].shape)


def _normalize(given: Arguments) -> tuple[Tensor, Tensor]:
    """The second result is empty unless the call has made scales."""
    results = rms_norm(**given)
    y, scales = results if isinstance(results, tuple) else (results, None)
    if scales is None or "static_scale" in given:
        scales = y.new_empty(0, dtype=torch.float32)
    return y, scales


def _describe_norm(given: Arguments) -> tuple[Tensor, Tensor]:
    x = given["x"]
    settings = read_norm(
        _tensors(given), _USUAL_EPS, given.get("out_dtype"), given.get("group_size")
    )
    has_scales = settings.is_quantized and "static_scale" not in given
    y = x.new_empty(x.shape, dtype=getattr(torch, settings.storage))
    return y, x.new_empty(settings.scales_shape(x.shape) if has_scales else 0, dtype=torch.float32)


def _settings(given: Arguments) -> Arguments:
    settings = {name.removeprefix(BY_ROW): value for name, value in given.items()}
    if len(settings) < len(given):
        raise InputError("a setting is given both as a number and as a tensor: give it once")
    return settings


def _describe_sample(given: Arguments) -> Tensor:
    settings, logits = _settings(given), given["logits"]
    tensors = _tensors(settings)
    check_sample(tensors, {name: settings[name] for name in settings.keys() - tensors.keys()})
    return logits.new_empty(logits.shape[:1], dtype=torch.int32)


def _optional(*names: str, kind: str = "Tensor") -> str:
    return ", ".join(f"{kind}? {name}=None" for name in names)


_DEPENDENT = "bool dependent_launch=True"
_TURNS = f"bool interleaved=False, {_optional('q_norm', 'k_norm')}, float eps={_USUAL_EPS}"
_SCALES = _optional("k_scale", "v_scale")
_ATTENTION = (
    f"{_optional('page_table', 'lengths', 'query_starts', 'key_starts')}, bool causal=True, "
    "float? scale=None, SymInt? window=None, float? soft_cap=None, Tensor? sinks=None, "
    f"{_SCALES}, bool batch_invariant=False, SymInt? max_queries=None, {_DEPENDENT}, "
    "bool read_ahead=False"
)
_REALS, _COUNTS = ("temperature", "top_p", "repetition_penalty"), ("top_k", "seed", "counter")

attention_operator = _Operator(
    "attention",
    f"Tensor q, Tensor k, Tensor v, {_ATTENTION}",
    "Tensor",
    _attend,
    _describe_attention,
).overload
appending_operator = _Operator(
    "appending_attention",
    "Tensor q, Tensor(a!) k, Tensor(b!) v, Tensor new_k, Tensor new_v, "
    f"{_ATTENTION}, Tensor? table=None, {_TURNS}",
    "Tensor",
    _attend,
    _describe_attention,
).overload
rope_operator = _Operator(
    "rope",
    f"Tensor(a!) q, Tensor(b!) k, Tensor positions, Tensor table, {_TURNS}, Tensor? v=None, "
    "Tensor(c!)? k_cache=None, Tensor(d!)? v_cache=None, Tensor? slots=None, "
    f"{_SCALES}, {_DEPENDENT}",
    "()",
    lambda given: rope(**_with_rotary(given)),
    lambda given: check_rope(_tensors(given)),
).overload
norm_operator = _Operator(
    "rms_norm",
    f"Tensor x, Tensor weight, float eps={_USUAL_EPS}, Tensor(a!)? residual=None, "
    f"str? out_dtype=None, int? group_size=None, Tensor? static_scale=None, {_DEPENDENT}",
    "(Tensor, Tensor)",
    _normalize,
    _describe_norm,
).overload
sample_operator = _Operator(
    "sample",
    f"Tensor logits, {_optional(*_REALS, kind='float')}, {_optional(*_COUNTS, kind='SymInt')}, "
    f"{_optional('seen', *(BY_ROW + name for name in (*_REALS, *_COUNTS)))}, {_DEPENDENT}",
    "Tensor",
    lambda given: sample(**_settings(given)),
    _describe_sample,
).overload
