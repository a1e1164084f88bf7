"""The experts of transformers models, against the same models with dequantised weights."""

import copy
import gc
import pickle
import weakref
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers.activations import ACT2FN

import precast
from precast.integrations.transformers import from_pretrained
from precast.torch import _experts, quantize_model
from precast.torch._gate_probe import find_formula
from support.quantized_models import KINDS, Model
from support.tiny_mixtures import MIXTURES, block_error, experts_in, tiny_mixture
from support.tiny_models import TOKENS, error, logits, rewrite, tiny_model

OPTIONS = {"device": "cpu", "activation": "float16"}
LOOPING = "Running experts one after another"


def quantised(twin, **options):
    return quantize_model(copy.deepcopy(twin), "int4", 32, **OPTIONS | options)


def only_experts(model):
    (experts,) = experts_in(model).values()
    return experts


@pytest.mark.parametrize("model_type", MIXTURES)
def test_a_mixture_is_fused_by_either_route_and_comes_back(model_type, tmp_path, caplog):
    (twin := tiny_mixture(model_type)).save_pretrained(tmp_path / "floats")
    loaded = from_pretrained(tmp_path / "floats", "int4", 32, **OPTIONS)
    assert loaded.hf_quantizer.is_compileable
    for model in (loaded, quantised(twin)):
        assert only_experts(model).is_fused
        assert not any(parameter.ndim == 3 for parameter in model.parameters())
        assert error(logits(model, use_cache=False), logits(twin, use_cache=False)) < 0.005
        for scale in (1, 30):  # at which gpt-oss's limits apply
            assert block_error(model, twin, scale) < 0.002
    model.save_pretrained(tmp_path / "saved")
    expected = logits(model, use_cache=False)
    with torch.device("meta"):
        blank = quantize_model(AutoModelForCausalLM.from_config(twin.config), activation="float16")
    blank.eval().load_state_dict(loaded.state_dict(), assign=True)
    again = from_pretrained(tmp_path / "saved", **OPTIONS)
    for other in (loaded, blank, again, pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(other, use_cache=False), expected)
    assert LOOPING not in caplog.text


@pytest.mark.parametrize("model_type", ["qwen3_moe", "llama4_text"])
def test_a_mixture_compiles_as_one_graph(model_type):
    model, targets = quantised(tiny_mixture(model_type)), []

    def backend(graph, inputs):
        targets.extend(node.target for node in graph.graph.nodes)
        return graph

    with torch.no_grad():
        y = torch.compile(model, fullgraph=True, backend=backend)(TOKENS, use_cache=False).logits
    assert targets.count(torch.ops.precast.moe.default) == 1
    assert torch.equal(y, logits(model, use_cache=False))


def test_stacks_are_freed_unless_they_are_skipped_or_shared():
    model = tiny_mixture("qwen3_moe", num_hidden_layers=4)
    blocks = [layer.mlp for layer in model.model.layers]
    blocks[2].experts.down_proj = blocks[3].experts.down_proj
    stack, seen = weakref.ref(blocks[0].experts.gate_up_proj), []
    handle = blocks[0].experts.register_forward_hook(lambda module, *_: seen.append(module))
    quantize_model(model, skip=["layers.1.mlp.experts"])
    gc.collect()
    assert stack() is None
    assert list(experts_in(model)) == ["model.layers.0.mlp.experts"]
    logits(model)
    handle.remove()
    logits(model)
    assert seen == [blocks[0].experts]


def test_experts_alone_are_quantised_too(tmp_path):
    twin = tiny_mixture("mixtral")
    model = quantised(twin, skip=["self_attn", "lm_head"])
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(from_pretrained(tmp_path, **OPTIONS)), logits(model))
    bare = quantize_model(twin.model.layers[0].mlp.experts, "int4", 32, **OPTIONS)
    torch.testing.assert_close(bare.state_dict(), only_experts(model).state_dict())
    twin.model.layers[0].mlp.experts.down_proj.data[2, 0, 0] = torch.nan
    with pytest.raises(precast.InputError, match=r"mlp.experts': down_proj\[2\]: .* nan"):
        quantize_model(twin)


