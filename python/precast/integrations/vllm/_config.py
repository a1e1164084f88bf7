"""Decides, layer by layer, between Precast and vLLM's own method for the checkpoint."""

from __future__ import annotations

import copy
import re
from typing import TYPE_CHECKING, Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from precast._spec.errors import InputError, UnsupportedError
from precast._spec.quantization import CONFIG, KV_CACHE, SIDE_FILES, Settings, choose_settings

if TYPE_CHECKING:
    from precast.integrations.vllm._index import Index
    from precast.integrations.vllm._rounding import Rounding

# Every vLLM process imports this file, so the rest is imported only once it is needed.

NAME = "precast"
_ADDED_BY_VLLM = ("total_num_heads", "total_num_kv_heads")  # to compressed-tensors' settings
# vLLM's methods for a checkpoint's method, where it has several and asks each of them.
_VARIANTS = {
    "modelopt": ("modelopt_fp4", "modelopt_mxfp8", "modelopt_int8", "modelopt_mixed"),
    "mxfp4": ("gpt_oss_mxfp4",),
}
_LEFT_UNQUANTISED = "Precast leaves %s layers unquantised: %s"

_log = init_logger("vllm.precast")


class PrecastConfig(QuantizationConfig):  # type: ignore[misc]
    _index: Index | None = None  # which a float checkpoint lacks
    _layers: dict[str, str]  # the checkpoint's name for each layer, by vLLM's name
    _float_experts: dict[str, Any]  # a float checkpoint's shapes, by its own names
    _serves_experts = False
    _own: Any = None  # vLLM's config for this checkpoint
    _refusal = ""  # or why it has none

    def __init__(self, config: dict[str, Any] | None = None) -> None:
        super().__init__()
        self._config = config
        self._layers, self._float_experts = {}, {}

    def __getattr__(self, name: str) -> Any:
        """Layers read settings such as `kv_cache_scheme` from whatever config they are given."""
        if name.startswith("_") or self._own is None:
            raise AttributeError(name)
        return getattr(self._own, name)

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        """None is needed. vLLM would refuse a float checkpoint for lacking them."""
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> PrecastConfig:
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return NAME if user_quant == NAME else None

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        from vllm.transformers_utils.config import get_safetensors_params_metadata

        from precast.integrations.vllm._index import Index

        settings = self._read_settings(model_name, revision)
        headers = get_safetensors_params_metadata(model_name, revision=revision)
        if settings is None:
            names = [name for name in headers if "experts." in name]
            self._float_experts = {n.removesuffix(".weight"): headers[n]["shape"] for n in names}
            self._layers = {name: name for name in self._float_experts}
            return
        self._index = Index(settings, headers)
        self._layers = {name: name for name in self._index.quantised | self._index.unquantised}
        try:
            own = _own_class(settings, hf_config)
            self._own = own.from_config(copy.deepcopy((self._config or {}) | settings.values))
        except (ValueError, NotImplementedError) as error:
            self._refusal = str(error)  # which matters only if a layer needs vLLM's method
        else:
            self._own.maybe_update_config(model_name, hf_config=hf_config, revision=revision)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        names = hf_to_vllm_mapper.apply_dict({f"{n}.weight": s for n, s in self._layers.items()})
        self._layers = {name.removesuffix(".weight"): source for name, source in names.items()}
        if self._own is not None:
            self._own.apply_vllm_mapper(hf_to_vllm_mapper)

    def get_cache_scale_mapper(self) -> Any:
        return (self._own or QuantizationConfig).get_cache_scale_mapper()

    def get_checkpoint_weight_mapper(self) -> Any:
        """vLLM's drops every g_idx. This one keeps them for the kinds of layer that we serve."""
        from vllm.model_executor.models.utils import WeightsMapper

        layers = "lm_head" if self._serves_experts else "experts|lm_head"
        unused = re.compile(rf"(^|\.)({layers})\.(.*\.)?g_idx$")
        return WeightsMapper(orig_to_new_regex={unused: None})

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        from precast.integrations.vllm._method import PrecastLinearMethod, obstacle_in

        if self._index is None and isinstance(layer, RoutedExperts):
            return self._method_for_float_experts(layer)
        if self._index is None:
            return _method_for_floats(layer, prefix)
        if _setting() is not None:
            raise InputError(
                "Precast's setting in additional_config is for float checkpoints, but this one is "
                f"quantised as {self._index.settings.method} already: leave the setting out"
            )
        if isinstance(layer, RoutedExperts):
            return self._method_for_experts(layer, prefix, self._index)
        if not isinstance(layer, LinearBase):
            return self._hand_over(layer, prefix, "it runs only linear layers and experts")
        sources = self._sources_of(prefix)
        obstacles = [self._index.obstacle(source) for source in sources]
        quantised = [source in self._index.quantised for source in sources]
        if not sources:
            obstacles.append("the checkpoint has them under other names")
        elif all(quantised):
            obstacles.append(obstacle_in(layer, sources))
        elif any(quantised):
            raise UnsupportedError(
                f"{prefix} fuses {', '.join(sources)}, of which only some are quantised: "
                "quantise all of them, or none"
            )
        if reason := next(filter(None, obstacles), None):
            if any("g_idx" in self._index.entries(source) for source in sources):
                _ignore_tensor(layer, "g_idx")
            return self._hand_over(layer, prefix, reason, sources) or UnquantizedLinearMethod()
        if not any(quantised):
            return UnquantizedLinearMethod()
        return PrecastLinearMethod(self._index, sources, _log.warning_once)

    def _method_for_experts(self, layer: Any, prefix: str, index: Index) -> Any:
        from precast.integrations.vllm._expert_method import PrecastMoEMethod

        try:
            method = PrecastMoEMethod(layer, index, index, self._layers, _log.warning_once)
        except UnsupportedError as error:
            reason = str(error)
        else:
            self._serves_experts = True
            return method
        # Load balancing cannot move an empty parameter, but under it every g_idx is dropped.
        if index.settings.method == "gptq" and not layer.moe_config.moe_parallel_config.enable_eplb:
            _ignore_tensor(layer, "w13_g_idx")
            _ignore_tensor(layer, "w2_g_idx")
        if index.settings.method == "mxfp4" and self._own is not None:
            layer.quant_config = self._own  # by whose name vLLM's loader knows gpt-oss's stacks
        return self._hand_over(layer, prefix, reason)

    def _method_for_float_experts(self, layer: Any) -> Any:
        from precast.integrations.vllm._expert_method import PrecastMoEMethod

        rounding, warn = _rounding(), _log.warning_once
        try:
            method = PrecastMoEMethod(layer, rounding, self._float_experts, self._layers, warn)
        except UnsupportedError as error:
            warn(_LEFT_UNQUANTISED, type(layer).__name__, str(error))
            return None
        _log.info_once("Precast quantises this float checkpoint's experts to %s", rounding.dtype)
        return method

    def _read_settings(self, model_name: str, revision: str | None) -> Settings | None:
        """vLLM may have overridden config.json's settings, and has read no other file's."""
        from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

        names = (CONFIG, *SIDE_FILES)
        files = {name: get_hf_file_to_dict(name, model_name, revision) for name in names}
        if self._config is not None:
            stated = {key: v for key, v in self._config.items() if key not in _ADDED_BY_VLLM}
            if stated.get("quant_method") in _VARIANTS["mxfp4"]:  # as vLLM renames it
                stated["quant_method"] = "mxfp4"
            files[CONFIG] = (files[CONFIG] or {}) | {"quantization_config": stated}
        return choose_settings(files, applies=(KV_CACHE,))

    def _sources_of(self, prefix: str) -> list[str]:
        if prefix in self._layers:
            return [self._layers[prefix]]
        parent, dot, last = prefix.rpartition(".")
        names = [parent + dot + name for name in self.packed_modules_mapping.get(last, ())]
        return [self._layers[name] for name in names] if self._layers.keys() >= {*names} else []

    def _hand_over(self, layer: Any, prefix: str, reason: str, sources: Any = ()) -> Any:
        """vLLM's own method, which may be None for a layer that has nothing quantised."""
        from vllm.model_executor.layers.attention import Attention, MLAAttention

        kind, is_attention = type(layer).__name__, isinstance(layer, Attention | MLAAttention)
        if self._own is not None:
            self._own.packed_modules_mapping = self.packed_modules_mapping
            try:
                method = self._own.get_quant_method(layer, prefix)
            except (ValueError, NotImplementedError) as error:
                raise UnsupportedError(
                    f"Precast cannot run the {kind} {prefix} ({reason}), and nor can vLLM: {error}"
                ) from error
            is_plain = method is None or type(method).__name__.startswith("Unquantized")
            if not is_plain and not is_attention:
                _log.warning_once("Precast leaves %s layers to vLLM's own method: %s", kind, reason)
            return method
        assert self._index is not None
        inside = [s for name, s in self._layers.items() if f"{name}.".startswith(f"{prefix}.")]
        has_cache_scales = is_attention and self._index.settings.get("kv_cache_scheme")
        if has_cache_scales or self._index.quantised & {*sources, *inside}:
            raise UnsupportedError(
                f"Precast cannot run the {kind} {prefix} ({reason}), and vLLM refuses this "
                f"checkpoint ({self._refusal}): use a checkpoint in which that layer is not "
                "quantised, or one that vLLM accepts"
            )
        return None


