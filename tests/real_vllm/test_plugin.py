"""The plug-in in one process of the real vLLM, where its entry point is all that registers it."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from precast import InputError, UnsupportedError, __version__, quantize
from precast._packs.pack import Pack
from support import ROOT
from support.quantized_models import KINDS, Model, exact_x
from support.tiny_decoders import TOKENS, assert_logits, write_decoder
from support.vllm_process import engine_config, load_layer, load_model, logits, quantization_config

OURS = "PrecastLinearMethod"
pytestmark = pytest.mark.usefixtures("one_rank")


def methods(model):
    from vllm.model_executor.layers.linear import LinearBase

    layers = {n: m for n, m in model.named_modules() if isinstance(m, LinearBase)}
    return {n.rpartition(".")[2]: type(m.quant_method).__name__ for n, m in layers.items()}


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *(("llama", kind) for kind in KINDS if kind.startswith("gptq")),
        ("llama", "modelopt nvfp4"),
        ("phi3", "awq g64"),  # whose checkpoint has fused layers
        ("qwen2", "compressed act-order"),  # with biases
        ("mistral", "gptq act-order"),  # which vLLM implements itself
    ],
)
def test_a_decoders_logits(tmp_path, log, family, kind):
    right, config = write_decoder(tmp_path, family, kind), engine_config(tmp_path)
    config.quant_config = pickle.loads(pickle.dumps(config.quant_config))  # as a worker gets it
    model = load_model(config)
    assert methods(model) == dict.fromkeys(
        ("qkv_proj", "o_proj", "gate_up_proj", "down_proj"), OURS
    )
    assert_logits(logits(model, config, TOKENS), right)
    assert log() == []


@pytest.mark.parametrize("kind", ["fp8 blocks", "fp8 static", "compressed int8", "modelopt fp8"])
def test_a_decoder_with_8_bit_activations(tmp_path, log, kind):
    right, config = write_decoder(tmp_path, "llama", kind), engine_config(tmp_path)
    model = load_model(config)
    assert set(methods(model).values()) == {OURS}
    error = (logits(model, config, TOKENS) - right).std() / right.std()
    assert 2**-9 < error < 2**-4, "inputs are rounded to 8 bits, and no more goes wrong"
    assert log() == []


def test_layers_that_are_not_quantised(tmp_path):
    right = write_decoder(tmp_path, "llama", "gptq 3-bit", floats=["down_proj"])
    model = load_model(config := engine_config(tmp_path))
    assert methods(model)["down_proj"] == "UnquantizedLinearMethod"
    assert_logits(logits(model, config, TOKENS), right)
    write_decoder(tmp_path, "llama", "gptq 3-bit", floats=["k_proj"])
    with pytest.raises(UnsupportedError, match=r"qkv_proj fuses .*only some are quantised"):
        load_model(engine_config(tmp_path))


def test_vllms_reloading_overwrites_in_place(tmp_path):
    from vllm.model_executor.model_loader.reload import layerwise

    write_decoder(tmp_path, "llama", "gptq")
    model = load_model(config := engine_config(tmp_path))
    linear = model.model.layers[0].mlp.gate_up_proj.quant_method.linear
    address, right = linear.pieces[0].weight.data_ptr(), write_decoder(tmp_path, "llama", "gptq", 1)
    layerwise.initialize_layerwise_reload(model)
    model.load_weights(load_file(tmp_path / "model.safetensors").items())
    layerwise.finalize_layerwise_reload(model, config.model_config)
    assert linear.pieces[0].weight.data_ptr() == address
    assert_logits(logits(model, config, TOKENS), right)


def test_the_compile_cache_is_keyed_by_the_pack_and_the_release(tmp_path):
    write_decoder(tmp_path, "llama", "gptq")
    load_model(config := engine_config(tmp_path))
    packs = {"built-in": Pack().native.checksum()}
    assert config.compile_factors()["additional"]["precast_pack"] == packs
    assert config.compile_factors()["additional"]["precast_version"] == __version__


def rewrite(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("kind", "name", "tensor"),
    [
        ("fp8 static", "self_attn.k_proj.input_scale", torch.tensor(0.5)),
        ("gptq", "mlp.down_proj.g_idx", torch.arange(384, dtype=torch.int32) % 3),
    ],
)
def test_the_compile_cache_is_keyed_by_what_the_tensors_decide(tmp_path, kind, name, tensor):
    def key():
        load_model(config := engine_config(tmp_path))
        return config.compile_factors()["additional"]

    write_decoder(tmp_path, "llama", kind)
    first = key()
    write_decoder(tmp_path, "llama", kind, seed=1)
    assert key() == first
    rewrite(tmp_path, {f"model.layers.0.{name}": tensor})
    assert key() != first


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
@pytest.mark.parametrize("kind", ["gptq", "fp8 static"])
def test_checksums_and_resets_cover_the_prepared_weights(tmp_path, monkeypatch, mode, kind):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator
    from vllm.model_executor.model_loader.weight_checksum import (
        compute_tensor_digests,
        zero_weights,
    )

    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    write_decoder(tmp_path, "llama", kind, seed=1)
    other = compute_tensor_digests(load_model(engine_config(tmp_path)))
    write_decoder(tmp_path, "llama", kind)
    model = load_model(config := engine_config(tmp_path))
    digests, before = compute_tensor_digests(model), logits(model, config, TOKENS)
    prepared = [name for name in digests if name.endswith("prepared_0")]
    assert len(prepared) == 4
    assert all(digests[name] != other[name] for name in prepared)

    zero_weights(model)
    assert not model.model.layers[0].mlp.down_proj.quant_method.linear.pieces[0].weight.any()
    with set_current_vllm_config(config):
        tensors = load_file(tmp_path / "model.safetensors").items()
        reload_weights_from_iterator(config, model, tensors, is_checkpoint_format=True)
    reloaded = compute_tensor_digests(model)
    assert all(reloaded[name] == digests[name] for name in digests if "_proj." in name)
    assert torch.equal(logits(model, config, TOKENS), before)


def write_float_decoder(folder, family, *arguments):
    def rounded(weight):
        return quantize(weight, *arguments).dequantize().astype(float)

    right = write_decoder(folder, family, "gptq", floats=["_proj"], rounded=rounded)
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    return right


@pytest.mark.parametrize(
    ("family", "setting", "arguments"),
    [
        ("llama", None, ("int8", 128)),
        ("mistral", {"dtype": "uint4", "group_size": 32}, ("uint4", 32)),
        ("phi3", {"dtype": "nf4"}, ("nf4",)),
        ("qwen2", {"group_size": None}, ("int8", None)),
    ],
)
def test_a_float_checkpoint_is_quantised_as_it_loads(tmp_path, family, setting, arguments):
    right, config = write_float_decoder(tmp_path, family, *arguments), engine_config(tmp_path)
    config.quant_config = pickle.loads(pickle.dumps(config.quant_config))
    config.additional_config |= {"precast": setting} if setting else {}
    model = load_model(config)
    assert set(methods(model).values()) == {OURS}
    assert_logits(logits(model, config, TOKENS), right)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("int4", "takes only dtype and group_size"),
        ({"bits": 4}, "takes only dtype and group_size"),
        ({"dtype": "int5"}, "not a weight type"),
        ({"group_size": 48}, "group_size 48 is not supported"),
    ],
)
def test_a_bad_setting_is_refused(tmp_path, setting, message):
    write_float_decoder(tmp_path, "llama", "int8")
    config = engine_config(tmp_path)
    config.additional_config["precast"] = setting
    with pytest.raises(InputError, match=message):
        load_model(config)


def test_a_setting_for_a_quantised_checkpoint_is_refused(tmp_path):
    write_decoder(tmp_path, "llama", "gptq")
    config = engine_config(tmp_path)
    config.additional_config["precast"] = {"dtype": "int8"}
    with pytest.raises(InputError, match="quantised as gptq already"):
        load_model(config)


def test_a_rotated_model_is_refused_since_vllms_method_ignores_it_too(tmp_path):
    write_decoder(tmp_path, "llama", "gptq")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["rotation"] = "hadamard"
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(Exception, match="rotation"):  # pydantic may wrap the error
        engine_config(tmp_path)


@pytest.mark.parametrize("quantization", ["precast", None])
def test_our_own_form_is_refused_by_name(tmp_path, quantization):
    write_decoder(tmp_path, "llama", "gptq")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "precast", "version": 1, "activations": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").rename(tmp_path / "precast.safetensors")
    with pytest.raises(Exception, match="own form, which vLLM cannot load"):
        engine_config(tmp_path, quantization=quantization)


def test_settings_that_only_a_side_file_has(tmp_path):
    right = write_decoder(tmp_path, "llama", "gptq")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = load_model(config := engine_config(tmp_path))
    assert_logits(logits(model, config, TOKENS), right)


def test_compiled_models_get_room_for_their_frames(tmp_path):
    from vllm.compilation.caching import VllmSerializableFunction

    write_decoder(tmp_path, "llama", "gptq")
    load_model(engine_config(tmp_path))
    assert VllmSerializableFunction.__call__.__code__.co_stacksize > 1000
    assert not hasattr(VllmSerializableFunction.__call__.__wrapped__, "__wrapped__")


def test_dummy_weights_are_refused(tmp_path):
    write_decoder(tmp_path, "llama", "gptq")
    config = engine_config(tmp_path)
    config.load_config.load_format = "dummy"
    with pytest.raises(InputError, match="use a load_format that reads them"):
        load_model(config)


@pytest.mark.parametrize("kind", ["gptq", "awq g64", "compressed int8", "fp8 blocks"])
def test_it_is_not_chosen_unless_it_is_asked_for(tmp_path, kind):
    write_decoder(tmp_path, "llama", kind)
    config = engine_config(tmp_path, quantization=None)
    assert type(config.quant_config).__module__.startswith("vllm.")
    assert config.model_config.quantization != "precast"


@pytest.mark.parametrize(
    "kind", ["gptq act-order", "gptq 3-bit", "gptq 2-bit", "compressed act-order"]
)
def test_vllm_alone_refuses(tmp_path, kind):
    write_decoder(tmp_path, "llama", kind)
    with pytest.raises(
        ValueError, match=r"(?i)unsupported|not supported|no longer|has been removed"
    ):
        engine_config(tmp_path, quantization=None)


def test_the_command_line_takes_its_name():
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    assert parser.parse_args(["--quantization", "precast"]).quantization == "precast"


HOOK = """
import os, sys
from support import vllm_process
import vllm.model_executor.layers.quantization as registry
before = set(sys.modules)
from precast.integrations.vllm import register
register(), register()
assert registry.QUANTIZATION_METHODS.count("precast") == 1
assert [m for m in set(sys.modules) - before if m.startswith(("vllm", "precast.torch"))] == []
assert not os.path.exists(os.environ["FAKE_CUDA_LOG"]), "the hook called the driver"
if os.fork() == 0:
    import precast
    from support import fake_cupy
    sys.modules["cupy"] = fake_cupy
    ready = precast.prepare(precast.quantize([[1.0] * 128], "int4"))
    precast.matmul(fake_cupy.ndarray(2**40, (1, 128)), ready)
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_the_hook_starts_no_cuda_so_that_a_forked_worker_can(fake_driver, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(fake_driver))
    monkeypatch.setenv("FAKE_CUDA_LOG", str(calls := tmp_path / "calls"))
    subprocess.run([sys.executable, "-c", HOOK], cwd=ROOT / "tests", check=True)
    assert '"kernel":"matmul' in calls.read_text()


