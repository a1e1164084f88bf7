"""Imports vLLM's layers of experts without its engine, whose many needs may be missing."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from typing import Any
from unittest import mock

# The layers import these parts of vLLM, but do not run them.
_ENGINE_PARTS = (
    "config",
    "distributed",
    "lora",
    "forward_context",
    "v1",
    "compilation",
    "transformers_utils",
    "model_executor.models",
    "model_executor.model_loader",
)


class _EngineStandIn:
    """A finder and loader of modules."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if any(f"{name}.".startswith(f"vllm.{part}.") for part in _ENGINE_PARTS):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: ModuleSpec) -> Any:
        return mock.MagicMock(name=spec.name)

    def exec_module(self, module: object) -> None:
        pass


@functools.cache
def _leave_the_engine_out() -> None:
    os.environ.setdefault("VLLM_USE_DEEP_GEMM_E8M0", "0")  # Our scales are not powers of two.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_PLUGINS", "")
    sys.meta_path.insert(0, _EngineStandIn())


def vllm_layers(name: str) -> Any:
    _leave_the_engine_out()
    return importlib.import_module(f"vllm.model_executor.layers.{name}")


def vllm_moe(name: str) -> Any:
    return vllm_layers(f"fused_moe.{name}")
