"""The hook in transformers' loader that keeps it from allocating the weights that we replace."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from precast._spec.quantization.own_form import METHOD


@register_quantization_config(METHOD)
class PrecastConfig(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(
        self,
        taken: Collection[str] = (),
        is_verbatim: bool = False,
        **_: Any,
    ) -> None:
        self.quant_method, self.taken = METHOD, sorted(taken)
        self.is_verbatim = is_verbatim

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}


@register_quantizer(METHOD)
class PrecastQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = False
    reads_routing_on_host = False  # as experts do that run one after another

    @property
    def is_compileable(self) -> bool:
        return not self.reads_routing_on_host

    def is_serializable(self) -> bool:
        return False  # not by transformers' own save_pretrained, which the model does not use

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        return [] if self.quantization_config.is_verbatim else conversions

    def _process_model_before_weight_loading(self, model: Any, **details: Any) -> None:
        """Each becomes a plain meta tensor, which the model's own initialisers can still touch."""
        taken = set(self.quantization_config.taken)
        for key in taken:
            name, _, parameter = key.rpartition(".")
            module = model.get_submodule(name)
            placeholder = getattr(module, parameter).data
            delattr(module, parameter)
            setattr(module, parameter, placeholder)
        for target, source in list(model.all_tied_weights_keys.items()):
            if target in taken or source in taken:
                del model.all_tied_weights_keys[target]
