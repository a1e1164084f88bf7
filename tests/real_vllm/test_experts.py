"""Layers of experts in one process of the real vLLM, against their dequantised weights."""

import json
import pickle
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from precast import InputError, UnsupportedError
from precast.integrations.vllm import _forecast
from support.expert_decoders import (
    gpt_oss_function,
    write_expert_decoder,
    write_gpt_oss,
)
from support.expert_models import PROJECTIONS, Experts, assert_close, expected, random_call
from support.quantized_models import KINDS
from support.vllm_process import (
    engine_config,
    experts_in,
    load_model,
    quantization_config,
    run_experts,
)

OURS = "PrecastMoEMethod"
pytestmark = pytest.mark.usefixtures("one_rank")


def method_of(runner):
    return type(runner.routed_experts.quant_method).__name__


def config_for(folder, case):
    config = engine_config(folder, str(case.call[0].dtype).removeprefix("torch."))
    config.quant_config = pickle.loads(pickle.dumps(config.quant_config))  # as a worker gets it
    return config


def check_model(config, case):
    runner = experts_in(model := load_model(config))
    assert method_of(runner) == OURS
    assert_close(run_experts(runner, config, *case.call), case.right, case.activation)
    return model


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *(("qwen3_moe", kind) for kind in KINDS),
        ("mixtral", "gptq act-order"),
        ("olmoe", "gptq act-order"),
    ],
)
def test_a_decoders_experts(tmp_path, log, family, kind):
    case = write_expert_decoder(tmp_path, family, kind)
    check_model(config_for(tmp_path, case), case)
    assert log() == []


def test_stacks_of_fp8_blocks(tmp_path):
    case = write_expert_decoder(tmp_path, "qwen3_moe", "fp8 blocks", stacked=True)
    check_model(config_for(tmp_path, case), case)


def test_gpt_oss(tmp_path, log):
    case = write_gpt_oss(tmp_path)
    check_model(config_for(tmp_path, case), case)
    assert log() == []


