"""State dicts of whole models open, also where today's release quantises other layers."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file

from precast.integrations.transformers import from_pretrained
from precast.torch import Experts, quantize_model
from support import STORED, stored_models
from support.tiny_models import error

TENSORS = load_file(STORED / "torch" / "model_states.safetensors")


def assert_opens(model, name, **options):
    state = {key.partition("/")[2]: t for key, t in TENSORS.items() if key.startswith(f"{name}/")}
    model.load_state_dict(state, **options)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close(stored_models.result_of(model), TENSORS[name], rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("name", ["gpt2", "falcon", "t5", "parametrized"])
def test_after_quantize_model(name):
    model = quantize_model(getattr(stored_models, name)(), "int4", 32, activation="float16")
    own_state, twin = model.state_dict(), copy.deepcopy(model)
    model.load_state_dict(own_state)
    assert model.state_dict().keys() == own_state.keys()
    assert_opens(twin, name)
    assert pickle.loads(pickle.dumps(model)).state_dict().keys() == own_state.keys()
    assert_opens(model, name)


@pytest.mark.parametrize("name", ["gpt2", "t5", "parametrized"])
def test_on_the_meta_device(name):
    with torch.device("meta"):
        model = quantize_model(getattr(stored_models, name)(), "int4", 32, activation="float16")
    assert_opens(model, name, assign=True)


def test_after_from_pretrained(tmp_path, caplog):
    stored_models.llama4().save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, "int4", 32, device="cpu")
    assert isinstance(model.model.layers[0].feed_forward.experts, Experts)
    assert_opens(model, "llama4")
    assert "feed_forward.experts as floats" in caplog.text


@pytest.mark.parametrize("route", ["from_pretrained", "quantize_model", "meta"])
def test_a_bias_that_was_stored_twice_is_added_once(route, tmp_path, caplog):
    state = load_file(STORED / "torch" / "doubled_bias.safetensors")
    extra = "gpt_neox_japanese.layers.0.attention.dense.bias"
    if route == "from_pretrained":
        stored_models.gpt_neox_japanese().save_pretrained(tmp_path)
        model = from_pretrained(tmp_path, "int4", 32, device="cpu")
    else:
        with torch.device("meta" if route == "meta" else "cpu"):
            model = quantize_model(stored_models.gpt_neox_japanese(), "int4", 32)
    model.load_state_dict(state, assign=route == "meta")
    assert "attention.dense twice" in caplog.text
    once = {key: tensor for key, tensor in state.items() if key != extra}
    torch.testing.assert_close(model.state_dict(), once, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=f'Unexpected key.*"{extra}"'):
        model.load_state_dict(state | {extra: state[extra] + 1})


@pytest.mark.parametrize(
    ("name", "model_type"), [("mixtral", "mixtral"), ("gpt_oss", "gpt_oss"), ("floats", "gpt_oss")]
)
def test_experts_that_were_lists_of_layers_or_floats(name, model_type, tmp_path):
    tensors = load_file(STORED / "experts" / "states.safetensors")
    state = {key.partition("/")[2]: t for key, t in tensors.items() if key.startswith(f"{name}/")}
    if name == "floats":
        models = [quantize_model(stored_models.mixture(model_type), "int4", 32)]
    else:
        stored_models.mixture(model_type).save_pretrained(tmp_path)
        models = [from_pretrained(tmp_path, "int4", 32, device="cpu")]
        models.append(pickle.loads((STORED / "experts" / f"{name}.pickle").read_bytes()))
    models[0].load_state_dict(state)
    for model in models:
        assert isinstance(model.model.layers[0].mlp.experts, Experts) == (name != "floats")
        assert error(stored_models.result_of(model).float(), tensors[name].float()) < 0.002
