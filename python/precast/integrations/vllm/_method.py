"""Connects vLLM's linear layers to `RankLinear`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers import linear

from precast._installed import installed_packs
from precast._plans import built_in_pack
from precast._safetensors import DTYPES, Entry
from precast.integrations.vllm._index import OUTPUT_AXES, Index
from precast.integrations.vllm._linear import Cut, RankLinear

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

    def __init__(self, index: Index, sources: Sequence[str], warn: Callable[[str], None]) -> None:
        self._index, self._sources, self._warn = index, sources, warn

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
        """The parameters are empty. They only catch the tensors that a model's loader hands out."""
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
        )
        entries = {n: e for source in self._sources for n, e in self._index.entries(source).items()}
        for name, entry in entries.items():
            parameter = _empty_parameter(name, entry)
            parameter.weight_loader = self._loader(name, getattr(layer, "shard_ids", ()))
            layer.register_parameter(name, parameter)
        # vLLM's reloading counts elements to see when a layer is whole, and these have none.
        layer._skip_layerwise_reload = True
        _key_compile_cache()

    def process_weights_after_loading(self, layer: Any) -> None:
        self.linear.check_loaded()

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self.linear.apply(x, bias)

    def _loader(self, name: str, shard_ids: Sequence[int | str]) -> Callable[..., None]:
        def load(param: Any, loaded_weight: torch.Tensor, loaded_shard_id: Any = None) -> None:
            shards = None
            if loaded_shard_id is not None:
                ids = loaded_shard_id if isinstance(loaded_shard_id, tuple) else (loaded_shard_id,)
                shards = range(shard_ids.index(ids[0]), shard_ids.index(ids[-1]) + 1)
            self.linear.load(name, loaded_weight, shards)

        return load


def _empty_parameter(name: str, entry: Entry) -> Any:
    dtype = getattr(torch, DTYPES[entry.dtype].name)
    parameter = torch.nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
    axis = OUTPUT_AXES[name]
    if axis is not None and len(entry.shape) == 2 and entry.shape[axis] > 1:
        parameter.output_dim = axis  # along which Falcon's loader, for one, reorders the heads
    return parameter


def _key_compile_cache() -> None:
    """A compiled graph names the pack that laid its weights out, so another needs another graph."""
    config = get_current_vllm_config_or_none()
    if config is not None and isinstance(config.additional_config, dict):
        packs = (*installed_packs().packs, built_in_pack())  # without opening the driver
        config.additional_config["precast_pack"] = {p.name: p.native.checksum() for p in packs}
