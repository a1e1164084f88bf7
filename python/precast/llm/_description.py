"""The one description of a decoder, and how a config of each family becomes one."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

from precast._operators.moe.function import Function
from precast._spec.errors import InputError, UnsupportedError
from precast.llm._config import Config
from precast.llm._families import FAMILIES, Family
from precast.llm._rope import Rope, read_rope
from precast.llm._sampling import GENERATION_KEYS

log = logging.getLogger("precast")

_MOST_LAYERS, _LARGEST_HEAD = 4096, 4096
_SLIDING, _FULL = "sliding_attention", "full_attention"
_FUNCTIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
_ADVICE = "run the model with transformers"
# Each of these changes the result, unless it has this value.
_REFUSED = {
    "add_cross_attention": False,
    "attention_chunk_size": None,
    "attn_logit_softcapping": None,
    "dual_chunk_attention_config": None,
    "is_causal": True,
    "is_encoder_decoder": False,
    "llama_4_scaling": None,
    "partial_rotary_factor": 1,
    "per_layer_config": None,
    "pruned_heads": None,
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
    "use_mrope": False,
}
# These are for training or for other programs, or are read elsewhere or only by some models.
_HARMLESS = """
    attention_dropout cache_implementation chunk_size_feed_forward compression_config dtype
    experts_per_token id2label initial_context_length initializer_range is_llama_config label2id
    max_window_layers model_type output_attentions output_hidden_states output_router_logits
    pretraining_tp problem_type quantization_config return_dict router_aux_loss_coef
    router_jitter_noise sliding_window sliding_window_pattern torch_dtype transformers.js_config
    transformers_version transformers_weights use_cache use_sliding_window
"""


@dataclass(frozen=True)
class Mixture:
    experts: int
    top_k: int
    inner: int
    normalizes: bool  # whether the chosen experts' weights sum to 1


@dataclass(frozen=True)
class Block:
    window: int | None
    rope: Rope
    has_experts: bool


@dataclass(frozen=True)
class Decoder:
    family: Family
    blocks: tuple[Block, ...]
    vocabulary: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    function: Function
    mixture: Mixture | None
    attention_scale: float
    logit_cap: float | None
    has_qkv_bias: bool
    has_output_bias: bool
    has_mlp_bias: bool
    is_tied: bool
    dtype: str  # the 16-bit type that suits the checkpoint

    @property
    def context(self) -> int:
        return max(block.rope.context for block in self.blocks)


def text_config(values: dict[str, Any]) -> tuple[Family, Config]:
    """A config's family, and the settings of its language model with their defaults."""
    outer = Config(values)
    model_type = outer.text("model_type")
    if model_type == "gemma3":  # which also sees images
        shared = ("dtype", "torch_dtype", "tie_word_embeddings", *GENERATION_KEYS)
        inner = values.get("text_config") or {}
        Config(inner, "text_config")
        values = inner | {key: value for key, value in outer.values.items() if key in shared}
        model_type = "gemma3_text"
    if model_type == "ministral":  # transformers' name for a Mistral with `layer_types`
        model_type = "mistral"
    if model_type not in FAMILIES:
        raise UnsupportedError(
            f"model_type {model_type!r} is not supported, only {', '.join(FAMILIES)} and gemma3: "
            f"{_ADVICE}"
        )
    _check_class(outer)
    return FAMILIES[model_type], Config({**FAMILIES[model_type].defaults, **values})


def _check_class(config: Config) -> None:
    for name in config.names("architectures"):
        if not name.endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise UnsupportedError(f"architectures names {name}, which makes no text: {_ADVICE}")
    if config.section("auto_map").get("AutoModelForCausalLM") is not None:
        raise UnsupportedError(f"auto_map names the model's own code, which is not run: {_ADVICE}")


