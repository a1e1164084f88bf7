"""`generate`, `stream` and `precast generate`, with a tiny model."""

import gc
import io
import itertools
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16

import precast
from precast._cli import main
from precast.llm import _cpu, _steps
from support import resident_bytes
from support.language_models import HIDDEN, TEMPLATE, edit_tensors, write_llama, write_tokenizer
from support.pages import python_blocks

PROMPTS = ["a", "Some words, and then some more of them.", "Grüße", "x" * 17]
ENDLESS = {"stop_tokens": [], "max_tokens": 12}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_llama(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return precast.llm.load(folder, "cpu")


def tokens_of(model, prompts, **settings):
    found = [[] for _ in prompts]
    for piece in model.stream(prompts, **ENDLESS | settings):
        found[piece.prompt].append(piece.token)
    return found


def test_each_token_is_the_likeliest_after_all_before_it(model):
    for prompt, made in zip(PROMPTS, tokens_of(model, PROMPTS), strict=True):
        logits = model.logits(model.encode(prompt) + made[:-1])
        assert logits[-12:].argmax(axis=1).tolist() == made


@pytest.mark.parametrize("options", [{}, {"max_batch": 3}, {"cache_tokens": 64}])
def test_a_prompt_gets_the_same_text_alone_queued_and_in_chunks(
    options, model, folder, monkeypatch
):
    settings = {"temperature": 0.8, "top_p": 0.95, "repetition_penalty": 1.5}
    alone = [tokens_of(model, [p], seed=5 + i, **settings)[0] for i, p in enumerate(PROMPTS)]
    monkeypatch.setattr(_cpu.Cpu, "step_tokens", 7)
    limited = precast.llm.load(folder, "cpu", **options)
    assert tokens_of(limited, PROMPTS, seed=5, **settings) == alone


def test_logits_of_a_prompt_of_several_chunks(model):
    ids = np.random.default_rng(0).integers(3, 200, 300)
    logits = model.logits(ids)
    assert np.array_equal(logits[:40], model.logits(ids[:40]))
    assert [[logits[-1].argmax()]] == tokens_of(model, [ids], max_tokens=1)


def test_draws_differ_by_prompt_by_step_and_without_a_seed(model):
    first, second = tokens_of(model, ["a", "a"], temperature=100, seed=0)
    assert first != second and len(set(first)) > 8
    assert tokens_of(model, ["a"], top_k=200) != tokens_of(model, ["a"], top_k=200)


def test_one_prompt_gives_one_text_and_calls_may_overlap(model):
    texts = model.generate(PROMPTS[:2], **ENDLESS)
    assert model.generate(PROMPTS[0], **ENDLESS) == texts[0]
    assert model.generate(model.encode(PROMPTS[1]), **ENDLESS) == texts[1]
    assert model.generate([]) == []
    pairs = list(zip(*(model.stream(prompt, **ENDLESS) for prompt in PROMPTS[:2]), strict=True))
    assert ["".join(pair[i].text for pair in pairs) for i in range(2)] == texts
    assert [pair[0].finish for pair in pairs] == [None] * 11 + ["length"]


def test_later_calls_use_the_buffers_of_earlier_ones(folder):
    model = precast.llm.load(folder, "cpu")
    whole, (steps,) = tokens_of(model, PROMPTS), model._idle
    next(pieces := model.stream(PROMPTS[::-1], **ENDLESS, repetition_penalty=2))
    pieces.close()  # with a step under way
    assert tokens_of(model, PROMPTS[1:3]) == whole[1:3] and list(model._idle) == [steps]
    assert tokens_of(model, PROMPTS, max_tokens=90)[3][:12] == whole[3]
    assert list(model._idle) != [steps]


def test_a_stop_token_ends_only_its_own_text(model):
    whole = tokens_of(model, PROMPTS)
    end = whole[1][3]
    right = [made[: made.index(end) + 1] if end in made else made for made in whole]
    assert tokens_of(model, PROMPTS, stop_tokens=[end]) == right
    *_, last = model.stream(PROMPTS[1], stop_tokens=[end])
    assert (last.token, last.finish) == (end, "stop")


def test_a_stop_string_is_left_out(model):
    text = model.generate(PROMPTS[1], **ENDLESS)
    pieces = list(model.stream(PROMPTS[1], **ENDLESS, stop=text[4:6]))
    assert "".join(piece.text for piece in pieces) == text[: text.index(text[4:6])]
    assert pieces[-1].finish == "stop"


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        (["a", "b" * 600], {}, "prompt 1: its 601 tokens.*context is 512: shorten"),
        ("a", {"max_tokens": 511}, "lower max_tokens to 510"),
        ("a", {"max_tokens": 0}, "pass 1 or more"),
        ("a", {"top_p": 2}, "from 0 to 1"),
        ("a", {"stop": [""]}, "none empty"),
        ("a", {"stop_tokens": "</s>"}, "pass an integer"),
        ("a", {"chat": True}, "no chat template"),
        ("a", {"template_variables": {"a": 1}}, "no template is used"),
        ("a\udcff", {}, "not valid Unicode at character 1"),
        ([[]], {}, "no tokens"),
        ([3, 272], {}, "ids are 0 to 271"),
        ([3, -1], {}, "ids are 0 to 271"),
        (["a", None], {}, "prompt 1: it is a NoneType"),
        (b"a", {}, "prompts is a bytes"),
    ],
)
def test_a_bad_call_is_refused_before_any_work(prompts, settings, message, model, monkeypatch):
    monkeypatch.delattr(_steps.Steps, "open")
    with pytest.raises(precast.InputError, match=message):
        model.stream(prompts, **settings)


