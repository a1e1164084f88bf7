"""Tests of `precast.bitblas` for any device. A module imports them, and provides `device`.

Small integers and powers of two make the products exact, so that results must be equal.
"""

import copy
import gc
import io
import weakref
from types import SimpleNamespace

import pytest
import torch

from precast import InputError, UnsupportedError, bitblas
from precast._weights.formats import NF4_VALUES
from precast.bitblas import _matmul
from precast.bitblas._profile import sample_arguments

M, N, K = 5, 48, 256
TYPES = {"e4m3_float8": torch.float8_e4m3fn, "e5m2_float8": torch.float8_e5m2}
TYPES |= {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "int32")}
TYPES |= {"int8": torch.int8}
TABLES = {
    "nf4": NF4_VALUES,
    "fp4_e2m1": (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6),
}
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 4, 2, 1)]
PAIRS = [
    *(
        (a, w)
        for a in ("float16", "bfloat16")
        for w in (a, *INTEGERS, *TABLES, "e4m3_float8", "e5m2_float8")
    ),
    *(("int8", w) for w in INTEGERS if w != "uint8"),
    *(("e4m3_float8", w) for w in ("e4m3_float8", "e5m2_float8", "int4")),
    ("e5m2_float8", "e5m2_float8"),
    ("int4", "int4"),
]
GROUPED = {"W_dtype": "uint4", "group_size": 128, "with_scaling": True, "with_zeros": True}


@pytest.fixture(autouse=True)
def same_random_numbers():
    torch.manual_seed(0)


@pytest.fixture
def prepared(monkeypatch):
    """Weak references to the weights that have been prepared so far."""
    references, prepare = [], _matmul.prepare

    def recording(*arguments):
        references.append(weakref.ref(weight := prepare(*arguments)))
        return weight

    monkeypatch.setattr(_matmul, "prepare", recording)
    return references


def operator(**options):
    return bitblas.Matmul(bitblas.MatmulConfig(**{"M": M, "N": N, "K": K} | options))


def random_weight(w_dtype):
    """What `transform_weight` takes, and the values that it stands for."""
    if w_dtype in TABLES:
        codes = torch.randint(0, 16, (N, K))
        return codes.char(), torch.tensor(TABLES[w_dtype]).double()[codes]
    if w_dtype not in INTEGERS:
        values = torch.randint(-4, 5, (N, K)).double()
        return values.to(TYPES[w_dtype]), values
    count, is_signed = 2 ** int(w_dtype[-1]), w_dtype.startswith("int")
    codes = torch.randint(0, count, (N, K))
    codes = 2 * codes - 1 if w_dtype == "int1" else codes - is_signed * count // 2
    return codes.to(torch.int8 if is_signed else torch.uint8), codes.double()


def random_input(a_dtype, device):
    values = torch.randint(-2, 3, (M, K))
    if a_dtype == "int4":
        return ((values[:, ::2] & 15) + 16 * values[:, 1::2]).char().to(device), values.double()
    return values.to(TYPES[a_dtype]).to(device), values.double()


def random_scales(groups):
    return (2.0 ** torch.randint(-3, 1, (N, groups))).half()


def spread(per_group, size=128):
    return per_group.cpu().double().repeat_interleave(size, 1)[:, :K]


def assert_equal(y, exact, device, dtype=torch.float16):
    assert (y.device.type, y.dtype) == (device, dtype)
    assert torch.equal(y.cpu(), exact.to(dtype))


class Grouped:
    """A uint4 layer with scales and zero points."""

    def __init__(self, device, frozen=False):
        self.device, self.matmul = device, operator(**GROUPED).freeze(frozen)
        self.x, self.x_values = random_input("float16", device)
        self.codes = random_weight("uint4")[0]
        self.w = self.matmul.transform_weight(self.codes.to(device))
        self.scale = random_scales(2).to(device)
        self.zeros = torch.randint(0, 8, (N, 2)).half().to(device)

    def exact(self):
        return self.x_values @ ((self.codes - spread(self.zeros)) * spread(self.scale)).T

    def check(self):
        y = self.matmul(self.x, self.w, self.scale, self.zeros)
        assert_equal(y, self.exact(), self.device)

    def linear(self, **options):
        layer = bitblas.Linear(K, N, **GROUPED | options)
        layer.load_and_transform_weight(self.codes.to(self.device), self.scale, self.zeros)
        return layer