def test_modelopts_settings_in_a_file_of_their_own(tmp_path):
    case = write_expert_decoder(tmp_path, "qwen3_moe", "modelopt fp8")
    config = json.loads((tmp_path / "config.json").read_text())
    del config["quantization_config"]
    settings = {"quant_algo": "FP8", "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
    side = {"producer": {"name": "modelopt", "version": "0.35.0"}, "quantization": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(side))
    check_model(config_for(tmp_path, case), case)


@pytest.mark.parametrize(("dtype", "stacked"), [(None, False), ("int4", True), ("nvfp4", False)])
def test_float_experts_are_quantised_as_they_load(tmp_path, log, dtype, stacked):
    options = {"stacked": stacked, "rounding": dtype or "int8"}
    case = write_expert_decoder(tmp_path, "qwen3_moe", "awq g64", **options)
    config = config_for(tmp_path, case)
    config.additional_config |= {"precast": {"dtype": dtype}} if dtype else {}
    check_model(config, case)
    assert log() == []


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_vllms_reloading_reaches_the_experts(tmp_path, monkeypatch, mode):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator

    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    case = write_expert_decoder(tmp_path, "qwen3_moe", "gptq act-order")
    model = check_model(config := config_for(tmp_path, case), case)
    new = write_expert_decoder(tmp_path, "qwen3_moe", "gptq act-order", seed=1)
    with set_current_vllm_config(config):
        tensors = load_file(tmp_path / "model.safetensors").items()
        reload_weights_from_iterator(config, model, tensors, is_checkpoint_format=True)
    assert_close(run_experts(experts_in(model), config, *new.call), new.right, new.activation)


def test_dummy_experts_are_refused(tmp_path):
    config = config_for(tmp_path, write_gpt_oss(tmp_path))
    config.load_config.load_format = "dummy"
    with pytest.raises(InputError, match=r"mlp\.experts was loaded.*use a load_format"):
        load_model(config)


def make_layer(model, folder, config=None, **options):
    """Gives vLLM's runner for the model's experts, and the config that knows of it."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory

    config = config or engine_config(None)
    with set_current_vllm_config(config):
        runner = FusedMoEFactory(
            num_experts=model.count,
            top_k=options.pop("top_k", 2),
            hidden_size=model.hidden,
            intermediate_size=options.pop("intermediate_size", model.inner),
            params_dtype=getattr(torch, model.kind.dtype),
            quant_config=quantization_config(model.save(folder)),
            prefix=model.prefix,
            has_bias=model.biases is not None,
            **options,
        )
    return runner, config


def run_layer(model, folder, top_k=2, **options):
    """Gives the call, and its result."""
    runner, config = make_layer(model, folder, top_k=top_k, **options)
    tensors = load_file(folder / "model.safetensors")
    list(runner.load_weights((n.removeprefix(f"{model.prefix}."), t) for n, t in tensors.items()))
    runner.routed_experts.quant_method.process_weights_after_loading(runner.routed_experts)
    x, ids, weights = random_call(9, model.hidden, model.count, torch.float16, top_k)
    call = 8 * x, ids, weights  # so that many values pass the limits
    assert method_of(runner) == OURS
    return call, run_experts(runner, config, *call)


def small_experts(kind="awq g64", **options):
    return Experts(kind, hidden=128, inner=128, prefix="mlp.experts", **options)


def _gated(function):
    return lambda values: function(*values.chunk(2, dim=-1))


def _vllms(name, *arguments, **options):
    """The plain torch of one of vLLM's own activation layers."""

    def apply(values):
        from vllm.model_executor.layers import activation

        return getattr(activation, name)(*arguments, **options).forward_native(values)

    return apply


GATED = [
    ("silu", {}, _vllms("SiluAndMul")),
    ("silu", {"swiglu_limit": 1.5}, _vllms("SiluAndMulWithClamp", 1.5)),
    ("gelu", {}, _vllms("GeluAndMul")),
    ("gelu_pytorch_tanh", {}, _vllms("GeluAndMul", "tanh")),
    ("relu2", {}, _gated(lambda gate, up: functional.relu(gate) ** 2 * up)),
    ("swiglustep", {}, _vllms("SwigluStepAndMul")),
    ("swiglustep", {"swiglu_limit": 1.5}, _vllms("SwigluStepAndMul", 1.5)),
    ("situ", {"activation_situ_beta": 2.0}, _vllms("SituAndMul", 2.0)),
    (
        "situ",
        {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 1.5},
        _vllms("SituAndMul", 4.0, 1.5),
    ),
    (
        "swigluoai_uninterleave",
        {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0},
        gpt_oss_function,
    ),
]
UNGATED = {
    "silu_no_mul": functional.silu,
    "gelu_no_mul": functional.gelu,
    "gelu_tanh_no_mul": lambda values: functional.gelu(values, approximate="tanh"),
    "relu2_no_mul": lambda values: functional.relu(values) ** 2,
}


def test_every_activation_of_vllms_has_a_test():
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    names = [*(name for name, _, _ in GATED), *UNGATED, "swigluoai"]
    assert set(map(MoEActivation.from_str, names)) == set(MoEActivation)


@pytest.mark.parametrize(("name", "options", "function"), GATED)
def test_gated_activations(tmp_path, name, options, function):
    model = small_experts().add_biases()
    call, y = run_layer(model, tmp_path, activation=name, **options)
    assert_close(y, expected(*call, model.stacks, model.biases, function), "float16")


@pytest.mark.parametrize("name", UNGATED)
def test_activations_without_a_gate(tmp_path, name):
    from vllm.platforms import current_platform

    model, names = small_experts(names=PROJECTIONS[1:]), ("up_proj", "down_proj", None)
    with mock.patch.object(type(current_platform), "is_xpu", return_value=True):  # not on a CPU
        call, y = run_layer(model, tmp_path, activation=name, ckpt_names=names)
    assert_close(y, expected(*call, model.stacks, function=UNGATED[name]), "float16")


def test_a_loader_may_hand_over_all_the_experts_at_once_as_llama_4s_does(tmp_path):
    model = small_experts()
    runner, config = make_layer(model, tmp_path)
    layer, tensors = runner.routed_experts, load_file(tmp_path / "model.safetensors")
    for projection, shard in zip(PROJECTIONS, ("w1", "w3", "w2"), strict=True):
        for suffix in ("qweight", "qzeros", "scales"):
            stack = [tensors[f"mlp.experts.{e}.{projection}.{suffix}"] for e in range(model.count)]
            name = f"{'w2' if shard == 'w2' else 'w13'}_{suffix}"
            parameter = getattr(layer, name)
            parameter.weight_loader(parameter, torch.stack(stack), name, shard, expert_id=0)
    call = random_call(9, model.hidden, model.count, torch.float16)
    assert_close(run_experts(runner, config, *call), expected(*call, model.stacks), "float16")


def test_the_routers_weight_on_the_input(tmp_path):
    model = small_experts()
    call, y = run_layer(model, tmp_path, top_k=1, apply_router_weight_on_input=True)
    assert_close(y, expected(*call, model.stacks, on_input=True), "float16")


def test_shared_experts_are_added_once(tmp_path):
    model = small_experts()
    call, y = run_layer(model, tmp_path, shared_experts=torch.nn.Tanh())
    assert_close(y, expected(*call, model.stacks) + call[0].double().tanh(), "float16")


@pytest.mark.parametrize("setting", ["0", "1"])
def test_batch_invariance_follows_vllms_setting(tmp_path, monkeypatch, setting):
    config = engine_config(None)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", setting)
    runner, _ = make_layer(small_experts(), tmp_path, config)
    assert runner.routed_experts.quant_method.experts._settings.batch_invariant == int(setting)


def test_experts_keep_16_bit_activations_where_only_those_have_kernels(tmp_path, log, monkeypatch):
    def check_pair(parts, activation, group_size):
        if activation == "fp8_e4m3":
            raise UnsupportedError("there are no such kernels")

    monkeypatch.setattr(_forecast, "check_pair", check_pair)
    case = write_expert_decoder(tmp_path, "qwen3_moe", "fp8 blocks")
    check_model(config_for(tmp_path, case), case._replace(activation="bfloat16"))
    (message,) = log()
    assert "keeps the experts' activations in bfloat16, not the checkpoint's fp8_e4m3" in message


@pytest.fixture
def vllms_gptq(monkeypatch):
    """vLLM's method for GPTQ's experts, less its kernels, which the wheel lacks for a CPU."""
    from vllm.model_executor.layers.quantization import auto_gptq

    chosen = auto_gptq.WNA16MoEBackend.MARLIN, None
    monkeypatch.setattr(auto_gptq, "select_wna16_moe_backend", lambda *_, **__: chosen)
    monkeypatch.setattr(auto_gptq.AutoGPTQMoEMethod, "process_weights_after_loading", mock.Mock())
    monkeypatch.setattr(auto_gptq.AutoGPTQMoEMethod, "supports_eplb", True)
    padding = "vllm.model_executor.layers.fused_moe.all2all_utils.maybe_roundup_layer_hidden_size"
    monkeypatch.setattr(padding, lambda size, *_: size)  # which would ask DeepEP
    return "AutoGPTQMoEMethod"


@pytest.fixture
def no_kernels(monkeypatch):
    refusal = UnsupportedError("there are no kernels for these experts")
    monkeypatch.setattr(_forecast, "check_pair", mock.Mock(side_effect=refusal))


def _exchange_through_deepep(moe):
    parallel = moe.moe_parallel_config
    parallel.use_ep, parallel.sp_size, parallel.all2all_backend = True, 2, "deepep_v2"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda moe: setattr(moe, "moe_backend", "marlin"), "moe_backend asks for vLLM's marlin"),
        (lambda moe: setattr(moe, "is_lora_enabled", True), "LoRA"),
        (lambda moe: setattr(moe.moe_parallel_config, "enable_eplb", True), "load balancing"),
        (_exchange_through_deepep, "all2all_backend is deepep_v2"),
        (lambda moe: setattr(moe, "intermediate_size", 256), "wider or narrower"),
    ],
)
def test_what_precast_cannot_serve_goes_to_vllm_with_one_warning(
    tmp_path, log, vllms_gptq, change, reason
):
    from vllm.model_executor.layers.fused_moe import FusedMoEConfig

    class Changed(FusedMoEConfig):
        def __post_init__(self):
            super().__post_init__()
            change(self)

    for _ in range(2):
        runner, _ = make_layer(small_experts("gptq"), tmp_path, moe_config_cls=Changed)
        assert method_of(runner) == vllms_gptq
    (message,) = log()
    assert message.startswith("Precast leaves RoutedExperts layers to vLLM's own method")
    assert reason in message