def replicated(folder, name="layer", n=64, k=128):
    from vllm.model_executor.layers.linear import ReplicatedLinear

    config = quantization_config(folder)
    return ReplicatedLinear(k, n, False, False, torch.float16, config, name, return_bias=False)


def test_gptqs_side_file_says_how_zero_points_are_stored(tmp_path):
    model = Model("gptq act-order", {"layer": (64, 128)})
    partial = {key: value for key, value in model.kind.config.items() if key != "checkpoint_format"}
    model.save(tmp_path, quantization_config=partial)
    (tmp_path / "quantize_config.json").write_text(json.dumps(model.kind.config))
    layer = load_layer(replicated(tmp_path), "layer", load_file(tmp_path / "model.safetensors"))
    np.testing.assert_array_equal(
        layer(torch.eye(128).half()), model.values["layer"].T.astype("f2")
    )


@pytest.mark.parametrize("kind", ["compressed int8", "fp8 static", "fp8 blocks", "gptq"])
def test_what_latent_attention_asks_of_a_layer(tmp_path, kind):
    from vllm.model_executor.layers.attention.mla_attention import _get_kv_b_proj_input_dtype
    from vllm.model_executor.layers.linear import ColumnParallelLinear
    from vllm.model_executor.layers.quantization.utils.quant_utils import (
        get_and_maybe_dequant_weights,
    )

    model = Model(kind, {"layer": (64, 128)})
    if kind == "fp8 static":
        model.tensors["layer.input_scale"] = np.array(0.001, np.float32)
    config = quantization_config(model.save(tmp_path))
    layer = ColumnParallelLinear(
        128, 64, False, params_dtype=torch.float16, quant_config=config, prefix="layer"
    )
    load_layer(layer, "layer", load_file(tmp_path / "model.safetensors"))
    for use_fp8_prefill in (False, True):
        assert _get_kv_b_proj_input_dtype(layer, use_fp8_prefill) == torch.float16
    for dtype, tolerance in ((torch.float32, 2**-20), (torch.float16, 2**-10)):
        weight = get_and_maybe_dequant_weights(layer, dtype)
        assert weight.dtype == dtype
        np.testing.assert_allclose(weight, model.values["layer"], rtol=tolerance, atol=2**-24)


