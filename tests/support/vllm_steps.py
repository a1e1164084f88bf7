"""Runs vLLM's models on the CPU with Precast's attention backend, a step at a time.

vLLM's own runner needs compiled code that its wheel lacks for a CPU. This one makes the same calls.
"""

import contextlib
import itertools
import os
from unittest import mock

import torch

from support import vllm_process

PAGE, PAGES, LONGEST = 16, 24, 96
# One of vLLM's passes compares each operator that writes with these, which only a GPU's build has.
_COMPILED_OPERATORS = """rotary_embedding fused_add_rms_norm fused_add_rms_norm_static_fp8_quant
rms_norm_dynamic_per_token_quant rms_norm rms_norm_static_fp8_quant silu_and_mul silu_and_mul_quant
fused_qk_norm_rope"""


def chosen_backend(platform, selected, attn_selector_config, num_heads=None):
    """As vLLM chooses on a GPU. On a CPU it would ignore the setting."""
    from vllm.platforms.interface import DeviceCapability

    settings = attn_selector_config._asdict() | {"device_capability": DeviceCapability(9, 0)}
    if reasons := selected.get_class().validate_configuration(**settings):
        raise ValueError(reasons)
    return selected.get_path()


def define_compiled_operators(library):
    for name in _COMPILED_OPERATORS.split():
        library.define(f"{name}() -> ()")
    return library


@contextlib.contextmanager
def with_backends():
    from vllm.model_executor.layers.attention import Attention
    from vllm.platforms import current_platform

    with (
        torch.library._scoped_library("_C", "FRAGMENT") as library,
        mock.patch.object(Attention, "forward", vllm_process.own_attention()),
        mock.patch.object(type(current_platform), "get_attn_backend_cls", chosen_backend),
    ):
        define_compiled_operators(library)
        yield


def backend_config(folder, compiler=None, quantization=None, cache=(), **options):
    """`compiler` is "inductor", "eager" to run Dynamo's graph as it is, or None for no graph."""
    from vllm import config

    compilation = {"mode": 3, "backend": compiler} if compiler else {"mode": 0}
    compilation["pass_config"] = {"fuse_norm_quant": False, "fuse_act_quant": False}  # for GPUs
    return config.VllmConfig(
        device_config=config.DeviceConfig("cpu"),
        attention_config=config.AttentionConfig(backend="precast"),
        cache_config=config.CacheConfig(**dict(cache)),
        compilation_config=config.CompilationConfig(
            **compilation, custom_ops=["none"], compile_sizes=[], ir_enable_torch_wrap=True
        ),
        model_config=config.ModelConfig(
            str(folder),
            quantization=quantization,
            skip_tokenizer_init=True,
            max_model_len=LONGEST,
            **{"dtype": "float16"} | options,
        ),
    )


class Runner:
    """Its caches are full of NaN to begin with, and its compiled graphs go beside the model."""

    def __init__(self, config):
        from vllm.model_executor.layers.attention import Attention

        self.config, self.model = config, vllm_process.load_model(config)
        everything = config.compilation_config.static_forward_context
        self.layers = {n: m for n, m in everything.items() if isinstance(m, Attention)}
        with mock.patch.dict(os.environ, VLLM_CACHE_ROOT=f"{config.model_config.model}/compiled"):
            self._forward(torch.arange(9), torch.arange(9), None)
        for layer in self.layers.values():
            shape = PAGES, PAGE, layer.num_kv_heads, 2 * layer.head_size
            ones = torch.full(shape, -1).to(
                torch.int16 if layer.kv_cache_dtype == "auto" else torch.uint8
            )
            layer.kv_cache = ones.view(layer.kv_cache_torch_dtype).transpose(1, 2)

    def step(self, *sequences, padding=0, is_prefilling=True):
        """Each sequence is its pages, its count of earlier tokens, and its new tokens.

        Gives the model's results for each.
        """
        from vllm.v1.attention.backend import CommonAttentionMetadata

        counts = [len(tokens) for _, _, tokens in sequences]
        starts = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)
        table = torch.zeros(len(sequences), LONGEST // PAGE, dtype=torch.int32)
        positions, slots = [], []
        for row, (pages, earlier, tokens) in zip(table, sequences, strict=True):
            row[: len(pages)] = torch.tensor(pages)
            positions.append(places := torch.arange(earlier, earlier + len(tokens)))
            slots.append(row[places // PAGE] * PAGE + places % PAGE)
        spare = torch.zeros(padding, dtype=torch.long)
        step = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts,
            seq_lens=torch.stack([places[-1] + 1 for places in positions]).int(),
            num_reqs=len(sequences),
            num_actual_tokens=sum(counts),
            max_query_len=max(counts),
            max_seq_len=LONGEST,
            block_table_tensor=table,
            slot_mapping=torch.cat(slots),
            positions=torch.cat([*positions, spare]),
            is_prefilling=torch.full((len(sequences),), is_prefilling),
        )
        batches = {
            name: layer.attn_backend.get_builder_cls()(None, [name], self.config, "cpu").build(
                0, step
            )
            for name, layer in self.layers.items()
        }
        tokens = torch.cat([*(tokens for _, _, tokens in sequences), spare])
        return self._forward(tokens, step.positions, batches)[: sum(counts)].split(counts)

    def _forward(self, tokens, positions, batches):
        from vllm.config import set_current_vllm_config
        from vllm.forward_context import set_forward_context

        with (
            set_current_vllm_config(self.config),
            set_forward_context(batches, self.config),
            torch.inference_mode(),
        ):
            return self.model(tokens, positions)
