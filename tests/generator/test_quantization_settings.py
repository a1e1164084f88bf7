"""The one reader of quantisation settings: its keys, its files and its patterns."""

import itertools
import random
import re

import pytest

from precast_build.spec.errors import InputError, UnsupportedError
from precast_build.spec.quantization import (
    KV_CACHE,
    choose_settings,
    find_settings,
    method_of,
)
from precast_build.spec.quantization.methods import METHODS
from precast_build.spec.quantization.patterns import Patterns

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
INT8 = {"num_bits": 8, "type": "int"}


def chosen(settings, **options):
    return choose_settings({"config.json": {"quantization_config": settings}}, **options)


def compressed(group=(), **more):
    group = {"targets": ["Linear"], "weights": INT8} | dict(group)
    return {"quant_method": "compressed-tensors", "config_groups": {"all": group}, **more}


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"quant_method": "awq", "rotation": "random"}, "rotation"),
        (GPTQ | {"adapter": {"name": "lora", "rank": 8}}, "adapter"),
        (GPTQ | {"dynamic": {"+:.*": {"adapter": {"rank": 8}}}}, "dynamic.*.adapter"),
        (GPTQ | {"quant_method": "auto-round", "spinquant_config": {"r4": True}}, "spinquant"),
        (compressed({"output_activations": INT8}), "all.output_activations"),
        (compressed({"weights": None, "input_activations": INT8}), "all.input_activations"),
        (compressed(moe_sparsity_config={"method": "novice"}), "moe_sparsity_config"),
        ({"quant_algo": "NVFP4_AWQ", "pre_quant_scale": True}, "pre_quant_scale"),
    ],
)
def test_what_changes_the_model_beyond_its_products_is_refused(settings, key):
    with pytest.raises(UnsupportedError, match=re.escape(key)):
        chosen(settings, applies=(KV_CACHE,))


@pytest.mark.parametrize(
    "settings",
    [
        compressed(kv_cache_scheme=INT8),
        compressed({"targets": ["LlamaAttention"], "weights": None, "input_activations": INT8}),
        {"quant_method": "fp8", "kv_cache_scheme": "static"},
        {"producer": {}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}},
        GPTQ | {"quant_method": "auto-round", "static_kv_dtype": "fp8"},
    ],
)
def test_a_quantised_cache_needs_a_caller_that_applies_it(settings):
    with pytest.raises(UnsupportedError, match="keys and values"):
        chosen(settings)
    assert chosen(settings, applies=(KV_CACHE,)).values


def test_a_side_file_cannot_hide_a_rotation():
    side = GPTQ | {"rotation": "hadamard"}
    with pytest.raises(UnsupportedError, match="rotation"):
        choose_settings({"config.json": {"quantization_config": GPTQ}, "quant_config.json": side})


def test_unknown_keys_are_named_in_one_warning(caplog):
    quiet = {"rotation": None, "damp_percent": 0.1, "meta": {"anything": 1}, "unset": None}
    chosen(GPTQ | quiet)
    chosen(compressed(kv_cache_scheme=None, moe_sparsity_config={"method": "prune"}))
    assert not caplog.records
    chosen(compressed({"weights": INT8 | {"twist": 1}}, **{"new\x1b[2J": False}))
    (message,) = caplog.messages
    assert "'config_groups.*.weights.twist'" in message and r"'new\x1b[2J'" in message


def test_the_keys_of_the_installed_writers_are_all_known(caplog):
    configs = pytest.importorskip("transformers.utils.quantization_config")
    writer = pytest.importorskip("compressed_tensors.quantization")
    for config in (
        configs.GPTQConfig(4),
        configs.AwqConfig(),
        configs.AutoRoundConfig(),
        configs.BitNetQuantConfig(),
        configs.FineGrainedFP8Config(),
        configs.Mxfp4Config(),
    ):
        chosen(dict.fromkeys(config.to_dict(), 1) | {"quant_method": config.quant_method.value})
    numbers = dict.fromkeys(writer.QuantizationArgs.model_fields, 1)
    group = dict.fromkeys(writer.QuantizationScheme.model_fields, 0) | {"weights": numbers}
    group |= dict.fromkeys(("input_activations", "output_activations"))
    outer = dict.fromkeys(writer.QuantizationConfig.model_fields, 0) | {"moe_sparsity_config": {}}
    chosen(outer | compressed(group))
    assert not caplog.records


