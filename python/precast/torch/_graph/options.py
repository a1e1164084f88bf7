"""What the caller allows: the backend's `options`, and torch's own flags for TF32."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch

from precast._spec.errors import InputError

REPLAYING = "reduce-overhead"  # the one `mode`


@dataclass(frozen=True)
class Options:
    freeze: bool = False  # whether copies of weights are kept between calls
    fast_math: bool = False  # whether routines that were built with it may run
    unchecked_ids: bool = False  # whether an embedding may give NaN for an id that is out of range


def read_options(settings: Mapping[str, Any]) -> Options:
    """`settings` has the arguments that `torch.compile` passed on."""
    if others := [name for name in settings if name not in ("options", "mode")]:
        raise InputError(f"the precast backend takes no {' or '.join(others)}: leave that out")
    if settings.get("mode", REPLAYING) != REPLAYING:
        raise InputError(
            f"the precast backend has no mode {settings['mode']!r}: "
            f'leave that out, or use "{REPLAYING}" for CUDA graphs'
        )
    given, known = settings.get("options", {}), [field.name for field in fields(Options)]
    if not isinstance(given, Mapping):
        raise InputError(f'options is {given!r}: pass a dict, such as {{"freeze": True}}')
    for name, value in given.items():
        if name not in known:
            raise InputError(
                f"the precast backend has no option {name!r}: use {' or '.join(map(repr, known))}"
            )
        if not isinstance(value, bool):
            raise InputError(f"the option {name!r} is {value!r}: pass True or False")
    return Options(**given)


def matmul_allows_tf32() -> bool:
    return _allows_tf32(torch.backends.cuda.matmul, torch.backends.cuda.matmul)


def convolution_allows_tf32() -> bool:
    cudnn = torch.backends.cudnn
    if not cudnn.enabled:  # torch then convolves with cuBLAS
        return matmul_allows_tf32()
    return _allows_tf32(getattr(cudnn, "conv", None), cudnn)


def _allows_tf32(operator_flags: Any, library_flags: Any) -> bool:
    """From torch 2.9, `fp32_precision` shows every way to set it, and `allow_tf32` may raise."""
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":  # which cuBLAS and cuDNN put before any flag
        return False
    if hasattr(torch.backends, "fp32_precision"):
        return bool(operator_flags.fp32_precision == "tf32")
    return bool(library_flags.allow_tf32)
