"""Connects vLLM's layers of experts to `RankExperts`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from precast._operators.matmul.activations import activation_name
from precast._operators.moe.function import Function
from precast._operators.moe.layer import Settings
from precast._spec.errors import InputError, UnsupportedError
from precast._spec.expression import ceil_div
from precast.integrations.vllm._expert_sources import Shapes, find_experts
from precast.integrations.vllm._experts import RankExperts
from precast.integrations.vllm._forecast import runnable_settings
from precast.integrations.vllm._index import Index
from precast.integrations.vllm._linear import Cut
from precast.integrations.vllm._method import compile_key, empty_parameter
from precast.integrations.vllm._projection import BIAS
from precast.integrations.vllm._rounding import Rounding
from precast.torch._preparing import resolve_device

_PLAIN_LAYERS = ("RoutedExperts", "TransformersRoutedExperts")
_GPT_OSS_LAYER, _GPT_OSS_FUNCTION = "GptOssRoutedExperts", "swigluoai"
_MXFP4_GROUP = 32
_USUAL_LIMIT, _GPT_OSS_SLOPE = 7.0, 1.702
_GATHERING = "allgather_reducescatter"  # the one exchange of tokens that vLLM's runner does itself


class PrecastMoEMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """Making one raises an `UnsupportedError` with the reason, if Precast cannot serve the layer.

    vLLM's runner routes the tokens, runs the shared experts and sums over the ranks.
    """

    requires_device_loading = False

    def __init__(
        self,
        layer: Any,
        index: Index | Rounding,
        checkpoint: Index | Shapes,
        layers: Mapping[str, str],
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(moe := layer.moe_config)
        self._is_gpt_oss = isinstance(index, Index) and index.settings.method == "mxfp4"
        if reason := _obstacle_in(layer, self._is_gpt_oss):
            raise UnsupportedError(reason)
        spellings = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
        names = [name for name in spellings if name]
        found, total = find_experts(
            checkpoint, layers, layer.layer_name, names, moe.num_experts, moe.hidden_dim
        )
        if total != moe.intermediate_size:
            raise UnsupportedError("the model makes them wider or narrower than the checkpoint")
        inner = _cut_of_gpt_oss(moe) if self._is_gpt_oss else _even_cut(moe)
        device = resolve_device(torch.empty(0).device)
        wide = _settings_of(layer, inner)
        settings = runnable_settings(wide, index, found, moe.tp_size > 1, device, warn)

        # The place of each expert on this rank. vLLM's own map would wait for the GPU each time.
        places = layer.expert_map_manager.expert_map
        self._places: list[int] = [*range(moe.num_experts)] if places is None else places.tolist()
        own = sorted((place, expert) for expert, place in enumerate(self._places) if place >= 0)
        self._projections = {"w1": 0, "w3": 1, "w2": len(names) - 1}
        self._needed = {name for row in found for matrix in row for name in matrix.tensors}
        self._needed |= {BIAS} if moe.has_bias else set()
        self._spare = {name for row in found for matrix in row for name in matrix.spare}
        self.experts = RankExperts(
            layer.layer_name,
            settings,
            index,
            [[row[expert] for _, expert in own] for row in found],
            inner,
            device=device,
            has_biases=moe.has_bias,
        )

    def create_weights(self, layer: Any, *sizes: Any, **attributes: Any) -> None:
        """These parameters are empty. They only catch the tensors that a loader hands out."""
        for stack in ("w13", "w2"):
            for name in sorted(self._needed | self._spare):
                parameter = empty_parameter(layer.params_dtype, output_axis=None)
                parameter.weight_loader = self._loader(stack, name)
                parameter.quant_method = "block"  # so a transposed stack's scales are turned too
                layer.register_parameter(f"{stack}_{name}", parameter)
        # vLLM's reloading counts elements to see when a layer is whole, and these have none.
        layer._skip_layerwise_reload = True
        compile_key()  # The packs decide who serves a layer, and vLLM's methods may pad it.

    def process_weights_after_loading(self, layer: Any) -> None:
        self.experts.check_loaded()
        # vLLM's checksums, its resets and its deepest sleep know only of parameters.
        for name, parameter in self.experts.tensors.items():
            layer.register_parameter(f"prepared_{name}", parameter)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels read one."""

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any = None,
        shared_experts_input: torch.Tensor | None = None,
    ) -> Any:
        return self.experts.apply(x, topk_ids, topk_weights, layer.expert_map)

    def _loader(self, stack: str, name: str) -> Callable[..., bool]:
        def load(
            param: Any,
            loaded_weight: torch.Tensor,
            weight_name: str,
            shard_id: str | None,
            expert_id: int | None,
            return_success: bool = False,
        ) -> bool:
            """It says whether the expert is on this rank."""
            if shard_id is None and self._is_gpt_oss:
                shards = ("w1", "w3") if stack == "w13" else ("w2",)  # whose rows alternate
                for first, shard in enumerate(shards):
                    self._load_stack(shard, name, loaded_weight[:, first :: len(shards)])
                return True
            if shard_id not in self._projections or expert_id is None:
                raise InputError(
                    f"{weight_name} arrived as the shard {shard_id!r}, which Precast does not "
                    "know: load the checkpoint's own tensors, or set moe_backend to use vLLM's"
                )
            if loaded_weight.ndim == 3:
                self._load_stack(shard_id, name, loaded_weight)
                return True
            place = self._places[expert_id]
            if place >= 0 and name in self._needed:
                self.experts.load(self._projections[shard_id], place, name, loaded_weight)
            return place >= 0

        load.supports_moe_loading = True  # type: ignore[attr-defined]
        return load

    def _load_stack(self, shard_id: str, name: str, stack: torch.Tensor) -> None:
        """A stack holds this rank's experts, in their order."""
        for place, tensor in enumerate(stack.unbind()):
            self.experts.load(self._projections[shard_id], place, name, tensor)


