"""The formats that a model's `quantization_config` asks for."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from precast_build.errors import BuildError
from precast_build.problem import FORMATS, GROUP_SIZES, PER_CHANNEL, WIDE_ACTIVATIONS, Format

DEFAULT_FORMAT = "int4_g128"

Scheme = tuple[str, str | None]  # a weight format, and any activation beside the 16-bit ones


def section(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = config.get(key) or {}
    if not isinstance(value, dict):
        raise BuildError(f"{key}: expected an object, not {json.dumps(value)}")
    return value


def formats_of(config: Mapping[str, Any]) -> list[tuple[Format, ...]]:
    """Its weights with 16-bit activations and with their own, in sets that share activations."""
    quantization = section(config, "quantization_config") or section(
        section(config, "text_config"), "quantization_config"
    )
    found: dict[str | None, list[Format]] = defaultdict(list)
    for weight_name, activation in list(_schemes(quantization)) or [(DEFAULT_FORMAT, None)]:
        if f"{weight_name}_{activation}" not in FORMATS:  # the loaders then keep x in 16 bits
            activation = None
        names = [f"{weight_name}_{name}" for name in (*WIDE_ACTIVATIONS, activation) if name]
        if missing := [name for name in names if name not in FORMATS]:
            raise _unknown(f"there are no kernels for {missing[0]}")
        found[activation] += [FORMATS[name] for name in names]
    return [tuple(dict.fromkeys(formats)) for formats in found.values()]


def _unknown(cause: str) -> BuildError:
    return BuildError(f"quantization_config: {cause}; choose a format with --format")


def _schemes(quantization: Mapping[str, Any]) -> Iterator[Scheme]:
    method = str(quantization.get("quant_method")).lower()
    if method in ("gptq", "awq"):
        overrides = section(quantization, "dynamic")
        for layers in ("", *(name for name in overrides if not name.startswith("-:"))):
            yield _integers(method, {**quantization, **section(overrides, layers)}), None
    elif method == "compressed-tensors":
        groups = section(quantization, "config_groups")
        schemes = [section(groups, name) for name in groups]
        yield from (_compressed_tensors(group) for group in schemes if section(group, "weights"))
    elif method == "fp8" or "FP8" in str(quantization.get("quant_algo")):
        in_blocks = bool(quantization.get("weight_block_size"))
        yield ("fp8_e4m3_block", "fp8_e4m3_g128") if in_blocks else ("fp8_e4m3_channel", "fp8_e4m3")
    elif "NVFP4" in str(quantization.get("quant_algo")):
        yield "nvfp4_g16", None
    elif method == "mxfp4":
        yield "mxfp4_g32", None
    elif method == "bitnet":
        yield "ternary_channel", "int8"
    elif method == "bitsandbytes" and quantization.get("load_in_4bit"):
        yield (
            ("nf4_g64" if quantization.get("bnb_4bit_quant_type") == "nf4" else "table4_g64"),
            None,
        )


def _integers(method: str, settings: Mapping[str, Any]) -> str:
    bits = settings.get("bits", settings.get("w_bit"))
    size = settings.get("group_size", settings.get("q_group_size", 128))
    signed = _flag(settings, "sym") if method == "gptq" else not _flag(settings, "zero_point")
    return f"{'int' if signed else 'uint'}{bits}_{_grouping(size)}"


def _compressed_tensors(group: Mapping[str, Any]) -> Scheme:
    weights, inputs = section(group, "weights"), section(group, "input_activations")
    bits, strategy, size = (weights.get(key) for key in ("num_bits", "strategy", "group_size"))
    grouping = "channel" if strategy in ("channel", "tensor") else None
    grouping = grouping or ("block" if strategy == "block" else _grouping(size))
    if weights.get("type", "int") == "int":
        weight = f"{'int' if _flag(weights, 'symmetric') else 'uint'}{bits}"
    else:
        weight = "fp8_e4m3" if str(bits) == "8" else "nvfp4" if size == 16 else "mxfp4"
    activation = None
    if inputs and _flag(inputs, "symmetric"):
        kind = f"{inputs.get('type', 'int')}{inputs.get('num_bits')}"
        activation = "fp8_e4m3" if kind == "float8" else kind
        activation += "_g128" * (inputs.get("group_size") == 128)
    return f"{weight}_{grouping}", activation


def _flag(settings: Mapping[str, Any], key: str) -> bool:
    value = settings.get(key, True)  # each of the quantisers defaults its flag to true
    if not isinstance(value, bool):
        raise BuildError(
            f"quantization_config: {key} must be true or false, not {json.dumps(value)}"
        )
    return value


def _grouping(group_size: object) -> str:
    """The largest groups that divide the model's."""
    if group_size == -1:
        return "channel"
    sizes = [size for size in GROUP_SIZES if size != PER_CHANNEL]
    if type(group_size) is int and group_size > 0 and group_size % min(sizes) == 0:
        return f"g{max(size for size in sizes if group_size % size == 0)}"
    raise _unknown(
        f"no format has the group size {json.dumps(group_size)} "
        f"(valid: multiples of {min(sizes)}, or -1 for per channel)"
    )
