"""What `precast.llm.load` applies, and what it refuses."""

import codecs
import shutil
import sys

import numpy as np
import pytest
from huggingface_hub.utils import filter_repo_objects
from ml_dtypes import bfloat16

import precast
from precast import InputError, UnsupportedError
from precast._arrays.safetensors import SafetensorsFile
from support.language_models import (
    HIDDEN,
    INNER,
    TEMPLATE,
    edit_json,
    edit_tensors,
    write_json,
    write_llama,
    write_tokenizer,
)
from support.quantized_models import KINDS, Model

IDS = list(range(3, 23))
ATTENTION, UP = "model.layers.0.self_attn", "model.layers.0.mlp.up_proj"


@pytest.fixture
def folder(tmp_path):
    write_llama(tmp_path)
    return tmp_path


def load(folder, **options):
    return precast.llm.load(folder, "cpu", **options)


def made(model, **settings):
    return [piece.token for piece in model.stream(IDS, max_tokens=8, seed=1, **settings)]


def quantize_a_layer(folder, kind, **settings):
    edit_tensors(folder, {f"{UP}.weight": None} | Model(kind, {UP: (INNER, HIDDEN)}).tensors)
    edit_json(folder / "config.json", quantization_config=KINDS[kind].config | settings)


def test_a_device_that_is_not_understood_is_refused_before_anything_is_read():
    with pytest.raises(InputError, match="pass 'cuda:0'"):
        precast.llm.load("/absent", "gpu")


def test_weights_beyond_the_memory_are_refused(folder, monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda name: 200)
    with pytest.raises(InputError, match="use weights of fewer bits"):
        load(folder)
    load(folder, weights="int4")


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_head_is_rounded_and_the_embedding_is_not(folder, is_tied):
    file = SafetensorsFile(folder / "model.safetensors")
    head = file.read("model.embed_tokens.weight" if is_tied else "lm_head.weight")
    if is_tied:
        edit_tensors(folder, {"lm_head.weight": None})
        edit_json(folder / "config.json", tie_word_embeddings=True)
    plain, logits = load(folder).logits(IDS), load(folder, head="int4").logits(IDS)
    edit_tensors(folder, {"lm_head.weight": precast.quantize(head, "int4").dequantize()})
    assert np.abs(logits - load(folder).logits(IDS)).max() < 0.1 * np.abs(logits - plain).max()
    with pytest.raises(InputError, match="pass a quantised type"):
        load(folder, head="float16")


def test_a_missing_package_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(UnsupportedError, match=r"pip install 'tokenizers<1'$"):
        load(folder)