@pytest.mark.parametrize("kind", KINDS)
def test_separate_experts_keep_their_own_orders_and_scales(kind, tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128}
    tiny_mixture("qwen3_moe", **sizes).save_pretrained(tmp_path)
    floats = load_file(tmp_path / "model.safetensors")
    names = [key.removesuffix(".weight") for key in floats if ".experts." in key]
    odd = [name for name in names if ".1." in name or "2.down" in name]
    stored = Model(kind, dict.fromkeys(names, (128, 128)), odd=odd)
    values = {f"{name}.weight": torch.tensor(w).float() for name, w in stored.values.items()}
    rewrite(tmp_path, lambda tensors: tensors | values)
    twin = AutoModelForCausalLM.from_pretrained(tmp_path).model.layers[0].mlp.experts
    stored.tensors |= {key: t.numpy() for key, t in floats.items() if key not in values}
    config = tiny_mixture("qwen3_moe", **sizes).config.to_dict()
    model = from_pretrained(stored.save(tmp_path, **config), device="cpu")

    experts, is_wide = only_experts(model), "16" in KINDS[kind].format.rpartition("_")[2]
    assert experts.is_fused
    assert is_wide == (experts.activation == "bfloat16")
    x = torch.randn(9, 128, generator=torch.Generator().manual_seed(0))
    call = x, torch.arange(18).view(9, 2) % 4, x[:, :2].abs()
    with torch.no_grad():
        assert error(experts(*call), twin(*call)) < (0.01 if is_wide else 0.07)
    model.save_pretrained(tmp_path / "again")
    again = only_experts(from_pretrained(tmp_path / "again", device="cpu"))
    assert torch.equal(again(*call), experts(*call))
    if kind == "fp8 static":
        scales = [again.state_dict()[f"{e}.down_proj.input_scale"].item() for e in range(4)]
        assert scales == [2**-4, 2**-5, 2**-5, 2**-4]


def test_switch_transformers_separate_experts_are_fused(tmp_path, caplog):
    sizes = {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "expert_capacity": 3}
    twin = tiny_model("switch_transformers", AutoModelForSeq2SeqLM, d_kv=16, **sizes)
    twin.save_pretrained(tmp_path / "floats")
    options = OPTIONS | {"skip": ["router", "lm_head"]}
    loaded = from_pretrained(tmp_path / "floats", "int4", 32, **options)
    loaded.save_pretrained(tmp_path / "saved")
    x = torch.randn(1, 24, 64)  # more tokens than the experts have room for
    for model in (
        loaded,
        quantised(twin, **options),
        from_pretrained(tmp_path / "saved", **OPTIONS),
    ):
        (name, experts), _ = experts_in(model).items()
        assert experts.is_fused
        assert f"{name}.expert_3.wo.packed" in model.state_dict()
        model.load_state_dict(loaded.state_dict())
        with torch.no_grad():
            y, expected = (m.get_submodule(name.rpartition(".")[0])(x) for m in (model, twin))
        assert error(y, expected) < 0.002
        assert 0 < y.any(-1).sum() <= 12
    assert LOOPING not in caplog.text


def test_stacks_of_an_unknown_kind_stay_floats_with_a_warning(caplog):
    model = tiny_model("jetmoe", num_hidden_layers=1)
    quantised(model, skip=["input_linear", "output_linear"])
    assert not caplog.text
    quantised(model)
    assert "Leaving 4 weights of experts as floats, such as model.layers.0." in caplog.text


def test_separate_experts_that_the_model_calls_itself_get_one_warning(tmp_path, caplog):
    sizes = {"encoder_sparse_step": 1, "decoder_sparse_step": 1}
    (twin := tiny_model("nllb-moe", AutoModelForSeq2SeqLM, **sizes)).save_pretrained(tmp_path)
    quantised(twin, skip=["experts", "lm_head"])
    assert LOOPING not in caplog.text
    for convert in (lambda: quantised(twin), lambda: from_pretrained(tmp_path, **OPTIONS)):
        caplog.clear()
        convert()
        assert caplog.text.count(LOOPING) == 1
        assert "calls each expert of model.encoder.layers.0.ffn.experts: put a" in caplog.text


def test_experts_of_any_class_are_known_by_their_name(caplog):
    stacked = nn.ParameterDict({"up": torch.ones(2, 8, 8)})
    listed = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
    quantised(nn.Sequential(*(nn.ModuleDict({"experts": item}) for item in (stacked, listed))))
    assert "as floats, such as 0.experts.up" in caplog.text
    assert "calls each expert of 1.experts" in caplog.text


def gated(function):
    """The least of an expert module."""
    module = nn.Module()
    module.has_gate, module._apply_gate = True, lambda both: function(*both.float().chunk(2, -1))
    return module


def softly(values, limit):
    return limit * torch.tanh(values / limit)


