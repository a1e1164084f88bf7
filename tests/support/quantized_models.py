"""Writes small checkpoints in the formats that the vLLM plug-in serves, and knows their values."""

import json
import zlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from ml_dtypes import float8_e4m3fn

from precast._arrays.safetensors import write_safetensors


def _words(fields, bits):
    """Each row as a bit stream of int32."""
    stream = (fields[..., None] >> np.arange(bits) & 1).reshape(len(fields), -1)
    return np.packbits(stream, axis=1, bitorder="little").copy().view("<i4")


def _scales(random, *shape):
    """They are exact in both 16-bit types."""
    return (random.integers(128, 256, shape) * 2.0**-15).astype(np.float16)


def _integers(n, k, random, order, bits, size, sym, shuffle):
    group = np.arange(k, dtype=np.int32) // size
    group = np.random.default_rng(order).permutation(group) if shuffle else group
    codes, scales = random.integers(0, 2**bits, (n, k)), _scales(random, n, k // size)
    zeros = random.integers(0, 2**bits, scales.shape)
    zeros = np.full_like(zeros, 2 ** (bits - 1)) if sym else zeros
    return codes, scales, zeros, group, (codes - zeros[:, group]) * scales[:, group].astype(float)


def _gptq(*arguments, bits, size, sym, shuffle):
    codes, scales, zeros, group, values = _integers(*arguments, bits, size, sym, shuffle)
    qzeros = _words(zeros.T - sym, bits)  # the symmetric ones are written as version 1
    tensors = {"qweight": _words(codes, bits).T, "qzeros": qzeros, "scales": scales.T}
    return tensors | {"g_idx": group}, values


def _awq(n, k, random, order):
    codes, scales, zeros, _, values = _integers(n, k, random, order, 4, 64, False, False)
    outputs = np.arange(n).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    qweight, qzeros = (_words(fields[outputs].T, 4) for fields in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def _packed(n, k, random, order):
    codes, scales, _, group, values = _integers(n, k, random, order, 4, 128, True, True)
    tensors = {"weight_packed": _words(codes, 4), "weight_scale": scales, "weight_g_idx": group}
    return tensors | {"weight_shape": np.array([n, k])}, values


def _int8(n, k, random, order):
    codes, scales = random.integers(-128, 128, (n, k), np.int8), _scales(random, n, 1) / 16
    return {"weight": codes, "weight_scale": scales}, codes * scales.astype(float)


def _fp8_codes(n, k, random):
    return (4 * random.standard_normal((n, k))).astype(float8_e4m3fn)


def _fp8_blocks(n, k, random, order):
    codes, scales = _fp8_codes(n, k, random), _scales(random, -(-n // 128), k // 128)
    values = codes.astype(float) * scales.repeat(128, 0).repeat(128, 1)[:n]
    return {"weight": codes, "weight_scale_inv": scales.astype(np.float32)}, values


def _fp8_static(n, k, random, order):
    codes, scale = _fp8_codes(n, k, random), _scales(random).astype(np.float32)
    tensors = {
        "weight": codes,
        "weight_scale": scale,
        "input_scale": np.float32(2.0 ** (-4 - order)),
    }
    return tensors, codes.astype(float) * scale


def _fp8_channels(n, k, random, order):
    codes, scales = _fp8_codes(n, k, random), _scales(random, n, 1)
    return {"weight": codes, "weight_scale": scales}, codes.astype(float) * scales


def _fp4_codes(random, *shape):
    """Two codes to a byte, and the level of each."""
    codes = random.integers(0, 16, shape, np.uint8)
    levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * np.where(codes & 8, -1, 1)
    return codes[..., 0::2] | codes[..., 1::2] << 4, levels


def _nvfp4(n, k, random, order):
    (packed, levels), factor = _fp4_codes(random, n, k), np.float32((2 + order) * 2.0**-11)
    scales = random.integers(8, 16, (n, k // 16))
    tensors = {"weight": packed, "weight_scale": scales.astype(float8_e4m3fn)}
    return tensors | {"weight_scale_2": factor}, levels * scales.repeat(16, 1) * factor


def mxfp4_stack(experts, n, k, random):
    """As gpt-oss stores it: the tensors by what follows the stack's name, and the values."""
    packed, levels = _fp4_codes(random, experts, n, k // 32, 32)
    exponents = random.integers(120, 123, (experts, n, k // 32), np.uint8)
    values = levels * 2.0 ** (exponents[..., None] - 127.0)
    return {"_blocks": packed, "_scales": exponents}, values.reshape(experts, n, k)


class Kind(NamedTuple):
    config: dict
    write: Callable
    dtype: str  # of x
    format: str  # that runs it on a GPU


def _gptq_kind(bits, size, sym, shuffle, dtype):
    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": sym}
    config |= {"desc_act": shuffle, "checkpoint_format": "gptq" if sym else "gptq_v2"}
    write = partial(_gptq, bits=bits, size=size, sym=sym, shuffle=shuffle)
    return Kind(config, write, dtype, f"{'' if sym else 'u'}int{bits}_g{size}_{dtype}")


def _compressed(layout, weights, activations=None):
    group = {"targets": ["Linear"], "weights": {"type": "int", "symmetric": True} | weights}
    group["input_activations"] = activations
    config = {"quant_method": "compressed-tensors", "format": layout, "ignore": ["lm_head"]}
    return config | {"config_groups": {"group_0": group}}


_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
_ACT_ORDER = {"num_bits": 4, "strategy": "group", "group_size": 128, "actorder": "group"}
_BY_TOKEN = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_BY_CHANNEL = {"num_bits": 8, "type": "float", "strategy": "channel"}
_MODELOPT = {"quant_method": "modelopt", "ignore": ["lm_head"]}
KINDS = {
    "gptq": _gptq_kind(4, 128, True, False, "bfloat16"),
    "gptq act-order": _gptq_kind(4, 32, False, True, "float16"),
    "gptq 3-bit": _gptq_kind(3, 128, False, True, "float16"),
    "gptq 2-bit": _gptq_kind(2, 128, True, False, "bfloat16"),
    "awq g64": Kind(_AWQ, _awq, "float16", "uint4_g32_float16"),
    "compressed act-order": Kind(
        _compressed("pack-quantized", _ACT_ORDER), _packed, "bfloat16", "int4_g128_bfloat16"
    ),
    "compressed int8": Kind(
        _compressed("int-quantized", {"num_bits": 8, "strategy": "channel"}, _BY_TOKEN),
        *(_int8, "bfloat16", "int8_channel_int8"),
    ),
    "fp8 blocks": Kind(
        _FP8 | {"weight_block_size": [128, 128]},
        *(_fp8_blocks, "bfloat16", "fp8_e4m3_block_fp8_e4m3_g128"),
    ),
    "fp8 static": Kind(
        _FP8 | {"activation_scheme": "static"}, _fp8_static, "bfloat16", "fp8_e4m3_channel_fp8_e4m3"
    ),
    "compressed fp8": Kind(
        _compressed("float-quantized", _BY_CHANNEL, _BY_TOKEN | {"type": "float"}),
        _fp8_channels,
        "bfloat16",
        "fp8_e4m3_channel_fp8_e4m3",
    ),
    "modelopt fp8": Kind(
        _MODELOPT | {"quant_algo": "FP8"}, _fp8_static, "bfloat16", "fp8_e4m3_channel_fp8_e4m3"
    ),
    "modelopt nvfp4": Kind(
        _MODELOPT | {"quant_algo": "W4A16_NVFP4"}, _nvfp4, "bfloat16", "nvfp4_g16_bfloat16"
    ),
}


class Model:
    """`shapes` has (N, K) by layer. Layers in `odd` get their own column order or input scale.

    If `odd` is a dict, layers that have the same number in it are alike.
    """

    def __init__(self, kind, shapes, seed=0, odd=()):
        self.kind, self.tensors, self.values = KINDS[kind], {}, {}
        orders = odd if isinstance(odd, dict) else dict.fromkeys(odd, 1)
        for layer, (n, k) in shapes.items():
            random = np.random.default_rng([seed, zlib.crc32(layer.encode())])
            tensors, self.values[layer] = self.kind.write(n, k, random, orders.get(layer, 0))
            self.tensors |= {f"{layer}.{s}": np.asarray(t, order="C") for s, t in tensors.items()}

    def save(self, folder, **config):
        folder.mkdir(exist_ok=True)
        write_safetensors(folder / "model.safetensors", self.tensors, {"format": "pt"})
        config = ({"quantization_config": self.kind.config} if self.kind.config else {}) | config
        (folder / "config.json").write_text(json.dumps(config))
        return folder


def exact_x(m, k, seed=0):
    """Every activation type holds it exactly, however it is cut or grouped."""
    random = np.random.default_rng([seed, m, k])
    return random.integers(-1, 2, (m, k)) * 2.0 ** random.integers(-1, 2, (m, 1))