@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        ({"quant_method": " AWQ "}, "awq"),
        ({"quant_method": "compressed_tensors"}, "compressed-tensors"),
        ({"quant_method": "modelopt_fp4"}, "modelopt"),
        ({"bits": 4, "damp_percent": 0.01}, "gptq"),
        ({"quant_method": "intel/auto-round"}, "gptq"),
        ({"quant_method": "auto_round", "packing_format": "auto_round:auto_awq"}, "awq"),
    ],
)
def test_spellings_of_methods(settings, layout):
    assert type(method_of(chosen(settings))) is METHODS[layout]


def test_mlx_is_refused_by_name():
    mlx = {"group_size": 64, "bits": 4}
    for config in ({"quantization": mlx}, {"quantization": mlx, "quantization_config": mlx}):
        with pytest.raises(UnsupportedError, match="MLX"):
            choose_settings({"config.json": config})


def test_a_model_that_is_only_sparse_is_a_float_model():
    sparse = {"quant_method": "compressed-tensors", "sparsity_config": {"format": "dense"}}
    assert chosen(sparse) is None


@pytest.mark.parametrize("depth", [100, 900, 100_000])
def test_deep_json_is_refused(tmp_path, depth):
    (tmp_path / "config.json").write_text('{"a": ' + "[" * depth + "]" * depth + "}")
    with pytest.raises(InputError, match="nested more than 64 levels"):
        find_settings(tmp_path)


@pytest.mark.parametrize("anywhere", [False, True])
def test_patterns_match_as_regular_expressions_do(anywhere):
    pieces = r"a b . \. .* ? + * | ( ) (?: (?! (?i) [ab] [^a] [](] ^ $ \d \b \x61 {2} {,1} \( 1 A"
    generator, patterns = random.Random(0), []
    while len(patterns) < 1500:
        pattern = "".join(generator.choices(pieces.split(), k=generator.randint(1, 6)))
        try:
            patterns.append(re.compile(pattern))
        except re.error:
            continue
    index = Patterns([pattern.pattern for pattern in patterns], anywhere=anywhere)
    for name in map("".join, itertools.product(["", "a", "b", ".", "1(", "aa"], repeat=3)):
        found = [p.search(name) if anywhere else p.match(name) for p in patterns]
        assert index.matching(name) == [i for i, match in enumerate(found) if match], name


@pytest.mark.parametrize(
    "form",
    [
        r"^model\.layers\.{}\.mlp\.experts\.{}\.up_proj$",
        "model.layers.{}.mlp.experts.{}.up_proj",
        r".*layers\.{}\..*experts\.{}\.(gate|up)_proj",
    ],
)
@pytest.mark.parametrize("method", ["gptq", "compressed-tensors"])
def test_a_layer_tries_only_a_few_of_many_patterns(monkeypatch, form, method):
    places = list(itertools.product(range(20), range(20)))
    sizes = {form.format(*place): 1 + index for index, place in enumerate(places)}
    settings = GPTQ | {"dynamic": {f"+:{p}": {"group_size": size} for p, size in sizes.items()}}
    if method != "gptq":
        groups = {
            p: {"targets": [f"re:{p}"], "weights": INT8 | {"group_size": size}}
            for p, size in sizes.items()
        }
        settings = {"quant_method": method, "config_groups": groups}
    tried, matches = [], Patterns._matches
    monkeypatch.setattr(Patterns, "_matches", lambda *a: tried.append(a) or matches(*a))
    reader = method_of(chosen(settings))
    for index, place in enumerate(places):
        name = "model.layers.{}.mlp.experts.{}.up_proj".format(*place)
        assert reader.weights(reader.schemes_for([name])[0][0]).group_size == 1 + index
    assert len(tried) < 3 * len(places)
