"""Teaches the methods of transformers' models what a quantised layer is.

A layer cannot know which models hold it, so the methods are wrapped in their base class. For a
model without quantised layers, each wrapper only calls transformers' own method.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from precast._spec.errors import UnsupportedError
from precast.torch._module import PreparedModule

if TYPE_CHECKING:
    from precast.torch._linear import Linear

Method = Callable[..., Any]


def pretrained_class() -> Any:
    """transformers' base class of models, or None if the program has not imported it."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


def adapt_transformers() -> None:
    """Wraps the methods now, or else as soon as transformers is there and a module is built."""
    if pretrained_class() is None:
        _watch_for_transformers()
    else:
        _wrap_methods()


@cache
def _watch_for_transformers() -> None:
    def on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if pretrained_class() is not None:
            _wrap_methods()

    register_module_module_registration_hook(on_new_child)


@cache
def _wrap_methods() -> None:
    base = pretrained_class()
    for name, replacement in _REPLACEMENTS.items():
        if hasattr(base, name):  # transformers 4 lacks one, and its models can be quantised too
            setattr(base, name, _for_quantized_models(getattr(base, name), replacement))


def _for_quantized_models(original: Method, replacement: Method) -> Method:
    @wraps(original)
    def method(self: nn.Module, /, *arguments: Any, **options: Any) -> Any:
        if any(isinstance(module, PreparedModule) for module in self.modules()):
            return replacement(original, self, *arguments, **options)
        return original(self, *arguments, **options)

    return method


def _quantized_layers(model: nn.Module) -> dict[str, Linear]:
    from precast.torch._linear import Linear  # which imports this module

    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, Linear)}


def _save(original: Method, model: Any, /, *arguments: Any, **options: Any) -> None:
    """transformers would write the layers' state dicts, and load random layers in their place."""
    from precast.integrations.transformers._saving import save_pretrained  # needs transformers 5

    save_pretrained(model, *arguments, **options)


def _resize_vocabulary(
    original: Method,
    model: Any,
    /,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *arguments: Any,
    **options: Any,
) -> Any:
    """A quantised head can keep the size that it has, which many scripts ask for."""
    head = model.get_output_embeddings()
    if head in _quantized_layers(model).values():
        embeddings = model.get_input_embeddings()
        size = embeddings.weight.shape[0]
        wanted = size if new_num_tokens is None else new_num_tokens
        if pad_to_multiple_of:
            wanted += -wanted % pad_to_multiple_of
        if wanted == size == head.out_features:
            return embeddings
    return original(model, new_num_tokens, pad_to_multiple_of, *arguments, **options)


def _resize_embeddings(original: Method, model: Any, /, *arguments: Any, **options: Any) -> Any:
    """Every model's way to resize its vocabulary starts here, before it has changed anything."""
    _refuse_to_resize(model, model.get_output_embeddings())
    return original(model, *arguments, **options)


def _resize_head(
    original: Method, model: Any, /, old_lm_head: nn.Module, *arguments: Any, **options: Any
) -> Any:
    _refuse_to_resize(model, old_lm_head)
    return original(model, old_lm_head, *arguments, **options)


def _refuse_to_resize(model: Any, head: nn.Module | None) -> None:
    for name, layer in _quantized_layers(model).items():
        if layer is head:
            raise UnsupportedError(
                f"the head {name!r} is quantised, so its vocabulary cannot be resized: resize the "
                f"float model before it is quantised, or leave the head out with skip=[{name!r}]"
            )


def _ties(original: Method, model: Any, /, *arguments: Any, **options: Any) -> dict[str, str]:
    """The ties that `tie_weights` is to make, without those that equal quantised layers fulfil."""
    layers = _quantized_layers(model)

    def layer_of(key: str) -> Linear | None:
        name, _, part = key.rpartition(".")
        return layers.get(name) if part in ("weight", "prepared") else None

    ties = {}
    for target, source in original(model, *arguments, **options).items():
        first, second = layer_of(target), layer_of(source)
        if first is None and second is None:
            ties[target] = source
        elif first is None or second is None or not _have_equal_weights(first, second):
            raise UnsupportedError(
                f"{target} cannot be tied to {source}, since quantisation has made them differ: "
                "set config.tie_word_embeddings to False, or leave them out with skip"
            )
    return ties


def _have_equal_weights(first: Linear, second: Linear) -> bool:
    if first is second:
        return True
    return np.array_equal(first._stored_weight().dequantize(), second._stored_weight().dequantize())


_REPLACEMENTS: dict[str, Method] = {
    "save_pretrained": _save,
    "resize_token_embeddings": _resize_vocabulary,
    "_get_resized_embeddings": _resize_embeddings,
    "_get_resized_lm_head": _resize_head,
    "get_expanded_tied_weights_keys": _ties,
}
