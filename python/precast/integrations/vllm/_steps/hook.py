"""Puts the shortcuts into vLLM's runner, for the engines whose settings they hold for."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from vllm.config import CUDAGraphMode
from vllm.logger import init_logger
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from precast.integrations.vllm._attention.naming import register_backend
from precast.integrations.vllm._steps.greedy import can_sample, sample_greedily
from precast.integrations.vllm._steps.inputs import forgetting, repeat_inputs

_SERVED: WeakSet[Any] = WeakSet()  # runners, and their models' states

_log = init_logger("vllm.precast")


def install_shortcuts() -> None:
    """Other engines of the process keep vLLM's own steps."""
    GPUModelRunner.initialize_kv_cache = _with_choosing(GPUModelRunner.initialize_kv_cache)
    InputBatch.make_dummy = classmethod(forgetting(InputBatch.make_dummy.__func__))
    _divert(GPUModelRunner, "prepare_inputs", repeat_inputs)
    _divert(GPUModelRunner, "sample", sample_greedily)
    _divert(DefaultModelState, "prepare_attn", _skip_metadata)


def _divert(owner: type, name: str, shortcut: Callable[..., Any]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def call(instance: Any, *arguments: Any, **options: Any) -> Any:
        if instance in _SERVED:
            return shortcut(method, instance, *arguments, **options)
        return method(instance, *arguments, **options)

    setattr(owner, name, call)


def _with_choosing(initialize: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialize)
    def call(runner: Any, *arguments: Any, **options: Any) -> None:
        initialize(runner, *arguments, **options)
        if runner.vllm_config.attention_config.backend is not register_backend():
            return
        if obstacles := _obstacles_in(runner):
            _log.info_once("Decoding steps stay vLLM's own, with %s", " and ".join(obstacles))
        else:
            _SERVED.update((runner, runner.model_state))
            _log.info_once("Precast shortens the host's work in decoding steps")

    return call


def _obstacles_in(runner: Any) -> list[str]:
    config, ours = runner.vllm_config, register_backend().get_class()
    backends = {group.backend for groups in runner.attn_groups for group in groups}
    found = {
        "speculative decoding": config.speculative_config is not None,
        "a KV connector": config.kv_transfer_config is not None,
        "LoRA": config.lora_config is not None,
        "pipeline parallelism": runner.use_pp,
        "data parallelism": runner.dp_size > 1,
        "microbatches": runner.ubatch_runner is not None,
        "fast prefill over a shared cache": runner.fast_prefill is not None,
        "this kind of model": type(runner.model_state) is not DefaultModelState,
        "layers of another backend": backends != {ours},
        'no pack built with `kind = "sample"` for this GPU': not can_sample(runner),
    }
    return [name for name, is_there in found.items() if is_there]


def _skip_metadata(
    prepare: Callable[..., Any], state: Any, batch: Any, mode: Any, *arguments: Any, **options: Any
) -> Any:
    """A whole graph reads vLLM's own tensors, so nothing looks at its step's metadata."""
    if mode == CUDAGraphMode.FULL:
        return {}
    return prepare(state, batch, mode, *arguments, **options)
