"""Prebuilt inference kernels for GPUs and CPUs, from low-bit matmuls to whole models."""

from precast import (
    _installation,  # noqa: F401 (it checks, before any native code loads)
    llm,
)
from precast._models.model import CompiledModel, ModelArray, load_model
from precast._native import version as __version__
from precast._operators.attention.call import attention
from precast._operators.gated.activation import gated_activation
from precast._operators.gated.matmul import gated_matmul
from precast._operators.matmul.call import matmul
from precast._operators.matmul.preparation import PreparedWeight, prepare
from precast._operators.moe.call import moe
from precast._operators.moe.preparation import PreparedExperts, prepare_experts
from precast._operators.named.call import Operator, OperatorChoice, operator
from precast._operators.norm.call import rms_norm
from precast._operators.rope.call import rope
from precast._operators.rope.rotary import Rotary
from precast._operators.sampling.call import sample
from precast._ops import Choice, explain
from precast._packs.cpu import cpu_kernels
from precast._spec.errors import DriverError, InputError, PackError, PrecastError, UnsupportedError
from precast._weights import QuantizedWeight
from precast._weights.joining import interleave
from precast._weights.quantize import quantize
from precast.checkpoints import load_checkpoint

__all__ = [
    "Choice",
    "CompiledModel",
    "DriverError",
    "InputError",
    "ModelArray",
    "Operator",
    "OperatorChoice",
    "PackError",
    "PrecastError",
    "PreparedExperts",
    "PreparedWeight",
    "QuantizedWeight",
    "Rotary",
    "UnsupportedError",
    "__version__",
    "attention",
    "cpu_kernels",
    "explain",
    "gated_activation",
    "gated_matmul",
    "interleave",
    "llm",
    "load_checkpoint",
    "load_model",
    "matmul",
    "moe",
    "operator",
    "prepare",
    "prepare_experts",
    "quantize",
    "rms_norm",
    "rope",
    "sample",
]
