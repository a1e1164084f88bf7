"""transformers' own methods, on a model that has quantised layers anywhere inside it."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM

import precast
from precast.integrations.transformers import from_pretrained
from precast.torch import Linear, quantize_model
from support.tiny_models import TOKENS, error, logits, tiny_model


def llama(**changes):
    return tiny_model("llama", num_hidden_layers=1, **changes)


def swap_by_hand(model):
    mlp = model.model.layers[0].mlp
    mlp.up_proj = Linear.from_linear(mlp.up_proj, "int4", 32)


PARTS = {
    "the base model": lambda model: quantize_model(model.model, "int4", 32),
    "a block": lambda model: quantize_model(model.model.layers[0].mlp, "int4", 32),
    "a layer, by hand": swap_by_hand,
    "a wrapper": lambda model: quantize_model(torch.nn.Sequential(model), "int4", 32),
}


def content_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("part", PARTS)
def test_the_model_around_a_quantised_part_saves_it(part, tmp_path):
    model = llama()
    PARTS[part](model)
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path)
    assert torch.equal(logits(from_pretrained(tmp_path, device="cpu")), logits(model))
    assert error(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model)) < 0.02


@pytest.mark.parametrize("part", PARTS)
def test_it_does_not_replace_its_float_original(part, tmp_path):
    llama().save_pretrained(tmp_path)
    before = content_of(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    PARTS[part](model)
    with pytest.raises(precast.InputError, match="cannot restore"):
        model.save_pretrained(tmp_path)
    assert content_of(tmp_path) == before


def test_a_model_that_is_built_around_quantised_ones_saves_them(tmp_path):
    tiny_model("bert", AutoModel, is_decoder=False).save_pretrained(tmp_path / "encoder")
    encoder = from_pretrained(tmp_path / "encoder", "int4", 32, device="cpu")
    decoder = tiny_model("bert", add_cross_attention=True)
    model = transformers.EncoderDecoderModel(encoder=encoder, decoder=decoder).eval()
    with pytest.raises(precast.InputError, match="cannot restore"):
        model.save_pretrained(tmp_path / "encoder")
    model.save_pretrained(tmp_path / "saved")
    again = from_pretrained(tmp_path / "saved", device="cpu")
    expected = logits(model, decoder_input_ids=TOKENS)
    assert torch.equal(logits(again, decoder_input_ids=TOKENS), expected)


def test_a_wrapper_that_its_config_cannot_build_is_refused(tmp_path):
    class Wrapper(transformers.PreTrainedModel):
        _supports_sdpa = True

        def __init__(self, config, inner):
            super().__init__(config)
            self.inner = inner

    inner = quantize_model(llama())
    with pytest.raises(precast.InputError, match="Wrapper cannot build"):
        Wrapper(inner.config, inner).save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


LAYER_FIRST = """
import sys
from precast.torch import Linear

layer = Linear(32, 32, bias=False, group_size=32)
assert "transformers" not in sys.modules
from transformers import LlamaConfig, LlamaForCausalLM

sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 16}
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes))
model.model.layers[0].mlp.up_proj = layer
model.save_pretrained(sys.argv[1])
"""


def test_a_layer_that_is_older_than_the_import_of_transformers(tmp_path):
    subprocess.run([sys.executable, "-c", LAYER_FIRST, tmp_path], check=True)
    assert list(precast.load_checkpoint(tmp_path)) == ["model.layers.0.mlp.up_proj"]


def test_a_float_model_keeps_the_methods_of_transformers(tmp_path):
    quantize_model(llama())
    model = llama(tie_word_embeddings=True)
    model.resize_token_embeddings(130, mean_resizing=False)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path, variant="other")
    again = AutoModelForCausalLM.from_pretrained(tmp_path, variant="other")
    assert torch.equal(logits(again), logits(model))


def test_a_model_is_freed_without_the_collector():
    gc.disable()
    try:
        layer = weakref.ref(quantize_model(llama()).model.layers[0].mlp.up_proj)
        assert layer() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_float_head_is_resized(is_tied, tmp_path):
    model = quantize_model(llama(tie_word_embeddings=is_tied))
    before = logits(model)
    model.resize_token_embeddings(130, mean_resizing=False)
    model.save_pretrained(tmp_path)
    after = logits(from_pretrained(tmp_path, device="cpu"))
    assert after.shape[-1] == 130
    torch.testing.assert_close(after[..., :128], before)


@pytest.mark.parametrize("model_type", ["llama", "bert", "marian"])
def test_a_quantised_head_is_not_resized(model_type):
    model = quantize_model(tiny_model(model_type, tie_word_embeddings=False), skip=())
    state, config = copy.deepcopy(model.state_dict()), model.config.to_dict()
    for size in ({"new_num_tokens": 130}, {"new_num_tokens": 100}, {"pad_to_multiple_of": 48}):
        with pytest.raises(precast.UnsupportedError, match=r"the head .* skip=\["):
            model.resize_token_embeddings(**size)
    for size in ({}, {"new_num_tokens": 128}, {"new_num_tokens": 100, "pad_to_multiple_of": 64}):
        assert model.resize_token_embeddings(**size) is model.get_input_embeddings()
    model.tie_weights()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.config.to_dict() == config


def test_a_quantised_head_is_not_tied_to_a_float_embedding():
    model = llama(tie_word_embeddings=True)
    head = model.lm_head = Linear.from_linear(model.lm_head)
    with pytest.raises(precast.UnsupportedError, match=r"lm_head.weight cannot be tied to model"):
        model.tie_weights()
    model.config.tie_word_embeddings = False
    model.tie_weights()
    assert model.lm_head is head


def test_layers_that_were_tied_as_floats_count_as_tied():
    model = llama(tie_word_embeddings=True)
    model._tied_weights_keys = {
        "model.layers.0.mlp.up_proj.weight": "model.layers.0.mlp.gate_proj.weight"
    }
    model.tie_weights()
    expected = logits(quantize_model(model))
    model.tie_weights()
    assert torch.equal(logits(model), expected)
    model.model.layers[0].mlp.up_proj = Linear(64, 128, bias=False)
    with pytest.raises(precast.UnsupportedError, match="cannot be tied"):
        model.tie_weights()