def _own_class(settings: Settings, hf_config: Any) -> Any:
    """vLLM's config class for a checkpoint."""
    for name in _VARIANTS.get(settings.method, ()):
        variant = get_quantization_config(name)
        if variant.override_quantization_method(settings.values, None, hf_config=hf_config):
            return variant
    return get_quantization_config(settings.method)


def _rounding() -> Rounding:
    from precast.integrations.vllm._rounding import Rounding

    setting = _setting()
    return Rounding() if setting is None else Rounding.from_setting(setting)


def _setting() -> Any:
    from vllm.config import get_current_vllm_config_or_none

    settings = getattr(get_current_vllm_config_or_none(), "additional_config", None)
    return settings.get(NAME) if isinstance(settings, dict) else None


def _method_for_floats(layer: Any, prefix: str) -> Any:
    from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

    from precast.integrations.vllm._method import PrecastLinearMethod, obstacle_in

    if not isinstance(layer, LinearBase):
        return None
    if reason := obstacle_in(layer, [prefix]):
        _log.warning_once(_LEFT_UNQUANTISED, type(layer).__name__, reason)
        return UnquantizedLinearMethod()
    rounding = _rounding()
    _log.info_once("Precast quantises this float checkpoint's linear layers to %s", rounding.dtype)
    return PrecastLinearMethod(rounding, [prefix], _log.warning_once)


def _ignore_tensor(layer: Any, name: str) -> None:
    """For a layer that goes to vLLM, whose methods have no parameter for a g_idx."""
    parameter: Any = torch.nn.Parameter(torch.empty(0, dtype=torch.int32), requires_grad=False)
    parameter.weight_loader = lambda *arguments, **keywords: None
    layer.register_parameter(name, parameter)
