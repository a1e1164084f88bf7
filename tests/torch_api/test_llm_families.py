"""`precast.llm` gives the logits of transformers, for each family, setting and kind of file."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import precast
from precast.integrations.transformers import from_pretrained
from precast.llm._description import describe, text_config
from precast.llm._families import FAMILIES
from support.decoder_twins import BOTH_KINDS, livened, round_layers, twin_of
from support.language_models import edit_json, edit_tensors, write_tokenizer
from support.quantized_models import KINDS
from support.tiny_decoders import TOKENS, assert_logits, write_decoder
from support.tiny_models import save_as_gptq, tiny_model

pytestmark = pytest.mark.usefixtures("no_gradients")

PROMPT = np.random.default_rng(0).integers(3, 90, 21).tolist()
ORIGINAL = {"original_max_position_embeddings": 32, "factor": 4.0}
ROPES = [
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "dynamic", "factor": 3.0},
    {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL,
    {"rope_type": "yarn"} | ORIGINAL,
    {"rope_type": "yarn", "truncate": False, "beta_fast": 4.0, "beta_slow": 0.5} | ORIGINAL,
    {"rope_type": "yarn", "mscale": 2.0, "mscale_all_dim": 0.5} | ORIGINAL,
    {"rope_type": "yarn", "attention_factor": 1.5} | ORIGINAL,
]


def loaded(folder, **options):
    write_tokenizer(folder)
    return precast.llm.load(folder, "cpu", **{"dtype": "float16"} | options)


def assert_agree(model, twin, roundings=40, precision=2.0**-11):
    """About twenty steps of each layer round to 16 bits."""
    right = twin(input_ids=torch.tensor([PROMPT])).logits[0].numpy()
    assert np.abs(model.logits(PROMPT) - right).max() < roundings * precision * right.std()


@pytest.mark.parametrize("model_type", FAMILIES)
@pytest.mark.parametrize("form", ["floats", "rounded", "gptq", "saved"])
def test_each_family(model_type, form, tmp_path, caplog):
    twin = twin_of(model_type)
    if form == "gptq":
        save_as_gptq(twin, tmp_path)
    else:
        twin.save_pretrained(tmp_path, max_shard_size="100KB")
    if form == "saved":  # in Precast's own form, which has the modules' names
        quantized = from_pretrained(tmp_path, device="cpu", weight_dtype="nf4", dtype=torch.float16)
        quantized.save_pretrained(tmp_path := tmp_path / "saved")
        round_layers(twin, "nf4")
    if form == "rounded":
        round_layers(twin, "int3", 32)
    caplog.clear()
    options = {"weights": "int3", "group_size": 32} if form == "rounded" else {}
    assert_agree(loaded(tmp_path, **options), twin)
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
        ("llama", {"hidden_act": "gelu", "num_key_value_heads": 1}),
        ("llama", {"rope_parameters": ROPES[3] | {"rope_theta": 50.0}}),
        ("qwen3", {"attention_bias": True, "hidden_act": "relu"}),
        ("mixtral", {"sliding_window": 3}),
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 3}),
    ],
)
def test_settings(model_type, changes, tmp_path):
    (twin := twin_of(model_type, **changes)).save_pretrained(tmp_path, save_original_format=False)
    assert_agree(loaded(tmp_path), twin)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 2}}),
        ("mistral", {"sliding_window": None}),
        ("mistral", BOTH_KINDS),
        ("qwen2", {"max_window_layers": 1}),
        ("qwen2", {"max_window_layers": 0, "use_sliding_window": False}),
        ("gemma3_text", {"sliding_window_pattern": 2, "rope_scaling": ROPES[0]}),
        ("gemma3_text", {"rope_local_base_freq": 20}),
        ("gpt_oss", {}),
    ],
)
def test_configs_of_transformers_4(model_type, changes, tmp_path):
    twin_of(model_type).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", without=["rope_parameters", "layer_types"])
    edit_json(tmp_path / "config.json", **changes)
    assert_agree(loaded(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_key_that_is_left_out_has_the_default_of_transformers(model_type):
    whole = json.loads(AutoConfig.for_model(model_type).to_json_string())
    assert describe(*text_config({"model_type": model_type})) == describe(*text_config(whole))


@pytest.mark.parametrize("rope", ROPES)
def test_rope_scaling(rope):
    values = {"rope_parameters": rope | {"rope_theta": 500.0}, "max_position_embeddings": 128}
    ours = describe(*text_config({"model_type": "llama"} | values)).blocks[0].rope
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](
        AutoConfig.for_model("llama", **values)
    )
    np.testing.assert_allclose(ours.frequencies, frequencies, rtol=1e-6)
    assert ours.amplitude == pytest.approx(amplitude)


@pytest.mark.parametrize("has_original_names", [True, False])
def test_gemma_3_with_its_model_for_images(has_original_names, tmp_path):
    twin = livened(tiny_model("gemma3", AutoModelForImageTextToText))
    twin.save_pretrained(tmp_path, save_original_format=has_original_names)
    assert_agree(loaded(tmp_path), twin, roundings=80)


def test_gpt_oss_in_mxfp4_and_bfloat16(tmp_path):
    twin = twin_of("gpt_oss", num_experts_per_tok=4)  # so that no rounding changes a route
    twin.save_pretrained(tmp_path)
    tensors = {}
    for name, parameter in twin.named_parameters():
        if parameter.ndim == 3:
            weight = precast.quantize(parameter.mT, "mxfp4")
            parameter.mT.copy_(torch.from_numpy(weight.dequantize()))
            codes, scales = (weight.to_codes()[part] for part in ("codes", "scales"))
            blocks = (codes[..., ::2] | codes[..., 1::2] << 4).reshape(*scales.shape, 16)
            tensors |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales.view("u1")}
    edit_tensors(tmp_path, tensors)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_agree(loaded(tmp_path, dtype=None), twin, precision=2.0**-8)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_checkpoint(kind, tmp_path):
    right = write_decoder(tmp_path, "qwen2", kind)
    model = loaded(tmp_path)
    declared = precast.load_checkpoint(tmp_path).activation("model.layers.0.mlp.up_proj")
    logits = torch.from_numpy(model.logits(TOKENS.tolist()))
    if declared is None:
        assert_logits(logits, right)
    else:
        twin = from_pretrained(tmp_path, device="cpu", dtype=torch.float16)
        alike = twin(input_ids=TOKENS[None]).logits[0]
        # Nearer to a model that quantises its activations than that is to one that does not.
        assert (logits - alike).norm() < 0.7 * (right - alike).norm()


def test_greedy_text_with_the_cache_is_that_of_transformers(tmp_path):
    (twin := twin_of("gpt_oss")).save_pretrained(tmp_path)
    settings = {"repetition_penalty": 1.3}
    right = twin.generate(torch.tensor([PROMPT]), max_new_tokens=15, do_sample=False, **settings)
    pieces = loaded(tmp_path).stream(PROMPT, max_tokens=15, stop_tokens=[], **settings)
    assert [piece.token for piece in pieces] == right[0, len(PROMPT) :].tolist()
