"""`precast.llm` on a GPU, against transformers and against the CPU's references."""

import copy
import gc
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.gpu import require, torch

pytest.importorskip("transformers", minversion="5")

# isort: split
from huggingface_hub import try_to_load_from_cache

import precast
from precast import _driver
from precast._arrays.device import Lane
from precast.llm import _gpu, _uploading
from precast.llm._families import FAMILIES
from support import resident_bytes
from support.decoder_twins import CHANGES, round_layers, twin_of
from support.language_models import TEMPLATE, write_tokenizer
from support.quantized_models import KINDS
from support.tiny_decoders import TOKENS, write_decoder
from support.tiny_models import rewrite, save_as_gptq

pytestmark = pytest.mark.usefixtures("no_gradients")

DEVICE = "cuda:0"
RANDOM = np.random.default_rng(0)
PROMPT = RANDOM.integers(3, 90, 41).tolist()
PROMPTS = [RANDOM.integers(3, 90, size).tolist() for size in (1, 300, 17, 2, 2100, 64, 33)]
ENDLESS = {"stop_tokens": [], "max_tokens": 20}
PRECISION = {"float16": 2.0**-11, "bfloat16": 2.0**-8}
ROUNDINGS = 40  # About twenty steps of each of two layers round to 16 bits.


def load(folder, device=None, **options):
    write_tokenizer(folder)
    return precast.llm.load(folder, device or DEVICE, **options)


def right_logits(twin, ids):
    return twin(input_ids=torch.tensor([ids])).logits[0].numpy()


def error_of(logits, right, dtype):
    """In roundings."""
    return np.abs(logits - right).max() / (PRECISION[dtype] * right.std())


def tokens_of(model, prompts, **settings):
    found = [[] for _ in prompts]
    for piece in model.stream(prompts, **ENDLESS | settings):
        found[piece.prompt].append(piece.token)
    return found


def shortfall(twin, prompt, made, dtype, penalty=1.0):
    """How far the worst of the tokens is behind the likeliest, in roundings of both."""
    ids, behind = prompt + made, []
    logits = right_logits(twin, ids[:-1])[len(prompt) - 1 :]
    for step, (row, token) in enumerate(zip(logits.copy(), made, strict=True)):
        seen = np.unique(ids[: len(prompt) + step])
        row[seen] = np.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
        behind.append(row.max() - row[token])
    return max(behind) / (2 * PRECISION[dtype] * logits.std())


