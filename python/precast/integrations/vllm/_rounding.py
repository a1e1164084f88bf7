"""Quantises the layers of a float checkpoint as they arrive."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from precast._spec.errors import InputError, blaming_layer
from precast.integrations.vllm._fusing import Shard
from precast.torch._blank import USUAL, blank_weight
from precast.torch._device_weight import DeviceWeight, upload
from precast.torch._quantizing import quantize_on_device

_EXAMPLE = """--additional-config '{"precast": {"dtype": "int4", "group_size": 128}}'"""
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class Rounding:
    """The arguments of `precast.quantize`. It stands where a quantised checkpoint has an index."""

    dtype: str = "int8"
    group_size: int | None = USUAL

    @classmethod
    def from_setting(cls, setting: object) -> Rounding:
        if not isinstance(setting, dict) or setting.keys() - {"dtype", "group_size"}:
            raise InputError(
                f"Precast's setting is {setting!r}, but it takes only dtype and group_size: "
                f"write it as in {_EXAMPLE}"
            )
        rounding = cls(**setting)
        blank_weight(1, 1, rounding.dtype, rounding.group_size)  # which refuses bad values now
        return rounding

    def tensor_names(self, layer: str) -> set[str]:
        return {"weight"}

    def keep(self, name: str, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        return upload(tensor, device)

    def read(self, layer: str, tensors: Mapping[str, Any], device: torch.device) -> Shard:
        return Shard(self.read_weight(layer, tensors, device), None)

    def read_weight(
        self, layer: str, tensors: Mapping[str, Any], device: torch.device
    ) -> DeviceWeight:
        weight = tensors["weight"]
        with blaming_layer(layer):
            if weight.dtype not in _FLOATS or weight.ndim != 2:
                raise InputError(
                    f"its weight is {weight.dtype} {list(weight.shape)}, but a model without "
                    "quantisation settings has matrices of floats: restore the "
                    "quantization_config of its config.json"
                )
            return quantize_on_device(weight, self.dtype, self.group_size)
