"""The epilogues as torch computes them, which owes nothing to Precast's own formulas."""

import functools

import torch
from torch.nn import functional

FUNCTIONS = {
    "none": lambda z: z,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "hardswish": functional.hardswish,
}
# Each is z times a share that vanishes, so at minus infinity both NaN and 0 are right.
UNDEFINED_AT_MINUS_INFINITY = ("gelu", "gelu_tanh", "silu", "hardswish")


def keywords(function, role, operand):
    """For `matmul`. The role is "none", "residual" or "gate"."""
    return {"epilogue": function} | ({} if role == "none" else {role: operand})
