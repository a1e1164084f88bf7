"""`attn_implementation="precast"` on the CPU."""

import pytest
import torch
import transformers

from precast.integrations.transformers import from_pretrained
from support.transformers_attention_cases import *  # noqa: F403
from support.transformers_attention_cases import MASKS, TOKENS, assert_near, twins


@pytest.fixture
def device():
    return "cpu"


def test_with_quantised_layers(tmp_path):
    twins("llama", "cpu", transformers.AutoModelForCausalLM)[0].save_pretrained(tmp_path)
    found, right = (
        from_pretrained(tmp_path, "int8", device="cpu", attn_implementation=name)
        for name in ("precast", "eager")
    )
    assert found.config._attn_implementation == "precast"
    with torch.no_grad():
        logits = (model(TOKENS, MASKS["left"]).logits.float() for model in (found, right))
        assert_near(*logits, MASKS["left"].bool())


def test_the_host_reads_nothing_in_a_layer():
    def reads(layers):
        model, _ = twins("mistral", "cpu", num_hidden_layers=layers, sliding_window=6)
        with torch.profiler.profile() as profile:
            model(TOKENS, MASKS["left"])
        return sum(event.name == "aten::_local_scalar_dense" for event in profile.events())

    assert reads(3) == reads(1) == 1
