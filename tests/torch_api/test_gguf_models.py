"""GGUF files beside transformers, and a real model that llama.cpp quantises and splits."""

import shutil
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from numpy.testing import assert_array_equal
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_gguf_pytorch_utils import LlamaTensorProcessor

from precast import UnsupportedError, load_checkpoint
from precast._cli import main
from precast.integrations.transformers import from_pretrained
from precast.torch import Linear
from support.gguf_files import (
    documented_reordering,
    finish,
    in_llama_cpp_order,
    random_tensor,
    values_of,
    write,
    write_fp8_model,
)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOLS = ("llama-quantize", "llama-gguf-split")
needs_llama_cpp = pytest.mark.skipif(
    not all(map(shutil.which, TOOLS)),
    reason=f"needs {' and '.join(TOOLS)} on PATH, as from conda-forge's llama.cpp",
)


@pytest.mark.parametrize("name", ["model.gguf", "sha256-6a07"])
@pytest.mark.parametrize("has_neighbours", [False, True])
def test_from_pretrained_refuses_a_file(tmp_path, name, has_neighbours):
    if has_neighbours:  # which must not be loaded in its place
        write_fp8_model(tmp_path)
    path = write(tmp_path / name, {"output.weight": ("Q4_0", random_tensor("Q4_0", (1, 32)))})
    with pytest.raises(UnsupportedError, match=r"GGUF model, whose layers only precast.load_check"):
        from_pretrained(path, device="cpu")


def test_from_pretrained_refuses_a_folder(tmp_path):
    write(tmp_path / "model.gguf", {"output.weight": ("Q4_0", random_tensor("Q4_0", (1, 32)))})
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(UnsupportedError, match="pass a folder with the model's safetensors"):
        from_pretrained(tmp_path, device="cpu")


def heads_of(config):
    return {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}


@pytest.fixture(scope="module")
def float_file(tmp_path_factory):
    """conda-forge's llama.cpp lacks the script that converts a model, so this does its work."""
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    config, path = model.config, tmp_path_factory.mktemp("smollm2") / "float.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    vocabulary, special = tokenizer.get_vocab(), tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([3 if number in special else 1 for number in range(len(vocabulary))])
    folder = Path(hf_hub_download(SMOLLM2, "tokenizer.json")).parent
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        name, values = names.get_name(key.removesuffix(".weight")), parameter.detach().numpy()
        if heads := heads_of(config).get(name.rpartition(".")[2]):
            values = in_llama_cpp_order(values, heads)
        writer.add_tensor(f"{name}.weight", values if values.ndim == 1 else np.float16(values))
    finish(writer)
    return path


@torch.no_grad()
def perplexity(model):
    text = topics["assignment"]
    tokens = AutoTokenizer.from_pretrained(SMOLLM2)(text, return_tensors="pt").input_ids[:, :256]
    return float(model(input_ids=tokens, labels=tokens).loss.exp())


def with_layers(layers):
    """transformers' model, with every matrix and norm taken from the file."""
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float16)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for key, parameter in list(model.named_parameters()):
        module = key.removesuffix(".weight")
        name = names.get_name(module)
        if name not in layers:
            parameter.data.copy_(torch.from_numpy(layers.array(f"{name}.weight")))
        elif name == "token_embd":
            parameter.data.copy_(torch.from_numpy(layers[name].dequantize()))
        else:
            weight = layers[name]
            if heads := heads_of(model.config).get(name.rpartition(".")[2]):
                weight = documented_reordering()(weight, heads)
            model.set_submodule(module, Linear.from_weight(weight, None, "cpu", torch.float16))
    return model


def dequantized(tensors):
    """The same without Precast: gguf gives the values, and transformers reorders q and k."""
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    processor = LlamaTensorProcessor(model.config.to_dict())
    for key, parameter in model.named_parameters():
        tensor = tensors[names.get_name(key, try_suffixes=[".weight"])]
        values = processor.process(values_of(tensor.data, tensor.tensor_type.name), tensor.name)
        parameter.data.copy_(torch.tensor(values.weights))
    return model


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    ("mixture", "types"), [("Q4_K_M", {"Q4_K", "Q5_0", "Q6_K", "Q8_0"}), ("Q8_0", {"Q8_0"})]
)
def test_a_model_from_llama_cpp(float_file, tmp_path, mixture, types, capsys):
    whole = tmp_path / "whole.gguf"
    subprocess.run(["llama-quantize", float_file, whole, mixture], check=True)
    split = ["llama-gguf-split", "--split-max-tensors", "100", whole, tmp_path / "part"]
    subprocess.run(split, check=True)
    layers = load_checkpoint(tmp_path / "part-00002-of-00003.gguf")

    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(whole).tensors}
    matrices = [tensor for tensor in tensors.values() if len(tensor.shape) == 2]
    assert {tensor.tensor_type.name for tensor in matrices} == types
    assert list(layers) == list(load_checkpoint(whole))
    assert len(layers) == len(matrices) == 211
    for tensor in matrices:
        values = layers[tensor.name.removesuffix(".weight")].dequantize()
        assert_array_equal(values, values_of(tensor.data, tensor.tensor_type.name), strict=True)

    for options in ([], ["--tokenizer", SMOLLM2]):
        arguments = ["--device", "cpu", "--prompt", "What is the capital of France?", *options]
        assert main(["generate", str(tmp_path / "part-00001-of-00003.gguf"), *arguments]) == 0
        assert capsys.readouterr().out == "The capital of France is Paris.\n"

    ours, right = perplexity(with_layers(layers)), perplexity(dequantized(tensors))
    print(f"{mixture}: a perplexity of {ours:.3f}, and of {right:.3f} once dequantised")
    assert ours == pytest.approx(right, rel=0.01)
    assert right < 1.2 * perplexity(AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32"))