def test_a_model_loads_with_vllms_method_where_kernels_are_missing(
    tmp_path, log, vllms_gptq, no_kernels
):
    case = write_expert_decoder(tmp_path, "qwen3_moe", "gptq")
    runner = experts_in(load_model(config_for(tmp_path, case)))
    assert method_of(runner) == vllms_gptq
    stored = load_file(tmp_path / "model.safetensors")
    codes = stored["model.layers.0.mlp.experts.3.down_proj.qweight"]
    assert torch.equal(runner.routed_experts.w2_qweight[3], codes)
    (message,) = log()
    assert message.endswith("there are no kernels for these experts")


def test_a_layer_that_went_to_vllm_ignores_the_column_orders_that_others_need(
    tmp_path, vllms_gptq, no_kernels
):
    runner, _ = make_layer(model := small_experts("gptq"), tmp_path)
    order = torch.tensor(model.tensors["mlp.experts.0.up_proj.g_idx"])
    assert list(runner.load_weights([("0.up_proj.g_idx", order)])) == []


def test_gpt_oss_loads_with_vllms_method_where_kernels_are_missing(
    tmp_path, log, no_kernels, monkeypatch
):
    from vllm.model_executor.layers.quantization import mxfp4

    chosen = mxfp4.Mxfp4MoeBackend.MARLIN, None
    monkeypatch.setattr(mxfp4, "select_mxfp4_moe_backend", lambda *_, **__: chosen)
    monkeypatch.setattr(mxfp4.GptOssMxfp4MoEMethod, "process_weights_after_loading", mock.Mock())
    runner = experts_in(load_model(config_for(tmp_path, write_gpt_oss(tmp_path))))
    assert method_of(runner) == "GptOssMxfp4MoEMethod"
    blocks = load_file(tmp_path / "model.safetensors")[
        "model.layers.0.mlp.experts.down_proj_blocks"
    ]
    assert torch.equal(runner.routed_experts.w2_weight[:, :256, :112], blocks.flatten(2))
    assert len(log()) == 1