@pytest.mark.parametrize(("a_dtype", "w_dtype"), PAIRS)
@pytest.mark.parametrize("layout", ["nt", "nn"])
def test_every_pair_of_types(device, a_dtype, w_dtype, layout):
    matmul = operator(A_dtype=a_dtype, W_dtype=w_dtype, out_dtype="float32", layout=layout)
    (x, x_values), (weight, values) = random_input(a_dtype, device), random_weight(w_dtype)
    stored = matmul.transform_weight(weight if layout == "nt" else weight.T)
    assert list(stored.shape) == matmul.retrieve_weight_shape()
    y = matmul(x, stored.to(device))
    if w_dtype == "nf4":  # whose levels a kernel may round to A's type
        slack = torch.finfo(x.dtype).eps / 2 * (x_values.abs() @ values.abs().T)
        assert ((y.cpu() - x_values @ values.T).abs() <= slack).all()
    else:
        assert_equal(y, x_values @ values.T, device, torch.float32)


@pytest.mark.parametrize("w_dtype", ["uint8", "uint4", "uint2", "uint1"])
@pytest.mark.parametrize("mode", ["original", "rescale", "quantized"])
@pytest.mark.parametrize("size", [-1, 32, 128])
def test_the_three_kinds_of_zero_points(device, w_dtype, mode, size):
    matmul = operator(**GROUPED | {"W_dtype": w_dtype, "group_size": size}, zeros_mode=mode)
    (x, x_values), (weight, codes) = random_input("float16", device), random_weight(w_dtype)
    size = K if size == -1 else size
    scale, points = random_scales(K // size), torch.randint(0, 2**matmul.bit, (N, K // size))
    if mode == "quantized":
        zeros = torch.from_numpy(bitblas.quantization.general_compress(points.T, matmul.bit))
    else:
        points = points + 0.5
        zeros = points.half() * (scale if mode == "rescale" else 1)
    y = matmul(x, matmul.transform_weight(weight.to(device)), scale.to(device), zeros.to(device))
    assert_equal(y, x_values @ ((codes - spread(points, size)) * spread(scale, size)).T, device)


@pytest.mark.parametrize("w_dtype", ["int4", "int1", "fp4_e2m1", "e4m3_float8"])
@pytest.mark.parametrize("size", [64, 96, K])
def test_scales_without_zero_points(device, w_dtype, size):
    matmul = operator(W_dtype=w_dtype, group_size=size, with_scaling=True, with_bias=True)
    (x, x_values), (weight, values) = random_input("float16", device), random_weight(w_dtype)
    scale, bias = random_scales(-(-K // size)), torch.arange(N).half()
    output = torch.empty(1, M, N, dtype=torch.float16, device=device)
    stored = matmul.transform_weight(weight.to(device))
    y = matmul(x[None], stored, scale.squeeze().to(device), bias=bias.to(device), output=output)
    assert y is output
    assert_equal(y[0], x_values @ (values * spread(scale, size)).T + bias, device)


@pytest.mark.parametrize("w_dtype", ["int8", "int2", "int1"])
@pytest.mark.parametrize("out_dtype", ["int32", "int8", "float16"])
def test_integer_products(device, w_dtype, out_dtype):
    matmul = operator(A_dtype="int8", W_dtype=w_dtype, out_dtype=out_dtype, with_bias=True)
    (x, x_values), (weight, values) = random_input("int8", device), random_weight(w_dtype)
    bias = torch.arange(N, dtype=torch.int8)
    y = matmul(x, matmul.transform_weight(weight.to(device)), bias=bias.to(device))
    exact = x_values @ values.T + bias
    exact = exact.clamp(-128, 127) if out_dtype == "int8" else exact
    assert_equal(y, exact, device, TYPES[out_dtype])


def test_a_table_of_ones_own(device):
    matmul, (x, x_values) = operator(W_dtype="nf4"), random_input("float16", device)
    codes = random_weight("nf4")[0]
    stored = matmul.transform_weight(codes.to(device))
    matmul(x, stored)
    matmul.lut.copy_(torch.arange(16) - 3)
    assert_equal(matmul(x, stored), x_values @ (codes - 3.0).double().T, device)


@pytest.mark.parametrize("inference", [False, True])
def test_every_write_is_followed(device, inference):
    with torch.inference_mode(inference):
        layer = Grouped(device)
        layer.w = layer.w.clone()
        layer.check()
        layer.scale.data.mul_(2)
        layer.check()
        layer.zeros.data.add_(1)
        layer.check()
        layer.codes[0] = layer.w.data[0] = 0
        layer.check()
        layer.scale.data = layer.scale * 2
        layer.check()


def test_a_linear_follows_every_write_unless_it_is_frozen(device):
    layer = Grouped(device)
    linear, exact = layer.linear(bias=True), layer.exact()
    assert_equal(linear(layer.x), exact, device)
    linear.scales.data.mul_(2)
    linear.bias.data.add_(1)
    assert_equal(linear(layer.x), 2 * exact + 1, device)
    assert_equal(linear.freeze()(layer.x), 2 * exact + 1, device)
    linear.scales.data.mul_(0.5)
    assert_equal(linear(layer.x), 2 * exact + 1, device)
    assert_equal(linear.freeze(False)(layer.x), exact + 1, device)


@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize("with_scaling", [False, True])
def test_tensors_count_in_the_order_that_they_are_given(device, with_scaling, with_zeros):
    layer, flags = Grouped(device), {"with_scaling": with_scaling, "with_zeros": with_zeros}
    matmul = operator(**GROUPED | flags, with_bias=True)
    given = [layer.scale] * with_scaling + [layer.zeros] * with_zeros
    y = matmul(layer.x, layer.w, *given, torch.ones(N, device=device).half())
    layer.scale, layer.zeros = layer.scale ** int(with_scaling), layer.zeros * with_zeros
    assert_equal(y, layer.exact() + 1, device)


def test_a_frozen_weight_is_prepared_once_and_freed_with_its_tensor(device, prepared):
    layer = Grouped(device, frozen=True)
    layer.check()
    layer.matmul(layer.x[:2], layer.w[:], layer.scale.view(N, 2), layer.zeros)
    assert len(prepared) == 1
    gc.disable()  # GPU memory must not wait for the collector
    try:
        for name in ("w", "scale", "zeros"):
            setattr(layer, name, getattr(layer, name).clone())
            assert prepared[-1]() is None
            layer.check()
        layer.matmul = None
        assert [weight() for weight in prepared] == [None] * 4
    finally:
        gc.enable()


@pytest.mark.parametrize("inference", [False, True])
def test_a_frozen_weight_follows_counted_writes(device, prepared, inference):
    with torch.inference_mode(inference):
        layer = Grouped(device, frozen=True)
        layer.w = layer.w.clone()
        layer.check()
        layer.scale[3] *= 2
        layer.check()
        layer.zeros += 1
        layer.check()
        layer.codes[0] = layer.w[0] = 0
        layer.check()
        for _ in range(2):  # the second may get the address that the first left
            layer.scale.data = layer.scale * 2
        layer.check()
        layer.check()
    assert [weight() is None for weight in prepared] == [True] * 4 + [False]


def test_cleanup_makes_a_hidden_write_count(device):
    layer = Grouped(device, frozen=True)
    layer.check()
    layer.scale.data.mul_(2)
    layer.matmul.cleanup()
    layer.check()


def test_a_dense_weight_follows_the_tensor_that_it_came_from(device):
    matmul, (x, x_values) = operator(), random_input("float16", device)
    weight = torch.nn.Parameter(random_weight("float16")[0].to(device))
    stored = matmul.transform_weight(weight)
    matmul(x, stored)
    with torch.no_grad():
        weight += 1
    assert_equal(matmul(x, stored), x_values @ weight.detach().cpu().double().T, device)


@pytest.mark.parametrize("inference", [False, True])
def test_the_experts_of_one_tensor_are_kept_apart(device, prepared, inference):
    layer = Grouped(device, frozen=True)
    with torch.inference_mode(inference):
        stack = torch.stack([layer.w, layer.w.flip(0)])
    codes = [layer.codes, layer.codes.flip(0)]
    for expert in (0, 1, 0, 1):
        layer.w, layer.codes = stack[expert], codes[expert]
        layer.check()
    assert len(prepared) == 2


def test_a_linear_survives_its_state_dict_a_copy_and_a_move(device):
    layer = Grouped(device)
    linear, exact = layer.linear(bias=True), layer.exact() + 1
    linear.bias += 1
    layer.scale *= 2  # the module has its own
    assert_equal(linear(layer.x), exact, device)
    assert {name: (*t.shape, t.dtype) for name, t in linear.state_dict().items()} == {
        "qweight": (N, K // 2, torch.int8),
        "scales": (N, 2, torch.float16),
        "zeros": (N, 2, torch.float16),
        "bias": (N, torch.float16),
    }
    torch.save(linear.state_dict(), file := io.BytesIO())
    fresh = bitblas.Linear(K, N, bias=True, **GROUPED).to(device)
    assert not fresh(layer.x).any()
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_equal(fresh(layer.x), exact, device)
    assert_equal(copy.deepcopy(linear)(layer.x), exact, device)
    assert_equal(linear.cpu()(layer.x.cpu()), exact, "cpu")


def test_a_linear_made_in_inference_mode_counts_its_changes(device, prepared):
    with torch.inference_mode():
        layer = Grouped(device)
        linear = layer.linear().freeze().cpu().to(device).float().half()
        assert not any(buffer.is_inference() for buffer in linear.buffers())
        linear.init_params()
        assert len(prepared) == 1
        assert_equal(linear(layer.x), layer.exact(), device)
    assert len(prepared) == 1


@pytest.mark.parametrize("dtype", ["float16", "int8", "e4m3_float8"])
def test_a_linear_whose_weight_has_the_type_of_its_input(device, dtype):
    linear = bitblas.Linear(K, N, bias=True, A_dtype=dtype, W_dtype=dtype, opt_M=M)
    (x, x_values), (weight, values) = random_input(dtype, device), random_weight(dtype)
    linear.bias = torch.nn.Parameter(linear.bias)
    linear.load_and_transform_weight(weight.to(device), bias=torch.full((N,), 2.0))
    assert set(linear.state_dict()) == {"weight", "bias"}
    assert_equal(linear(x), x_values @ values.T + 2, device)


def gptq_module(codes, scales, stored_zeros, bits, bias=None):
    def words(fields):
        runs = fields.long().reshape(len(fields), -1, 32 // bits)
        return (runs << torch.arange(0, 32, bits)).sum(-1).int()

    return SimpleNamespace(
        qweight=words(codes).T.contiguous(),
        qzeros=words(stored_zeros.T % 2**bits),
        scales=scales.T.contiguous(),
        g_idx=torch.arange(K) // 128,
        bias=bias,
    )


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("mode", ["original", "rescale", "quantized", "symmetric"])
@pytest.mark.parametrize("version", [1, 2])
def test_repacking_a_gptq_module(device, bits, mode, version):
    (x, x_values), (_, codes) = random_input("float16", device), random_weight(f"uint{bits}")
    scales, zeros, bias = random_scales(2), torch.randint(0, 2**bits, (N, 2)), torch.ones(N).half()
    options = {"W_dtype": f"uint{bits}", "zeros_mode": mode}
    if mode == "symmetric":
        zeros[:], options = 2 ** (bits - 1), {"W_dtype": f"int{bits}", "with_zeros": False}
    linear = bitblas.Linear(K, N, bias=True, **GROUPED | options)
    repack = linear.repack_from_gptq if version == 1 else linear.repack_from_gptq_v2
    repack(gptq_module(codes, scales, zeros - (2 - version), bits, bias), device)
    assert_equal(linear(x), x_values @ ((codes - spread(zeros)) * spread(scales)).T + 1, device)


def test_gptq_modules_that_do_not_fit(device):
    module = gptq_module(random_weight("uint4")[1], random_scales(2), torch.ones(N, 2), 4)
    for options, changes, kind, message in [
        ({}, {"g_idx": torch.arange(K) % 2}, UnsupportedError, "act-order"),
        ({}, {"bias": torch.ones(N)}, InputError, "bias=True"),
        ({}, {"qzeros": None}, InputError, "qzeros is a NoneType"),
        ({"W_dtype": "uint2"}, {}, InputError, "qweight has shape .* bits and group_size"),
        ({"with_scaling": False}, {}, InputError, "with_scaling=True"),
        ({"W_dtype": "int4", "with_zeros": False}, {}, InputError, "not all 8"),
    ]:
        linear = bitblas.Linear(K, N, **GROUPED | options)
        with pytest.raises(kind, match=message):
            linear.repack_from_gptq(SimpleNamespace(**vars(module) | changes), device)


PROFILED = [
    {"W_dtype": "int4"},
    {"with_bias": True, "layout": "nn"},
    GROUPED | {"zeros_mode": "quantized"},
    GROUPED | {"zeros_mode": "rescale"},
    {"W_dtype": "e4m3_float8"},
    {"A_dtype": "int4", "W_dtype": "int4"},
    {"A_dtype": "int8", "W_dtype": "int2", "out_dtype": "int8", "with_bias": True},
]


@pytest.mark.parametrize("options", PROFILED)
def test_the_profilers_arguments_make_a_call(device, options):
    matmul, state = operator(**options), torch.get_rng_state()
    y = matmul(**sample_arguments(matmul.config, 3, device))
    assert y.shape == (3, N) and y.any() and y.isfinite().all()
    assert torch.equal(state, torch.get_rng_state())


def test_wrong_arguments_of_a_call(device):
    layer = Grouped(device)
    good = {"A": layer.x, "W": layer.w, "scale": layer.scale, "zeros": layer.zeros}
    for arguments, message in [
        ({"A": layer.x.bfloat16()}, "A is torch.bfloat16, but the config calls for torch.float16"),
        ({"A": layer.x.to("meta")}, "A is on meta, but W is on"),
        ({"W": layer.codes.to(device)}, "pass the result of transform_weight"),
        ({"W": layer.w.half()}, "W is torch.float16"),
        ({"scale": None}, "scale is a NoneType: .* with_scaling"),
        (
            {"scale": layer.scale.T},
            r"scale has shape \[2, 48\], but the config calls for \[48, 2\]",
        ),
        ({"scale": layer.scale / 0}, r"scales\[0, 0\] is inf"),
        ({"bias": layer.scale[:, 0]}, "bias is given, .* set with_bias"),
        ({"output": torch.empty(M, N, device=device)}, "float32"),
    ]:
        with pytest.raises(InputError, match=message):
            layer.matmul(**good | arguments)


def test_a_split_of_k_sums_all_of_it_and_adds_the_bias_once(device):
    options = {"M": M, "N": N, "K": K, "W_dtype": "int4", "with_bias": True}
    matmul = bitblas.MatmulWithSplitK(bitblas.MatmulConfigWithSplitK(**options, k_split=3))
    codes, values = random_weight("int4")
    a, bias = (torch.randint(-2, 3, shape).half() for shape in ((M, K), (N,)))
    stored = matmul.transform_weight(codes.to(device))
    y = matmul(a.to(device), stored, bias=bias.to(device))
    assert_equal(y, a.double() @ values.T + bias, device)
    assert (matmul.k_split, matmul.K) == (3, K)
    with pytest.raises(InputError, match="k_split is 0"):
        bitblas.MatmulConfigWithSplitK(**options, k_split=0)
    with pytest.raises(InputError, match=r"pass a .*MatmulConfigWithSplitK"):
        bitblas.MatmulWithSplitK(bitblas.MatmulConfig(**options))
