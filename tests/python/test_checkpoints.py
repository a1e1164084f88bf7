"""`load_checkpoint`, on its makers' own files and on awkward ones that are written here."""

import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2, float8_e8m0fnu
from numpy.testing import assert_allclose, assert_array_equal

from precast import InputError, UnsupportedError, load_checkpoint, matmul, prepare
from precast._safetensors import SafetensorsFile, write_safetensors
from support import GOLDEN

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
LAYER = "model.layers.0.mlp.down_proj"
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
DECLARED = {  # the activation type, its group size, and whether its scale is static
    **dict.fromkeys(("bitnet", "bitnet_auto", "ct_w8a8_int"), ("int8", None, False)),
    **dict.fromkeys(("ct_fp8_block", "fp8_block"), ("fp8_e4m3", 128, False)),
    **dict.fromkeys(("ct_fp8_channel", "fp8_tensor"), ("fp8_e4m3", None, False)),
    "ct_fp8_tensor": ("fp8_e4m3", None, True),
}
GPTQMODEL = {"meta": {"quantizer": ["gptqmodel:7.7.0"]}}


def rng():
    return np.random.default_rng(0)


def assert_close(weight, values):
    assert weight.shape == values.shape
    assert_allclose(weight.dequantize(), values, rtol=1e-6)


def named(tensors, layer=LAYER):
    return {layer + suffix: np.asarray(array, order="C") for suffix, array in tensors.items()}


@pytest.fixture
def write(tmp_path):
    """Writes one layer and its config, and returns the folder."""

    def write(config, tensors, layer=LAYER):
        write_safetensors(tmp_path / "model.safetensors", named(tensors, layer), {})
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
        return tmp_path

    return write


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


