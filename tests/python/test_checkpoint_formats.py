"""Each format's reader, on its makers' own files and on awkward ones that are written here."""

import json

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2, float8_e8m0fnu
from numpy.testing import assert_allclose, assert_array_equal

from precast import InputError, UnsupportedError, load_checkpoint
from precast._arrays.safetensors import SafetensorsFile
from precast._spec.quantization.methods import METHODS
from precast.checkpoints._readers import READERS
from support import GOLDEN
from support.checkpoints import (
    LAYER,
    ct_config,
    ct_packed,
    golden_folders,
    gptq,
    integer_layer,
    rng,
    words,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
GPTQMODEL = {"meta": {"quantizer": ["gptqmodel:7.7.0"]}}


def test_every_method_has_a_reader():
    assert set(READERS) == set(METHODS.values())


def assert_close(weight, values):
    assert weight.shape == values.shape
    assert_allclose(weight.dequantize(), values, rtol=1e-6)


@pytest.fixture
def check(write):
    """Writes a layer, and returns the weight if it loads with these values."""

    def check(config, tensors, values, layer=LAYER):
        checkpoint = load_checkpoint(write(config, tensors, layer))
        assert list(checkpoint) == [layer]
        weight = checkpoint[layer]
        assert_close(weight, values)
        return weight

    return check


@pytest.fixture
def refuses(write):
    def refuses(config, tensors, kind, cause):
        with pytest.raises(kind, match=f"layer '{LAYER}'.*{cause}"):
            load_checkpoint(write(config, tensors))[LAYER]

    return refuses


def fp4(*shape):
    codes = rng().integers(0, 16, shape, np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, E2M1[codes]


@pytest.mark.parametrize("name", golden_folders())
def test_a_makers_checkpoint_has_its_makers_values(name):
    checkpoint = load_checkpoint(GOLDEN / name)
    assert list(checkpoint) == [json.loads((GOLDEN / name / "about.json").read_text())["layer"]]
    (weight,) = checkpoint.values()
    expected = SafetensorsFile(GOLDEN / name / "expected.safetensors").read("weight")
    assert_close(weight, expected)
    for axis in (0, 1):
        piece = weight.shard(axis, 5, 32).dequantize()
        assert_array_equal(piece, np.split(weight.dequantize(), 32, axis)[5])
    if name in ("awq", "ct_w4a16", "gptq_int4", "gptq_v2_int4"):
        assert (weight.dtype, weight.group_size) == ("uint4" if name == "awq" else "int4", 128)
    if name.startswith("bnb_nf4"):
        assert weight.dtype == "nf4"


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("size", [-1, 32, 64])
@pytest.mark.parametrize("shuffle", [False, True])
def test_gptq_versions_agree(check, bits, size, shuffle):
    check(*gptq(bits, size, shuffle=shuffle))
    config, tensors, values = gptq(bits, size, writer="gptqmodel", shuffle=shuffle)
    check(config | GPTQMODEL, tensors, values)
    assert check(*gptq(bits, size, 96, "autogptq", True, shuffle)).dtype == f"int{bits}"


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq_zero_points_that_autogptq_overwrote(check, refuses, bits):
    refuses(*gptq(bits, writer="autogptq")[:2], InputError, "beyond repair")
    check(*gptq(bits, writer="gptqmodel"))  # no meta, but AutoGPTQ cannot write these words


@pytest.mark.parametrize(("size", "kept_size"), [(32, 32), (256, 256), (576, None), (1000, None)])
@pytest.mark.parametrize("sym", [False, True])
def test_gptq_takes_the_simplest_form(check, size, kept_size, sym):
    config, tensors, values = gptq(size=size, k=576, sym=sym)
    weight = check(config | {"desc_act": True}, tensors, values)
    assert (weight.dtype, weight.group_size) == ("int4" if sym else "uint4", kept_size)
    assert weight._parts.group_index is None


def test_act_order_is_cut_anywhere(check):
    config, tensors, values = gptq(k=512, shuffle=True)
    weight = check(config, tensors, values)
    assert_array_equal(np.hstack([weight.shard(1, r, 4).dequantize() for r in range(4)]), values)


def test_gptq_aliases_and_overrides(check):
    _, tensors, values = gptq(bits=8, size=64)
    del tensors[".g_idx"]
    config = {"method": "GPTQ", "format": "gptq_v2", "wbits": 4, "q_group_size": 32, "sym": False}
    config["dynamic"] = {r"-:.*\.q_proj": {}, r"+:.*\.down_proj": {"bits": 8, "group_size": 64}}
    check(config, tensors, values)


@pytest.mark.parametrize(
    ("config_change", "tensor_change", "kind", "cause"),
    [
        ({"bits": 8}, {}, InputError, "qweight has shape .* bits=8"),
        ({"group_size": 64}, {}, InputError, "scales has shape .* group_size=64"),
        ({"group_size": 0}, {}, InputError, "group_size is 0"),
        ({"bits": "four"}, {}, InputError, "must be an integer"),
        ({"bits": None}, {}, InputError, "no bits"),
        ({"w_bit": 3}, {}, InputError, "contradicts itself"),
        ({"sym": True}, {}, InputError, "says sym"),
        ({"dynamic": {"-:model": {}}}, {}, InputError, "unquantised"),
        ({"dynamic": {"(": {}}}, {}, InputError, "pattern"),
        ({"desc_act": True}, {".g_idx": None}, InputError, "g_idx is missing"),
        ({}, {".scales": None}, InputError, "scales is missing"),
        ({}, {".scales": np.full((3, 32), np.nan, np.float16)}, InputError, "is nan"),
        ({}, {".g_idx": np.full(96, 3, np.int32)}, InputError, r"g_idx\[0\] is 3"),
        ({}, {".qweight": np.zeros((12, 32), np.float32)}, InputError, "qweight is F32"),
        ({"quant_method": "awq"}, {}, InputError, "scales has shape"),
        ({"quant_method": "awq", "version": "GEMV"}, {}, UnsupportedError, "gemv"),
        ({"bits": 5}, {}, UnsupportedError, "bits=5"),
        ({"is_marlin_format": True}, {}, UnsupportedError, "marlin"),
        ({"checkpoint_format": "gptq_p"}, {}, UnsupportedError, "gptq_p"),
        ({"pack_dtype": "int16"}, {}, UnsupportedError, "pack_dtype"),
    ],
)
def test_gptq_errors(refuses, config_change, tensor_change, kind, cause):
    config, tensors, _ = gptq()
    tensors = {name: t for name, t in (tensors | tensor_change).items() if t is not None}
    refuses(config | config_change, tensors, kind, cause)


def test_gptq_v2_labelled_as_v1(refuses):
    config, tensors, _ = gptq(sym=True)
    refuses(config | {"checkpoint_format": "gptq"}, tensors, InputError, "off by one.*gptq_v2")


def test_awq_with_a_side_file(write):
    codes, scales, zeros, _, values = integer_layer(24, 64, 4, 32)
    order = (np.arange(0, 24, 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
    tensors = {".qweight": words(codes[order].T, 4), ".qzeros": words(zeros[order].T, 4)}
    folder = write(None, tensors | {".scales": scales.T})
    config = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}
    (folder / "quant_config.json").write_text(json.dumps(config))
    assert_array_equal(load_checkpoint(folder)[LAYER].dequantize(), values)


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("old", [False, True])
def test_compressed_tensors_packed(check, bits, old):
    for k in (11, 70, 333):
        check(*ct_packed(bits, k, old, sym=True))
        check(*ct_packed(bits, k, old, shuffle=True))


def test_compressed_tensors_errors(refuses):
    config, tensors, _ = ct_packed(3, k=11)
    refuses(config | {"version": None}, tensors, InputError, "same size in both")
    refuses(config | {"transform_config": {"a": 1}}, tensors, UnsupportedError, "transform_config")
    refuses(config | {"sparsity_config": {"a": 1}}, tensors, UnsupportedError, "sparsity_config")
    refuses(config | {"format": "marlin-24"}, tensors, UnsupportedError, "marlin-24")
    refuses(config | {"format": "nvfp4-pack-quantized"}, tensors, InputError, "contradicts")
    refuses(config | {"config_groups": {}}, tensors, InputError, "targets it")
    refuses(ct_packed(3, sym=True)[0], tensors, InputError, "says symmetric")
    refuses(ct_packed(3, shuffle=True)[0], tensors, InputError, "weight_g_idx is missing")
    refuses(ct_packed(8)[0], tensors, InputError, "num_bits=8")


@pytest.mark.parametrize("target", [LAYER, "re:.*down_proj$"])
def test_compressed_tensors_closest_target_wins(check, target):
    config, tensors, values = ct_packed()
    ours = config["config_groups"]["group_0"] | {"targets": [target], "format": "pack-quantized"}
    other = {"targets": ["Linear", "re:.*q_proj"], "weights": {"num_bits": 8, "type": "float"}}
    config |= {"format": "mixed-precision", "config_groups": {"a": other, "b": ours}}
    check(config, tensors, values)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("strategy", "rows", "columns"), [("tensor", 10, 70), ("channel", 1, 70), ("block", 4, 32)]
)
def test_compressed_tensors_plain_integers(check, bits, strategy, rows, columns):
    shape, top = (-(-10 // rows), -(-70 // columns)), 2 ** (bits - 1)
    codes, zeros = (rng().integers(-top, top, size, np.int8) for size in ((10, 70), shape))
    scales, spread = (
        rng().random(shape, np.float32),
        np.ix_(np.r_[:10] // rows, np.r_[:70] // columns),
    )
    scheme = {"num_bits": bits, "strategy": strategy, "block_structure": [4, 32]}
    tensors = {".weight": codes, ".weight_scale": scales, ".weight_zero_point": zeros}
    values = (np.float32(codes) - zeros[spread]) * scales[spread]
    check(ct_config("int-quantized", symmetric=False, **scheme), tensors, values)


@pytest.mark.parametrize("scale_type", [np.float32, bfloat16, float8_e8m0fnu, np.uint8])
@pytest.mark.parametrize("experts", [(), (2,)])
def test_fp8_blocks_come_from_the_config(check, scale_type, experts):
    codes = rng().standard_normal((*experts, 200, 320)).astype(float8_e4m3fn)
    exponents = rng().integers(-5, 5, (*experts, 2, 3))
    scales = (exponents + 127 if scale_type is np.uint8 else 2.0**exponents).astype(scale_type)
    values = np.float32(codes) * (2.0**exponents).repeat(128, -2).repeat(128, -1)[..., :200, :320]
    stem = "" if experts else ".weight"
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    check(config, {stem: codes, f"{stem}_scale_inv": scales}, values)


def test_fp8_per_tensor_and_its_errors(check, refuses):
    config, codes = {"quant_method": "fp8"}, np.ones((4, 200)).astype(float8_e5m2)
    tensors = {".weight": codes, ".weight_scale": np.float32(3), ".input_scale": np.float32(9)}
    assert check(config, tensors, np.full((4, 200), 3)).dtype == "fp8_e5m2"
    check({"quant_method": "modelopt", "quant_algo": "FP8"}, tensors, np.full((4, 200), 3))
    refuses(config | {"fmt": "e4m3"}, tensors, InputError, "fmt e4m3")
    refuses(config | {"weight_block_size": [128, 128]}, tensors, InputError, "128 x 128")
    refuses(config, {".weight": codes}, InputError, "weight_scale_inv is missing")


@pytest.mark.parametrize(("dtype", "pattern"), [(float8_e4m3fn, 0xFF), (float8_e5m2, 0x7C)])
def test_fp8_codes_must_be_finite(refuses, dtype, pattern):
    codes = np.full((4, 8), pattern - 1, np.uint8)
    codes[2, 5] = pattern
    tensors = {".weight": codes.view(dtype), ".weight_scale": np.float32(1)}
    refuses({"quant_method": "fp8"}, tensors, InputError, r"\[2, 5\] is NaN or infinity")


def test_fp8_model_with_fp4_experts(check):
    packed, levels = fp4(4, 64)
    config = {"quant_method": "fp8", "expert_dtype": "fp4", "weight_block_size": [128, 128]}
    scales = np.full((4, 2), 0.5).astype(float8_e8m0fnu)
    check(config, {".weight": packed.view(np.int8), ".weight_scale_inv": scales}, levels / 2)


@pytest.mark.parametrize("original", [False, True])
def test_gpt_oss_experts(write, original):
    (packed, levels), scales = fp4(3, 4, 64), rng().integers(120, 130, (3, 4, 2), np.uint8)
    stem, bias = (
        "block.0.mlp.mlp1" if original else "mlp.experts.gate_up_proj",
        np.ones((3, 4), "f"),
    )
    prefix = "_weight." if original else "_"
    tensors = {f"{prefix}blocks": packed.reshape(3, 4, 2, 16), f"{prefix}scales": scales}
    config = None if original else {"quant_method": "mxfp4"}
    checkpoint = load_checkpoint(write(config, tensors | {"_bias": bias}, stem))
    ((name, stack),) = checkpoint.items()
    assert (name, stack.shape) == (stem + "_weight" * original, (3, 4, 64))
    assert_array_equal(stack[2].dequantize(), levels[2] * 2.0 ** (scales[2] - 127.0).repeat(32, 1))
    assert_array_equal(checkpoint.bias(name), bias)


def test_modelopt_with_only_its_side_file(write):
    packed, levels = fp4(4, 32)
    tensors = {".weight": packed, ".weight_scale": np.full((4, 2), 2.0).astype(float8_e4m3fn)}
    folder = write(None, tensors | {".weight_scale_2": np.float32(3)})
    side_file = {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (folder / "hf_quant_config.json").write_text(json.dumps(side_file))
    assert_array_equal(load_checkpoint(folder)[LAYER].dequantize(), levels * 6)


@pytest.mark.parametrize(
    ("n", "k", "storage"),
    [(8, 96, bfloat16), (2, 8, np.float64), (1, 5, np.uint8), (4001, 37, np.uint8)],
)
@pytest.mark.parametrize("nested", [False, True])
def test_bitsandbytes_blocks_cross_rows(check, n, k, storage, nested):
    random, blocks = rng(), -(-n * k // 64)
    codes, table = random.integers(0, 16, n * k + n * k % 2, np.uint8), random.random(16, "f")
    state = {"quant_type": "fp4", "blocksize": 64, "shape": [n, k]}
    tensors = {".weight": (codes[::2] << 4 | codes[1::2]).view(storage)[:, None]}
    tensors[".weight.absmax"] = absmax = random.random(blocks, "f")
    if nested:
        state |= {"nested_blocksize": 256, "nested_offset": 0.25}
        tensors[".weight.absmax"] = stored = random.integers(0, 256, blocks, np.uint8)
        tensors[".weight.nested_quant_map"] = levels = random.random(256, "f")
        tensors[".weight.nested_absmax"] = scales = random.random(-(-blocks // 256), "f")
        absmax = levels[stored] * scales.repeat(256)[:blocks] + 0.25
    tensors[".weight.quant_state.bitsandbytes__fp4"] = np.frombuffer(
        json.dumps(state).encode(), "B"
    )
    values = (table[codes[: n * k]] * absmax.repeat(64)[: n * k]).reshape(n, k)
    check({"load_in_4bit": True}, tensors | {".weight.quant_map": table}, values)


def test_bitnet_errors(refuses):
    config = {"quant_method": "bitnet"}
    tensors = {".weight": np.zeros((2, 8), np.uint8), ".weight_scale": np.float32([2])}
    refuses(config | {"use_rms_norm": True}, tensors, UnsupportedError, "use_rms_norm")
    refuses(config, tensors | {".weight": np.full((2, 8), 3, np.uint8)}, InputError, "ternary")
    refuses(config, tensors | {".weight_scale": np.float32([0])}, InputError, "1 / weight_scale")


@pytest.mark.parametrize(("linear_class", "added"), [("bitlinear", 3), ("autobitlinear", 6)])
def test_bitnet_scales_its_bias_in_one_class_only(write, linear_class, added):
    tensors = {".weight": np.zeros((1, 8), np.uint8), ".weight_scale": np.float32([2])}
    config = {"quant_method": "bitnet", "linear_class": linear_class}
    checkpoint = load_checkpoint(write(config, tensors | {".bias": np.full(4, 3, bfloat16)}))
    assert checkpoint.bias(LAYER).tolist() == [added] * 4


def test_bitnet_online(write):
    w = np.float32([[0.1, -3, 2.4, 0.5]])
    tensors = {f"{name}.weight": w for name in (LAYER, "lm_head", "model.embed_tokens")}
    config = {"quant_method": "bitnet", "quantization_mode": "online"}
    checkpoint = load_checkpoint(write(config, tensors | {"model.norm.weight": w[0]}, ""))
    assert list(checkpoint) == [LAYER]
    assert_allclose(checkpoint[LAYER].dequantize(), [[0, -1.5, 1.5, 0]], rtol=1e-6)