def test_a_tokenizers_with_another_interface_is_refused(folder, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(UnsupportedError, match=r"tokenizers 1.0.1 has .* 'tokenizers<1'$"):
        load(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int5"}, "^weights 'int5' is not a weight type"),
        ({"head": "int5"}, "^head 'int5' is not a weight type"),
        ({"weights": "mxfp4", "group_size": 64}, "every 32 columns"),
        ({"weights": "float16", "dtype": "bfloat16"}, "pass only one"),
        ({"group_size": 64}, "for quantised weights"),
        ({"dtype": "float32"}, "use float16 or bfloat16$"),
        ({"cache_dtype": "int8"}, "cache_dtype is 'int8'"),
        ({"max_batch": 0}, "1 or more"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_read(options, message):
    with pytest.raises(InputError, match=message):
        load("/absent", **options)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model_type": "phi3"}, UnsupportedError, "'phi3' is not supported, only llama"),
        ({"architectures": ["LlamaModel"]}, UnsupportedError, "LlamaModel"),
        ({"auto_map": {"AutoModelForCausalLM": "a.B"}}, UnsupportedError, "auto_map"),
        ({"rope_scaling": {"type": "longrope"}}, UnsupportedError, "longrope"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, UnsupportedError, "partial_rotary"),
        ({"rope_parameters": {"full_attention": {}}}, UnsupportedError, "rope_parameters"),
        ({"rope_interleaved": True}, UnsupportedError, "rope_interleaved"),
        ({"is_causal": False}, UnsupportedError, "is_causal"),
        ({"attn_logit_softcapping": 50}, UnsupportedError, "attn_logit_softcapping"),
        ({"hidden_act": "mish"}, UnsupportedError, "mish"),
        ({"layer_types": ["chunked_attention"]}, UnsupportedError, "chunked_attention"),
        ({"layer_types": ["sliding_attention"]}, UnsupportedError, "layer_types"),
        ({"num_hidden_layers": 10**9}, UnsupportedError, "the most is"),
        ({"num_beams": 4}, UnsupportedError, "num_beams"),
        ({"rope_scaling": {"type": "linear"}}, InputError, "has no factor"),
        ({"rms_norm_eps": "small"}, InputError, "rms_norm_eps"),
        ({"num_key_value_heads": 3}, InputError, "3 KV heads"),
        ({"intermediate_size": 40}, InputError, r"\[48, 32\], but the config calls for \[40"),
        ({"num_hidden_layers": 2}, InputError, "layers.1.input_layernorm.weight is missing"),
        ({"attention_bias": True}, InputError, "q_proj.bias is missing"),
    ],
)
def test_a_config_is_refused_by_name(changes, error, message, folder):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(error, match=message):
        load(folder)


def test_an_unknown_key_is_named(folder, caplog):
    edit_json(folder / "config.json", residual_multiplier=2, use_cache=True)
    load(folder)
    (message,) = caplog.messages
    assert message.endswith("['residual_multiplier']")


@pytest.mark.parametrize(
    ("tensors", "error", "message"),
    [
        ({f"{UP}.bias": np.ones(INNER, bfloat16)}, UnsupportedError, "such as .*up_proj.bias"),
        ({"lm_head.weight": None}, InputError, "lm_head.weight is missing"),
        ({"model.embed_tokens.weight": None}, InputError, "transformers' names"),
        ({"model.norm.weight": np.full(HIDDEN, np.nan, bfloat16)}, InputError, "is nan"),
        ({f"{UP}.weight": np.ones((INNER, HIDDEN), np.int8)}, InputError, "quantised codes"),
    ],
)
def test_tensors_that_do_not_fit(tensors, error, message, folder):
    edit_tensors(folder, tensors)
    with pytest.raises(error, match=message):
        load(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_missing_or_damaged_file_is_named(name, folder):
    (folder / name).write_text("version https://git-lfs")
    with pytest.raises(InputError, match=name):
        load(folder)
    (folder / name).unlink()
    with pytest.raises(InputError, match=name):
        load(folder)


def test_another_folders_tokenizer_and_template(folder, tmp_path_factory):
    write_tokenizer(other := tmp_path_factory.mktemp("other"), chat_template="<turn>")
    (folder / "tokenizer.json").unlink()
    assert load(folder, tokenizer=other).encode("a") == [2]


def test_files_from_an_editor_on_windows(folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE + "\n")
    clean = load(folder).logits("a")
    for path in (*folder.glob("*.json"), folder / "chat_template.jinja"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert np.array_equal(load(folder / "model.safetensors").logits("a"), clean)


def test_the_generation_config_gives_the_defaults(folder):
    plain, own = load(folder), {"temperature": 3, "top_k": 20, "repetition_penalty": 2}
    write_json(path := folder / "generation_config.json", own | {"do_sample": True})
    assert made(load(folder)) == made(plain, **own) != made(plain)
    assert made(load(folder), temperature=0, repetition_penalty=1) == made(plain)

    edit_json(path, min_p=0.1, eos_token_id=[1, made(plain)[0]])
    with pytest.raises(UnsupportedError, match=r"generation_config.json: min_p is 0.1"):
        load(folder)
    assert made(load(folder, generation_config=False)) == made(plain)[:1]


def test_weights_is_refused_for_a_quantised_checkpoint(folder):
    quantize_a_layer(folder, "modelopt fp8")
    with pytest.raises(InputError, match="quantised already"):
        load(folder, weights="int4")


def test_activations_that_precast_lacks_stay_wide_with_a_warning(folder, caplog):
    quantize_a_layer(folder, "modelopt nvfp4")
    wide = load(folder).logits(IDS)
    edit_tensors(folder, {f"{UP}.input_scale": np.array(1, np.float32)})
    edit_json(folder / "config.json", quantization_config={"quant_algo": "NVFP4"})
    assert np.array_equal(load(folder).logits(IDS), wide)
    (message,) = caplog.messages
    assert "16-bit activations" in message and "up_proj" in message


@pytest.mark.parametrize(
    ("kind", "settings", "name"),
    [
        ("modelopt fp8", {"kv_cache_quant_algo": "FP8"}, "v_proj.v_scale"),
        ("compressed fp8", {"kv_cache_scheme": {"type": "float", "num_bits": 8}}, "v_scale"),
    ],
)
def test_a_declared_fp8_cache_runs_with_its_scales(kind, settings, name, folder):
    quantize_a_layer(folder, kind)
    wide, narrow = load(folder).logits(IDS), load(folder, cache_dtype="fp8").logits(IDS)
    assert 0 < np.linalg.norm(narrow - wide) < 0.2 * np.linalg.norm(wide)
    quantize_a_layer(folder, kind, **settings)
    assert np.array_equal(load(folder).logits(IDS), narrow)

    # With this scale every value rounds to zero, as if attention added nothing.
    edit_tensors(folder, {f"{ATTENTION}.{name}": np.array(1e9, np.float32)})
    assert np.array_equal(load(folder, cache_dtype="bfloat16").logits(IDS), wide)
    scaled = load(folder).logits(IDS)
    edit_tensors(folder, {f"{ATTENTION}.o_proj.weight": np.zeros((HIDDEN, HIDDEN), bfloat16)})
    assert np.array_equal(load(folder).logits(IDS), scaled)


def test_another_declared_cache_is_refused_unless_a_type_is_given(folder):
    quantize_a_layer(folder, "compressed fp8")
    wide = load(folder).logits(IDS)
    quantize_a_layer(folder, "compressed fp8", kv_cache_scheme={"type": "int", "num_bits": 8})
    with pytest.raises(UnsupportedError, match=r"kv_cache_scheme.*pass bfloat16 as cache_dtype"):
        load(folder)
    assert np.array_equal(load(folder, cache_dtype="bfloat16").logits(IDS), wide)


def test_progress(folder, capsys):
    load(folder)
    assert capsys.readouterr().err == ""
    load(folder, progress=True)
    assert "1/1" in capsys.readouterr().err


def test_weights_are_downloaded_only_for_a_model_that_can_run(folder, monkeypatch):
    (snapshot := folder / ("0123456789" * 4)).mkdir()
    revisions = []

    def download(name, *, allow_patterns, revision, **_):
        revisions.append(revision)
        names = [path.name for path in folder.iterdir()]
        for file in filter_repo_objects(names, allow_patterns=allow_patterns):
            shutil.copy(folder / file, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    edit_json(folder / "config.json", model_type="phi3")
    with pytest.raises(UnsupportedError, match="phi3"):
        load("maker/model")
    assert not (snapshot / "model.safetensors").exists()

    edit_json(folder / "config.json", model_type="llama")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    assert np.array_equal(load("maker/model", revision="v1").logits("a"), load(folder).logits("a"))
    assert revisions == [None, "v1", snapshot.name]
