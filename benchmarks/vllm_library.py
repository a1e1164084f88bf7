"""vLLM's compiled operators, and the reordering that Marlin's scales need."""

from __future__ import annotations

import functools
import importlib.util
from typing import Any

import torch


@functools.cache
def operators() -> Any:
    """Loads them without importing vLLM."""
    package = importlib.util.find_spec("vllm")
    if package is None:
        raise ImportError("the peers are missing: pip install -r benchmarks/requirements.txt")
    torch.ops.load_library(f"{package.submodule_search_locations[0]}/_C_stable_libtorch.abi3.so")
    return torch.ops._C


def swap_axes(tensor: torch.Tensor, outer: int, inner: int, run: int = 1) -> torch.Tensor:
    """Reads the elements as [..., outer, inner, run], and exchanges outer with inner."""
    return tensor.reshape(-1, outer, inner, run).transpose(1, 2).reshape(tensor.shape)
