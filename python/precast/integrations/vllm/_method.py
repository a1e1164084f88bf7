"""Connects vLLM's linear layers to `RankLinear`."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm import envs
from vllm.config import CompilationMode, get_current_vllm_config_or_none
from vllm.forward_context import is_forward_context_available
from vllm.model_executor.layers import linear

from precast._arrays.safetensors import DTYPES, Entry
from precast._native import version
from precast._packs.installed import installed_packs
from precast._packs.pack import built_in_pack
from precast._spec.errors import UnsupportedError
from precast.integrations.vllm._attention.naming import register_backend
from precast.integrations.vllm._frames import give_compiled_models_room
from precast.integrations.vllm._index import OUTPUT_AXES, Index
from precast.integrations.vllm._linear import Cut, RankLinear
from precast.integrations.vllm._rounding import Rounding

_PLAIN_LAYERS = (
    linear.ReplicatedLinear,
    linear.ColumnParallelLinear,
    linear.MergedColumnParallelLinear,
    linear.QKVParallelLinear,
    linear.RowParallelLinear,
)


def obstacle_in(layer: Any, sources: Sequence[str]) -> str | None:
    """Why a rank's part of this layer is not one that `PrecastLinearMethod` can work out."""
    is_plain = any(type(layer).weight_loader is plain.weight_loader for plain in _PLAIN_LAYERS)
    if not is_plain or getattr(layer, "padding_size", None):
        return "they are split over ranks in a way of their own"
    shards = len(getattr(layer, "shard_ids", [None]))
    if len(sources) not in (1, min(2, shards), shards):
        return f"they fuse {len(sources)} layers into {shards} shards"
    return None


