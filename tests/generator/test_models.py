import json
import sys

import pytest

from precast_build.commands.models import MODEL_TYPES, catalog_for_model
from precast_build.commands.models.meta_model import describe
from precast_build.commands.models.outline import Outline
from precast_build.commands.models.splitting import share_on
from precast_build.core.errors import BuildError
from precast_build.operators.moe.catalog import Layer
from precast_build.packing.cards import read_cards
from precast_build.packing.catalog import DEFAULT_CATALOG, load_catalog, render_catalog
from support import GOLDEN


def decoder(model_type, hidden, intermediate, heads, kv_heads, **others):
    return {
        "model_type": model_type,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        **others,
    }


def compressed_tensors(*schemes):
    groups = {f"group_{index}": {"weights": weights} for index, weights in enumerate(schemes)}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


LLAMA_8B = decoder("llama", 4096, 14336, 32, 8)
LLAMA_70B = decoder("llama", 8192, 28672, 64, 8)
QWEN3_8B = decoder("qwen3", 4096, 12288, 32, 8, head_dim=128)
SMOLLM2 = decoder("llama", 576, 1536, 9, 3)
QWEN3_30B = decoder("qwen3_moe", 2048, 6144, 32, 4, head_dim=128, moe_intermediate_size=768)
SMOLLM2_SHAPES = ((960, 576), (576, 576), (3072, 576), (576, 1536), (192, 576), (1536, 576))


@pytest.fixture
def tables_for(tmp_path):
    def read(config, formats=(), tensor_parallel=(1,), *others):
        (tmp_path / "config.json").write_text(json.dumps(config))
        catalog = catalog_for_model(str(tmp_path), formats, tensor_parallel, *others)
        (tmp_path / "written.toml").write_text(render_catalog(catalog))
        assert load_catalog(tmp_path / "written.toml") == catalog
        return catalog.tables

    return read


@pytest.fixture
def operator_for(tables_for):
    def read(*arguments, **keywords):
        (operator,) = tables_for(*arguments, **keywords)
        return operator

    return read


def test_a_decoders_tables_have_its_head_size(tables_for):
    gemma = decoder("gemma3_text", 1152, 6912, 4, 1)
    _, attention, *others = (table.written() for table in tables_for(gemma, (), (1,), (), (), True))
    assert (attention["kind"], attention["head_sizes"]) == ("attention", [256])
    assert [item["kind"] for item in others][:4] == ["rope", "rms_norm", "sample", "llm"]
    with pytest.raises(BuildError, match="80 is no head size; use one of 64, 96"):
        tables_for(gemma | {"head_dim": 80}, (), (1,), (), (), True)


def test_a_decoders_catalog_has_the_16_bit_matmul_that_its_head_needs(tables_for):
    *_, head = tables_for(SMOLLM2 | {"vocab_size": 49152}, (), (1,), (), (), True)
    assert {(item.weight_name, item.activation) for item in head.formats} == {
        ("dense_channel", "float16"),
        ("dense_channel", "bfloat16"),
    }
    assert head.shapes == ((49152, 576),)


def weight_names(operator):
    return list(dict.fromkeys(format.weight_name for format in operator.formats))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_a_catalog_that_reads_back(tmp_path, encoding):
    config, written = tmp_path / "smol.json", tmp_path / "catalog.toml"
    config.write_text(json.dumps(SMOLLM2), encoding=encoding)
    catalog = catalog_for_model(str(config), [], [])
    (operator,) = catalog.tables
    assert [a.name for a in catalog.architectures] == ["sm_80", "sm_90a", "sm_100", "sm_120"]
    assert operator.shapes == SMOLLM2_SHAPES
    assert [f.name for f in operator.formats] == ["int4_g128_float16", "int4_g128_bfloat16"]
    written.write_text(render_catalog(catalog))
    assert load_catalog(written) == catalog


