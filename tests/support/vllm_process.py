"""Sets a process up to run vLLM's layers and model loader on the CPU. Import it before vLLM.

vLLM's wheel has no attention kernel for a CPU, so torch's takes its place.
"""

import contextlib
import functools
import json
import os
import socket
import sys
from unittest import mock

import torch

from support.tiny_decoders import attend

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    # Nothing leaves this machine, and without an address vLLM would probe the network for its own.
    **dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP"), "127.0.0.1"),
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "VLLM_DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1"),
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CACHE_ROOT": f"{sys.prefix}/vllm-cache",
}


def _stay_on_loopback(event, arguments):
    if event in ("socket.connect", "socket.bind") and arguments[0].family != socket.AF_UNIX:
        assert arguments[1][0] in ("127.0.0.1", "::1"), f"{event} {arguments[1]}"


sys.addaudithook(_stay_on_loopback)
torch.set_num_threads(1)  # there may be more ranks than cores


def _attend(layer, query, key, value, *arguments, **keywords):
    return attend(query, key, value, layer.head_size)


@functools.cache
def own_attention():
    """The method that `as_rank` replaces."""
    from vllm.model_executor.layers.attention import Attention

    return Attention.forward


def _route(router, hidden_states, router_logits, *arguments, **keywords):
    """The logits are the weights themselves, so that a test chooses the routing."""
    weights, ids = router_logits.float().topk(router.top_k)
    return weights, ids.int()


@contextlib.contextmanager
def as_rank(rank, world, folder):
    """The ranks meet through a file in `folder`, and then talk through gloo."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    own_attention()
    with (
        mock.patch.object(type(current_platform), "check_and_update_config"),  # it wants Triton
        mock.patch("torch.accelerator.empty_cache"),
        mock.patch.object(Attention, "forward", _attend),
        mock.patch.object(CPURouter, "_compute_routing", _route),
    ):
        with set_current_vllm_config(engine_config(None, world=world)):
            store = f"file://{folder}/store"
            distributed.init_distributed_environment(world, rank, store, rank, "gloo")
            distributed.initialize_model_parallel(world)
            yield
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


def engine_config(folder, dtype="float16", world=1, quantization="precast", parallel=(), **options):
    from vllm import config

    parts = {
        "device_config": config.DeviceConfig("cpu"),
        "compilation_config": config.CompilationConfig(mode=0, custom_ops=["none"]),
        "parallel_config": config.ParallelConfig(
            tensor_parallel_size=world, distributed_executor_backend="mp", **dict(parallel)
        ),
    }
    if folder:
        parts["model_config"] = config.ModelConfig(
            str(folder), dtype=dtype, quantization=quantization, skip_tokenizer_init=True, **options
        )
    return config.VllmConfig(**parts)


def quantization_config(folder, name="precast"):
    """For a checkpoint that is no whole model."""
    from vllm.model_executor.layers.quantization import get_quantization_config

    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    config = get_quantization_config(name).from_config(settings)
    config.maybe_update_config(str(folder))
    return config


def load_layer(layer, name, tensors):
    from vllm.model_executor.models.utils import AutoWeightsLoader

    model = torch.nn.Module()
    model.layer = layer
    weights = ((key.replace(name, "layer"), tensor) for key, tensor in tensors.items())
    AutoWeightsLoader(model).load_weights(weights)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def load_model(config):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    with set_current_vllm_config(config):
        return get_model(vllm_config=config)


def experts_in(model):
    """The runner of a model's only layer of experts."""
    from vllm.model_executor.layers.fused_moe import MoERunner

    (runner,) = (module for module in model.modules() if isinstance(module, MoERunner))
    return runner


def run_experts(runner, config, x, ids, weights):
    """Through the runner, and so with the shared experts and the sum over ranks."""
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context

    scores = weights.new_zeros(len(x), runner.moe_config.num_experts).scatter(
        1, ids.long(), weights
    )
    runner.gate = None  # or else it would make scores of its own
    with set_current_vllm_config(config), set_forward_context(None, config), torch.no_grad():
        return type(runner).forward(runner, x, scores)


def logits(model, config, tokens):
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context

    with set_current_vllm_config(config), set_forward_context(None, config), torch.no_grad():
        return model.compute_logits(model(tokens, torch.arange(len(tokens))))