silu = ACT2FN["silu"]
GATES = {
    ("silu", None, 1, 0): lambda g, u: silu(g) * u,
    ("silu", None, 1.702, 0): lambda g, u: ACT2FN["quick_gelu"](g) * u,
    ("gelu", None, 1, 0): lambda g, u: ACT2FN["gelu"](g) * u,
    ("gelu_tanh", None, 1, 0): lambda g, u: ACT2FN["gelu_pytorch_tanh"](g) * u,
    ("relu", None, 1, 0): lambda g, u: g.relu() * u,
    ("relu2", None, 1, 0): lambda g, u: g.relu() ** 2 * u,
    ("silu", 10, 1, 0): lambda g, u: silu(g.clamp(max=10)) * u.clamp(-10, 10),
    ("silu", 7, 1.702, 1): lambda g, u: silu(1.702 * g.clamp(max=7)) / 1.702 * (u.clamp(-7, 7) + 1),
    ("swiglustep", 7, 1, 0): lambda g, u: silu(g).clamp(max=7) * u.clamp(-7, 7),
    ("situ", 25, 4, 0): lambda g, u: softly(g, 4) * g.sigmoid() * softly(u, 25),
}


@pytest.mark.parametrize("formula", GATES, ids=str)
def test_a_gate_is_recognised(formula):
    assert tuple(find_formula(gated(GATES[formula]), 48).values()) == formula


@pytest.mark.parametrize(
    "function",
    [
        lambda g, u: ACT2FN["mish"](g) * u,
        lambda g, u: silu(u) * g,
        lambda g, u: silu(g) * u * 1.001,
        lambda g, u: silu(g) * u.clamp(-7, 7),
        lambda g, u: silu(g.clamp(max=1000)) * u,
        lambda g, u: silu(g.clamp(-3, 3)) * u.clamp(-3, 3),
        lambda g, u: silu(g) * u.flip(-1),
        lambda g, u: g * 0,
        lambda g, u: silu(g) * u * torch.ones(48, device="meta"),
    ],
)
def test_a_gate_that_differs_anywhere_is_not(function):
    assert find_formula(gated(function), 48) is None


def test_a_gate_with_learnt_values_is_not_trusted_to_stay_as_it_is():
    module = gated(lambda g, u: module.act_fn(g) * u)
    module.act_fn = nn.PReLU(init=0)
    assert find_formula(module, 48) is None


@pytest.mark.parametrize("model_type", ["qwen3_moe", "llama4_text"])
def test_an_unknown_gate_runs_unfused_with_a_warning(model_type, tmp_path, caplog):
    (twin := tiny_mixture(model_type, hidden_act="mish")).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, "int4", 32, **OPTIONS)
    assert "the kernels lack the activation function of" in caplog.text
    assert not (only_experts(model).is_fused or model.hf_quantizer.is_compileable)
    assert block_error(model, twin) < 0.002


def test_a_device_without_kernels_loops_and_warns_once(monkeypatch, caplog):
    sizes = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
    model = quantised(tiny_mixture("gpt_oss", **sizes))
    expected, state = logits(model), model.state_dict()

    def lacking(*arguments):
        raise precast.UnsupportedError("there are no kernels: build a pack")

    with monkeypatch.context() as patch:
        patch.setattr(_experts, "prepare_layer", lacking)
        looping = copy.deepcopy(model)
        looping.load_state_dict(state)
        assert not any(experts.is_fused for experts in experts_in(looping).values())
        assert caplog.text.count(LOOPING) == 1
        assert "because there are no kernels: build a pack" in caplog.text
        assert error(logits(looping), expected) < 0.002
        torch.testing.assert_close(looping.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(logits(copy.deepcopy(looping)), expected)


@pytest.mark.parametrize("hidden_act", ["silu", "mish"])
def test_a_norm_after_each_expert_and_slots_for_other_ranks(hidden_act):
    from transformers.models.muse_spark.modeling_muse_spark import MuseSparkExperts

    sizes = {"num_local_experts": 4, "moe_hidden_size": 64, "moe_intermediate_size": 128}
    config = {"hidden_act": hidden_act, "post_norm_eps": 1e-6, "_experts_implementation": "eager"}
    twin = MuseSparkExperts(SimpleNamespace(**sizes, **config))
    twin.load_state_dict(tiny_mixture("mixtral").model.layers[0].mlp.experts.state_dict(), False)
    for parameter in twin.post_expert_norm.parameters():
        parameter.data.uniform_(0.5, 2)
    x = torch.randn(9, 64)
    call = x, torch.arange(18).view(9, 2) % 5, x[:, :2].abs()
    experts = quantised(twin)
    assert experts.is_fused == (hidden_act == "silu")
    with torch.no_grad():
        assert error(experts(*call), twin(*call)) < 0.002