def describe(family: Family, config: Config) -> Decoder:
    config.refuse(_REFUSED, _ADVICE)
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", default=heads)
    head_size = config.size("head_dim", default=hidden // heads)
    if heads % kv_heads or head_size % 2 or head_size > _LARGEST_HEAD:
        raise InputError(
            f"there are {heads} heads of size {head_size} and {kv_heads} KV heads: correct "
            f"num_key_value_heads to divide the heads, and head_dim to be even and at most "
            f"{_LARGEST_HEAD}"
        )
    mixture, has_bias = _mixture(family, config), config.flag("attention_bias")
    divisor, logit_cap = float(head_size), None
    if family.is_gemma:
        divisor = config.positive("query_pre_attn_scalar")
        logit_cap = config.positive("final_logit_softcapping", default=0) or None
    stated_type = config.get("dtype") or config.get("torch_dtype")
    decoder = Decoder(
        family=family,
        blocks=_blocks(family, config, head_size),
        vocabulary=config.size("vocab_size"),
        hidden=hidden,
        inner=config.size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        eps=config.positive("rms_norm_eps"),
        function=_function(family, config),
        mixture=mixture,
        attention_scale=divisor**-0.5,
        logit_cap=logit_cap,
        has_qkv_bias=has_bias or family.always_has_qkv_bias,
        has_output_bias=has_bias and not family.always_has_qkv_bias,
        has_mlp_bias=config.flag("mlp_bias"),
        is_tied=config.flag("tie_word_embeddings"),
        dtype="float16" if stated_type == "float16" else "bfloat16",
    )
    _warn_of_unknown_keys(config)
    return decoder


def _blocks(family: Family, config: Config, head_size: int) -> tuple[Block, ...]:
    if (count := config.size("num_hidden_layers")) > _MOST_LAYERS:
        raise UnsupportedError(f"num_hidden_layers is {count}, and the most is {_MOST_LAYERS}")
    kinds = usual = [_SLIDING if family.slides(config, i) else _FULL for i in range(count)]
    if listed := config.names("layer_types"):
        kinds = listed
    if unknown := sorted(set(kinds) - {_SLIDING, _FULL}):
        raise UnsupportedError(f"layer_types has {unknown[0]!r}, which is not supported: {_ADVICE}")
    if len(kinds) != count:
        raise InputError(
            f"layer_types lists {len(kinds)} layers, but there are {count}: correct it"
        )
    if kinds != usual and not family.has_layer_types:
        raise UnsupportedError("layer_types is not supported for this model_type: remove it")
    ropes = {kind: _rope(family, config, kind, head_size) for kind in (_FULL, _SLIDING)}
    return tuple(
        Block(
            window=config.size("sliding_window") if kind == _SLIDING else None,
            rope=ropes[kind],
            has_experts=_has_experts(family, config, layer),
        )
        for layer, kind in enumerate(kinds)
    )


def _rope(family: Family, config: Config, kind: str, head_size: int) -> Rope:
    """transformers 4 wrote `rope_scaling` and `rope_theta`, and 5 writes `rope_parameters`."""
    scaling = Config(config.get("rope_scaling") or {}, "rope_scaling").values
    parameters = Config(config.get("rope_parameters") or {}, "rope_parameters")
    base = config.positive("rope_theta")
    if family.is_gemma and parameters.values.keys() <= {_FULL, _SLIDING}:
        values = parameters.section(kind).values
        if kind == _FULL:
            values |= scaling
        else:
            base = config.positive("rope_local_base_freq")
    elif family.is_gemma or parameters.values.keys() & {_FULL, _SLIDING}:
        raise UnsupportedError(
            "rope_parameters must have a section for each of layer_types in Gemma 3, "
            "and none in other models: correct it"
        )
    else:
        values = scaling or parameters.values or dict(family.usual_rope or {})
        base = parameters.positive("rope_theta", base)
    return read_rope(Config(values), config, base, head_size)


def _function(family: Family, config: Config) -> Function:
    key = "hidden_activation" if family.is_gemma else "hidden_act"
    if not family.is_gpt_oss:
        return Function(_FUNCTIONS[config.require(key, among=tuple(_FUNCTIONS))])
    config.require(key, among=("silu",))
    limit, slope = config.positive("swiglu_limit", 7.0), config.positive("swiglu_alpha", 1.702)
    return Function("silu", limit=limit, slope=slope, offset=1.0)


def _mixture(family: Family, config: Config) -> Mixture | None:
    if not family.usual_experts:
        return None
    experts = config.size("num_local_experts", "num_experts", default=family.usual_experts)
    if (top_k := config.size("num_experts_per_tok")) > experts:
        raise InputError(f"num_experts_per_tok is {top_k}, but there are {experts}: correct it")
    if family.chooses_expert_layers:
        inner = config.size("moe_intermediate_size")
        return Mixture(experts, top_k, inner, normalizes=config.flag("norm_topk_prob"))
    return Mixture(experts, top_k, config.size("intermediate_size"), normalizes=True)


def _has_experts(family: Family, config: Config, layer: int) -> bool:
    if not family.chooses_expert_layers:
        return family.usual_experts > 0
    step = config.size("decoder_sparse_step", default=1)
    return str(layer) not in config.names("mlp_only_layers") and (layer + 1) % step == 0


def _warn_of_unknown_keys(config: Config) -> None:
    known = {*_HARMLESS.split(), *GENERATION_KEYS, "architectures", "auto_map"}
    unknown = [
        key
        for key in config.unread
        if key not in known and not key.startswith("_") and not key.endswith("_token_id")
    ]
    if unknown:
        log.warning("Ignoring keys of config.json that this model_type does not have: %r", unknown)
