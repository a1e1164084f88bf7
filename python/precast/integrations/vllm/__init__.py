"""The vLLM plug-in, which `quantization="precast"` selects. Its modules are private.

Only `_config`, `_method`, `_expert_method` and `_frames` import vLLM.
"""

import logging

__all__ = ["register"]


def register() -> None:
    """vLLM calls this in each of its processes, whether or not Precast is asked for."""
    try:
        from vllm.model_executor.layers.quantization import register_quantization_config

        from precast.integrations.vllm._config import NAME, PrecastConfig
    except ImportError as error:  # vLLM would not start, even for those who do not use Precast
        logging.getLogger("vllm.precast").warning(
            'quantization="precast" is not available with this vLLM (%s): use vLLM 0.35', error
        )
        return
    register_quantization_config(NAME)(PrecastConfig)
