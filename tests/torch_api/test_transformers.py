"""`from_pretrained`, against the same model in transformers with dequantised weights."""

import shutil
import subprocess
import sys

import compressed_tensors.quantization as maker
import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import precast
from precast.integrations.transformers import from_pretrained
from precast.torch import Linear
from support import GOLDEN
from support.tiny_mixtures import weight_types
from support.tiny_models import rewrite

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = torch.arange(3, 43).reshape(2, 20)
TINY = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
TINY |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
EXPERTS = {
    "num_local_experts": 12,
    "num_experts_per_tok": 12,
}  # so that no rounding changes a route


def load(path, *arguments, **options):
    return from_pretrained(path, *arguments, device="cpu", **options)


def linears(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Linear)}


def error(model, reference, tokens=TOKENS, **inputs):
    with torch.no_grad():
        y, expected = (m(tokens, **inputs)[0].float() for m in (model, reference))
    return ((y - expected).norm() / expected.norm()).item()


def tiny(model_type, auto_class=AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    model = auto_class.from_config(AutoConfig.for_model(model_type, **TINY | changes)).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.1)
    return model


def compress(model, folder, targets=("Linear",), ignore=("lm_head",), **weights):
    """compressed-tensors quantises and saves the model, and then dequantises it in place."""
    arguments = maker.QuantizationArgs(num_bits=4, strategy="group", **weights)
    scheme = maker.QuantizationScheme(targets=list(targets), weights=arguments)
    config = maker.QuantizationConfig(config_groups={"all": scheme}, ignore=list(ignore))
    maker.apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.data.unflatten(1, (-1, arguments.group_size))
            scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
            module.weight_scale.data.copy_(scale)
            module.weight_zero_point.data.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model.apply(maker.disable_quantization)


def test_smollm2_from_compressed_tensors(tmp_path):
    original = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    reference = compress(original, tmp_path, group_size=32, symmetric=False)
    model, tokenizer = load(tmp_path), transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    assert [layer.weight.dtype for layer in linears(model).values()] == ["uint4"] * 210
    assert model.lm_head.weight is model.get_input_embeddings().weight
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    assert error(model, reference, prompt.input_ids) < 0.02  # x is rounded to bfloat16
    texts = [m.generate(**prompt, max_new_tokens=2, do_sample=False) for m in (model, reference)]
    assert torch.equal(*texts)
    assert "Paris" in tokenizer.decode(texts[0][0])


@pytest.mark.slow
def test_smollm2_is_quantised_without_holding_its_floats():
    program = f"""
import re, pathlib, transformers.models.llama.modeling_llama
from precast.integrations.transformers import from_pretrained

def kib(name):
    return int(re.search(name + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

before = kib("VmRSS")
model = from_pretrained({SMOLLM2!r}, device="cpu")
assert model.model.layers[29].mlp.down_proj.weight.dtype == "int4"
assert model.generation_config.eos_token_id == 2
print(1024 * (kib("VmHWM") - before))
"""
    growth = int(subprocess.check_output([sys.executable, "-c", program]).split()[-1])
    folder = snapshot_download(SMOLLM2, allow_patterns="model.safetensors")
    float_bytes = sum(t.nbytes for t in load_file(f"{folder}/model.safetensors").values())
    assert growth < 0.6 * float_bytes  # the embedding is 21% of those, and the codes are 20%


