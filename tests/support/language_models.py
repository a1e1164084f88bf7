"""Tiny language models in a folder, with a tokenizer. Nothing here needs torch."""

import json

import numpy as np
from ml_dtypes import bfloat16
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from precast._arrays.safetensors import SafetensorsFile, write_safetensors

SPECIAL = ("<s>", "</s>", "<turn>")
START, END, TURN = range(3)
VOCABULARY, HIDDEN, INNER = 272, 32, 48
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}\n"
    "<turn>{{ message.role }}:{{ message.content }}{{ eos_token }}{% endfor %}\n"
    "{% if add_generation_prompt %}<turn>{% endif %}"
)
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "eos_token_id": END,
}


def write_json(path, values):
    path.write_text(json.dumps(values))


def edit_json(path, without=(), **changes):
    values = json.loads(path.read_text()) | changes
    write_json(path, {key: value for key, value in values.items() if key not in without})


def edit_tensors(folder, changes):
    """None removes a tensor."""
    file = SafetensorsFile(folder / "model.safetensors")
    tensors = {name: file.read(name) for name in file.entries} | changes
    write_safetensors(file.path, {n: t for n, t in tensors.items() if t is not None}, {})


def write_tokenizer(folder, **settings):
    """A token is a byte, and a plain text starts with START."""
    texts = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({text: number for number, text in enumerate(texts)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", START)])
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": {"content": "</s>"}}
    write_json(folder / "tokenizer_config.json", named | settings)
    return tokenizer


def write_llama(folder, **config):
    layer = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qo"}
    layer |= {f"self_attn.{name}_proj": (HIDDEN // 2, HIDDEN) for name in "kv"}
    layer |= {f"mlp.{name}_proj": (INNER, HIDDEN) for name in ("gate", "up")}
    layer |= {f"{name}_layernorm": (HIDDEN,) for name in ("input", "post_attention")}
    layer["mlp.down_proj"] = HIDDEN, INNER
    shapes = {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, HIDDEN))
    shapes["model.norm"] = (HIDDEN,)
    random = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": random.normal(len(shape) == 1, 0.25, shape).astype(bfloat16)
        for name, shape in shapes.items()
    }
    write_safetensors(folder / "model.safetensors", tensors, {})
    write_json(folder / "config.json", CONFIG | config)
    return write_tokenizer(folder)
