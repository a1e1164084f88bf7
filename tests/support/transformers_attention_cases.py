"""Tests of `attn_implementation="precast"` for any device, against "eager" in float32.

A module imports them, and provides `device`.
"""

import copy

import pytest
import torch
import transformers

import precast.integrations.transformers  # noqa: F401
from precast import UnsupportedError

SIZES = {"vocab_size": 96, "hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
SIZES |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2, "initializer_range": 0.1}
DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 32},
    "gpt_oss": {"sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 2},
}
BART = (("layers", 1), ("attention_heads", 2), ("ffn_dim", 96))
TOKENS = torch.randint(3, 96, (3, 14), generator=torch.Generator().manual_seed(0))
PLACES = torch.arange(14)
MASKS = {
    "none": torch.ones(3, 14, dtype=torch.long),
    "left": (torch.tensor([[0], [3], [9]]) <= PLACES).long(),
    "right": (torch.tensor([[14], [11], [2]]) > PLACES).long(),
}


def twins(family, device, maker=transformers.AutoModel, **settings):
    """Ours in float16, and the reference with the same values."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    ours = maker.from_config(config, attn_implementation="precast", dtype=torch.float16).eval()
    right = maker.from_config(copy.deepcopy(config), attn_implementation="eager").float().eval()
    for name, weight in ours.named_parameters():
        if name.endswith("sinks"):
            weight.data.copy_(torch.tensor([2.0, -1.0]))
    right.load_state_dict(ours.state_dict())
    return ours.to(device).requires_grad_(False), right.to(device).requires_grad_(False)


def assert_near(found, right, is_token=...):
    """About twenty steps in each of two layers round to float16."""
    assert found.isfinite().all()
    assert (found - right)[is_token].abs().max() < 40 * 2.0**-11 * right.std()


@pytest.mark.parametrize("padding", MASKS)
@pytest.mark.parametrize(
    ("family", "settings"),
    [*DECODERS.items(), ("bert", {}), ("modernbert", {"local_attention": 6})],
)
def test_a_padded_batch(device, family, settings, padding):
    mask = MASKS[padding].to(device)
    inputs = {"attention_mask": None if padding == "none" else mask}
    found, right = (m(TOKENS.to(device), **inputs)[0] for m in twins(family, device, **settings))
    assert_near(found, right, mask.bool())


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", DECODERS)
def test_generation(device, family, cache):
    ours, right = twins(family, device, transformers.AutoModelForCausalLM, **DECODERS[family])
    mask = MASKS["left"][:, :10].to(device)
    generated = ours.generate(
        TOKENS[:, :10].to(device),
        attention_mask=mask,
        max_new_tokens=8,
        min_new_tokens=8,
        cache_implementation=cache,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    mask = torch.nn.functional.pad(mask, (0, 8), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits = right(generated.sequences, attention_mask=mask, position_ids=positions).logits
    assert_near(torch.stack(generated.logits, dim=1), logits[:, 9:-1])


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_prompt_in_chunks(device, family, is_static):
    ours, right = twins(family, device, **DECODERS[family])
    tokens, mask = TOKENS.to(device), MASKS["left"].to(device)
    cache = transformers.DynamicCache(config=ours.config)
    if is_static:
        cache = transformers.StaticCache(ours.config, max_cache_len=20)
    chunks = [
        ours(tokens[:, start:end], mask[:, :end], None, cache, use_cache=True)[0]
        for start, end in ((0, 4), (4, 9), (9, 10), (10, 14))
    ]
    assert_near(torch.cat(chunks, dim=1), right(tokens, mask)[0], mask.bool())


def test_cross_attention(device):
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in BART}
    models = twins("bart", device, d_model=128, init_std=0.1, **sizes)
    tokens, mask = TOKENS.to(device), MASKS["right"].to(device)
    assert_near(*(model(tokens, mask, tokens[:, :5])[0] for model in models))


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_model_compiles_to_one_graph(device, family):
    ours, _ = twins(family, device, **DECODERS[family])
    inputs = TOKENS.to(device), MASKS["left"].to(device)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs, use_cache=False)[0], ours(*inputs, use_cache=False)[0])


@pytest.mark.parametrize(
    ("family", "settings", "inputs", "message"),
    [
        ("llama", {}, {"attention_mask": MASKS["none"] * (PLACES != 4)}, "padding between"),
        ("llama", {}, {"attention_mask": torch.zeros(3, 1, 14, 14)}, "mask for each pair"),
        ("llama", {}, {"position_ids": PLACES[None] % 7, "use_cache": False}, "packed"),
        ("mistral", {}, {"position_ids": PLACES[None] % 7, "use_cache": False}, "packed"),
        ("llama4_text", {"attention_chunk_size": 4, "moe_layers": []}, {}, "as with chunks"),
        ("t5", {"d_kv": 64, "d_ff": 8}, {"decoder_input_ids": TOKENS}, "a bias for each pair"),
        ("bloom", {}, {}, "computes with its mask"),
    ],
)
def test_what_it_cannot_express_is_refused(device, family, settings, inputs, message):
    maker = transformers.AutoModelForCausalLM if family == "llama4_text" else transformers.AutoModel
    ours, _ = twins(family, device, maker, **settings)
    inputs = {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}
    with pytest.raises(UnsupportedError, match=f'{message}.*use attn_implementation="sdpa"'):
        ours(TOKENS.to(device), **inputs)


def test_dropout_and_float32_are_refused(device):
    ours, _ = twins("llama", device, attention_dropout=0.1)
    with pytest.raises(UnsupportedError, match=r"dropout, which model\.eval\(\) turns off"):
        ours.train()(TOKENS.to(device))
    with pytest.raises(UnsupportedError, match='load it with dtype="bfloat16"'):
        ours.eval().float()(TOKENS.to(device))