def test_the_cache_limits_a_prompt_and_the_usual_length_fills_what_is_left(folder):
    small = precast.llm.load(folder, "cpu", cache_tokens=20)
    assert len(tokens_of(small, ["abc"], max_tokens=None)[0]) == 16
    with pytest.raises(precast.InputError, match="raise cache_tokens"):
        small.stream("abc", max_tokens=17)


def test_a_cache_beyond_the_machine_is_refused(tmp_path, monkeypatch):
    write_llama(tmp_path, max_position_embeddings=2**30)
    model = precast.llm.load(tmp_path, "cpu")
    monkeypatch.setattr("os.sysconf", lambda name: 4096)
    with pytest.raises(precast.InputError, match="lower max_tokens or cache_tokens"):
        model.stream("a", max_tokens=2**20)


def test_logits_may_take_the_room_of_the_last_calls_cache(folder, monkeypatch):
    model = precast.llm.load(folder, "cpu")
    expected = model.logits("abc")
    model.generate("a", max_tokens=2)
    monkeypatch.setattr(_cpu.Cpu, "room", lambda self: 0 if model._idle else 2**30)
    assert np.array_equal(model.logits("abc"), expected)


def test_an_overflow_is_reported(tmp_path):
    write_llama(tmp_path, torch_dtype="float16")
    edit_tensors(tmp_path, {"model.norm.weight": np.full(HIDDEN, 60_000, bfloat16)})
    with pytest.raises(precast.InputError, match="pass bfloat16"):
        precast.llm.load(tmp_path, "cpu").generate("a")
    assert len(tokens_of(precast.llm.load(tmp_path, "cpu", dtype="bfloat16"), ["a"])[0]) == 12


def endless_pieces(folder, steps):
    write_llama(folder, model_type="mistral", sliding_window=8, max_position_embeddings=2**17)
    model = precast.llm.load(folder, "cpu")
    return model.stream("a", max_tokens=steps + 1, stop_tokens=[], temperature=1, seed=0)


def advance(pieces, steps):
    assert sum(1 for _ in itertools.islice(pieces, steps)) == steps


def traced_bytes():
    gc.collect()
    sys._clear_type_cache()  # which holds on to a few thousand of NumPy's attribute names
    return tracemalloc.get_traced_memory()[0]


def test_steps_keep_no_objects(tmp_path):
    advance(pieces := endless_pieces(tmp_path, 400), 100)
    tracemalloc.start()
    try:
        advance(pieces, 50)
        before = traced_bytes()
        advance(pieces, 200)
        assert traced_bytes() - before < 200 * 16
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_100000_steps_take_no_more_memory(tmp_path):
    advance(pieces := endless_pieces(tmp_path, 100_000), 1000)
    before = resident_bytes()
    advance(pieces, 99_000)
    assert resident_bytes() - before < 2**19


def test_the_command_prints_a_batch_in_order_without_torch(folder, model):
    program = "import sys; from precast._cli import main; main(); assert 'torch' not in sys.modules"
    command = [sys.executable, "-X", "utf8", "-c", program, "generate", folder, "--device", "cpu"]
    command += [
        "--prompt",
        "-",
        "--prompt",
        "b",
        "--max-tokens",
        "5",
        "--top-k",
        "9",
        "--seed",
        "3",
    ]
    result = subprocess.run(command, input="\ufeffa\r\nc".encode(), capture_output=True, check=True)
    texts = model.generate(["a\nc", "b"], max_tokens=5, top_k=9, seed=3)
    assert result.stdout.decode() == "\n\n".join(texts) + "\n"
    assert b"cut at --max-tokens" in result.stderr


def test_the_command_with_a_system_message_on_a_terminal(tmp_path, monkeypatch):
    write_llama(tmp_path)
    write_tokenizer(tmp_path, chat_template=TEMPLATE)
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]
    text = precast.llm.load(tmp_path, "cpu", weights="int4").generate(messages, max_tokens=120)
    shown = "".join(c for c in text if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f"))
    assert shown != text and not shown.isascii()
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", terminal)
    options = "--device cpu --system s --prompt u --weights int4 --max-tokens 120"
    assert main(["generate", str(tmp_path), *options.split()]) == 0
    assert terminal.buffer.getvalue() == shown.encode("ascii", "backslashreplace") + b"\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--prompt", "b" * 600], "prompt 1: its 601 tokens"),
        (["--max-tokens", "511"], "lower max_tokens to 510"),
        (["--system", "s"], "no chat template"),
        (["--stop", ""], "none empty"),
        (["--top-p", "95"], "from 0 to 1"),
    ],
)
def test_the_command_refuses_a_bad_call_before_it_reads_weights(options, message, tmp_path, capsys):
    write_llama(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert main(["generate", str(tmp_path), "--device", "cpu", "--prompt", "a", *options]) == 1
    assert message in capsys.readouterr().err


def test_the_command_never_takes_the_cpu_unasked(folder, no_driver):
    command = [sys.executable, "-m", "precast", "generate", folder, "--prompt", "a"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(no_driver)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert "no NVIDIA driver" in result.stderr and "--device cpu" in result.stderr


@pytest.mark.slow
def test_smollm2_knows_the_capital_of_france(capsys):
    arguments = ["HuggingFaceTB/SmolLM2-135M-Instruct", "--device", "cpu"]
    assert main(["generate", *arguments, "--prompt", "What is the capital of France?"]) == 0
    assert capsys.readouterr().out == "The capital of France is Paris.\n"


@pytest.mark.slow
def test_the_program_of_the_manual(capsys):
    program = "\n".join(python_blocks("llm.md")).replace('"cuda:0"', '"cpu"')
    exec(program.replace("max_tokens=64", "max_tokens=8"), names := {})
    assert "Paris" in names["texts"][0]
    assert capsys.readouterr().out.startswith("Hello")
