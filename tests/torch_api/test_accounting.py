"""`from_pretrained` uses every stored tensor, and makes up no parameter."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

import precast
from precast.integrations.transformers import from_pretrained
from precast.torch import Linear, quantize_model
from support.tiny_mixtures import experts_in, weight_types
from support.tiny_models import (
    GPTQ,
    TOKENS,
    error,
    gptq_layer,
    logits,
    rewrite,
    save_as_gptq,
    tiny_model,
)

UP = "model.layers.0.mlp.up_proj"


def load(path, *arguments, **options):
    return from_pretrained(path, *arguments, device="cpu", **options)


def count_layers(model):
    return sum(isinstance(module, Linear) for module in model.modules())


def adding(name, tensor):
    return lambda tensors: tensors | {name: tensor}


def dropping(part):
    return lambda tensors: {name: t for name, t in tensors.items() if part not in name}


@pytest.fixture(params=["float", "gptq"])
def saved(request, tmp_path):
    """A tiny Llama, which is saved in `tmp_path`."""
    model = tiny_model("llama", num_hidden_layers=2)
    model.save_pretrained(tmp_path) if request.param == "float" else save_as_gptq(model, tmp_path)
    return model


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (adding("model.layers.0.self_attn.q_norm.weight", torch.ones(16)), {}, "no place for"),
        (adding("model.embed_scale", torch.ones(1)), {}, "no place for 'model.embed_scale'"),
        (adding("model.norm.bias", torch.ones(64)), {}, "no place for 'model.norm.bias'"),
        (adding(f"{UP}.lora_A.weight", torch.ones(4, 64)), {}, "lora_A"),
        (adding("norm.weight", torch.ones(64)), {}, "hold model.norm.weight: remove the stale"),
        (adding("model.norm.weight", torch.ones(64).int()), {}, "is I32, but the model needs"),
        (adding("model.norm.weight", torch.ones(32)), {}, r"has shape \[32\] in the checkpoint"),
        (dict, {"num_hidden_layers": 1}, "no place for 'model.layers.1"),
        (dict, {"num_hidden_layers": 3}, "needs 'model.layers.2.*which the checkpoint lacks"),
        (dropping(UP), {}, f"needs '{UP}.weight', which"),
        (dropping("lm_head"), {}, "needs 'lm_head.weight', which"),
        (dropping("embed_tokens"), {}, "needs 'model.embed_tokens.weight', which"),
    ],
)
def test_files_that_do_not_fit_are_refused(saved, tmp_path, change, config, message):
    rewrite(tmp_path, change, **config)
    with pytest.raises(precast.PrecastError, match=message):
        load(tmp_path)


def test_harmless_and_ignored_tensors(saved, tmp_path):
    names = ["model.layers.0.self_attn.rotary_emb.inv_freq", "mtp.fc.weight", "v_head.bias"]
    names += ["model.layers.2.eh_proj.weight"]
    extra = dict.fromkeys(names, torch.ones(8))
    rewrite(tmp_path, lambda tensors: tensors | extra, num_nextn_predict_layers=1)
    assert error(logits(load(tmp_path, ignore_tensors=["v_head"])), logits(saved)) < 0.02


def test_a_new_head_is_named(saved, tmp_path, caplog):
    model = load(tmp_path, auto_class=AutoModelForSequenceClassification)
    assert "this head is new and random: score.weight" in caplog.text
    assert "Leaving out 'lm_head." in caplog.text
    assert error(logits(model.model), logits(saved.model)) < 0.02
    rewrite(tmp_path, dropping("model.norm"))
    for auto_class in (AutoModelForSequenceClassification, AutoModel):
        with pytest.raises(precast.InputError, match=r"norm\.weight', which the checkpoint lacks"):
            load(tmp_path, auto_class=auto_class)


@pytest.mark.parametrize("architectures", [None, ["LLaMAForCausalLM"], ["LlamaForCausalLM"]])
def test_a_lost_head_is_not_taken_for_a_new_one(saved, tmp_path, architectures):
    rewrite(tmp_path, dropping("lm_head"), architectures=architectures)
    with pytest.raises(precast.InputError, match=r"needs 'lm_head\.weight'"):
        load(tmp_path, auto_class=transformers.AutoModelForCausalLM)


def test_a_state_dict_beside_a_config_is_refused(tmp_path):
    (original := tiny_model("llama")).save_pretrained(tmp_path)
    for model in (load(tmp_path), quantize_model(original)):
        model.config.save_pretrained(tmp_path)
        save_file(model.state_dict(), tmp_path / "model.safetensors")
        with pytest.raises(precast.InputError, match="load_state_dict"):
            load(tmp_path)


def test_an_adapter_is_refused(saved, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    with pytest.raises(precast.UnsupportedError, match="merge_and_unload"):
        load(tmp_path)


def test_a_skip_that_does_nothing_is_refused(saved, tmp_path):
    with pytest.raises(precast.InputError, match="matches no module"):
        load(tmp_path, skip=["down_prj"])
    with pytest.raises(precast.InputError, match=r"no layer to quantise|leave skip out"):
        load(tmp_path, skip=["*"])


@pytest.mark.parametrize(
    ("model_type", "auto_class", "inputs"),
    [
        ("t5", AutoModelForSeq2SeqLM, {"decoder_input_ids": TOKENS}),
        ("bert", AutoModelForSequenceClassification, {}),
        ("llama", AutoModel, {}),
    ],
)
def test_the_class_is_the_one_that_was_saved(model_type, auto_class, inputs, tmp_path):
    changes = {"is_decoder": False} if model_type == "t5" else {}
    (reference := tiny_model(model_type, auto_class, **changes)).save_pretrained(tmp_path)
    model = load(tmp_path, activation="float16")
    assert type(model) is type(reference)
    assert error(logits(model, **inputs), logits(reference, **inputs)) < 0.02


def test_whisper_keeps_its_encoder(tmp_path):
    sizes = {"max_source_positions": 8, "num_mel_bins": 8}
    reference = tiny_model("whisper", transformers.AutoModelForSpeechSeq2Seq, **sizes)
    reference.save_pretrained(tmp_path)
    inputs = {"input_features": torch.randn(1, 8, 16), "decoder_input_ids": TOKENS}
    for architectures in (["WhisperForConditionalGeneration"], None):
        rewrite(tmp_path, architectures=architectures)
        assert error(load(tmp_path)(**inputs).logits, reference(**inputs).logits) < 0.02


@pytest.mark.parametrize(("model_type", "function"), [("falcon", "act"), ("bloom", "gelu_impl")])
def test_awqs_scaled_activations_are_applied(model_type, function, tmp_path):
    reference, scales = tiny_model(model_type), 2.0 ** torch.randint(-2, 3, (256,))
    save_as_gptq(reference, tmp_path)
    mlp = reference.transformer.h[1].mlp
    scales = scales[: mlp.dense_4h_to_h.in_features]
    mlp.dense_4h_to_h.weight.data /= scales
    rewrite(tmp_path, adding(key := f"transformer.h.1.mlp.{function}.scales", scales))
    model = load(tmp_path)
    assert error(logits(model), logits(reference)) < 0.02
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(load(tmp_path / "again")), logits(model))
    rewrite(tmp_path, adding(key, scales[:1]))
    with pytest.raises(precast.InputError, match="one finite divisor for each input"):
        load(tmp_path)


def save_experts_apart(model, folder, stays_float=()):
    """As llm-compressor does for the models whose float checkpoints hold stacks."""
    tensors = {}
    for key, tensor in model.state_dict().items():
        mixture, _, stack = key.rpartition(".")
        if not mixture.endswith(".experts"):
            tensors[key] = tensor
            continue
        roles = ["gate_proj", "up_proj"] if stack.startswith("gate_up") else ["down_proj"]
        is_transposed = model.config.model_type != "granitemoe" and tensor.ndim == 3
        for expert, values in enumerate(tensor.mT if is_transposed else tensor):
            pieces = values.chunk(len(roles))
            if model.config.model_type == "gpt_oss":
                pieces = [values[first :: len(roles)] for first in range(len(roles))]
            for role, piece in zip(roles, pieces, strict=True):
                name = f"{mixture}.{expert}.{role}"
                if stack.endswith("_bias"):
                    tensors[f"{name}.bias"] = piece
                elif any(part in name for part in stays_float):
                    tensors[f"{name}.weight"] = piece
                else:
                    tensors |= gptq_layer(name, piece)
    model.save_pretrained(folder)
    rewrite(folder, lambda _: tensors, quantization_config=GPTQ)


@pytest.mark.parametrize("model_type", ["llama4_text", "granitemoe", "gpt_oss"])
def test_experts_that_are_quantised_one_by_one(model_type, tmp_path):
    reference = tiny_model(model_type)
    save_experts_apart(reference, tmp_path, stays_float=["layers.0.", "layers.1.", "experts.2."])
    model = load(tmp_path, activation="float16")
    assert len(experts_in(model)) == 2
    assert weight_types(model).count("int4") == 2 * 3 * 3
    assert error(logits(model), logits(reference)) < 0.01
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(load(tmp_path / "again", activation="float16")), logits(model))


@pytest.mark.parametrize("stays_float", ["experts.2.", "down_proj", "experts.0.up_proj"])
def test_some_experts_may_stay_float(stays_float, tmp_path):
    reference = tiny_model("qwen3_moe", num_hidden_layers=1)
    save_as_gptq(reference, tmp_path, lambda name: stays_float not in name)
    assert error(logits(load(tmp_path)), logits(reference)) < 0.02


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dropping("experts.2."), "lack expert 2"),
        (dropping("experts.2.up_proj"), "makes a weight of shape"),
        (lambda all: {n.replace("experts.2.", "experts.7."): t for n, t in all.items()}, "lack"),
    ],
)
def test_every_expert_must_be_there(change, message, tmp_path):
    save_as_gptq(tiny_model("qwen3_moe", num_hidden_layers=1), tmp_path)
    rewrite(tmp_path, change)
    with pytest.raises(precast.InputError, match=message):
        load(tmp_path)


def test_the_file_that_the_config_names_is_the_model(tmp_path):
    model = tiny_model("llama", num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "tuned.safetensors")
    tiny_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: {name: -t for name, t in tensors.items()})
    rewrite(tmp_path, transformers_weights="tuned.safetensors")
    assert error(logits(load(tmp_path, "int8")), logits(model)) < 0.02
    rewrite(tmp_path, transformers_weights="../tuned.safetensors")
    with pytest.raises(precast.InputError, match="outside the model's folder"):
        load(tmp_path)


def test_generation_settings_in_an_older_config(tmp_path):
    tiny_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    rewrite(tmp_path, num_beams=4, max_length=33)
    settings = load(tmp_path).generation_config
    assert (settings.num_beams, settings.max_length) == (4, 33)


def test_float64_layers_are_quantised(tmp_path):
    tiny_model("llama", num_hidden_layers=1).double().save_pretrained(tmp_path)
    assert count_layers(load(tmp_path, dtype=torch.float32)) == 7


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ({"hidden_size": "64"}, {}, "config.json: .*hidden_size"),
        ({"hidden_act": "unheard_of"}, {}, "cannot build .*unheard_of"),
        ({}, {"dtype": torch.int8}, "not a floating-point"),
        ({}, {"auto_class": "AutoModel"}, "pass a model's class"),
        ({}, {"ignore_tensors": None}, "ignore_tensors holds a NoneType"),
    ],
)
def test_bad_values_are_named(config, arguments, message, tmp_path):
    tiny_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    rewrite(tmp_path, **config)
    with pytest.raises(precast.InputError, match=message):
        load(tmp_path, **arguments)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_a_byte_order_mark_that_transformers_refuses_is_named(name, tmp_path):
    tiny_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    (tmp_path / name).write_text((tmp_path / name).read_text(), "utf-8-sig")
    with pytest.raises(precast.InputError, match=f"/{name}: .*BOM"):
        load(tmp_path)