def test_the_default_catalog_holds_the_shapes_of_its_models(operator_for):
    fused = {s for model in (LLAMA_8B, LLAMA_70B, QWEN3_8B) for s in operator_for(model).shapes[:4]}
    assert set(load_catalog(DEFAULT_CATALOG).tables[0].shapes) == fused | set(SMOLLM2_SHAPES)


def test_tensor_parallelism_cuts_heads_and_replicates_kv_heads(operator_for):
    assert operator_for(LLAMA_8B, tensor_parallel=[2, 16, 2]).shapes == (
        *((3072, 4096), (4096, 2048), (14336, 4096), (4096, 7168)),
        *((2048, 4096), (512, 4096), (7168, 4096)),
        *((4096, 256), (1792, 4096), (4096, 896)),  # qkv is (512, 4096), as k is on two GPUs
        *((256, 4096), (128, 4096), (896, 4096)),
    )


def test_head_dim_overrides_the_quotient(operator_for):
    qwen3_32b = decoder("qwen3", 5120, 25600, 64, 8, head_dim=128)
    assert operator_for(qwen3_32b).shapes[:2] == ((10240, 5120), (5120, 8192))


def test_null_sizes_follow_from_the_others(operator_for):
    llama_2 = decoder("llama", 4096, 11008, 32, None, head_dim=None)
    assert operator_for(llama_2).shapes[0] == (12288, 4096)


def test_text_config_takes_omitted_sizes_from_its_model_type(operator_for):
    text_config = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240}
    shapes = operator_for({"model_type": "gemma3", "text_config": text_config}).shapes
    assert shapes[:4] == ((4096, 2560), (2560, 2048), (20480, 2560), (2560, 10240))


@pytest.mark.parametrize(
    ("changes", "layer", "widths"),
    [
        ({"model_type": "mixtral"}, (6144, 8, 2), []),
        ({"model_type": "gpt_oss", "num_local_experts": 32}, (6144, 32, 4), []),
        ({}, (768, 128, 8), []),
        ({"num_experts": 64, "num_experts_per_tok": 6}, (768, 64, 6), []),
        ({"num_local_experts": 64}, (768, 64, 8), []),
        ({"mlp_only_layers": [0]}, (768, 128, 8), [6144]),
        ({"model_type": "qwen2_moe", "shared_expert_intermediate_size": 96}, (768, 60, 4), [96]),
    ],
)
def test_experts_get_a_table_of_their_own(tables_for, changes, layer, widths):
    matmuls, experts = tables_for(QWEN3_30B | changes)
    attention = {(5120, 2048), (2048, 4096), (4096, 2048), (512, 2048)}
    mlps = {shape for w in widths for shape in [(2 * w, 2048), (2048, w), (w, 2048)]}
    assert set(matmuls.shapes) == attention | mlps
    assert (experts.layers, experts.formats) == ((Layer(2048, *layer),), matmuls.formats)


def test_tensor_parallelism_cuts_every_expert(tables_for):
    _, experts = tables_for(QWEN3_30B, tensor_parallel=[1, 8, 4, 8])
    assert experts.layers == tuple(Layer(2048, inner, 128, 8) for inner in (768, 96, 192))


@pytest.mark.parametrize(("world", "by_row"), [(4, []), (8, ["fp8_e4m3_g128"])])
def test_experts_that_are_cut_inside_blocks_get_scales_by_row(tables_for, world, by_row):
    _, experts = tables_for(QWEN3_30B, ["fp8_e4m3_block"], [world], ["fp8_e4m3_g128"])
    assert weight_names(experts) == ["fp8_e4m3_block", *by_row]


