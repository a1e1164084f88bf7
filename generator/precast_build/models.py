"""A catalog for the linear layers that a Hugging Face config.json describes."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .architectures import ARCHITECTURES
from .catalog import DEFAULT_M, DEFAULT_SEARCH, Catalog, Operator, parse_formats
from .errors import BuildError
from .model_formats import formats_of, section
from .problem import WIDE_ACTIVATIONS
from .toml_values import LARGEST_SIZE

DEFAULT_ARCHITECTURES = ("sm_80", "sm_89", "sm_90a", "sm_100", "sm_120")

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_MOST_SUGGESTED_GPUS = 1024
_WRITE_BY_HAND = "list the [N, K] shapes of its layers in a catalog by hand"

# The model types whose layers are q, k, v, o and gated MLPs. Others reuse the same keys for other
# layers, so the keys alone prove nothing. A config may omit a value that equals the default of its
# class in transformers; those defaults are here, unless they follow from the other sizes.
MODEL_TYPES: Mapping[str, Mapping[str, int]] = {
    "cohere": {},
    "cohere2": {},
    "exaone4": {"num_key_value_heads": 32},
    "gemma": {"num_key_value_heads": 16, "head_dim": 256},
    "gemma2": {"num_key_value_heads": 4, "head_dim": 256},
    "gemma3_text": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
    "glm": {"num_key_value_heads": 2, "head_dim": 128},
    "glm4": {"num_key_value_heads": 2, "head_dim": 128},
    "gpt_oss": {"num_key_value_heads": 8, "head_dim": 64},
    "granite": {},
    "granitemoe": {},
    "llama": {},
    "ministral": {"num_key_value_heads": 8},
    "ministral3": {"num_key_value_heads": 8, "head_dim": 128},
    "mistral": {"num_key_value_heads": 8},
    "mixtral": {"num_key_value_heads": 8},
    "olmo": {},
    "olmo2": {},
    "olmo3": {},
    "olmoe": {},
    "phi3": {},
    "phimoe": {"num_key_value_heads": 8},
    "qwen2": {"num_key_value_heads": 32},
    "qwen2_5_vl": {"num_key_value_heads": 8},
    "qwen2_5_vl_text": {"num_key_value_heads": 8},
    "qwen2_moe": {"num_key_value_heads": 16},
    "qwen2_vl": {"num_key_value_heads": 8},
    "qwen2_vl_text": {"num_key_value_heads": 8},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": {"num_key_value_heads": 4},
    "qwen3_vl_moe_text": {"num_key_value_heads": 16},
    "qwen3_vl_text": {"num_key_value_heads": 32, "head_dim": 128},
    "seed_oss": {"num_key_value_heads": 8, "head_dim": 128},
    "smollm3": {"num_key_value_heads": 4},
}


def catalog_for_model(
    model: str,
    formats: Sequence[str],
    tensor_parallel: Sequence[int],
    activations: Sequence[str] = (),
) -> Catalog:
    """The catalog for a model's folder, config.json or hub id, on each number of GPUs.

    With no `formats`, the model's own are used, or else the default one.
    """
    if activations and not formats:
        raise BuildError("--activation: it needs weights to go with; add --format")
    requested = parse_formats(formats, "--format", activations or WIDE_ACTIVATIONS)
    for world in tensor_parallel:
        if world < 1:
            raise BuildError(f"--tp {world}: the number of GPUs must be at least 1")
    path = _find_config(model)
    try:
        config = _read_json(path)
        decoder = _read_decoder(config)
        shapes = [shape for world in tensor_parallel or (1,) for shape in decoder.shapes(world)]
        operators = tuple(
            Operator("matmul", group, tuple(dict.fromkeys(shapes)), DEFAULT_M, DEFAULT_SEARCH)
            for group in ([requested] if requested else formats_of(config))
        )
    except BuildError as error:
        raise BuildError(f"{path}: {error}") from None
    catalog = Catalog(tuple(ARCHITECTURES[name] for name in DEFAULT_ARCHITECTURES), operators)
    return Catalog(tuple(filter(catalog.has_kernels_for, catalog.architectures)), operators)


@dataclass(frozen=True)
class _Decoder:
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_widths: tuple[int, ...]

    def shapes(self, world: int) -> list[tuple[int, int]]:
        """The (N, K) of each layer on one of `world` GPUs: fused first, then unfused."""
        if obstacle := self._obstacle_to_split(world):
            worlds = range(1, min(self.heads, _MOST_SUGGESTED_GPUS) + 1)
            valid = (n for n in worlds if not self._obstacle_to_split(n))
            raise BuildError(f"--tp {world} {obstacle}. Valid: {', '.join(map(str, valid))}")
        q = self.heads // world * self.head_dim
        kv = max(self.kv_heads // world, 1) * self.head_dim  # a head is replicated, never cut
        fused = [(q + 2 * kv, self.hidden), (self.hidden, q)]
        unfused = [(q, self.hidden), (kv, self.hidden)]
        for width in self.mlp_widths:
            fused += [(2 * width // world, self.hidden), (self.hidden, width // world)]
            unfused.append((width // world, self.hidden))
        for n, k in fused:
            if max(n, k) > LARGEST_SIZE:
                raise BuildError(f"the layer [{n}, {k}] exceeds the largest size, {LARGEST_SIZE}")
        return fused + unfused

    def _obstacle_to_split(self, world: int) -> str | None:
        if self.heads % world:
            return f"does not divide the {self.heads} attention heads"
        if self.kv_heads % world and world % self.kv_heads:
            return f"neither divides nor is a multiple of the {self.kv_heads} key-value heads"
        for width in self.mlp_widths:
            if width % world:
                return f"does not divide the intermediate size {width}"
        return None


def _find_config(model: str) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        return path / "config.json"
    if path.exists() or path.suffix == ".json" or not _HUB_ID.fullmatch(model):
        return path
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise BuildError(
            f"{model}: no such file or folder. To read it as a Hugging Face id, "
            "run `pip install huggingface_hub`"
        ) from None
    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # the hub's errors and its HTTP client's have no common base
        raise BuildError(
            f"{model}: no such file or folder, and Hugging Face gave no config.json for that id. "
            f"Check the name, and run `hf auth login` if the model is gated. The hub said: {error}"
        ) from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise BuildError(f"cannot read the model's config: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BuildError(f"not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise BuildError("expected a JSON object, as in a model's config.json")
    return config


def _read_decoder(config: dict[str, Any]) -> _Decoder:
    text_config = section(config, "text_config")
    prefix = "text_config." if text_config else ""
    config = text_config or config
    model_type = _read_model_type(config, prefix)
    config = {**MODEL_TYPES[model_type], **config}

    def size(key: str, default: int | None = None) -> int:
        value = default if config.get(key) is None else config[key]
        if value is None:
            raise BuildError(f"{prefix}{key}: missing; add it to the config")
        if type(value) is not int or value < 1:
            raise BuildError(f"{prefix}{key}: expected a positive integer, not {json.dumps(value)}")
        return value

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    return _Decoder(
        hidden=hidden,
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_dim=size("head_dim", None if hidden % heads else hidden // heads),
        mlp_widths=tuple(size(key) for key in _mlp_width_keys(model_type, config)),
    )


def _read_model_type(config: Mapping[str, Any], prefix: str) -> str:
    if config.get("kv_lora_rank"):
        raise BuildError(
            f"{prefix}kv_lora_rank: latent attention is not supported; {_WRITE_BY_HAND}"
        )
    if "model_type" not in config:
        raise BuildError(f'{prefix}model_type: missing; add it, such as "model_type": "llama"')
    model_type = str(config["model_type"]).strip().lower()
    if model_type not in MODEL_TYPES:
        raise BuildError(
            f"{prefix}model_type: the layers of {json.dumps(config['model_type'])} are not known; "
            f"{_WRITE_BY_HAND}. Known: {', '.join(MODEL_TYPES)}"
        )
    return model_type


def _mlp_width_keys(model_type: str, config: Mapping[str, Any]) -> list[str]:
    """The keys that size the model's gated MLPs: dense layers, experts and shared experts."""
    if model_type not in ("qwen2_moe", "qwen3_moe", "qwen3_vl_moe_text"):
        return ["intermediate_size"]  # the other models with experts size them by this key too
    keys = ["moe_intermediate_size"]
    if model_type == "qwen2_moe" and config.get("shared_expert_intermediate_size") != 0:
        keys.append("shared_expert_intermediate_size")
    if config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1:
        keys.append("intermediate_size")
    return keys
