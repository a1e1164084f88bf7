"""Precast in PyTorch: operators that torch can trace, and modules that are built on them."""

from precast.torch._conversion import quantize_model
from precast.torch._decoder.functions import attention, rms_norm, rope, sample
from precast.torch._experts import Experts
from precast.torch._gated import gated_activation, gated_matmul
from precast.torch._graph.report import coverage
from precast.torch._linear import Linear
from precast.torch._moe_operator import moe
from precast.torch._moe_preparing import prepare_experts
from precast.torch._named.registration import operator
from precast.torch._operators import matmul
from precast.torch._preparing import prepare, reload

__all__ = [
    "Experts",
    "Linear",
    "attention",
    "coverage",
    "gated_activation",
    "gated_matmul",
    "matmul",
    "moe",
    "operator",
    "prepare",
    "prepare_experts",
    "quantize_model",
    "reload",
    "rms_norm",
    "rope",
    "sample",
]