def test_the_activations_of_experts(tables_for):
    def pairs(*arguments):
        return {(r.format.activation_name, r.dtype) for r in tables_for(*arguments)[1].requests()}

    wide = {("float16", "float16"), ("bfloat16", "bfloat16")}
    narrow = {("fp8_e4m3_g128", "float16"), ("fp8_e4m3_g128", "bfloat16")}
    blocks = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    assert pairs(QWEN3_30B | blocks) == wide | narrow
    assert pairs(QWEN3_30B | blocks, [], [1], [], read_cards(["sm_80"], "")) == wide
    assert pairs(QWEN3_30B, ["int4_g128"], [1], ["int4"]) == wide
    assert pairs(QWEN3_30B, ["int4_g128"], [1], ["int4", "bf16"]) == {("bfloat16", "bfloat16")}


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}, ["int4_g32"]),
        ({"quant_method": "gptq", "bits": 4, "group_size": -1, "sym": False}, ["uint4_channel"]),
        ({"quant_method": "gptq", "bits": 8, "group_size": 96}, ["int8_g32"]),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, ["uint4_g64"]),
        ({"quant_method": "awq", "bits": "4", "group_size": 64}, ["uint4_g64"]),
        ({"quant_method": "AWQ", "w_bit": 4, "q_group_size": 32}, ["uint4_g32"]),
        ({"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": False}, ["int4_g64"]),
        (
            compressed_tensors(
                {"num_bits": 4, "type": "int", "strategy": "channel", "group_size": None},
                {"num_bits": 4, "type": "int", "group_size": 64, "symmetric": False},
                {"num_bits": 8, "type": "int", "group_size": 32},
            ),
            ["int4_channel", "uint4_g64", "int8_g32"],
        ),
        (compressed_tensors({"num_bits": 4, "type": "float", "group_size": 16}), ["nvfp4_g16"]),
        ({"quant_method": "fp8"}, ["fp8_e4m3_channel"]),
        (compressed_tensors(None, {"num_bits": 3, "group_size": 64}), ["int3_g64"]),
        (
            {"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*up": {"bits": 8}, "-:.*o": {}}},
            ["int4_g128", "int8_g128"],
        ),
        (None, ["int4_g128"]),
        ({"quant_method": " awq ", "bits": 4}, ["uint4_g128"]),
        ({"bits": 8, "group_size": 32, "desc_act": False}, ["int8_g32"]),
        (
            {"quant_method": "auto-round", "bits": 2, "extra_config": {"a": {"bits": 16}}},
            ["int2_g128"],
        ),
        ({"quant_method": "fp8", "fmt": "e5m2"}, ["fp8_e5m2_channel"]),
        ({"quant_algo": "FP8_PB_WO", "kv_cache_quant_algo": "FP8"}, ["fp8_e4m3_block"]),
        (compressed_tensors({"num_bits": 6, "group_size": 64}), ["int8_g64"]),
    ],
)
def test_the_format_comes_from_the_checkpoint(operator_for, quantization, expected):
    assert weight_names(operator_for(SMOLLM2 | {"quantization_config": quantization})) == expected


@pytest.mark.parametrize(
    ("folder", "name"),
    {
        "bitnet": "ternary_channel_int8",
        "bnb_nf4": "nf4_g64_bfloat16",
        "ct_fp8_block": "fp8_e4m3_block_fp8_e4m3_g128",
        "ct_fp8_tensor": "fp8_e4m3_channel_fp8_e4m3",
        "ct_mxfp4": "mxfp4_g32_bfloat16",
        "ct_w8a8_int": "int8_channel_int8",
        "fp8_block": "fp8_e4m3_block_fp8_e4m3_g128",
        "mxfp4": "mxfp4_g32_bfloat16",
        "nvfp4_modelopt": "nvfp4_g16_bfloat16",
    }.items(),
)
def test_a_makers_own_config_gives_its_format(tmp_path, folder, name):
    path = GOLDEN / folder / "config.json"
    if not path.is_file():
        pytest.skip("the golden checkpoints are not beside this checkout")
    quantization = {"quantization_config": json.loads(path.read_text())["quantization_config"]}
    (tmp_path / "config.json").write_text(json.dumps(SMOLLM2 | quantization))
    catalog = catalog_for_model(str(tmp_path), [], [1])
    assert catalog.tables[0].formats[-1].name == name
    assert ("sm_89" in [item.name for item in catalog.architectures]) == ("fp8" in name)
    (tmp_path / "catalog.toml").write_text(render_catalog(catalog))
    assert load_catalog(tmp_path / "catalog.toml") == catalog


