"""Float models, some of whose layers release 0.1.0 treated otherwise than today's."""

import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations

TOKENS = torch.arange(3, 11)[None]
_SIZES = {"vocab_size": 16, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def gpt2():
    config = transformers.GPT2Config(n_positions=8, n_inner=32, pad_token_id=0, **_SIZES)
    return transformers.GPT2ForSequenceClassification(config).half().eval()


def falcon():
    config = transformers.FalconConfig(ffn_hidden_size=32, pad_token_id=0, **_SIZES)
    return transformers.FalconForSequenceClassification(config).half().eval()


def t5():
    config = transformers.T5Config(d_kv=16, d_ff=32, **_SIZES)
    model = transformers.T5EncoderModel(config).half().eval()
    model.encoder.block[0].layer[1].DenseReluDense.wo.float()  # as from_pretrained leaves it
    return model


def parametrized():
    normed = parametrizations.weight_norm(nn.Linear(32, 32))
    return nn.Sequential(nn.Embedding(16, 32), normed, nn.Linear(32, 8)).eval()


def llama4():
    sizes = {"intermediate_size": 32, "intermediate_size_mlp": 32, "num_local_experts": 2}
    config = transformers.Llama4TextConfig(head_dim=16, num_key_value_heads=2, **sizes, **_SIZES)
    return transformers.Llama4ForCausalLM(config).half().eval()


def mixture(model_type):
    """Mixtral stores its experts apart, and gpt-oss in stacks with alternating rows and biases."""
    sizes = {"intermediate_size": 32, "num_local_experts": 2, "num_experts_per_tok": 2}
    sizes |= {"head_dim": 16, "num_key_value_heads": 2, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **_SIZES)
    return transformers.AutoModelForCausalLM.from_config(config).half().eval()


def gpt_neox_japanese():
    config = transformers.GPTNeoXJapaneseConfig(
        intermediate_multiple_size=1, bos_token_id=0, eos_token_id=1, **_SIZES
    )
    return transformers.GPTNeoXJapaneseForCausalLM(config).half().eval()


def result_of(model):
    with torch.no_grad():
        return model(TOKENS)[0]
