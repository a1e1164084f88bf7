"""Adds Precast to vLLM's list of attention backends. Every vLLM process imports this file."""

from __future__ import annotations

from typing import Any

from vllm.v1.attention.backends.registry import AttentionBackendEnum

NAME = "PRECAST"
_PATH = "precast.integrations.vllm._attention.backend.PrecastBackend"


def register_backend() -> Any:
    """Gives Precast's member of the list."""
    if NAME not in AttentionBackendEnum.__members__:
        member = AttentionBackendEnum.register(NAME, _PATH)
        # A spawned process unpickles vLLM's config before it loads any plug-in.
        member.__reduce_ex__ = lambda protocol: (register_backend, ())
    return AttentionBackendEnum[NAME]