@pytest.mark.parametrize(("size", "last"), [(128, "int4"), (16, "bfloat16")])
def test_a_declared_activation_is_added_if_it_has_kernels(operator_for, size, last):
    group = {"weights": {"num_bits": 4, "group_size": size}, "input_activations": {"num_bits": 4}}
    quantization = {"quant_method": "compressed-tensors", "config_groups": {"all": group}}
    assert (
        operator_for(SMOLLM2 | {"quantization_config": quantization}).formats[-1].activation == last
    )


def test_side_files_and_mixed_precision(tmp_path):
    layers = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4", "group_size": 16}}
    side = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (tmp_path / "config.json").write_text(json.dumps(SMOLLM2))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(side))
    for model in (tmp_path, tmp_path / "config.json"):
        operators = catalog_for_model(str(model), [], [1]).tables
        assert list(map(weight_names, operators)) == [["fp8_e4m3_channel"], ["nvfp4_g16"]]


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        ({"quant_method": "hqq"}, "'hqq' is not supported"),
        ({"bits": 4}, "no quant_method"),
        ({"load_in_8bit": True}, "load_in_8bit"),
        ({"quant_algo": "W4A8_AWQ"}, "w4a8_awq"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "rotation"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "gemv"),
        (compressed_tensors(None), "quantises no weights"),
    ],
)
def test_what_the_loaders_refuse_gets_no_default_format(operator_for, quantization, cause):
    with pytest.raises(BuildError, match=f"{cause}.*--format"):
        operator_for(SMOLLM2 | {"quantization_config": quantization})


def test_requested_formats_overrule_the_checkpoint(operator_for):
    config = SMOLLM2 | {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 24}}
    assert weight_names(operator_for(config, ["W4A16_ZP", "int4_g32"])) == [
        "uint4_g128",
        "int4_g32",
    ]
    with pytest.raises(BuildError, match="no format has the group size 24"):
        operator_for(config)
    with pytest.raises(BuildError, match=r'^--format: .* did you mean "int4_g128"'):
        operator_for(config, ["int4_128"])


@pytest.mark.parametrize(
    ("config", "world", "message"),
    [
        (SMOLLM2, 2, "--tp 2 does not divide the 9 attention heads. Valid: 1, 3"),
        (SMOLLM2, 9, "--tp 9 does not divide the intermediate size 1536. Valid: 1, 3"),
        (decoder("qwen2", 3584, 18944, 28, 4), 7, "--tp 7 neither divides nor is a multiple"),
        (LLAMA_8B | {"kv_lora_rank": 512}, 1, "kv_lora_rank: latent attention is not supported"),
        ({"hidden_size": 576}, 1, "model_type: missing"),
        ({"text_config": {"model_type": "llama"}}, 1, "text_config.hidden_size: missing"),
        (LLAMA_8B | {"hidden_size": 4100}, 1, "head_dim: missing"),
        (LLAMA_8B | {"intermediate_size": [1, 2]}, 1, "intermediate_size: expected a positive"),
        (LLAMA_8B | {"num_attention_heads": True}, 1, "num_attention_heads: expected a positive"),
        (LLAMA_8B | {"intermediate_size": 2**30}, 1, "the layer [2147483648, 4096] exceeds"),
        (
            LLAMA_8B | {"quantization_config": {"quant_method": "gptq", "bits": 4, "sym": "false"}},
            1,
            'quantization_config: sym must be true or false, not "false"',
        ),
        ([], 1, "expected a JSON object"),
        (QWEN3_30B | {"num_experts": "8"}, 1, "num_experts: expected a positive"),
        (QWEN3_30B | {"num_experts": 5000}, 1, "the experts' layer.experts: expected an integer"),
        (
            QWEN3_30B | {"moe_intermediate_size": 770},
            4,
            "--tp 4 does not divide the experts' inner size 770. Valid: 1, 2",
        ),
    ],
)
def test_a_config_is_never_guessed_at(operator_for, tmp_path, config, world, message):
    with pytest.raises(BuildError) as raised:
        operator_for(config, tensor_parallel=[world])
    assert str(raised.value).startswith(f"{tmp_path / 'config.json'}: {message}")


