"""`precast.llm` with GGUF files, against transformers and, where it is installed, llama.cpp."""

import json
import shutil
import subprocess
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import pytest
import tokenizers
import torch

import precast
from support.decoder_twins import twin_of
from support.gguf_models import ARCHITECTURES, BYTE_TOKENS, add_byte_vocabulary, write_model
from support.language_models import END, SPECIAL, START, TEMPLATE, TURN, write_tokenizer

pytestmark = pytest.mark.usefixtures("no_gradients")
needs_llama_cpp = pytest.mark.skipif(
    not (shutil.which("llama-debug") and shutil.which("llama-tokenize")),
    reason="needs llama-debug and llama-tokenize on PATH, as from conda-forge's llama.cpp",
)

TEXT = "Some words, and then some more."
VOCABULARY = len(BYTE_TOKENS) + 1
LLAMA_3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, "factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 32, "rope_theta": 500.0}
# These settings are fixed for an architecture, so a file does not have them.
CHANGES = {
    "llama": {"rope_parameters": LLAMA_3, "attention_bias": True},
    "qwen2": {"use_sliding_window": False, "layer_types": ["full_attention"] * 2},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "gemma3_text": {"query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None},
    "gpt_oss": {"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
}
SAMPLES = [
    "It's 12345 o'clock; THEY'RE camelCase/paths\r\n\n  and\tGrüße, 日本語 🙂!",
    "<s> a statement <turn>of the  expression   ",
    topics["assignment"][:3000],
]


def twin_for(model_type, **changes):
    return twin_of(model_type, **{"vocab_size": VOCABULARY} | CHANGES.get(model_type, {}) | changes)


def load(path, **options):
    return precast.llm.load(path, "cpu", dtype="float16", **options)


def assert_close(logits, right, layers):
    """About twenty steps of each layer round to 16 bits."""
    assert np.abs(logits - right).max() < 20 * layers * 2.0**-11 * right.std()


@pytest.mark.parametrize("model_type", ARCHITECTURES)
@pytest.mark.parametrize("type_name", ["F16", "Q4_0"])
def test_each_family(model_type, type_name, tmp_path, caplog):
    every_expert = {"num_experts_per_tok": 4}  # since two of gpt-oss's are tied for one token
    twin = twin_for(model_type, **every_expert if model_type == "gpt_oss" else {})
    model = load(write_model(tmp_path / "model.gguf", twin, type_name))
    right = twin(input_ids=torch.tensor([model.encode(TEXT)])).logits[0].numpy()
    assert_close(model.logits(TEXT), right, twin.config.num_hidden_layers)
    assert [record for record in caplog.records if record.name == "precast"] == []


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_llama_cpp_reads_the_same_file_alike(model_type, tmp_path):
    twin = twin_for(model_type)
    path = write_model(tmp_path / "model.gguf", twin)
    command = ["llama-debug", "-m", path, "-p", TEXT, "-t", "1", "-fa", "off", "--save-logits"]
    subprocess.run([*command, "--logits-output-dir", tmp_path], check=True, capture_output=True)
    right = np.fromfile(tmp_path / "llamacpp-model.bin", np.float32)
    # Both round the keys and values, and each in its own way.
    assert_close(load(path).logits(TEXT)[-1], right, 2 * twin.config.num_hidden_layers)


def trained(is_byte_level):
    """A tokenizer whose merges cross the places at which any family cuts its words."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    special, alphabet = [*SPECIAL], []
    if is_byte_level:
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    else:
        marking = tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")
        tokenizer.normalizer = tokenizers.normalizers.Sequence(list(marking))
        special += [f"<0x{byte:02X}>" for byte in range(256)]
    options = {"special_tokens": special, "initial_alphabet": alphabet, "show_progress": False}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=700, **options)
    tokenizer.train_from_iterator([SAMPLES[0][:-8]] * 20 + SAMPLES[2].splitlines(), trainer)
    return json.loads(tokenizer.to_str())["model"]


def add_vocabulary(splitting, writer):
    model = trained(is_byte_level=splitting is not None)
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    types = [3 if text in SPECIAL else 6 if text.startswith("<0x") else 1 for text in tokens]
    writer.add_tokenizer_model("llama" if splitting is None else "gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_bos_token_id(START)
    writer.add_eos_token_id(END)
    if splitting is None:
        writer.add_token_scores([-float(number) for number in range(len(tokens))])
    else:
        writer.add_tokenizer_pre(splitting)
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])


def with_vocabulary(folder, splitting):
    twin = twin_for("qwen2", vocab_size=700)
    return write_model(
        folder / "model.gguf", twin, add_vocabulary=partial(add_vocabulary, splitting)
    )


SPLITTINGS = [None, "llama-bpe", "qwen2", "smollm", "tekken", "gpt-4o"]


@pytest.mark.parametrize("splitting", SPLITTINGS)
def test_a_text_comes_back_from_its_tokens(splitting, tmp_path):
    model = load(with_vocabulary(tmp_path, splitting))
    ids = model.encode(SAMPLES[0])
    assert (ids[0] == START) == (splitting in (None, "llama-bpe", "tekken"))
    assert model._intake.encoder.tokenizer.decode(ids[ids[0] == START :]) == SAMPLES[0]
    assert len(ids) < len(SAMPLES[0]) and TURN in model.encode(SAMPLES[1])


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("splitting", SPLITTINGS)
def test_llama_cpp_gives_the_same_tokens(splitting, tmp_path):
    model = load(path := with_vocabulary(tmp_path, splitting))
    for text in SAMPLES:
        command = ["llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
        result = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
        assert model.encode(text) == json.loads(result.stdout)


def test_the_files_template_and_end_or_a_named_tokenizers(tmp_path):
    template = {"tokenizer.chat_template": TEMPLATE}
    model = load(path := write_model(tmp_path / "model.gguf", twin_for("qwen3"), **template))
    ids = model.encode("ab</s>")
    assert ids[:2] == [START, TURN] and ids[-2:] == [END, TURN] and ids.count(END) == 1
    assert VOCABULARY - 1 in ids and model._intake.sampling.stop_tokens == {END}
    (other := tmp_path / "other").mkdir()
    write_tokenizer(other)
    assert len(load(path, tokenizer=other).encode("ab")) == 3


@pytest.mark.parametrize(
    ("metadata", "options", "message"),
    [
        ({"general.architecture": "falcon"}, {}, "'falcon' is not supported, only llama"),
        ({"qwen3.rope.dimension_count": 8}, {}, "rope.dimension_count is 8"),
        ({"qwen3.attention.causal": False}, {}, "attention.causal is false"),
        ({"qwen3.block_count": 3}, {}, "blk.2.attn_norm.weight is missing"),
        ({"qwen3.block_count": 1}, {}, "does not use, such as blk.1"),
        ({"tokenizer.ggml.pre": "new"}, {}, "'new'.*--tokenizer"),
        ({"tokenizer.ggml.merges": ["a c"]}, {}, "merges do not fit"),
        ({}, {"weights": "int8"}, r"quantised already \(Q4_0\)"),
    ],
)
def test_a_file_that_would_not_run_as_meant_is_refused(metadata, options, message, tmp_path):
    twin = twin_for("qwen3")
    path = write_model(tmp_path / "model.gguf", twin, "Q4_0", add_byte_vocabulary, **metadata)
    with pytest.raises(precast.PrecastError, match=message):
        load(path, **options)
