"""The three classes of an attention backend, which connect vLLM to `LayerAttention`."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.v1.attention import backend
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType, MultipleOf

from precast._operators.attention.gpu import HEAD_SIZES
from precast._operators.kernels import find_kernels
from precast._operators.matmul.activations import activation_name
from precast._spec.errors import UnsupportedError
from precast.integrations.vllm._attention.layer import Batch, Cache, LayerAttention, Rotation
from precast.integrations.vllm._attention.naming import NAME
from precast.integrations.vllm._attention.sharing import keep_prompts_out_of_decoding_graphs
from precast.integrations.vllm._frames import give_compiled_models_room
from precast.integrations.vllm._graph.hook import rewrite_compiled_models
from precast.integrations.vllm._method import compile_key
from precast.integrations.vllm._steps.release import shorten_decoding_steps

_FP8_CACHES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_ADVICE = "leave out --attention-backend precast"


class PrecastBackend(backend.AttentionBackend):  # type: ignore[misc]
    """vLLM refuses what this class does not declare, and names the feature."""

    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *_FP8_CACHES]

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[PrecastImpl]:
        return PrecastImpl

    @staticmethod
    def get_builder_cls() -> type[PrecastBuilder]:
        return PrecastBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(HEAD_SIZES)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_ONLY)

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class PrecastBuilder(backend.AttentionMetadataBuilder):  # type: ignore[misc]
    """It launches nothing, since the kernels read vLLM's own tensors."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        keep_prompts_out_of_decoding_graphs()

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Batch:
        step = common_attn_metadata
        if isinstance(step.causal, Tensor):
            raise UnsupportedError(
                "the model mixes causal and other sequences in a batch, which Precast's attention "
                f"cannot do: {_ADVICE}"
            )
        return Batch(
            query_starts=step.query_start_loc[: step.num_reqs + 1],
            lengths=step.seq_lens[: step.num_reqs],
            page_table=step.block_table_tensor[: step.num_reqs],
            slots=step.slot_mapping[: step.num_actual_tokens],
            positions=step.positions,
            max_queries=max(step.max_query_len, 1),
            causal=step.causal,
            shares_new_keys=self._may_share_new_keys(step),
        )

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Batch:
        batch = self.build(0, common_attn_metadata)
        batch.shares_new_keys = False  # No batch that may do so replays the graph.
        return batch

    def update_draft_decode_metadata(self, metadata: Batch) -> None:
        """vLLM has updated the batch's tensors in place."""

    def _may_share_new_keys(self, step: Any) -> bool:
        """Only a prompt can take another sequence's pages, and only from the prefix cache."""
        if step.num_reqs < 2 or not self.vllm_config.cache_config.enable_prefix_caching:
            return False
        # For a model with Mamba layers, vLLM counts a prompt's last token as decoding.
        if step.is_prefilling is None or self.vllm_config.model_config.is_hybrid:
            return True
        return bool(step.is_prefilling.any())


class PrecastImpl(backend.AttentionImpl):  # type: ignore[misc]
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        if lacking := [*(["ALiBi"] if alibi_slopes is not None else []), *others]:
            raise UnsupportedError(
                f"the model needs {', '.join(lacking)}, which Precast's attention lacks: {_ADVICE}"
            )
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self._is_encoder = attn_type == AttentionType.ENCODER_ONLY
        self._stores = not self._is_encoder and kv_sharing_target_layer_name is None
        self._fp8_type = None if self._is_encoder else _FP8_CACHES.get(kv_cache_dtype)
        config = get_current_vllm_config()
        self._attention = LayerAttention(
            self.scale,
            window=sliding_window,
            soft_cap=logits_soft_cap or None,
            sinks=sinks,
            batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
            read_ahead=config.kv_transfer_config is None,  # A connector may load a layer's cache.
        )
        self._require_kernels()
        # Drafts that are checked may reach beyond the model's length.
        self.most_positions = config.model_config.max_model_len + config.num_speculative_tokens
        compile_key()
        give_compiled_models_room()
        rewrite_compiled_models()
        shorten_decoding_steps()

    def appends_for(self, layer: Any) -> bool:
        """Whether the layer's new tokens are sure to be its sequences' last.

        Drafters and the backends that vLLM derives from this one choose their own slots.
        """
        return self._stores and layer.attn_backend is PrecastBackend and not layer.is_draft_layer

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
        rotation: Rotation | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise UnsupportedError(
                "Precast's attention cannot quantise its result: turn fuse_attn_quant off"
            )
        if (batch := attn_metadata) is None:  # vLLM is measuring memory, and has no cache yet.
            return output.zero_()
        if self._is_encoder:
            self._attention.encode(query, key, value, output, batch)
            return output
        if self._fp8_type is None:
            cache = Cache.of(kv_cache, None, None)
        else:
            cache = Cache.of(kv_cache.view(self._fp8_type), layer._k_scale, layer._v_scale)
        if self.appends_for(layer):
            self._attention.append(query, key, value, output, cache, batch, rotation)
        elif self._stores:
            self._attention.store_and_read(query, key, value, output, cache, batch, rotation)
        else:
            self._attention.read(query, output, cache, batch)
        return output

    def _require_kernels(self) -> None:
        """vLLM makes a layer with the model's type and device as torch's defaults."""
        sample = torch.empty(0)
        if sample.is_cuda:
            find_kernels(
                "attention",
                sample.get_device(),
                appends=self._stores,
                cache=activation_name(self._fp8_type or sample.dtype),
                dtype=activation_name(sample.dtype),
                head_size=self.head_size,
            )