def test_zero_gpus(operator_for):
    with pytest.raises(BuildError, match="--tp 0: the number of GPUs must be at least 1"):
        operator_for(SMOLLM2, tensor_parallel=[0])


def test_unreadable_configs(tmp_path):
    for model in (tmp_path, tmp_path / "absent", "absent.json"):
        with pytest.raises(BuildError, match="cannot read the model's config: No such file"):
            catalog_for_model(str(model), [], [1])
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(BuildError, match=r"config\.json: not valid JSON: .* line 1"):
        catalog_for_model(str(tmp_path), [], [1])


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors"])
def test_a_file_of_tensors_is_not_read_as_a_config(tmp_path, name):
    (tmp_path / name).write_bytes(bytes(64))
    with pytest.raises(BuildError, match=r"holds a model's tensors.*config\.json"):
        catalog_for_model(str(tmp_path / name), [], [1])


def test_a_hub_id_needs_the_hub_client(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub.utils", None)
    with pytest.raises(BuildError, match="pip install huggingface_hub"):
        catalog_for_model("owner/model", [], [1])


def test_a_failed_download_gives_its_cause(monkeypatch):
    def refuse(model, filename):
        raise OSError("403 Forbidden")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(BuildError, match=r"^owner/model: no such file or folder.*403 Forbidden"):
        catalog_for_model("owner/model", [], [1])


def test_a_mistyped_local_path_stays_local(monkeypatch, tmp_path):
    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *names: asked.append(names))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    (tmp_path / "link").symlink_to("gone")
    paths = ("models/typo", "models/a/b", "./typo", "typo/", "link", "model.safetensors")
    for model in (*paths, "my--model", "model.git"):  # the Hub has no names like the last two
        with pytest.raises(BuildError, match=r"[Nn]o such f"):
            catalog_for_model(model, [], [1])
    assert not asked