@pytest.mark.skipif(not GOLDEN.is_dir(), reason="the golden checkpoints are not here")
@pytest.mark.parametrize("folder", sorted(GOLDEN.glob("*/")), ids=lambda folder: folder.name)
def test_every_format_reaches_its_layer(folder, tmp_path):
    """These hold one layer each, so the rest of the model is added."""
    checkpoint = precast.load_checkpoint(folder)
    with pytest.raises(precast.InputError, match="which the checkpoint lacks"):
        load(folder)
    folder = shutil.copytree(folder, tmp_path / folder.name)
    config = AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    config.vocab_size = 8
    state = AutoModelForCausalLM.from_config(config).state_dict()
    rest = {name: t for name, t in state.items() if name.rpartition(".")[0] not in checkpoint}
    rewrite(folder, lambda stored: rest | stored, vocab_size=8)
    ((name, layer),) = linears(load(folder)).items()
    expected = load_file(folder / "expected.safetensors")["weight"]
    np.testing.assert_allclose(layer.weight.dequantize(), expected, rtol=1e-6)
    declared = None if "fp4" in folder.name else checkpoint.activation(name)
    if declared is not None:
        assert layer.activation == declared.dtype
        assert layer.input_scale == (None if declared.scale is None else declared.scale.item())
        assert linears(load(folder, activation="bfloat16"))[name].activation == "bfloat16"
    assert layer(torch.ones(2, layer.in_features)).shape == (2, layer.out_features)


FLOAT_MODELS = {
    "qwen2": ({}, 14),  # with biases
    "gpt2": ({"n_inner": 96}, 8),  # whose weights are transposed
    "falcon": ({}, 8),
    "mixtral": (EXPERTS, 8 + 2 * 12 * 3),  # whose experts are stored apart, under other names
    "gpt_oss": (EXPERTS | {"head_dim": 32}, 8 + 2 * 12 * 3),  # stacked, transposed, with biases
}


@pytest.mark.parametrize("model_type", FLOAT_MODELS)
def test_float_checkpoints(model_type, tmp_path):
    changes, count = FLOAT_MODELS[model_type]
    reference = tiny(model_type, **changes)
    reference.save_pretrained(tmp_path, max_shard_size="200KB")
    model = load(tmp_path, "int8", 16)
    assert len(weight_types(model)) == count
    assert not any(tensor.is_meta for tensor in model.state_dict().values())
    assert 0 < error(model, reference) < 0.03
    assert model.generate(TOKENS, max_new_tokens=2, min_new_tokens=2).shape == (2, 22)


def test_other_classes_of_model(tmp_path):
    sizes = {"d_ff": 96, "d_kv": 32, "num_decoder_layers": 2, "decoder_start_token_id": 0}
    (reference := tiny("t5", AutoModelForSeq2SeqLM, **sizes)).save_pretrained(tmp_path / "t5")
    model = load(tmp_path / "t5", "int8", 16, auto_class=AutoModelForSeq2SeqLM)
    assert 0 < error(model, reference, decoder_input_ids=TOKENS) < 0.03
    model = load(tmp_path / "t5", auto_class=AutoModelForSeq2SeqLM, dtype=torch.float16)
    assert model.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32

    (reference := tiny("llama")).save_pretrained(tmp_path / "llama")
    model = load(tmp_path / "llama", "int8", 16, auto_class=AutoModel, skip=["layers.0"])
    assert len(linears(model)) == 7
    assert 0 < error(model, reference.model) < 0.03


def test_a_layer_that_transformers_splits_is_quantised_afterwards(tmp_path):
    (reference := tiny("nomic_bert", AutoModel)).save_pretrained(tmp_path)
    assert any("Wqkv" in name for name in load_file(tmp_path / "model.safetensors"))
    model = load(tmp_path, "int8", 16, auto_class=AutoModel)
    assert not any(type(module) is torch.nn.Linear for module in model.modules())
    assert 0 < error(model, reference) < 0.03


def to_fp8(folder, is_chosen):
    """Returns the model that holds the same values as floats."""

    def scaled(tensors):
        return {n: (t * 64).to(torch.float8_e4m3fn) for n, t in tensors.items() if is_chosen(n)}

    rewrite(folder, lambda all: all | {n: t.float() / 64 for n, t in scaled(all).items()})
    reference = AutoModelForCausalLM.from_pretrained(folder)
    rewrite(
        folder,
        lambda all: (
            all | scaled(all) | {f"{n}_scale_inv": torch.tensor([[1 / 64]]) for n in scaled(all)}
        ),
        quantization_config={"quant_method": "fp8"},
    )
    return reference