class PrecastLinearMethod(linear.LinearMethodBase):  # type: ignore[misc]
    requires_device_loading = False

    def __init__(
        self, index: Index | Rounding, sources: Sequence[str], warn: Callable[[str], None]
    ) -> None:
        self._index, self._sources, self._warn = index, sources, warn
        self._parameter_names: list[tuple[str, str]] = []  # for each piece

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        """These parameters are empty. They only catch the tensors that a loader hands out."""
        totals = list(getattr(layer, "output_sizes", [output_size]))
        if isinstance(layer, linear.QKVParallelLinear):  # whose sizes count each replica
            totals[1:] = [total // layer.num_kv_head_replicas for total in totals[1:]]
        place = layer.tp_rank, layer.tp_size
        sizes = zip(totals, output_partition_sizes, strict=True)
        self.linear = RankLinear(
            self._index,
            self._sources,
            [Cut.of(total, size, *place) for total, size in sizes],
            Cut.of(input_size, input_size_per_partition, *place),
            device=torch.empty(0).device,
            dtype=params_dtype,
            warn=self._warn,
            batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
            is_gated=_feeds_a_rewritten_gate(layer),
        )
        for name, parameter in self._empty_parameters(params_dtype).items():
            parameter.weight_loader = self._loader(name, getattr(layer, "shard_ids", ()))
            layer.register_parameter(name, parameter)
        # vLLM's reloading counts elements to see when a layer is whole, and these have none.
        layer._skip_layerwise_reload = True
        self._inputs, self._compile_key = input_size_per_partition, compile_key()
        give_compiled_models_room()

    def process_weights_after_loading(self, layer: Any) -> None:
        self.linear.check_loaded()
        if hasattr(layer, "weight"):  # latent attention casts the layer's input to this type
            layer.weight.data = layer.weight.new_empty(0, dtype=layer.params_dtype)
        if self._parameter_names:  # this was a reload, which keeps every piece
            return
        # vLLM's checksums, its resets and its deepest sleep know only of parameters.
        for number, (weight, x_scale) in enumerate(self.linear.tensors()):
            weight_name, scale_name = f"prepared_{number}", f"prepared_{number}_input_scale"
            layer.register_parameter(weight_name, weight)
            layer.register_parameter(scale_name, x_scale)
            self._parameter_names.append((weight_name, scale_name))
        self._add_pieces_to_compile_key(layer.prefix)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        is_plain = bias is None and not torch.compiler.is_compiling()
        if is_plain and _asks_for_the_weight(x, self._inputs):
            return self.linear.values(x.dtype)
        # A compiled model walks to each tensor in every call, and the layer is the shortest way.
        tensors = [(getattr(layer, w), getattr(layer, s)) for w, s in self._parameter_names]
        return self.linear.apply(x, bias, tensors)

    def _empty_parameters(self, float_type: torch.dtype) -> dict[str, Any]:
        if isinstance(self._index, Rounding):
            return {"weight": empty_parameter(float_type, output_axis=0)}
        parameters = {}
        for source in self._sources:
            for name, entry in self._index.entries(source).items():
                dtype = getattr(torch, DTYPES[entry.dtype].name)
                parameters[name] = empty_parameter(dtype, _output_axis(name, entry))
        return parameters

    def _add_pieces_to_compile_key(self, prefix: str) -> None:
        """The tensors decide these facts, and vLLM runs a cached graph without checking them."""
        facts = [(piece.layout, piece.x_scale is None) for piece in self.linear.pieces]
        earlier = self._compile_key.get("precast_layouts")
        text = repr((earlier, prefix, facts, self.linear.alternates))
        self._compile_key["precast_layouts"] = hashlib.sha256(text.encode()).hexdigest()

    def _loader(self, name: str, shard_ids: Sequence[int | str]) -> Callable[..., None]:
        def load(param: Any, loaded_weight: torch.Tensor, loaded_shard_id: Any = None) -> None:
            shards = None
            if loaded_shard_id is not None:
                ids = loaded_shard_id if isinstance(loaded_shard_id, tuple) else (loaded_shard_id,)
                shards = range(shard_ids.index(ids[0]), shard_ids.index(ids[-1]) + 1)
            self.linear.load(name, loaded_weight, shards)

        return load


def _feeds_a_rewritten_gate(layer: Any) -> bool:
    """Outside a rewritten graph, alternating rows would cost a copy of each product.

    Shared experts and the encoders of images run outside it, and LoRA adds to the product.
    """
    config = get_current_vllm_config_or_none()
    return (
        config is not None
        and config.attention_config.backend is register_backend()
        and config.compilation_config.mode == CompilationMode.VLLM_COMPILE
        and config.lora_config is None
        and not (config.model_config.is_moe or config.model_config.is_multimodal_model)
        and layer.prefix.endswith("gate_up_proj")
        and len(getattr(layer, "shard_ids", ())) == 2
        and not layer.has_bias
    )


def _output_axis(name: str, entry: Entry) -> int | None:
    axis = OUTPUT_AXES[name]
    return axis if axis is not None and len(entry.shape) == 2 and entry.shape[axis] > 1 else None


def empty_parameter(dtype: torch.dtype, output_axis: int | None) -> Any:
    parameter = torch.nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
    if output_axis is not None:
        parameter.output_dim = output_axis  # along which Falcon's loader, for one, reorders heads
    return parameter


def _asks_for_the_weight(x: torch.Tensor, inputs: int) -> bool:
    """vLLM reads a weight, as latent attention must, by applying the layer to an identity."""
    if x.shape != (inputs, inputs) or is_forward_context_available():
        return False
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    return bool(torch.equal(x, torch.eye(inputs, dtype=x.dtype, device=x.device)))


def compile_key() -> dict[str, Any]:
    """The part of vLLM's config that is a plug-in's to fill, and that names its cached graphs."""
    config = get_current_vllm_config_or_none()
    if config is None:
        return {}
    if not isinstance(config.additional_config, dict):
        raise UnsupportedError(
            f"additional_config is a {type(config.additional_config).__name__}, but Precast must "
            "add to it so that no stale compiled graph runs: pass a dict"
        )
    packs = (*installed_packs().packs, built_in_pack())  # without opening the driver
    config.additional_config["precast_pack"] = {p.name: p.native.checksum() for p in packs}
    # A cached graph is one that Precast has rewritten, and vLLM checks only the source it traced.
    config.additional_config["precast_version"] = version
    return config.additional_config
