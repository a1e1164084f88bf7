"""The type and the scales of the cache, which a quantised checkpoint may declare."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._spec.errors import InputError, UnsupportedError
from precast._spec.quantization import KV_CACHE, Settings, find_settings
from precast.llm._source import Source

FP8 = "fp8_e4m3"
# What writers keep about the precision of attention, under its module's name.
SCALE_SUFFIXES = (
    *(".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".prob_scale"),
    *(".k_zero_point", ".v_zero_point", ".q_zero_point"),
)


def checked_cache_type(asked: str | None, dtype: str) -> str:
    if asked not in (None, dtype, FP8):
        raise InputError(f"cache_dtype is {asked}, but the model is {dtype}: use that, or {FP8}")
    return asked or dtype


def settings_and_cache_type(
    folder: Path, asked: str | None, dtype: str
) -> tuple[Settings | None, str]:
    """The quantisation settings, and the activation type of the cache."""
    undeclared = checked_cache_type(asked, dtype)
    try:
        return find_settings(folder), undeclared
    except UnsupportedError as refusal:
        settings = find_settings(folder, applies=(KV_CACHE,))  # which raises for any other cause
        assert settings is not None
        if asked is None and not _is_static_fp8(settings):
            raise UnsupportedError(
                f"{refusal}. Or run it with a 16-bit cache: pass {dtype} as cache_dtype or "
                "--cache-dtype"
            ) from None
        return settings, asked or FP8


def _is_static_fp8(settings: Settings) -> bool:
    if settings.text("kv_cache_quant_algo", default="") == "fp8":
        return True
    scheme = settings.get("kv_cache_scheme")
    if not isinstance(scheme, dict):
        return str(scheme).lower() == "fp8"
    is_fp8 = (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
    is_whole = scheme.get("strategy") in (None, "tensor", "attn_head")
    return is_fp8 and is_whole and not scheme.get("dynamic") and scheme.get("symmetric", True)


def cache_scale(source: Source, module: str, letter: str, kv_heads: int) -> NDArray[Any] | None:
    """The scale of an attention module's keys ("k") or values ("v"), if it has one."""
    own = f"{letter}_scale"
    for suffix in (own, f"{letter}_proj.{own}", f"{letter}_proj.output_scale", "kv_scale"):
        if source.has(name := f"{module}.{suffix}"):
            scale = source.floats(name).astype(np.float32).reshape(-1)
            if len(scale) not in (1, kv_heads) or not (np.isfinite(scale) & (scale > 0)).all():
                raise InputError(
                    f"{name} must hold 1 or {kv_heads} positive numbers: "
                    "calibrate the cache again, or pass a 16-bit cache_dtype"
                )
            return scale
    return None