def test_quantised_experts_that_are_stored_apart(tmp_path):
    tiny("mixtral", **EXPERTS).save_pretrained(tmp_path)
    reference = to_fp8(tmp_path, lambda name: ".experts." in name)
    model = load(tmp_path, activation="bfloat16")
    assert weight_types(model) == ["fp8_e4m3"] * 2 * 12 * 3
    assert error(model, reference) < 0.01


def test_gpt_oss_in_mxfp4(tmp_path):
    reference, stored = tiny("gpt_oss", **FLOAT_MODELS["gpt_oss"][0]), {}
    reference.save_pretrained(tmp_path)
    for name, stack in reference.named_parameters():
        if name.endswith("_proj"):
            weights = [precast.quantize(matrix.T, "mxfp4") for matrix in stack]
            stack.data.copy_(torch.tensor(np.stack([w.dequantize().T for w in weights])))
            packed = torch.tensor(np.stack([w._parts.packed for w in weights]))
            stored[f"{name}_blocks"] = packed.unflatten(2, (-1, 16))
            stored[f"{name}_scales"] = torch.tensor(
                np.stack([w._parts.scales for w in weights]).view("u1")
            )
    rewrite(
        tmp_path,
        lambda all: {n: t for n, t in all.items() if not n.endswith("_proj")} | stored,
        quantization_config={"quant_method": "mxfp4"},
    )
    model = load(tmp_path)
    assert weight_types(model) == ["mxfp4"] * 2 * 12 * 3
    assert error(model, reference) < 0.01


def test_a_quantised_embedding_is_dequantised_and_stays_tied(tmp_path, caplog):
    tiny("llama", tie_word_embeddings=True).save_pretrained(tmp_path)
    reference = to_fp8(tmp_path, lambda name: "embed" in name)
    model = load(tmp_path)
    assert "Dequantising 1 weights" in caplog.text
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert error(model, reference) == 0


def test_activations_that_the_gpu_lacks_stay_wide(tmp_path, caplog, monkeypatch):
    from_weight = Linear.from_weight

    def without_fp8(*arguments, **options):
        if options.get("activation"):
            raise precast.UnsupportedError("this GPU has no FP8")
        return from_weight(*arguments, **options)

    monkeypatch.setattr(Linear, "from_weight", without_fp8)
    tiny("llama").save_pretrained(tmp_path)
    reference = to_fp8(tmp_path, lambda name: "_proj" in name)
    model = load(tmp_path)
    assert caplog.text.count("this GPU has no FP8") == 1
    assert error(model, reference) < 0.01


@pytest.fixture
def compressed(tmp_path):
    return compress(tiny("qwen2"), tmp_path, ignore=(), group_size=32)


def test_a_quantised_head_and_a_file_of_another_name(compressed, tmp_path):
    (tmp_path / "model.safetensors").rename(path := tmp_path / "4bit.safetensors")
    model = load(path, attn_implementation="eager", batch_invariant=True)
    assert isinstance(model.lm_head, Linear)
    assert model.config._attn_implementation == "eager"
    assert error(model, compressed) < 0.01


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (dict, {"intermediate_size": 64}, r"down_proj' makes a weight of shape \[64, 96\]"),
        (lambda all: {n: t for n, t in all.items() if "k_proj.b" not in n}, {}, "bias is missing"),
        (lambda all: {n.replace("up_", "rise_"): t for n, t in all.items()}, {}, "has no place"),
    ],
)
def test_files_that_do_not_fit_the_model(compressed, tmp_path, change, config, message):
    rewrite(tmp_path, change, **config)
    with pytest.raises(precast.InputError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("path", ["a-gptq-model/", "my models/llama", "./llama", "a/b/c"])
def test_a_missing_folder_is_not_taken_for_a_hub_name(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(precast.InputError, match="does not exist: pass a model's folder"):
        from_pretrained(path)


def test_bad_arguments(compressed, tmp_path):
    with pytest.raises(precast.InputError, match="quantised already"):
        load(tmp_path, "int8")
    with pytest.raises(precast.InputError, match="'device_map' is not an option"):
        load(tmp_path, device_map="auto")
    with pytest.raises(precast.InputError, match="does not exist"):
        load(tmp_path / "nothing")
