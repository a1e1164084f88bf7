"""The vLLM plug-in without vLLM, on the reference path. ci/test-vllm tests it with vLLM."""

import importlib.metadata
import resource
import sys

import numpy as np
import pytest
import torch

from precast import InputError, UnsupportedError
from precast.integrations.vllm import register
from precast.integrations.vllm._frames import with_room
from precast.integrations.vllm._linear import Cut
from support.device_weight_cases import *  # noqa: F403
from support.quantized_models import Model, exact_x
from support.rank_cases import *  # noqa: F403
from support.rank_cases import QKV, as_tensor, check, empty_layer, index_of, load


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def require():
    return lambda format: None


def test_the_entry_point_survives_a_vllm_that_lacks_what_it_needs(monkeypatch, caplog):
    (entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="precast")
    assert entry.load() is register
    monkeypatch.setitem(sys.modules, "vllm.model_executor.layers.quantization", None)
    register()
    assert "not available with this vLLM" in caplog.text


def test_a_loader_may_reuse_its_buffer():
    model = Model("gptq", {"o": (64, 128)})
    layer = empty_layer(model, "cpu")
    for name, array in model.tensors.items():
        layer.load(name.removeprefix("o."), tensor := torch.from_numpy(array.copy()))
        tensor.zero_()
    check(layer, model, "cpu", model.values["o"])


def test_what_was_not_loaded_is_named():
    model = Model("gptq", QKV)
    layer = empty_layer(model, "cpu")
    with pytest.raises(InputError, match=r"not all of q, k, v was loaded: .*load_format"):
        layer.check_loaded()
    del model.tensors["k.g_idx"]
    with pytest.raises(InputError, match=r"not all of k\.g_idx was loaded"):
        load(layer, model)


def test_a_layer_of_another_shape():
    model = Model("awq g64", {"o": (64, 128)})
    with pytest.raises(InputError, match=r"'o' is \[64, 128\], but the model needs \[32, 128\]"):
        load(empty_layer(model, "cpu", [Cut(32, 0, 32)]), model)


def test_two_layers_of_the_checkpoint_in_three_shards():
    model = Model("awq g64", {"qk": (96, 128), "z": (64, 128)})
    layer = empty_layer(model, "cpu", [Cut.of(n, n // 2, 1, 2) for n in (64, 32, 64)])
    for name, array in model.tensors.items():
        source, last = name.split(".")
        layer.load(last, torch.tensor(array), range(2) if source == "qk" else range(2, 3))
    whole = np.concatenate(list(model.values.values()))
    check(layer, model, "cpu", whole[np.r_[32:64, 80:96, 128:160]])


def test_activations_that_the_weight_does_not_go_with_stay_16_bit():
    model, warnings = Model("compressed int8", {"o": (64, 128)}), []
    (group,) = model.kind.config["config_groups"].values()
    group = group | {"input_activations": group["input_activations"] | {"type": "float"}}
    model.kind = model.kind._replace(config=model.kind.config | {"config_groups": {"g": group}})
    layer = load(empty_layer(model, "cpu", warn=warnings.append), model)
    check(layer, model, "cpu", model.values["o"])
    (warning,) = warnings
    assert "keeps activations in torch.bfloat16, not the checkpoint's fp8_e4m3" in warning


def test_obstacles_show_in_the_headers():
    model = Model("compressed int8", {"o": (64, 128)})
    (group,) = model.kind.config["config_groups"].values()
    group = group | {"input_activations": group["input_activations"] | {"symmetric": False}}
    assert index_of(model).obstacle("o") is None
    assert "zero points" in index_of(model, config_groups={"g": group}).obstacle("o")
    assert "transform_config" in index_of(model, transform_config={"a": 1}).obstacle("not o")
    with pytest.raises(InputError, match=r"layer 'o': .*no entry of config_groups"):
        index_of(model, config_groups={}).obstacle("o")
    with pytest.raises(UnsupportedError, match="this one is bitnet: leave quantization unset"):
        index_of(model, quant_method="bitnet")
    with pytest.raises(UnsupportedError, match="own form, which vLLM cannot load: serve the float"):
        index_of(model, quant_method="precast")
    with pytest.raises(InputError, match="no safetensors file has that format's tensors"):
        index_of(model, quant_method="gptq")


def test_apply_is_one_graph_for_every_batch():
    model = Model("fp8 static", QKV, odd=["k"])
    layer, bias = (
        load(empty_layer(model, "cpu"), model),
        as_tensor(exact_x(1, 512)[0], model, "cpu"),
    )
    compiled = torch.compile(layer.apply, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (2, 7, 300):
        x = as_tensor(exact_x(m, 384), model, "cpu")
        with torch.compiler.set_stance("default" if m == 2 else "fail_on_recompile"):
            assert torch.equal(compiled(x, bias), layer.apply(x, bias))


def test_calls_with_room_map_no_memory_at_any_depth():
    def below(depth, action):
        return below(depth - 1, action) if depth else action()

    def layers():
        for _ in range(200):
            below(10, int)

    def page_faults(depth):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        below(depth, with_room(layers))
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    assert max(map(page_faults, range(0, 400, 5))) < 100  # or else one for each layer