def _obstacle_in(layer: Any, is_gpt_oss: bool) -> str | None:
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    if moe.moe_backend != "auto":
        return f"moe_backend asks for vLLM's {moe.moe_backend}"
    if parallel.enable_eplb:
        return "load balancing (enable_eplb) moves experts between ranks"
    if moe.is_lora_enabled:
        return "LoRA adapts experts only inside vLLM's kernels"
    if parallel.use_all2all_kernels and parallel.all2all_backend != _GATHERING:
        return f"all2all_backend is {parallel.all2all_backend}, and it needs {_GATHERING}"
    if parallel.use_all2all_kernels and parallel.pcp_size > 1:
        return "expert parallelism is combined with prefill context parallelism"
    if layer.expert_map_manager.num_fused_shared_experts:
        return "the shared experts are fused with them"
    if moe.num_experts < parallel.ep_size:
        return "some ranks hold no expert"
    kinds = (_GPT_OSS_LAYER,) if is_gpt_oss else _PLAIN_LAYERS
    has_alternating_rows = moe.activation.value == _GPT_OSS_FUNCTION
    if type(layer).__name__ not in kinds or has_alternating_rows != is_gpt_oss:
        return "the model loads or runs them in a way of its own"
    return None


def _even_cut(moe: Any) -> Cut:
    size = moe.intermediate_size // moe.tp_size
    return Cut.of(moe.intermediate_size, size, moe.tp_rank, moe.tp_size)


def _cut_of_gpt_oss(moe: Any) -> Cut:
    """Its loader cuts the stacks itself, by whole groups, and zeroes the other ranks' biases."""
    usual = ceil_div(moe.intermediate_size // _MXFP4_GROUP, moe.tp_size) * _MXFP4_GROUP
    if usual * (moe.tp_size - 1) >= moe.intermediate_size:
        raise UnsupportedError("some ranks hold no part of them")
    size = min(usual, moe.intermediate_size - usual * moe.tp_rank)
    return Cut(size, 0, size)


def _settings_of(layer: Any, inner: Cut) -> Settings:
    moe = layer.moe_config
    return Settings(
        experts=moe.num_local_experts,
        hidden=moe.hidden_dim,
        inner=inner.size,
        is_gated=moe.is_act_and_mul,
        function=_function_of(moe),
        weights_on_input=bool(layer.apply_router_weight_on_input),
        activation=activation_name(layer.params_dtype),
        activation_group_size=None,
        batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
    )


def _function_of(moe: Any) -> Function:
    """Each activation reads the same settings as in vLLM's `apply_moe_activation`."""
    activation = moe.activation.value
    name, limit, slope, offset = activation.removesuffix("_no_mul"), None, 1.0, 0.0
    if activation == "silu":
        limit = moe.swiglu_limit
    elif activation == _GPT_OSS_FUNCTION:
        name, limit, slope, offset = "silu", _USUAL_LIMIT, _GPT_OSS_SLOPE, 1.0
    elif activation == "swigluoai_uninterleave":
        name, limit, offset = "silu", moe.swiglu_limit, moe.swiglu_beta or 0.0
        slope = 1.0 if moe.swiglu_alpha is None else moe.swiglu_alpha
    elif activation == "swiglustep":
        limit = _USUAL_LIMIT if moe.swiglu_limit is None else moe.swiglu_limit
    elif activation == "situ":
        slope, limit = (
            moe.activation_situ_beta,
            max(moe.activation_situ_linear_beta or 0, 0) or None,
        )
    try:
        return Function.checked(name, limit, slope, offset, moe.is_act_and_mul)
    except InputError as error:
        reason = str(error).partition(": ")[0]
        raise UnsupportedError(f"it lacks their activation {activation} ({reason})") from error
