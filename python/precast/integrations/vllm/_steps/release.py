"""Keeps the shortcuts to the one release of vLLM whose runner they stand in for."""

from __future__ import annotations

import functools

import vllm
from vllm.logger import init_logger

# No range will do: builds of vLLM's main branch take the number of the next patch release.
_RELEASE = "0.35.0"

_log = init_logger("vllm.precast")


@functools.cache
def shorten_decoding_steps() -> None:
    release, _, _ = vllm.__version__.partition("+")  # A suffix such as +cu129 names only a build.
    if release != _RELEASE:
        _log.warning("Precast shortens decoding steps only in vLLM %s, not %s", _RELEASE, release)
        return
    # It imports parts of vLLM's runner, which another release may lack.
    from precast.integrations.vllm._steps.hook import install_shortcuts

    install_shortcuts()