def test_a_layer_compiles_to_one_graph(tmp_path):
    Model("gptq", {"layer": (64, 128)}).save(tmp_path)
    layer = load_layer(replicated(tmp_path), "layer", load_file(tmp_path / "model.safetensors"))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (1, 7, 300):
        x = torch.tensor(exact_x(m, 128)).half()
        assert torch.equal(compiled(x), layer(x))


def test_a_linear_layer_with_a_loader_of_its_own_goes_to_vllm(tmp_path, log, monkeypatch):
    from vllm.model_executor.layers.linear import ColumnParallelLinear
    from vllm.model_executor.layers.quantization import auto_gptq

    class Peculiar(ColumnParallelLinear):
        def weight_loader(self, param, loaded_weight):
            super().weight_loader(param, loaded_weight)

    config = quantization_config(Model("gptq", {"layer": (128, 128)}).save(tmp_path))
    layer = Peculiar(
        128, 128, False, params_dtype=torch.bfloat16, quant_config=config, prefix="layer"
    )
    assert isinstance(layer.quant_method, auto_gptq.AutoGPTQLinearMethod)
    monkeypatch.setattr(layer.quant_method, "process_weights_after_loading", id)  # needs vllm._C
    load_layer(layer, "layer", tensors := load_file(tmp_path / "model.safetensors"))
    assert torch.equal(layer.qweight, tensors["layer.qweight"])
    (message,) = log()
    assert "Peculiar layers" in message