def test_only_other_types_need_transformers(operator_for, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert operator_for(SMOLLM2).shapes == SMOLLM2_SHAPES
    with pytest.raises(BuildError, match=r'"phi" are not known without transformers.*extra'):
        operator_for(LLAMA_8B | {"model_type": "phi"})


def test_transformers_builds_a_model_and_runs_none_of_its_code(operator_for, monkeypatch, tmp_path):
    pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    for name in ("own.py", "transformers.py"):
        (tmp_path / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    text_config = {"model_type": "llama", "auto_map": {"AutoModel": "own.Model"}}
    shapes = operator_for({"model_type": "llava", "text_config": text_config}).shapes
    assert set(shapes) == {(12288, 4096), (4096, 4096), (22016, 4096), (11008, 4096), (4096, 11008)}
    assert not (tmp_path / "ran").exists()


def built(config, world=1):
    pytest.importorskip("transformers")
    return share_on(Outline.of(describe(config)), world)


def built_shapes(config, world=1):
    return set(built(config, world).shapes)


def test_latent_attention_and_its_experts():
    replicated = {(2112, 7168), (1536, 7168), (576, 7168)}
    attention = {(3072, 1536), (4096, 512), (7168, 2048)}
    mlps = {shape for w in (2304, 256) for shape in [(2 * w, 7168), (w, 7168), (7168, w)]}
    config = {"model_type": "deepseek_v3", "num_hidden_layers": 4}
    shapes, experts = built(config, 8)
    assert set(shapes) == replicated | attention | mlps  # of dense layers and of the shared expert
    assert experts == [Layer(7168, 256, 256, 8)]


def test_a_config_with_infinity_as_transformers_saves_it():
    config = {"model_type": "mamba2", "num_hidden_layers": 1}
    config["time_step_limit"] = [0.0, {"__float__": "Infinity"}]
    assert built_shapes(config) == {(18560, 4096), (4096, 8192)}


def test_layers_that_are_stored_transposed_or_joined():
    gpt2 = {"model_type": "gpt2", "n_layer": 1}
    assert built_shapes(gpt2, 2) == {(1152, 768), (768, 384), (1536, 768), (768, 1536)}
    dbrx = {"model_type": "dbrx", "n_layers": 1, "attn_config": {"rope_theta": 1e4}}
    assert built(dbrx).experts == [Layer(2048, 3584, 4, 1)]
    llama4 = decoder("llama4_text", 512, 96, 4, 4, num_hidden_layers=1)
    assert built_shapes(llama4) == {(1536, 512), (512, 512), (192, 512), (96, 512), (512, 96)}
    assert built(llama4).experts == [Layer(512, 96, 16, 1)]


def test_experts_without_a_gate():
    config = {"model_type": "nemotron_h", "layers_block_type": ["moe"], "hidden_size": 512}
    config |= {"moe_intermediate_size": 96, "n_routed_experts": 6, "num_experts_per_tok": 3}
    assert built(config).experts == [Layer(512, 96, 6, 3, gated=False)]


def test_separate_experts_that_are_fused_on_loading():
    config = {"model_type": "switch_transformers", "d_model": 512, "d_ff": 96, "num_experts": 6}
    assert built(config).experts == [Layer(512, 96, 6, 1, gated=False)]


def test_experts_with_a_norm_after_each_take_one_slot_for_a_token():
    config = {"model_type": "muse_spark_text", "num_hidden_layers": 4, "num_local_experts": 6}
    config |= {"moe_hidden_size": 512, "moe_intermediate_size": 96, "num_experts_per_tok": 3}
    assert built(config).experts == [Layer(512, 96, 6, 1)]


def test_experts_that_moe_cannot_compute_stay_matmuls():
    config = {"model_type": "jetmoe", "num_hidden_layers": 1, "intermediate_size": 96}
    shapes, experts = built(config)
    assert experts == []
    assert set(shapes) >= {(192, 2048), (2048, 96)}


@pytest.mark.parametrize(
    ("config", "world", "cause"),
    [
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, 1, "code is never run"),
        ({"model_type": "gpt2", "n_layer": 10**9}, 1, "n_layer: 1000000000 exceeds the limit"),
        ({"model_type": "gpt2", "n_layer": 1}, 5, "12 attention heads. Valid: 1, 2, 3, 4, 6, 12"),
        ({"model_type": "mamba", "num_hidden_layers": 1}, 2, "split in_proj. Valid: 1$"),
    ],
)
def test_models_that_cannot_be_built_or_split(config, world, cause):
    with pytest.raises(BuildError, match=cause):
        built_shapes(config, world)


@pytest.mark.slow
def test_a_hub_id():
    catalog = catalog_for_model("HuggingFaceTB/SmolLM2-135M-Instruct", [], [1])
    assert catalog.tables[0].shapes == SMOLLM2_SHAPES


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_omitted_sizes_match_transformers(tables_for, model_type):
    transformers = pytest.importorskip("transformers")
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the model type")
    config_class = transformers.CONFIG_MAPPING[model_type]
    sizes = {"hidden_size": 5120, "intermediate_size": 1000, "num_attention_heads": 64}
    if model_type.startswith("qwen") and "moe" in model_type:
        sizes |= {"moe_intermediate_size": 700, "shared_expert_intermediate_size": 900}
    sparse = tables_for({"model_type": model_type, **sizes})
    assert sparse == tables_for(config_class(**sizes).to_dict())
    if len(sparse) > 1:
        sizes |= {"model_type": model_type, "num_hidden_layers": 1}
        assert list(sparse[1].layers) == built(sizes).experts
