"""The vLLM plug-in. Its modules are private.

`quantization="precast"` selects its linear layers and experts. `attention_backend="precast"`
selects its attention, and with it the small kernels and shorter decoding steps.
"""

import logging

__all__ = ["register"]


def register() -> None:
    """vLLM calls this in each of its processes, whether or not Precast is asked for."""
    try:
        from vllm.model_executor.layers.quantization import register_quantization_config

        from precast.integrations.vllm._attention.naming import register_backend
        from precast.integrations.vllm._config import NAME, PrecastConfig
    except ImportError as error:  # vLLM would not start, even for those who do not use Precast
        logging.getLogger("vllm.precast").warning(
            'quantization="precast" and attention_backend="precast" are not available with this '
            "vLLM (%s): use vLLM 0.35",
            error,
        )
        return
    register_quantization_config(NAME)(PrecastConfig)
    register_backend()
