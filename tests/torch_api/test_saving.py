"""`save_pretrained` of quantised models, read back by Precast and by transformers without it."""

import copy
import json
import stat
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import precast
from precast.integrations.transformers import _folder, from_pretrained
from precast.torch import Linear, quantize_model
from support.tiny_models import TOKENS, error, logits, rewrite, save_as_gptq, tiny_model

WITHOUT_PRECAST = """
import json, sys
sys.modules["precast"] = None
import torch, transformers

for folder in sys.argv[2:]:
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    except OSError as error:
        result = str(error)
    else:
        result = model(torch.tensor(json.loads(sys.argv[1]))).logits.detach().float()
    torch.save(result, f"{folder}.result")
"""


def load(path, *arguments, **options):
    return from_pretrained(path, *arguments, device="cpu", **options)


def model_of(model_type="qwen2", dtype=torch.bfloat16, **changes):
    """Its weights have all sorts of values, and of ranges."""
    has_types = model_type in ("qwen2", "gpt_oss", "llama4_text")
    layers = {"layer_types": ["full_attention"]} if has_types else {}
    model = tiny_model(model_type, num_hidden_layers=1, **layers, **changes)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and "embed" not in name:
            parameter.data.normal_(0, 0.03 + 0.1 * torch.rand(()).item())
        parameter.data = parameter.data.to(dtype)
    return model


def rounded(*arguments, model_type="qwen2", changes=None, **options):
    return lambda folder: quantize_model(
        model_of(model_type, **changes or {}), *arguments, **options
    )


def loaded(model_type, *arguments):
    def make(folder):
        model_of(model_type).save_pretrained(folder)
        return load(folder, *arguments)

    return make


def with_layers(make_layer):
    def make(folder):
        model = quantize_model(model_of(), "fp8_e4m3", None)
        mlp = model.model.layers[0].mlp
        for name in ("gate_proj", "up_proj", "down_proj"):
            setattr(mlp, name, make_layer(getattr(mlp, name).weight.to_codes()))
        return model

    return make


def layer_from(codes, **options):
    weight = precast.QuantizedWeight.from_codes(**codes)
    return Linear.from_weight(weight, dtype=torch.bfloat16, **options)