def words(fields, bits, padded=False):
    """Each row as a bit stream of int32, or with no field crossing a word if `padded`."""
    per_word = 32 // bits
    starts = [
        i // per_word * 32 + i % per_word * bits if padded else i * bits
        for i in range(fields.shape[1])
    ]
    size = -(-(starts[-1] + bits) // 32) * 4
    rows = [sum(int(f) << s for f, s in zip(row, starts, strict=True)) for row in fields]
    return np.array([np.frombuffer(row.to_bytes(size, "little"), "<i4") for row in rows])


def integer_layer(n, k, bits, size, sym=False, shuffle=False):
    """Codes, scales, zeros, the columns' groups, and the values."""
    random = rng()
    group = np.arange(k) // (k if size == -1 else size)
    shape = (n, group.max() + 1)
    group = random.permutation(group) if shuffle else group
    codes, zeros = random.integers(0, 2**bits, (n, k)), random.integers(0, 2**bits, shape)
    zeros[:3, 0] = 0, 2**bits - 1, 0
    zeros = np.full(shape, 2 ** (bits - 1)) if sym else zeros
    scales = random.uniform(0.1, 1, shape).astype(bfloat16)
    values = (codes - zeros[:, group]) * scales.astype(np.float32)[:, group]
    return codes, scales, zeros, group.astype(np.int32), values


def gptq(bits=4, size=32, k=96, writer="v2", sym=False, shuffle=False):
    codes, scales, zeros, group, values = integer_layer(32, k, bits, size, sym, shuffle)
    qzeros = words(zeros.T, bits)
    if writer == "gptqmodel" and bits != 3:
        qzeros = (qzeros.view(np.uint32) - np.uint32(0xFFFFFFFF // (2**bits - 1))).view(np.int32)
    elif writer != "v2":
        qzeros = words((zeros.T - 1) % 2**bits, bits)
    if writer == "autogptq":
        for row, i in zip(*np.nonzero(zeros.T == 0), strict=True):
            qzeros.view(np.uint32)[row, i * bits // 32] |= 0xFFFFFFFF << i * bits % 32 & 0xFFFFFFFF
    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": sym}
    config |= {"checkpoint_format": "gptq_v2"} if writer == "v2" else {}
    tensors = {".qweight": words(codes, bits).T, ".qzeros": qzeros, ".scales": scales.T}
    return config | {"desc_act": shuffle}, tensors | {".g_idx": group}, values


def ct_config(layout, version="0.21.0", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "format": layout, "version": version}
    return config | {"config_groups": groups}


def ct_packed(bits=4, k=70, old=False, sym=False, shuffle=False):
    codes, scales, zeros, group, values = integer_layer(13, k, bits, 32, sym, shuffle)
    scheme = {"num_bits": bits, "strategy": "group", "group_size": 32, "symmetric": sym}
    scheme["actorder"] = "group" if shuffle else None
    tensors = {".weight_packed": words(codes, bits, old), ".weight_scale": scales}
    tensors[".weight_shape"] = np.array([13, k])
    tensors |= {} if sym else {".weight_zero_point": words(zeros.T, bits, old).T}
    tensors |= {".weight_g_idx": group} if shuffle else {}
    return ct_config("pack-quantized", "0.14.0" if old else "0.21.0", **scheme), tensors, values


def fp4(*shape):
    codes = rng().integers(0, 16, shape, np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, E2M1[codes]


def golden_folders():
    if not GOLDEN.is_dir():
        reason = f"the makers' checkpoints are not in the repository, and {GOLDEN} is absent"
        return [pytest.param(None, marks=pytest.mark.skip(reason=reason))]
    return sorted(path.name for path in GOLDEN.iterdir() if path.is_dir())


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


@pytest.mark.parametrize("name", golden_folders())
def test_a_makers_layer_runs_with_its_makers_activations(name):
    checkpoint = load_checkpoint(GOLDEN / name)
    ((layer, weight),) = checkpoint.items()
    if name == "nvfp4_modelopt":
        with pytest.raises(UnsupportedError, match=f"{layer}.*NVFP4 activations.*bfloat16"):
            checkpoint.activation(layer)
    elif name not in DECLARED:
        assert checkpoint.activation(layer) is None
    else:
        declared = checkpoint.activation(layer)
        assert (declared.dtype, declared.group_size, declared.scale is not None) == DECLARED[name]
        # A dynamic scale makes the largest value a code exactly. A static one rounds it.
        step = 1 if declared.scale is None else 2.0 ** np.frexp(declared.scale)[1]
        x = (np.eye(weight.shape[1]) * step).astype(np.float16)
        ready = prepare(weight, "cpu", declared.dtype, activation_group_size=declared.group_size)
        y = matmul(x, ready, x_scale=declared.scale, out_dtype="float32")
        assert_allclose(
            y, weight.dequantize().T * step, rtol=1e-6 if declared.scale is None else 2**-4
        )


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
        ({"bits": "4"}, {}, InputError, "must be an integer"),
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


@pytest.fixture
def declared(write):
    """What `activation` gives for an FP8 layer, as plain values."""

    def declared(config, tensors=()):
        layer = {".weight": np.ones((4, 8), float8_e4m3fn), ".weight_scale": np.float32(1)}
        found = load_checkpoint(write(config, layer | dict(tensors))).activation(LAYER)
        assert found is None or found.scale is None or found.scale.dtype == np.float32
        return found and (found.dtype, found.group_size, np.asarray(found.scale).tolist())

    return declared


def ct_inputs(**scheme):
    config = ct_config("float-quantized", num_bits=8, type="float")
    config["config_groups"]["group_0"]["input_activations"] = {"num_bits": 8} | scheme
    return config


def test_declared_activations(declared):
    fp8, scale = {"quant_method": "fp8"}, {".input_scale": np.float16([0.5])}
    static, blocks = fp8 | {"activation_scheme": "static"}, {"weight_block_size": [128, 128]}
    assert declared(fp8) == ("fp8_e4m3", None, None)
    assert declared(fp8 | {"activation_scheme": "dynamic"}, scale) == ("fp8_e4m3", None, None)
    assert declared(fp8, scale) == declared(static, scale) == ("fp8_e4m3", None, 0.5)
    assert declared(static | blocks, {".activation_scale": np.float32(2)}) == ("fp8_e4m3", 128, 2)
    modelopt = {"quant_method": "modelopt", "quant_algo": "FP8"}
    assert (declared(modelopt), declared(modelopt, scale)) == (None, ("fp8_e4m3", None, 0.5))
    assert declared(ct_inputs(strategy="tensor"), scale) == ("int8", None, 0.5)
    assert declared(ct_inputs(num_bits=4, dynamic=True, strategy="token")) == ("int4", None, None)
    assert declared(ct_inputs(dynamic=True, group_size=128)) == ("int8", 128, None)
    assert declared(ct_inputs(num_bits=16, type="float")) is None


def test_each_stacked_expert_has_its_own_input_scale(write):
    tensors = {"": np.ones((2, 4, 8), float8_e4m3fn), "_scale_inv": np.ones((2, 1, 1), "f")}
    tensors["_activation_scale"] = np.float32([2, 3])
    checkpoint = load_checkpoint(write({"quant_method": "fp8"}, tensors))
    assert_array_equal(checkpoint.activation(LAYER).scale, np.float32([2, 3]), strict=True)


def test_activations_that_cannot_be_run_as_declared(declared):
    fp8 = {"quant_method": "fp8"}
    twins = ct_inputs(dynamic=True)
    twins["config_groups"]["other"] = ct_inputs()["config_groups"]["group_0"]
    for config, tensors, kind, cause in [
        (fp8 | {"activation_scheme": "static"}, {}, InputError, "input_scale is missing"),
        (fp8, {".input_scale": np.float32(0)}, InputError, "input_scale is 0.0, but must be pos"),
        (fp8, {".input_scale": np.ones(3, "f")}, InputError, r"input_scale has shape \[3\]"),
        (twins, {}, InputError, "they differ"),
        (fp8 | {"activation_scheme": "other"}, {}, UnsupportedError, "'other'"),
        (fp8 | {"weight_block_size": [64, 64]}, {}, UnsupportedError, "groups of 64"),
        (fp8, {".weight": np.ones((4, 8), np.uint8)}, UnsupportedError, "FP4 weights"),
        (ct_inputs(symmetric=False), {}, UnsupportedError, "zero points.*bfloat16"),
        (ct_inputs(num_bits=4, type="float", dynamic="local"), {}, UnsupportedError, "4-bit float"),
        (ct_inputs(strategy="channel"), {}, UnsupportedError, "static int8 activations by channel"),
        (ct_inputs(num_bits=4, dynamic=True, group_size=128), {}, UnsupportedError, "by group"),
    ]:
        with pytest.raises(kind, match=f"layer '{LAYER}'.*{cause}"):
            declared(config, tensors)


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


@pytest.mark.parametrize("place", ["text_config", "compression_config", "side_file"])
def test_where_settings_are_found(write, place):
    config, tensors, values = ct_packed() if place == "compression_config" else gptq()
    folder = write(None, tensors)
    if place == "side_file":
        del config["quant_method"]
        text = json.dumps(config | {"model_file_base_name": "gptq_model-4bit"})
        (folder / "quantize_config.json").write_text(text, "utf-8-sig")
        (folder / "model.safetensors").rename(folder / "gptq_model-4bit.safetensors")
        (folder / "model.safetensors").write_text("the model before it was quantised")
    else:
        inner = {"quantization_config": config} if place == "text_config" else config
        (folder / "config.json").write_text(json.dumps({place: inner}))
    assert_array_equal(load_checkpoint(str(folder))[LAYER].dequantize(), values)


def test_gptq_config_files_must_agree_on_the_version(write):
    config, tensors, _ = gptq()
    folder = write(config, tensors)
    (folder / "quantize_config.json").write_text(json.dumps(config | {"checkpoint_format": "gptq"}))
    with pytest.raises(InputError, match="in one config file"):
        load_checkpoint(folder)


def test_shards_split_a_layer_and_fail_alone(write):
    config, tensors, values = gptq()
    folder = write(config, {})
    (folder / "model.safetensors").unlink()
    bias, weight_map = np.arange(32).astype(bfloat16), {}
    everything = named(tensors | {".bias": bias}, "a") | named(tensors, "b")
    for name, array in (everything | {"lm_head.weight": np.ones((2, 2), "f")}).items():
        weight_map[name] = f"{name}.safetensors"
        write_safetensors(folder / weight_map[name], {name: array}, {})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    shard = folder / "b.scales.safetensors"
    whole = shard.read_bytes()
    for content, cause in [
        (whole[:-1], "truncated"),
        (whole[:20], "truncated"),
        (b"", "truncated"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (None, "cannot be read"),
    ]:
        shard.unlink() if content is None else shard.write_bytes(content)
        checkpoint = load_checkpoint(folder)
        assert list(checkpoint) == ["a", "b"] and "b" in checkpoint
        assert_array_equal(checkpoint["a"].dequantize(), values)
        with pytest.raises(InputError, match=f"layer 'b'.*{cause}"):
            checkpoint["b"]
    assert_array_equal(checkpoint.bias("a"), bias, strict=True)
    assert_array_equal(load_checkpoint(folder / "a.qweight.safetensors").bias("a"), bias)
    assert checkpoint.bias("b") is None and checkpoint.get("c") is None
    with pytest.raises(KeyError, match="not quantised"):
        checkpoint["lm_head"]


def test_what_is_no_quantised_checkpoint(write, tmp_path):
    dense = {".weight": np.ones((2, 2), "f")}
    for config, kind, cause in [
        (None, InputError, "no quantisation settings"),
        (gptq()[0], InputError, "no layer has"),
        ({"quant_method": "hqq"}, UnsupportedError, "'hqq'"),
        ({"load_in_8bit": True}, UnsupportedError, "load_in_8bit"),
        ("gptq", InputError, "JSON object"),
    ]:
        with pytest.raises(kind, match=cause):
            load_checkpoint(write(config, dense))
    for path, cause in [(tmp_path / "absent", "does not exist"), (None, "pass a str")]:
        with pytest.raises(InputError, match=cause):
            load_checkpoint(path)


def test_a_named_file_is_not_swapped_for_another(write):
    folder = write(*gptq()[:2])
    (folder / "pytorch_model.bin").touch()
    with pytest.raises(UnsupportedError, match=r"pytorch_model\.bin is not a safetensors file"):
        load_checkpoint(folder / "pytorch_model.bin")
    assert list(load_checkpoint(folder / "config.json")) == [LAYER]


def test_memory_is_about_one_layers(write):
    layer = {".qweight": np.ones((256, 2048), np.int32), ".scales": np.ones((16, 2048), "e")}
    layer[".qzeros"] = np.ones((16, 256), np.int32)
    tensors = {f"{i}{suffix}": array for i in range(10) for suffix, array in layer.items()}
    folder = write(gptq(size=128)[0], tensors, "layers.")
    load_checkpoint(folder)  # so that imports do not count
    tracemalloc.start()
    try:
        checkpoint = load_checkpoint(folder)
        assert tracemalloc.get_traced_memory()[1] < 2**17
        sizes = [checkpoint[name].nbytes for name in checkpoint]
        assert tracemalloc.get_traced_memory()[1] < 2.5 * sizes[0]
    finally:
        tracemalloc.stop()


def test_readers_are_imported_late_and_torch_never(write):
    program = (
        "import sys, precast; assert 'precast.checkpoints._checkpoint' not in sys.modules;"
        "dict(precast.load_checkpoint(sys.argv[1])); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, write(*gptq()[:2])], check=True)