def test_float_experts_without_kernels_stay_floats(tmp_path, log, no_kernels, monkeypatch):
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as plain

    chosen = plain.UnquantizedMoeBackend.TRITON, None
    monkeypatch.setattr(plain, "select_unquantized_moe_backend", lambda *_, **__: chosen)
    monkeypatch.setattr(
        plain.UnquantizedFusedMoEMethod, "process_weights_after_loading", mock.Mock()
    )
    case = write_expert_decoder(tmp_path, "qwen3_moe", "awq g64", rounding="int8")
    runner = experts_in(load_model(config_for(tmp_path, case)))
    assert method_of(runner) == "UnquantizedFusedMoEMethod"
    (message,) = log()
    assert message.startswith("Precast leaves RoutedExperts layers unquantised: there are no")


def test_experts_that_vllm_refuses_too(tmp_path, no_kernels):
    message = r"RoutedExperts mlp\.experts \(there are no kernels.*and vLLM refuses"
    with pytest.raises(UnsupportedError, match=message):
        make_layer(small_experts("gptq 3-bit"), tmp_path)


def test_experts_that_vllm_has_no_kernels_for_either(tmp_path, no_kernels, monkeypatch):
    from vllm.model_executor.layers.quantization import auto_gptq

    failing = mock.Mock(side_effect=NotImplementedError("no backend fits"))
    monkeypatch.setattr(auto_gptq, "select_wna16_moe_backend", failing)
    with pytest.raises(UnsupportedError, match=r"no kernels.*nor can vLLM: no backend fits"):
        make_layer(small_experts("gptq"), tmp_path)