def in_blocks(codes):
    scales = codes["scales"][::32].repeat(codes["codes"].shape[1] // 32, 1)
    return layer_from(codes | {"scales": scales, "block_rows": 32, "group_size": 32})


def in_act_order(codes):
    k = codes["codes"].shape[1]
    scales = codes["scales"] * np.arange(1, k // 32 + 1, dtype=np.float32)
    order = np.arange(k) % (k // 32)
    return layer_from(codes | {"scales": scales, "group_size": 32, "group_index": order})


COMPRESSED = {
    **{dtype: rounded(dtype, 32) for dtype in ("int2", "int3", "int4", "int8", "uint3", "uint4")},
    **{dtype: rounded(dtype) for dtype in ("mxfp4", "nvfp4", "fp8_e4m3")},
    "uint8 by channel": rounded("uint8", None),
    "a short last group": rounded("int4", 64, changes={"intermediate_size": 96}),
    "tied embeddings": rounded(changes={"tie_word_embeddings": True}),
    "a quantised head": rounded(skip=()),
    "skipped layers": rounded(skip=["down_proj", "lm_head"]),
    "float32": rounded(changes={"dtype": torch.float32}),
    "int8 activations": rounded("int8", None, activation="int8"),
    "uint4 with int8 activations": rounded("uint4", 32, activation="int8"),
    "fp8 activations": rounded("fp8_e4m3", None, activation="fp8_e4m3"),
    "a static scale": with_layers(lambda c: layer_from(c, activation="fp8_e4m3", input_scale=0.02)),
    "fp8 blocks": with_layers(in_blocks),
    "experts": loaded("mixtral", "int4", 32),
    "fp8 experts": loaded("qwen3_moe", "fp8_e4m3", None),
    "float experts": rounded("int4", 32, model_type="mixtral", skip=["experts", "lm_head"]),
    "experts that were stacked": rounded("int4", 32, model_type="mixtral"),
    "Llama 4's experts": rounded("int4", 32, model_type="llama4_text"),
    "an initialiser that reads weights": rounded("int4", 32, model_type="falcon"),
}
OWN = {
    **{dtype: rounded(dtype) for dtype in ("nf4", "ternary", "fp4_e2m1", "fp8_e5m2", "bfloat16")},
    "act-order": with_layers(in_act_order),
    "an odd width": rounded("int4", 32, changes={"intermediate_size": 100}),
    "int4 with fp8 activations": rounded("int4", 32, activation="fp8_e4m3"),
    "e5m2 activations": rounded("fp8_e5m2", activation="fp8_e5m2", activation_group_size=128),
    "Conv1D": rounded(model_type="gpt2"),
    "experts with zero points": loaded("mixtral", "uint4", 32),
    "stacked experts": loaded("gpt_oss", "mxfp4"),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each case's model and folder, beside which a process without Precast leaves its result."""
    cases = {}
    for name, make in (COMPRESSED | OWN).items():
        folder = tmp_path_factory.mktemp("case")
        model = make(folder / "source")
        model.save_pretrained(folder / "saved", max_shard_size="40KB")
        cases[name] = model, folder / "saved"
    folders = [folder for _, folder in cases.values()]
    tokens = json.dumps(TOKENS.tolist())
    subprocess.run([sys.executable, "-c", WITHOUT_PRECAST, tokens, *folders], check=True)
    return cases


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("case", COMPRESSED | OWN)
def test_precast_reads_the_same_model_back(saved, case):
    model, folder = saved[case]
    again = load(folder)
    assert type(again) is type(model)
    assert torch.equal(logits(again), logits(model))
    for name, layer in model.named_modules():
        if isinstance(layer, Linear):
            twin = again.get_submodule(name)
            np.testing.assert_array_equal(twin.weight.dequantize(), layer.weight.dequantize())
            assert (twin.activation, twin.input_scale) == (layer.activation, layer.input_scale)
    if model.config.tie_word_embeddings:
        assert again.get_output_embeddings().weight is again.get_input_embeddings().weight


@pytest.mark.parametrize("case", COMPRESSED)
def test_transformers_reads_compressed_tensors_without_precast(saved, case):
    model, folder = saved[case]
    assert settings_of(folder)["quant_method"] == "compressed-tensors"
    # It computes the scales of activations in bfloat16, so many of them round the other way.
    is_weight_only = all(
        m.activation == "bfloat16" for m in model.modules() if isinstance(m, Linear)
    )
    assert error(torch.load(f"{folder}.result"), logits(model)) < (0.02 if is_weight_only else 0.08)


@pytest.mark.parametrize("case", OWN)
def test_transformers_refuses_our_own_form(saved, case):
    _, folder = saved[case]
    assert settings_of(folder)["quant_method"] == "precast"
    assert "no file named model.safetensors" in torch.load(f"{folder}.result")


def test_layers_that_vllm_joins_share_a_global_scale(tmp_path):
    model = model_of()
    model.model.layers[0].self_attn.k_proj.weight.data *= 5
    quantize_model(model, "nvfp4").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    keys = [f"model.layers.0.self_attn.{part}_proj.weight_global_scale" for part in "qkv"]
    assert len({tensors[key].item() for key in keys}) == 1
    assert torch.equal(logits(load(tmp_path)), logits(model))


def test_a_new_model_leaves_nothing_of_an_earlier_one(tmp_path):
    save_as_gptq(tiny_model("llama"), tmp_path)
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings_of(tmp_path)))
    (tmp_path / "tokenizer.json").write_text("{}")
    (tmp_path / "config.json").chmod(0o600)
    for model, size in (
        (load(tmp_path), "40KB"),  # over its own source
        (quantize_model(model_of(), "nf4"), "1GB"),
        (quantize_model(model_of(), "int8"), "40KB"),
        (quantize_model(model_of(), "int4"), "1GB"),
    ):
        model.save_pretrained(tmp_path, max_shard_size=size)
        assert torch.equal(logits(load(tmp_path)), logits(model))
    names = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert {path.name for path in tmp_path.iterdir()} == names
    assert stat.S_IMODE((tmp_path / "config.json").stat().st_mode) == 0o600


def content_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_float_original_is_not_replaced(tmp_path):
    original, links = tmp_path / "original", tmp_path / "links"
    model_of().save_pretrained(original)
    links.mkdir()
    (links / "model.safetensors").symlink_to(original / "model.safetensors")
    before = content_of(original)
    for model in (load(original), quantize_model(AutoModelForCausalLM.from_pretrained(original))):
        for folder in (original, links):
            with pytest.raises(precast.InputError, match="cannot restore: save to another folder"):
                model.save_pretrained(folder)
    assert content_of(original) == before


def test_a_failure_leaves_the_earlier_model_whole(tmp_path, monkeypatch):
    quantize_model(model_of(), "int8").save_pretrained(tmp_path, max_shard_size="40KB")
    before, write_tensors, written = content_of(tmp_path), _folder.write_tensors, []

    def fill_the_disk(*arguments):
        if written:
            raise OSError(28, "No space left on device")
        written.append(write_tensors(*arguments))

    monkeypatch.setattr(_folder, "write_tensors", fill_the_disk)
    with pytest.raises(precast.InputError, match="No space left"):
        quantize_model(model_of(), "uint8").save_pretrained(tmp_path, max_shard_size="40KB")
    assert content_of(tmp_path) == before


@pytest.mark.parametrize("dtype", ["int4", "nf4"])
def test_damage_to_a_saved_model_is_seen(dtype, tmp_path):
    quantize_model(model_of(), dtype).save_pretrained(tmp_path)
    (path,) = tmp_path.glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    with pytest.raises(precast.InputError, match="does not match its checksum"):
        load(tmp_path)


def test_a_copy_and_a_base_model_save_themselves(tmp_path):
    twin = copy.deepcopy(quantize_model(model_of()))
    twin.model.norm.weight.data *= 2
    for model in (twin, twin.model):
        model.save_pretrained(tmp_path)
        assert torch.equal(logits(load(tmp_path)), logits(model))


def test_bad_requests(tmp_path):
    model = quantize_model(model_of())
    with pytest.raises(precast.InputError, match="has no variant"):
        model.save_pretrained(tmp_path, variant="small")
    with pytest.raises(precast.InputError, match="max_shard_size is 'lots'"):
        model.save_pretrained(tmp_path, max_shard_size="lots")
    with pytest.raises(precast.InputError, match="load its weights before saving"):
        copy.deepcopy(model).to("meta").save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    with pytest.raises(precast.InputError, match="cannot be written"):
        model.save_pretrained(tmp_path / "config.json")
    rewrite(tmp_path, quantization_config={"quant_method": "precast", "version": 2})
    with pytest.raises(precast.UnsupportedError, match="upgrade Precast"):
        load(tmp_path)


@pytest.mark.parametrize("case", ["nf4", "act-order", "e5m2 activations"])
def test_load_checkpoint_reads_our_own_form(saved, case):
    model, folder = saved[case]
    checkpoint = precast.load_checkpoint(folder)
    layers = {name: m for name, m in model.named_modules() if isinstance(m, Linear)}
    assert checkpoint.keys() == layers.keys()
    for name, layer in layers.items():
        np.testing.assert_array_equal(checkpoint[name].dequantize(), layer.weight.dequantize())
        assert (checkpoint.bias(name) is None) == (layer.bias is None)
        assert getattr(checkpoint.activation(name), "dtype", "bfloat16") == layer.activation


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.model.layers.pop(0), "input_layernorm.weight is absent in the model"),
        (lambda m: setattr(m, "lm_head", Linear(64, 7)), r"lm_head.weight has shape \[7, 64\]"),
        (lambda m: m.model.add_module("extra", Linear(64, 8)), "is absent by its config"),
        (lambda m: m.model.layers[0].mlp.up_proj.register_forward_hook(print), "forward hook"),
        (lambda m: setattr(m.generation_config, "temperature", 0.5), "generation_config"),
    ],
)
def test_a_model_that_would_not_come_back_is_refused(change, message, tmp_path):
    model = quantize_model(tiny_model("llama", num_hidden_layers=2))
    model.save_pretrained(tmp_path)
    before = content_of(tmp_path)
    change(model)
    with pytest.raises(precast.InputError, match=message):
        model.save_pretrained(tmp_path)
    assert content_of(tmp_path) == before


def test_no_reader_meets_tensors_of_an_earlier_model(tmp_path):
    model_of().save_pretrained(tmp_path)
    shard, index = "model.safetensors-00001-of-00001.safetensors", "model.safetensors.index.json"
    weight_map = dict.fromkeys(load_file(tmp_path / "model.safetensors"), shard)
    (tmp_path / index).write_text(json.dumps({"weight_map": weight_map}))
    (tmp_path / "consolidated.safetensors").hardlink_to(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").rename(tmp_path / shard)
    model = quantize_model(model_of())
    model.save_pretrained(tmp_path)
    assert not (tmp_path / shard).exists()
    assert (tmp_path / "consolidated.safetensors").exists()
    listed = json.loads((tmp_path / index).read_text())["weight_map"]
    assert set(listed.values()) == {"model.safetensors"}
    assert torch.equal(logits(load(tmp_path)), logits(model))
