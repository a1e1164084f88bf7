"""The attention backend and the small kernels in vLLM's real models, against transformers'."""

import copy
import json
import pickle
import re
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

from precast import UnsupportedError, quantize
from precast.integrations.vllm._attention import layer as layer_attention
from support import ROOT
from support.attention_oracle import roundoff
from support.tiny_decoders import TOKENS, write_decoder
from support.vllm_steps import Runner, backend_config, with_backends

LAYERS = 2
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 64,
    "max_position_embeddings": 128,
    "initializer_range": 0.06,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
BFLOAT16 = {"dtype": "bfloat16"}
FIRST, SECOND = torch.randint(3, 64, (2, 40), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def backends(one_rank):
    torch._dynamo.reset()
    with with_backends():
        yield


@pytest.fixture
def calls(monkeypatch):
    """The keywords of each call of `attention`, and None for each of `rope`."""
    found = []

    def watch(name):
        function = getattr(layer_attention, name)

        def call(*arguments, **options):
            found.append(options if name == "attention" else None)
            function(*arguments, **options)

        monkeypatch.setattr(layer_attention, name, call)

    watch("attention"), watch("rope")
    return found


def write_model(folder, family, maker=transformers.AutoModelForCausalLM, rounds=False, **settings):
    """Gives transformers' last hidden states for FIRST and SECOND, computed in float32."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    with mock.patch("vllm.config.vllm._current_vllm_config", None):  # so that vLLM leaves it alone
        model = maker.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:
                weight += 0.3 * torch.randn_like(weight)
            weight.copy_(weight.half().bfloat16())
        copy.deepcopy(model).bfloat16().save_pretrained(folder)
        for name, weight in model.named_parameters():
            if rounds and name.endswith("_proj.weight"):
                weight.copy_(torch.tensor(quantize(weight, "int8", 128).dequantize()))
        return model.base_model(torch.stack([FIRST, SECOND])).last_hidden_state


def in_steps(runner):
    """Chunks of prompts, and single tokens, in mixed and padded batches."""
    first, second = [7, 2, 9], [4, 1, 5]
    (a,) = runner.step((first, 0, FIRST[:30]), padding=2)
    b, c = runner.step((first, 30, FIRST[30:31]), (second, 0, SECOND[:39]))
    d, e = runner.step((second, 39, SECOND[39:]), (first, 31, FIRST[31:32]), is_prefilling=False)
    (f,) = runner.step((first, 32, FIRST[32:]))
    return torch.stack([torch.cat([a, b, e, f]), torch.cat([c, d])])


def assert_states(found, right):
    """About twenty steps in each layer round to 16 bits."""
    assert (found - right).abs().max() < LAYERS * 20 * roundoff(found.dtype) * right.std()


def operators_in(folder):
    (graph,) = folder.rglob("computation_graph.py")
    return Counter(re.findall(r"= torch\.ops\.\w+\.(\w+)", graph.read_text()))


# The last three are how many of a layer's rotations, norms and gated activations become ours.
FAMILIES = {
    "Llama": ("llama", {}, {}, 1, 2, 1),
    "YaRN": ("qwen2", {"rope_parameters": YARN | {"rope_theta": 1e4}}, {}, 1, 2, 1),
    "half of a head": ("phi3", {"partial_rotary_factor": 0.5}, {}, 1, 2, 1),
    "a window": ("mistral", {"sliding_window": 20}, {}, 1, 2, 1),
    "norms of heads": ("qwen3", {}, {}, 1, 2, 1),
    "those through transformers": ("qwen3", {}, {"model_impl": "transformers"}, 1, 2, 1),
    "a soft cap": ("gemma2", {"attn_logit_softcapping": 0.2}, BFLOAT16, 1, 0, 1),
    "neighbours that pair": ("glm4", {}, BFLOAT16, 1, 0, 1),
    "too little of a head": ("phi3", {"partial_rotary_factor": 0.125}, {}, 0, 2, 1),
}


@pytest.mark.parametrize("case", FAMILIES)
def test_a_rewritten_model(tmp_path, calls, case):
    family, settings, options, rotations, norms, gates = FAMILIES[case]
    right = write_model(tmp_path, family, rounds=True, **settings)
    cache = {"enable_prefix_caching": False, "sliding_window": settings.get("sliding_window")}
    runner = Runner(backend_config(tmp_path, "eager", "precast", cache, **options))
    assert_states(in_steps(runner), right)
    found = operators_in(tmp_path)
    assert found["precast_attention"] == rotations * LAYERS
    assert found["precast_norm"] == norms * LAYERS
    assert found["gated_matmul"] + found["gated_activation"] == gates * LAYERS
    if family not in ("phi3", "glm4"):  # whose gate and up projection are a single shard
        assert found["gated_activation"] == 0
    assert len(calls) == 4 * LAYERS, "each layer's cache is written by its one call"
    assert [call["max_queries"] for call in calls[::LAYERS]] == [30, 39, 1, 8]
    if rotations:
        assert len({id(call["rotary"].table) for call in calls}) == 1
        assert all((call["rotary"].q_norm is not None) == (family == "qwen3") for call in calls)


@pytest.mark.parametrize("compiler", [None, "eager"])
def test_a_float_model(tmp_path, compiler):
    right = write_model(tmp_path, "llama")
    assert_states(in_steps(Runner(backend_config(tmp_path, compiler))), right)
    if compiler:
        assert operators_in(tmp_path)["precast_norm"] == 2 * LAYERS
        assert operators_in(tmp_path)["gated_activation"] == LAYERS


def test_an_unknown_activation_gets_the_sorted_product(tmp_path):
    right = write_model(tmp_path, "llama", rounds=True, hidden_act="relu")
    assert_states(in_steps(Runner(backend_config(tmp_path, "eager", "precast"))), right)
    assert operators_in(tmp_path)["gated_matmul"] == 0


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_inductor_adds_no_kernel_after_the_first_norm(tmp_path, family):
    from torch._inductor.utils import run_and_get_code

    right = write_model(tmp_path, family, rounds=True)
    config = backend_config(tmp_path, "inductor", "precast")
    runner, pieces = run_and_get_code(Runner, config)
    assert_states(in_steps(runner), right)
    launch = r"^ +(?:\w+ = )?(?:torch\.ops\.\w+\.)?(cpp_fused|matmul|precast_\w+|gated_\w+|\w*copy)"
    launches = [re.findall(launch, piece, re.MULTILINE) for piece in pieces]
    layer = ["matmul", "precast_norm", "gated_matmul", "matmul", "precast_norm"]
    assert launches == [["cpp_fused", "matmul"], [*layer, "matmul"], layer]
    assert not any('"dependent_launch":false' in piece for piece in pieces)
    assert operators_in(tmp_path)["precast_attention"] == LAYERS


def test_a_cached_graph_is_loaded_with_its_rewriting(tmp_path, calls):
    from vllm.compilation.counter import compilation_counter

    right = write_model(tmp_path, "mistral", rounds=True)
    cache = {"enable_prefix_caching": False}
    Runner(backend_config(tmp_path, "inductor", "precast", cache))
    torch._dynamo.reset()
    with compilation_counter.expect(num_aot_artifacts_loaded=1):
        runner = Runner(backend_config(tmp_path, "inductor", "precast", cache))
    assert_states(in_steps(runner), right)
    assert all(call["rotary"] is not None for call in calls)


@pytest.mark.parametrize("kind", ["compressed int8", "fp8 blocks"])
def test_a_norm_rounds_for_the_next_matmul(tmp_path, kind):
    write_decoder(tmp_path, "mistral", kind)
    config = json.loads((tmp_path / "config.json").read_text()) | {"max_position_embeddings": 128}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (found,), (right,) = (
        Runner(backend_config(tmp_path, compiler, "precast")).step(([1], 0, TOKENS))
        for compiler in ("eager", None)
    )
    assert operators_in(tmp_path)["precast_narrow_norm"] == 1
    assert (found - right).std() < 2**-5 * right.std()


@pytest.mark.parametrize(("name", "bits"), [("fp8", 3), ("fp8_e5m2", 2)])
def test_an_fp8_cache_with_a_scale_for_each_head(tmp_path, name, bits):
    right = write_model(tmp_path, "mistral")
    runner = Runner(backend_config(tmp_path, cache={"cache_dtype": name}))
    for layer in runner.layers.values():
        layer._k_scale, layer._v_scale = torch.tensor([0.05, 0.3]), torch.tensor(0.1)
    error = (in_steps(runner) - right).std() / right.std()
    assert 2.0 ** -(bits + 5) < error < 2.0**-bits


def test_a_prompt_that_reads_keys_of_the_same_step_has_them_stored_first(tmp_path, calls):
    right = write_model(tmp_path, "llama")[0]
    runner = Runner(backend_config(tmp_path, "eager", cache={"enable_prefix_caching": True}))
    runner.step(([3], 0, FIRST[:15]))
    calls.clear()
    reader, writer = runner.step(([3, 5], 16, FIRST[16:17]), ([3], 15, FIRST[15:16]))
    assert_states(torch.cat([writer, reader]), right[15:17])
    assert [call and "new_k" in call for call in calls] == [None, False] * LAYERS
    calls.clear()
    runner.step(([3, 5], 17, FIRST[17:18]), ([3, 6], 16, FIRST[16:17]), is_prefilling=False)
    assert ["new_k" in call for call in calls] == [True] * LAYERS


@pytest.mark.parametrize(
    ("computed", "caches_prefixes", "replays"),
    [([20, 20], True, True), ([20, 16], False, True), ([16], True, True), ([20, 16], True, False)],
)
def test_such_a_prompt_replays_no_graph_for_decoding(tmp_path, computed, caches_prefixes, replays):
    import numpy as np
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    write_model(tmp_path, "mistral")
    Runner(backend_config(tmp_path)).step(([1], 0, TOKENS))
    names = {str(index): index for index in range(len(computed))}
    runner = SimpleNamespace(
        cache_config=SimpleNamespace(enable_prefix_caching=caches_prefixes),
        req_states=SimpleNamespace(
            req_id_to_index=names,
            prefill_len=SimpleNamespace(np=np.array([17, 17])),
            num_computed_prefill_tokens=np.array(computed),
        ),
        decode_query_len=1,
        use_pp=False,
        pcp_manager=None,
    )
    scheduled = SimpleNamespace(
        num_scheduled_tokens=dict.fromkeys(names, 1),
        total_num_scheduled_tokens=len(names),
        scheduled_spec_decode_tokens={},
    )
    batch, uniform_tokens = GPUModelRunner.gather_batch_req_state(runner, scheduled, False)
    assert (batch.decode_graph_eligible, uniform_tokens) == (replays, 1 if replays else None)


def test_a_drafters_layers_store_in_the_slots_that_it_chose(tmp_path, calls):
    right = write_model(tmp_path, "mistral")
    runner = Runner(backend_config(tmp_path))
    for layer in runner.layers.values():
        layer.is_draft_layer = True
    assert_states(in_steps(runner), right)
    assert calls[::2] == [None] * 4 * LAYERS


@pytest.mark.parametrize("is_invariant", ["0", "1"])
def test_an_encoder(tmp_path, monkeypatch, calls, is_invariant):
    from vllm import envs

    right = write_model(tmp_path, "bert", transformers.AutoModel)
    config = backend_config(tmp_path, runner="pooling")
    monkeypatch.setattr(envs, "VLLM_BATCH_INVARIANT", is_invariant == "1", raising=False)
    runner = Runner(config)
    found = runner.step(([0], 0, FIRST), ([0], 0, FIRST[:7]), ([0], 0, SECOND), padding=3)
    assert_states(torch.stack(found[::2]), right)
    assert {call["batch_invariant"] for call in calls} == {is_invariant == "1"}


@pytest.mark.parametrize(
    ("family", "settings", "cache", "error", "message"),
    [
        ("mistral", {"head_dim": 80}, "auto", ValueError, "head_size not supported"),
        ("mistral", {}, "int8_per_token_head", ValueError, "kv_cache_dtype not supported"),
        ("bloom", {}, "auto", UnsupportedError, "needs ALiBi.*leave out --attention-backend"),
    ],
)
def test_what_it_lacks_is_refused(tmp_path, family, settings, cache, error, message):
    write_model(tmp_path, family, **settings)
    with pytest.raises(error, match=message):
        Runner(backend_config(tmp_path, cache={"cache_dtype": cache}))


def test_the_command_line_takes_its_name_and_a_spawned_process_can_read_that():
    from vllm.config import AttentionConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    name = parser.parse_args(["--attention-backend", "precast"]).attention_backend
    program = "from support import vllm_process; import pickle, sys; "
    program += "assert pickle.load(sys.stdin.buffer).backend.name == 'PRECAST'"
    pickled = pickle.dumps(AttentionConfig(backend=name))
    subprocess.run([sys.executable, "-c", program], input=pickled, cwd=ROOT / "tests", check=True)
