"""Precast in PyTorch: operators that torch can trace, and a linear module that is built on them."""

from precast.torch._conversion import quantize_model
from precast.torch._graph.report import coverage
from precast.torch._linear import Linear
from precast.torch._named.registration import operator
from precast.torch._operators import matmul
from precast.torch._preparing import prepare, reload

__all__ = ["Linear", "coverage", "matmul", "operator", "prepare", "quantize_model", "reload"]