@pytest.mark.parametrize("model_type", FAMILIES)
@pytest.mark.parametrize("form", ["floats", "rounded", "gptq"])
def test_each_family(model_type, form, tmp_path, monkeypatch):
    monkeypatch.setattr(_uploading, "_PIECE_BYTES", 1000)
    dtype, changes = "float16" if form == "rounded" else "bfloat16", {"head_dim": 64}
    if dtype == "bfloat16" and "num_experts_per_tok" in CHANGES[model_type]:
        changes["num_experts_per_tok"] = 4  # so that no rounding changes a route
    twin = twin_of(model_type, **changes)
    if form == "gptq":
        save_as_gptq(twin, tmp_path)
    elif form == "floats":
        copy.deepcopy(twin).bfloat16().save_pretrained(tmp_path)
        for parameter in twin.parameters():
            parameter.copy_(parameter.bfloat16())
    else:
        twin.save_pretrained(tmp_path)
        round_layers(twin, "int4")
    model = load(tmp_path, dtype=dtype, weights="int4" if form == "rounded" else None)
    prompts = [PROMPT, PROMPT[:3]]
    pairs = zip(prompts, tokens_of(model, prompts), strict=True)
    errors = [error_of(model.logits(PROMPT), right_logits(twin, PROMPT), dtype)]
    errors += [shortfall(twin, *pair, dtype) for pair in pairs]
    assert np.max(errors) < ROUNDINGS, errors


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_checkpoint(kind, tmp_path):
    require(KINDS[kind].format)
    right = write_decoder(tmp_path, "qwen2", kind).numpy()
    rewrite(tmp_path)  # without checksums, so that the codes go straight from the file
    declared = precast.load_checkpoint(tmp_path).activation("model.layers.0.mlp.up_proj")
    dtype = KINDS[kind].dtype if declared is None else "float16"
    logits = load(tmp_path, dtype=dtype).logits(TOKENS.tolist())
    if declared is None:
        assert error_of(logits, right, dtype) < ROUNDINGS / 2
    else:
        # Nearer to a model that quantises its activations than that is to one that does not.
        alike = load(tmp_path, "cpu", dtype=dtype).logits(TOKENS.tolist())
        assert np.linalg.norm(logits - alike) < 0.7 * np.linalg.norm(right - alike)


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "gpt_oss"])
def test_a_gguf_file(model_type, tmp_path):
    pytest.importorskip("gguf")
    from support.gguf_models import write_model

    every_expert = {"num_experts_per_tok": 4} if model_type == "gpt_oss" else {}
    twin = twin_of(model_type, head_dim=64, **every_expert)
    path = write_model(tmp_path / "model.gguf", twin, "Q4_0")
    models = (precast.llm.load(path, device, dtype="float16") for device in (DEVICE, "cpu"))
    assert error_of(*(model.logits(PROMPT) for model in models), "float16") < ROUNDINGS


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its folder and its twin."""
    with torch.no_grad():
        twin = twin_of("llama", head_dim=128, max_position_embeddings=4096)
        twin.lm_head.weight.normal_(0, 0.07)  # which four bits do not hold exactly
    twin.save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder, twin


@pytest.fixture
def captures(monkeypatch):
    made, capture = [], Lane.capture
    monkeypatch.setattr(Lane, "capture", lambda *arguments: made.append(1) or capture(*arguments))
    return made


@pytest.mark.parametrize("options", [{}, {"max_batch": 3}, {"cache_tokens": 2200}])
@pytest.mark.parametrize("penalty", [1.0, 1.5])
def test_unequal_prompts_in_chunks_and_queues(options, penalty, llama):
    folder, twin = llama
    model = load(folder, dtype="float16", **options)
    pairs = zip(PROMPTS, tokens_of(model, PROMPTS, repetition_penalty=penalty), strict=True)
    errors = [shortfall(twin, *pair, "float16", penalty) for pair in pairs]
    assert np.max(errors) < ROUNDINGS, errors


@pytest.mark.parametrize("options", [{"cache_dtype": "fp8_e4m3"}, {"head": "int4"}])
def test_an_option_that_rounds_has_the_effect_that_it_has_on_the_cpu(options, llama):
    folder, twin = llama
    logits, alike = (
        load(folder, d, dtype="float16", **options).logits(PROMPT) for d in (None, "cpu")
    )
    assert np.linalg.norm(logits - alike) < 0.5 * np.linalg.norm(right_logits(twin, PROMPT) - alike)


def test_draws_are_those_of_the_cpu(llama):
    """The temperature is so high that a rounding of the logits changes no draw."""
    settings = {"temperature": 1000, "seed": 7}
    model, reference = (load(llama[0], device, dtype="float16") for device in (None, "cpu"))
    assert tokens_of(model, PROMPTS[:4], **settings) == tokens_of(
        reference, PROMPTS[:4], **settings
    )
    narrow = {"temperature": 0.8, "top_k": 5, "top_p": 0.9, "seed": 1}
    (made,) = tokens_of(model, [PROMPT], **narrow)
    assert [made] == tokens_of(model, [PROMPT], **narrow) != tokens_of(model, [PROMPT])
    logits = right_logits(llama[1], PROMPT + made[:-1])[len(PROMPT) - 1 :]
    fifth = np.sort(logits)[:, -5] - 2 * ROUNDINGS * PRECISION["float16"] * logits.std()
    assert (logits[np.arange(len(made)), made] >= fifth).all()


def test_stops_and_calls_that_overlap_or_are_given_up(llama):
    model, settings = load(llama[0], dtype="float16"), {"temperature": 1000, "seed": 3}
    whole = tokens_of(model, PROMPTS[:4], **settings)
    end = whole[1][3]
    right = [made[: made.index(end) + 1] if end in made else made for made in whole]
    assert tokens_of(model, PROMPTS[:4], stop_tokens=[end], **settings) == right
    next(unfinished := model.stream(PROMPTS, **ENDLESS))
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda _: tokens_of(model, PROMPTS[:4], **settings), range(6)))
    unfinished.close()
    assert answers == [whole] * 6 and tokens_of(model, PROMPTS[:4], **settings) == whole


def test_a_second_call_replays_the_graphs_of_the_first(llama, captures):
    model = load(llama[0], dtype="float16")
    captures.clear()
    first = tokens_of(model, [PROMPT])
    assert len(captures) == 2  # the prompt's step, and a decoding step
    tokens_of(model, [PROMPT[::-1]])
    assert tokens_of(model, [PROMPT]) == first and len(captures) == 2


def test_100000_steps_take_no_more_memory(tmp_path, captures, monkeypatch):
    twin_of("mistral", head_dim=64, max_position_embeddings=2**17).save_pretrained(tmp_path)
    pieces = load(tmp_path).stream([5], max_tokens=101_000, stop_tokens=[], temperature=1, seed=0)
    assert sum(1 for _ in itertools.islice(pieces, 1000)) == 1000
    captures.clear()
    monkeypatch.delattr(_driver.Buffer, "__init__")  # which makes all of Precast's GPU memory
    gc.collect()
    before = resident_bytes()
    assert sum(1 for _ in pieces) == 100_000
    assert resident_bytes() - before < 2**20 and captures == []


def test_what_does_not_fit_is_refused_before_any_work(llama, tmp_path, captures, monkeypatch):
    model = load(llama[0])
    captures.clear()
    with pytest.raises(precast.InputError, match="lower max_tokens to 1996"):
        model.stream(PROMPTS, max_tokens=2000)
    monkeypatch.setattr(_gpu, "_RESERVE", 2**50)
    with pytest.raises(precast.InputError, match="lower max_tokens or cache_tokens"):
        model.stream(PROMPT)
    assert captures == []
    with pytest.raises(precast.InputError, match="weights of fewer bits"):
        load(llama[0])
    twin_of("llama").save_pretrained(tmp_path)
    with pytest.raises(precast.UnsupportedError, match="heads have the size 16"):
        load(tmp_path)


@pytest.mark.parametrize("weights", [None, "int4"])
def test_the_command_runs_smollm2s_shape_without_torch(weights, tmp_path):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 4096, "head_dim": 64}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    twin_of("llama", **sizes, **heads).bfloat16().save_pretrained(tmp_path)
    model = load(tmp_path, weights=weights)
    logits = load(tmp_path, "cpu", weights=weights).logits(PROMPT[:9])
    assert error_of(model.logits(PROMPT[:9]), logits, "bfloat16") < ROUNDINGS

    write_tokenizer(tmp_path, chat_template=TEMPLATE)
    program = "import sys; from precast._cli import main; main(); assert 'torch' not in sys.modules"
    command = [sys.executable, "-X", "utf8", "-c", program, "generate", tmp_path, "--prompt", "Hi"]
    command += ["--device", DEVICE, "--max-tokens", "60", "--temperature", "50", "--seed", "1"]
    result = subprocess.run(command + ["--weights", "int4"] * bool(weights), capture_output=True)
    model = precast.llm.load(tmp_path, DEVICE, weights=weights)
    text = model.generate("Hi", max_tokens=60, temperature=50, seed=1)
    assert text and result.stdout.decode() == text + "\n", result.stderr.decode()


def test_smollm2_knows_the_capital_of_france():
    weights = try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    if not isinstance(weights, str):
        pytest.skip("SmolLM2-135M-Instruct has not been downloaded")
    model = precast.llm.load(weights, DEVICE)
    assert model.generate("What is the capital of France?") == "The capital of France is Paris."
