"""Which layers `precast tune` finds in a model."""

import json

import pytest

import precast
from precast._bench.tuning.layers import wanted_layers
from precast._operators.matmul.kernel_weight import _kernel_type
from precast._packs.pack import WeightKind
from precast._spec.decoders import Experts
from precast.checkpoints._gguf.blocks import BLOCK_TYPES
from support import gguf_files

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
WHOLE = {(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (1024, 4096), (14336, 4096)}
HEAD = {(128256, 4096)}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}


def kind(dtype, group_size, activation="bfloat16", **others):
    return WeightKind(dtype, group_size, activation, 1, 1, **others)


DENSE, INT4 = kind("dense", None), kind("int4", 128)


def shapes_by_kinds(model, **options):
    usual = {"revision": None, "shapes": [], "formats": [], "dtype": None, "worlds": [1]}
    found = {}
    for layer in wanted_layers(model and str(model), **usual | options):
        found.setdefault(layer.kinds, set()).add(layer.shape)
    return found


@pytest.fixture
def read(tmp_path):
    def read(changes=(), **options):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | dict(changes)))
        return shapes_by_kinds(tmp_path, **options)

    return read


def test_a_float_model_is_tuned_as_it_is_and_as_loaders_round_it(read):
    assert read() == {(DENSE,): WHOLE | HEAD, (INT4,): WHOLE, (kind("int8", 128),): WHOLE}


def test_a_quantised_model_has_its_own_format_and_float_type(read):
    awq = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True}
    assert read({"quantization_config": awq, "torch_dtype": "float16"}) == {
        (kind("uint4", 64, "float16"),): WHOLE,
        (kind("dense", None, "float16"),): HEAD,
    }
    changes = {"quantization_config": GPTQ, "torch_dtype": "float16"}
    assert read(changes, dtype="bfloat16") == {(INT4,): WHOLE, (DENSE,): HEAD}


def test_declared_activations_come_before_16_bit_ones(read):
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    declared = kind("fp8_e4m3", 128, "fp8_e4m3", block_rows=128, activation_group_size=128)
    found = read({"quantization_config": fp8})
    assert found[declared, kind("fp8_e4m3", 128, block_rows=128)] == WHOLE


def test_each_gpu_has_a_share_and_replicates_key_value_heads(read):
    share = {(512, 4096), (4096, 256), (1792, 4096), (4096, 896)}
    share |= {(256, 4096), (128, 4096), (896, 4096)}
    assert read({"quantization_config": GPTQ}, worlds=[16]) == {(INT4,): share}


def test_named_formats_replace_the_models_own(read):
    found = read({"quantization_config": GPTQ}, formats=["uint4_g32_float16"], shapes=[(5, 7)])
    assert found == {(kind("uint4", 32, "float16"),): WHOLE | {(5, 7)}}


def test_gpt_oss_quantises_only_its_experts(read):
    changes = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
    attention, router = {(3072, 4096), (4096, 2048), (2048, 4096), (512, 4096)}, {(128, 4096)}
    assert read(changes) == {
        (DENSE,): attention | router | HEAD,
        (kind("mxfp4", 32),): {Experts(4096, 14336, 128, 4)},
    }
    assert read(changes, worlds=[2])[kind("mxfp4", 32),] == {Experts(4096, 7168, 128, 4)}


def test_a_model_is_named_by_its_folder_or_any_of_its_files(tmp_path):
    (tmp_path / "config.json").write_text("\ufeff" + json.dumps(LLAMA_8B))
    (tmp_path / "quantize_config.json").write_text(json.dumps(GPTQ))
    (tmp_path / "model.safetensors").touch()
    for name in ("", "config.json", "model.safetensors"):
        assert shapes_by_kinds(tmp_path / name) == {(INT4,): WHOLE, (DENSE,): HEAD}


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"worlds": [3]}, "--tp 3 does not divide the 32 attention heads"),
        ({"hidden_size": "wide"}, {}, "config.json: hidden_size: expected a positive integer"),
        ({"text_config": [1]}, {}, "text_config is .1., but must be a JSON object"),
        ({"model_type": "mamba"}, {}, '"mamba" are not known: .* give --format and a --shape'),
    ],
)
def test_a_refusal_names_its_cause(read, changes, options, message):
    with pytest.raises(precast.PrecastError, match=message):
        read(changes, **options)


def write_gguf(path, tensors, metadata=()):
    blocks = {
        f"{name}.weight": (type_name, gguf_files.random_tensor(type_name, shape))
        for name, (type_name, shape) in tensors.items()
    }
    return gguf_files.write(path, blocks, metadata)


@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_a_gguf_type_has_the_kernels_of_its_loaded_weight(tmp_path, type_name):
    path = write_gguf(tmp_path / "model.gguf", {"blk.0.ffn_down": (type_name, (2, 256))})
    parts = precast.load_checkpoint(path)["blk.0.ffn_down"]._parts
    assert shapes_by_kinds(path) == {(kind(_kernel_type(parts), parts.group_size),): {(2, 256)}}


def test_gguf_layers_are_joined_where_they_are_alike(tmp_path):
    tensors = {"token_embd": ("Q8_0", (9, 256))}
    for block, last_type in enumerate(("Q4_K", "Q6_K")):
        tensors[f"blk.{block}.attn_q"] = "Q4_K", (4, 256)
        tensors[f"blk.{block}.attn_k"] = "Q4_K", (1, 256)
        tensors[f"blk.{block}.attn_v"] = last_type, (1, 256)
    tensors |= {f"blk.0.ffn_{part}": ("Q4_K", (7, 256)) for part in ("gate", "up")}
    tensors |= {f"blk.1.ffn_{part}_exps": ("Q4_0", (3, 32, 64)) for part in ("gate", "up")}
    tensors["blk.1.ffn_down_exps"] = "Q4_0", (3, 64, 32)
    path = write_gguf(tmp_path / "model.gguf", tensors, {"llama.expert_used_count": 2})
    assert shapes_by_kinds(path) == {
        (kind("uint4f", 32),): {(n, 256) for n in (4, 1, 6, 5, 7, 14)},
        (kind("int8", 16),): {(1, 256)},
        (kind("int4", 32),): {Experts(64, 32, 3, 2)},
        (kind("int8", 32),): {(9, 256)},
    }
    with pytest.raises(precast.InputError, match="runs on one GPU"):
        shapes_by_kinds(path, worlds=[2])
