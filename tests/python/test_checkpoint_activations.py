"""The activations that a checkpoint declares."""

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn
from numpy.testing import assert_allclose, assert_array_equal

from precast import InputError, UnsupportedError, load_checkpoint, matmul, prepare
from support import GOLDEN
from support.checkpoints import LAYER, ct_config, golden_folders

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
DECLARED = {  # the activation type, its group size, and whether its scale is static
    **dict.fromkeys(("bitnet", "bitnet_auto", "ct_w8a8_int"), ("int8", None, False)),
    **dict.fromkeys(("ct_fp8_block", "fp8_block"), ("fp8_e4m3", 128, False)),
    **dict.fromkeys(("ct_fp8_channel", "fp8_tensor"), ("fp8_e4m3", None, False)),
    "ct_fp8_tensor": ("fp8_e4m3", None, True),
}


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
