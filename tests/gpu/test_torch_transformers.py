"""A transformers model on a GPU, against the same one with dequantised weights."""

import copy

import pytest

from support.gpu import torch  # first, because it skips this module where there is no GPU

# isort: split
from precast.torch import Linear

transformers = pytest.importorskip("transformers", minversion="5")
pytestmark = pytest.mark.usefixtures("plain_format")

SIZES = {"vocab_size": 512, "hidden_size": 256, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def with_values_of(model, reference):
    """The float32 twin of a quantised model."""

    def values(*weights):
        return torch.cat([torch.from_numpy(weight.dequantize()) for weight in weights])

    twin = copy.deepcopy(reference).float()
    for name, parameter in twin.named_parameters():
        owner, _, last = name.rpartition(".")
        module = model.get_submodule(owner)
        if isinstance(module, Linear):
            parameter.data = values(module.weight)
        elif last == "gate_up_proj":
            parameter.data = torch.stack([values(*pair) for pair in module.gate_up])
        elif last == "down_proj":
            parameter.data = torch.stack([values(weight) for weight in module.down])
    return twin


# Rows of 576 are saved in groups of 64, which gives experts other kernels.
@pytest.mark.parametrize(
    ("model_type", "inner", "keeps_bits"),
    [("llama", 576, True), ("mixtral", 576, False), ("mixtral", 640, True)],
)
def test_logits_and_generate(model_type, inner, keeps_bits, device, tmp_path):
    from precast.integrations.transformers import from_pretrained

    torch.manual_seed(0)
    experts = {"num_local_experts": 2} if model_type == "mixtral" else {}  # every token takes both
    config = transformers.AutoConfig.for_model(
        model_type, intermediate_size=inner, **SIZES, **experts
    )
    reference = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    reference.save_pretrained(tmp_path)
    model = from_pretrained(tmp_path)
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device}

    twin, tokens = with_values_of(model, reference), torch.arange(3, 43).reshape(2, 20)
    with torch.no_grad():
        logits, expected = model(tokens.to(device)).logits.cpu(), twin(tokens).logits
    assert (logits - expected).norm() < 0.02 * expected.norm()
    assert model.generate(tokens.to(device), max_new_tokens=4, min_new_tokens=4).shape == (2, 24)

    model.save_pretrained(tmp_path / "saved")
    again = from_pretrained(tmp_path / "saved")
    values = with_values_of(again, reference).state_dict()
    torch.testing.assert_close(values, twin.state_dict(), rtol=0, atol=0)
    with torch.no_grad():
        reloaded = again(tokens.to(device)).logits.cpu()
    assert (reloaded - expected).norm() < 0.02 * expected.norm()
    if keeps_bits:
        assert torch.equal(reloaded, logits)


@pytest.mark.parametrize("model_type", ["mamba", "deepseek_v32", "llama4_text"])
def test_models_that_use_their_layers_in_other_ways(model_type, device, tmp_path):
    from precast.integrations.transformers import from_pretrained
    from support.tiny_models import error, logits, tiny_model

    (twin := tiny_model(model_type)).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, device=device)
    assert error(logits(model, use_cache=False), logits(twin, use_cache=False)) < 0.03
