"""Runs a whole vLLM engine, with the runner that it has for GPUs, on the CPU. Import it first.

Triton's interpreter runs that runner's kernels. In place of a captured graph, the model runs again
on the very tensors and metadata that the capture was given.
"""

import functools
import os
from types import SimpleNamespace
from unittest import mock

os.environ |= {
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # with which vLLM keeps Triton, although no driver is active
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}

from support import vllm_steps  # isort: skip

import torch
from triton.runtime import interpreter
from vllm import LLM
from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu_worker import Worker as GPUWorker
from vllm.v1.worker.worker_base import CompilationTimes


class Worker(CPUWorker):
    """It calls no compiled code of vLLM's."""

    __init__ = GPUWorker.__init__

    def determine_available_memory(self):
        self.model_runner._dummy_run(9, skip_attn=True, is_profile=True)
        return self.cache_config.kv_cache_memory_bytes

    def compile_or_warm_up_model(self):
        with mock.patch("vllm.v1.worker.gpu.model_runner.lock_workspace"):
            self.model_runner.capture_model()
        return CompilationTimes(0, 0)


def _capture(manager, create_forward_fn, *arguments, **options):
    for graph in manager._capture_descs[CUDAGraphMode.FULL]:
        replay = functools.partial(create_forward_fn(graph), CUDAGraphMode.NONE)
        manager.graphs[graph] = SimpleNamespace(replay=replay)
    manager._graphs_captured, manager.capture_stream = True, None


def _with_indices(patch_tensor):
    """NumPy no longer converts the interpreter's scalars, which have one axis, to integers."""

    def call(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    return call


@functools.cache
def _set_up():
    platform = type(current_platform)
    platform.check_and_update_config = mock.Mock()
    platform.support_static_graph_mode = mock.Mock(return_value=True)
    platform.get_global_graph_pool = mock.Mock()
    platform.get_attn_backend_cls = vllm_steps.chosen_backend
    CudaGraphManager.capture = _capture
    interpreter._patch_lang_tensor = _with_indices(interpreter._patch_lang_tensor)
    return vllm_steps.define_compiled_operators(torch.library.Library("_C", "FRAGMENT"))


def start_engine(folder, **options):
    _set_up()
    torch._dynamo.reset()
    compilation = {
        "mode": 3,
        "backend": "eager",
        "custom_ops": ["none"],
        "ir_enable_torch_wrap": True,
        "pass_config": {"fuse_norm_quant": False, "fuse_act_quant": False},
        "cudagraph_mode": "FULL_DECODE_ONLY",
    }
    usual = {"skip_tokenizer_init": True, "kv_cache_memory_bytes": 2**22, "block_size": 16}
    usual["max_model_len"] = 256
    return LLM(
        str(folder),
        worker_cls=f"{__name__}.Worker",
        compilation_config=compilation,
        async_scheduling=True,
        **usual | options,
    )
