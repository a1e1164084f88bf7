"""The layers of any model that transformers can build, with the fused ones that engines run."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import precast_build
from precast_build.core.errors import BuildError
from precast_build.spec.decoders import Experts, Shape, Uneven, share, share_of_kv_heads

_SECONDS_TO_BUILD = 300
_WRITE_BY_HAND = "list the [N, K] shapes of its layers in a catalog by hand"
# Some model classes would fetch kernels or another model's config from the Hub.
_NO_DOWNLOADS = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}

# How vLLM spreads a layer over GPUs, by the last part of its name.
_KEYS_AND_VALUES = ("k_proj", "v_proj")
_JOINT_QKV = ("qkv_proj", "query_key_value", "c_attn", "Wqkv")
_CUT_ALONG_N = """
    q_proj q_b_proj kv_b_proj gate_proj up_proj gate_up_proj w1 v1 w3 fc1 fc_in c_fc dense_h_to_4h
    in_proj_qkv in_proj_z in_proj_qkvz in_proj_a in_proj_b in_proj_ba
"""
_CUT_ALONG_K = "o_proj out_proj down_proj w2 fc2 fc_out c_proj dense dense_4h_to_h"
_REPLICATED = "q_a_proj kv_a_proj_with_mqa shared_expert_gate"

# The neighbours that vLLM joins along N.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("w1", "v1"),
)


@dataclass(frozen=True)
class Block:
    """The linear layers of one module, by the last part of their names."""

    layers: Mapping[str, Shape]
    head_dim: int | None

    def shapes(self, world: int, heads: int | None) -> list[Shape]:
        own = {name: self._shape(name, world, heads) for name in self.layers}
        fused = []
        for names in _FUSED:
            parts = [own[name] for name in names if name in own]
            if len(parts) == len(names) and len({k for _, k in parts}) == 1:
                fused.append((sum(n for n, _ in parts), parts[0][1]))
        if "gate_up_proj" in own:  # checkpoints store its halves apart
            n, k = own["gate_up_proj"]
            own["up_proj"] = share(n, 2, "the intermediate size"), k
        return [*fused, *own.values()]

    def _shape(self, name: str, world: int, heads: int | None) -> Shape:
        n, k = self.layers[name]
        if world == 1 or name in _REPLICATED.split():
            return n, k
        if name in _CUT_ALONG_N.split():
            return share(n, world, f"the {n} outputs of {name}"), k
        if name in _CUT_ALONG_K.split():
            return n, share(k, world, f"the {k} inputs of {name}")
        if name in _KEYS_AND_VALUES and self.head_dim and "k_proj" in self.layers:
            kv_heads, rest = divmod(self.layers["k_proj"][0], self.head_dim)
            if not rest:
                return n // kv_heads * share_of_kv_heads(kv_heads, world), k
        if name in _JOINT_QKV and self.head_dim and heads:
            kv_heads, rest = divmod(n - heads * self.head_dim, 2 * self.head_dim)
            if kv_heads > 0 and not rest:
                return (heads // world + 2 * share_of_kv_heads(kv_heads, world)) * self.head_dim, k
        raise Uneven(f"cannot be applied, as it is not known how engines split {name}")


@dataclass(frozen=True)
class Outline:
    blocks: tuple[Block, ...]
    heads: int | None
    experts: tuple[Experts, ...]

    @classmethod
    def of(cls, description: Mapping[str, Any]) -> Outline:
        """From the result of `meta_model.describe`."""
        blocks = tuple(
            Block({name: (n, k) for name, (n, k) in block["layers"].items()}, block["head_dim"])
            for block in description["blocks"]
        )
        experts = tuple(Experts(**sizes) for sizes in description["experts"])
        return cls(blocks, description["heads"], experts)

    def shapes(self, world: int) -> list[Shape]:
        if self.heads:
            share(self.heads, world, f"the {self.heads} attention heads")
        return [shape for block in self.blocks for shape in block.shapes(world, self.heads)]


def outline_of(config: Mapping[str, Any], reason: str) -> Outline:
    """Builds the model in a process of its own. `reason` says why its config was not enough."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise BuildError(
            f"{reason} without transformers; install precast-build's `transformers` extra, "
            f"as in `pip install './generator[transformers]'`, or {_WRITE_BY_HAND}"
        )
    try:
        result = subprocess.run(
            [sys.executable, "-m", "precast_build.commands.models.meta_model"],
            input=json.dumps(config),
            capture_output=True,
            text=True,
            errors="replace",
            # `-m` imports from the working directory, which must not be the model's folder.
            cwd=Path(precast_build.__file__).parent.parent,
            env=os.environ | _NO_DOWNLOADS,
            timeout=_SECONDS_TO_BUILD,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise BuildError(
            f"transformers did not build the model in {_SECONDS_TO_BUILD} seconds; {_WRITE_BY_HAND}"
        ) from None
    if result.returncode:
        last_lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
        raise BuildError(f"{last_lines[-1]}; correct that, or {_WRITE_BY_HAND}")
    return Outline.of(json.loads(result.stdout.splitlines()[-1]))
