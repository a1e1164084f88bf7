"""The reference of experts, against the formulas of docs/experts.md."""

import math
import pickle

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.testing import assert_allclose, assert_array_equal

import precast
from precast import InputError, QuantizedWeight, UnsupportedError
from support.pages import python_blocks

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.usefixtures("cpu_reference"),
]

E, H, INNER, T, TOP_K = 5, 160, 72, 9, 3
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((T, H)).astype(np.float16)
IDS = RANDOM.permuted(np.tile(np.arange(E), (T, 1)), axis=1)[:, :TOP_K]
WEIGHTS = RANDOM.uniform(0.1, 1, (T, TOP_K)).astype(np.float32)


def stack(*shape, dtype="uint4", group_size=32):
    values = np.random.default_rng(shape).standard_normal(shape) * 2 / math.sqrt(shape[-1])
    return precast.quantize(values, dtype, group_size)


GATE_UP, DOWN = stack(E, 2 * INNER, H), stack(E, H, INNER)
GATES, UPS = GATE_UP.shard(1, 0, 2), GATE_UP.shard(1, 1, 2)
PAIRS = list(zip(GATES, UPS, strict=True))
BIASES = {
    "gate_up_bias": RANDOM.standard_normal((E, 2 * INNER), np.float32),
    "down_bias": RANDOM.standard_normal((E, H), np.float32),
}


def sigmoid(g):
    return 1 / (1 + np.exp(-g))


def swiglu(row):
    return row[:INNER] * sigmoid(row[:INNER]) * row[INNER:]


def formula(inner_of=swiglu, gate_up=GATE_UP, down=DOWN, x=X, ids=IDS, **options):
    """In float64, with a rounding to x's type after each product and at the end."""
    read = options.get("read", lambda row: row)
    first, second = (weight.dequantize().astype(float) for weight in (gate_up, down))
    first_bias, second_bias = (options.get(name, np.zeros(E)) for name in BIASES)
    y = np.zeros(x.shape)
    for (token, slot), e in np.ndenumerate(ids):
        if 0 <= e < E:
            row, weight = x[token], WEIGHTS[token, slot]
            if options.get("weights_on_input"):
                row, weight = (row.astype(np.float32) * weight).astype(x.dtype), 1
            inner = inner_of(first[e] @ read(row).astype(float) + first_bias[e]).astype(x.dtype)
            result = (second[e] @ read(inner).astype(float) + second_bias[e]).astype(x.dtype)
            y[token] += result.astype(float) * weight
    return y.astype(x.dtype)


def prepared(gate_up=GATE_UP, down=DOWN, activation="float16", **options):
    return precast.prepare_experts(gate_up, down, "cpu", activation, **options)


def run(*layer, x=X, ids=IDS, **options):
    return precast.moe(x, prepared(*layer, **options), ids, WEIGHTS)


def clamp(u):
    return np.clip(u, -1.5, 1.5)


# Each with its options, what it makes of the gate, and what it makes of the up half.
FUNCTIONS = [
    ({}, lambda g: g * sigmoid(g), np.positive),
    ({"function": "relu"}, lambda g: g.clip(0), np.positive),
    ({"function": "relu2"}, lambda g: g.clip(0) ** 2, np.positive),
    ({"function": "relu2", "limit": 1.5}, lambda g: g.clip(0, 1.5) ** 2, clamp),
    (
        {"function": "gelu"},
        lambda g: g * (1 + np.vectorize(math.erf)(g / math.sqrt(2))) / 2,
        np.positive,
    ),
    (
        {"function": "gelu_tanh", "limit": math.inf},
        lambda g: g * (1 + np.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) / 2,
        np.positive,
    ),
    (
        {"limit": 1.5, "slope": 1.75},
        lambda g: g.clip(max=1.5) * sigmoid(1.75 * g.clip(max=1.5)),
        clamp,
    ),
    ({"function": "swiglustep", "limit": 1.5}, lambda g: (g * sigmoid(g)).clip(max=1.5), clamp),
    ({"function": "situ", "slope": 2}, lambda g: 2 * np.tanh(g / 2) * sigmoid(g), np.positive),
    (
        {"function": "situ", "slope": 2, "limit": 1.5},
        lambda g: 2 * np.tanh(g / 2) * sigmoid(g),
        lambda u: 1.5 * np.tanh(u / 1.5),
    ),
]


@pytest.mark.parametrize(("options", "of_gate", "of_up"), FUNCTIONS)
def test_every_function_with_and_without_a_gate(options, of_gate, of_up):
    gated = formula(lambda row: of_gate(row[:INNER]) * (of_up(row[INNER:]) + 0.5))
    assert_array_equal(run(offset=0.5, **options), gated, strict=True)
    assert_array_equal(run(UPS, **options), formula(of_gate, UPS), strict=True)


def test_bfloat16_is_the_default_but_for_float16_weights():
    x = X.astype(bfloat16)
    assert_array_equal(run(x=x, activation=None), formula(x=x), strict=True)
    dense = [precast.quantize(weight.dequantize(), "float16") for weight in (GATE_UP, DOWN)]
    assert_array_equal(run(*dense, activation=None), formula(swiglu, *dense), strict=True)


@pytest.mark.parametrize("gate_up", [GATE_UP, list(GATE_UP), (GATES, UPS), PAIRS])
@pytest.mark.parametrize("down", [DOWN, tuple(DOWN)])
def test_stacks_lists_and_pairs_with_biases(gate_up, down):
    assert_array_equal(run(gate_up, down, **BIASES), formula(**BIASES))


def test_two_experts_in_a_list_are_no_pair():
    ids = np.where(IDS < 2, IDS, -1)
    assert_array_equal(run(list(GATE_UP)[:2], list(DOWN)[:2], ids=ids), formula(ids=ids))


@pytest.mark.parametrize(("block_rows", "row_offset"), [(1, 0), (16, 0), (16, 6), (16, 5), (7, 0)])
def test_alternating_rows_in_any_blocks(block_rows, row_offset):
    random, blocks = np.random.default_rng(0), -(-(2 * INNER + row_offset) // block_rows)
    gate_up = QuantizedWeight.from_codes(
        random.integers(-8, 8, (E, 2 * INNER, H)),
        random.uniform(0.01, 0.05, (E, blocks, 2)),
        dtype="int4",
        group_size=128,
        block_rows=block_rows,
        row_offset=row_offset,
    )
    expected = formula(lambda row: swiglu(np.hstack([row[::2], row[1::2]])), gate_up, **BIASES)
    assert_array_equal(run(gate_up, interleaved=True, **BIASES), expected)
    assert_array_equal(run(gate_up, **BIASES), formula(swiglu, gate_up, **BIASES))


def test_weights_on_the_input():
    options = BIASES | {"weights_on_input": True}
    assert_array_equal(run(**options), formula(**options))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_repeated_ids_count_twice_and_those_out_of_range_add_nothing(dtype):
    ids, limits = IDS.astype(dtype), np.iinfo(dtype)
    ids[:4] = [[-1, -1, -1], [E, 2, -2], [limits.max, limits.min, 0], [3, 3, 3]]
    weights = np.where((ids < 0) | (ids >= E), np.nan, WEIGHTS)
    y = precast.moe(X, prepared(**BIASES), ids, weights)
    assert_array_equal(y, formula(ids=ids, **BIASES))
    assert not y[0].any()


def test_an_expert_map_gives_each_rank_its_own_slots():
    for own in ([4, 0], [1, 2, 3]):
        places = np.full(E, -1, np.int32)
        places[own] = range(len(own))
        experts = prepared([GATE_UP[e] for e in own], [DOWN[e] for e in own])
        y = precast.moe(X, experts, IDS, WEIGHTS, expert_map=places)
        assert_array_equal(y, formula(ids=np.where(np.isin(IDS, own), IDS, -1)))
    short = np.array([E, 1, 2], np.int32)  # whose first place is out of range
    y = precast.moe(X, prepared(), IDS, WEIGHTS, expert_map=short)
    assert_array_equal(y, formula(ids=np.where(np.isin(IDS, [1, 2]), IDS, -1)))


@pytest.mark.parametrize("world", [2, 3, 8])
def test_tensor_parallel_cuts_inside_groups_add_up_to_the_whole(world):
    parts = []
    for rank in range(world):
        pair = GATE_UP.shard(1, rank, 2 * world), GATE_UP.shard(1, world + rank, 2 * world)
        bias = BIASES["gate_up_bias"].reshape(E, 2, world, -1)[:, :, rank].reshape(E, -1)
        down_bias = BIASES["down_bias"] if rank == 0 else None
        y = run(pair, DOWN.shard(2, rank, world), gate_up_bias=bias, down_bias=down_bias)
        parts.append(y.astype(float))
    whole = formula(**BIASES).astype(float)
    # Each rank rounds its slots and its y, by at most 2**-11 of their sizes.
    assert_allclose(sum(parts), whole, rtol=0, atol=2**-9 * np.abs(whole).max())


@pytest.mark.parametrize(
    ("dtype", "activation", "group_size", "most", "to_code"),
    [
        ("int8", "int8", None, 127, np.rint),
        ("fp8_e4m3", "fp8", None, 448, float8_e4m3fn),
        ("fp8_e4m3", "fp8", 128, 448, float8_e4m3fn),
    ],
)
@pytest.mark.parametrize("x_type", [np.float16, bfloat16])
def test_8_bit_activations(dtype, activation, group_size, most, to_code, x_type):
    def read(row):
        groups = np.split(row.astype(np.float32), range(group_size or H, len(row), 128))
        scales = [np.abs(group).max() / np.float32(most) for group in groups]
        pairs = zip(groups, scales, strict=True)
        return np.hstack([to_code(group * (1 / s)).astype(float) * s for group, s in pairs])

    layer = [stack(*weight.shape, dtype=dtype, group_size=None) for weight in (GATE_UP, DOWN)]
    y = run(*layer, activation, x=X.astype(x_type), activation_group_size=group_size)
    assert_array_equal(y, formula(swiglu, *layer, X.astype(x_type), read=read), strict=True)


def test_nan_and_infinity_stay_in_their_rows():
    x = X.copy()
    x[2, 7], x[5, 0] = np.nan, np.inf
    y = run(x=x)
    assert np.isnan(y[[2, 5]]).all()
    assert_array_equal(np.delete(y, [2, 5], 0), np.delete(formula(), [2, 5], 0))


def test_no_tokens():
    assert_array_equal(precast.moe(X[:0], prepared(), IDS[:0], WEIGHTS[:0]), X[:0], strict=True)


def test_out_and_narrow_weights():
    out, narrow = np.empty_like(X), WEIGHTS.astype(X.dtype)
    assert precast.moe(X, prepared(), IDS, narrow, out) is out
    assert_array_equal(out, precast.moe(X, prepared(), IDS, narrow.astype(np.float32)))


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    x = torch.tensor(X).bfloat16().requires_grad_()
    experts = prepared(activation=torch.bfloat16, down_bias=torch.tensor(BIASES["down_bias"]))
    y = precast.moe(x, experts, torch.tensor(IDS), torch.tensor(WEIGHTS))
    assert (y.dtype, y.requires_grad) == (torch.bfloat16, False)
    expected = formula(x=X.astype(bfloat16), down_bias=BIASES["down_bias"])
    assert_array_equal(y.float(), expected.astype(np.float32))
    with pytest.raises(InputError, match="ids is a ndarray: pass a torch array"):
        precast.moe(x, experts, IDS, torch.tensor(WEIGHTS))


def test_what_prepared_experts_tell():
    experts = prepared(**BIASES)
    assert (experts.shape, experts.activation, experts.device) == (DOWN.shape, "float16", "cpu")
    assert experts.nbytes == GATE_UP.nbytes + DOWN.nbytes + 4 * E * (2 * INNER + H)
    assert "function='silu'" in repr(experts)
    assert precast.explain(experts, 16, TOP_K).origin == "reference"
    with pytest.raises(InputError, match="top_k is None: pass the number of experts for each"):
        precast.explain(experts, 16)
    with pytest.raises(InputError, match="top_k is only for experts"):
        precast.explain(precast.prepare(DOWN[0], "cpu"), 16, TOP_K)
    with pytest.raises(InputError, match="store the QuantizedWeights"):
        pickle.dumps(experts)
    with pytest.raises(InputError, match=r"call precast\.prepare_experts"):
        precast.PreparedExperts()


def test_later_changes_to_a_bias_do_not_reach_the_experts():
    bias = BIASES["down_bias"].copy()
    experts, bias[...] = prepared(down_bias=bias), 0
    assert_array_equal(precast.moe(X, experts, IDS, WEIGHTS), run(down_bias=BIASES["down_bias"]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gate_up": np.ones((E, 2, H))}, "gate_up is a ndarray: pass a QuantizedWeight [E, N, K]"),
        ({"gate_up": GATE_UP[0]}, "gate_up is a single matrix"),
        ({"down": []}, "down is empty"),
        ({"down": "down_proj"}, "down is a str"),
        ({"down": [DOWN[0], None]}, "down[1] is a NoneType"),
        ({"down": [DOWN]}, "down[0] is a stack"),
        ({"down": [DOWN[0], GATE_UP[0]]}, "down[1] has the shapes [[144, 160]], but the first is"),
        ({"down": (DOWN, DOWN)}, "down has pairs of matrices"),
        ({"gate_up": [(GATES[0], UPS[0]), UPS[1]]}, "gate_up[1] has the shapes [[72, 160]]"),
        ({"gate_up": (GATES, GATE_UP)}, "gate_up has stacks of the shapes [5, 72, 160] and"),
        ({"gate_up": (GATE_UP, GATE_UP)}, "gate_up is [5, 144, 160], but down is [E, H, I]"),
        ({"gate_up": DOWN, "down": GATE_UP}, "gate_up is [5, 160, 72], but down is [E, H, I]"),
        ({"gate_up": list(GATE_UP)[1:]}, "gate_up is [4, 144, 160], but down is [E, H, I]"),
        ({"gate_up": UPS, "interleaved": True}, "interleaved is set, but gate_up is not"),
        ({"gate_up": UPS, "offset": 1}, "offset is added to the up half, but there is no gate"),
        ({"function": "swiglu"}, "function is 'swiglu': use one of silu, gelu, gelu_tanh"),
        ({"function": np.tanh}, "function is <ufunc 'tanh'>"),
        ({"function": "gelu", "slope": 2}, "gelu has no slope"),
        ({"limit": 0}, "limit is 0: pass a finite number above 0"),
        ({"limit": 1e-60}, "limit is 1e-60: pass a finite number above 0"),
        ({"limit": np.ones(2)}, "limit is array([1., 1.]): pass a finite"),
        ({"slope": 10**400}, "slope is 1000"),
        ({"slope": "1.7"}, "slope is '1.7': pass a finite"),
        ({"offset": math.nan}, "offset is nan: pass a finite number"),
        ({"offset": -1e39}, "offset is -1e+39: pass a finite number"),
        ({"down_bias": np.ones(H)}, "down_bias is float64 [160]: pass floats of shape [5, 160]"),
        ({"down_bias": np.ones((E, H), int)}, "down_bias is int64 [5, 160]: pass floats"),
        ({"gate_up_bias": np.full((E, 2 * INNER), 1e39)}, "gate_up_bias[0, 0] is 1e+39"),
        ({"activation": "float32"}, "activation type 'float32' is not supported"),
        ({"activation_group_size": 128}, "float16 activations have no groups"),
    ],
)
def test_a_bad_layer(changes, message):
    with pytest.raises(InputError) as raised:
        prepared(**changes)
    assert str(raised.value).startswith(message)


def test_a_cut_that_parts_gates_from_their_up_projections_is_refused():
    cut, down = GATE_UP.shard(1, 0, 2), DOWN.shard(2, 0, 2)
    for layer in (
        (cut, down),
        (list(cut), down),
        ([matrix.shard(0, 0, 2) for matrix in GATE_UP], down),
        (cut.shard(0, 1, E), down.shard(0, 1, E)),
    ):
        with pytest.raises(InputError, match="gate_up was cut along its rows by shard"):
            prepared(*layer)


@pytest.mark.parametrize(("gate_up", "interleaved"), [(GATE_UP, True), (UPS, False)])
def test_alternating_rows_and_those_without_a_gate_are_cut_in_one_piece(gate_up, interleaved):
    whole = run(gate_up, DOWN, interleaved=interleaved).astype(float)
    pieces = [(gate_up.shard(1, rank, 2), DOWN.shard(2, rank, 2)) for rank in range(2)]
    total = sum(run(*piece, interleaved=interleaved).astype(float) for piece in pieces)
    assert_allclose(total, whole, rtol=0, atol=2**-9 * np.abs(whole).max())


def test_layers_that_no_device_runs():
    with pytest.raises(UnsupportedError, match="experts take no int4 activations"):
        prepared(activation="int4")
    with pytest.raises(UnsupportedError, match="nf4 weights do not multiply int8"):
        prepared(GATE_UP, [*list(DOWN)[1:], stack(H, INNER, dtype="nf4")], "int8")
    with pytest.raises(UnsupportedError, match="4097 experts, and one layer may have 4096"):
        prepared([GATE_UP[0]] * 4097, [DOWN[0]] * 4097)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"experts": DOWN}, "experts is a QuantizedWeight: pass the result of precast.prepare_ex"),
        ({"x": X.tolist()}, "x is a list: pass a NumPy array"),
        ({"x": X.astype(bfloat16)}, "x is bfloat16, but these experts take float16 there"),
        ({"x": X[None]}, "x has shape [1, 9, 160]: pass an array of shape [T, H] = [T, 160]"),
        ({"x": X[:, 1:]}, "x has shape [9, 159]"),
        ({"ids": WEIGHTS, "weights": IDS}, "ids is float32, but these experts take int32 or int64"),
        ({"ids": IDS[1:]}, "ids has shape [8, 3]: pass an array of shape [T, k] = [9, k]"),
        ({"ids": IDS[:, 0]}, "ids has shape [9]"),
        ({"ids": IDS[:, :0], "weights": WEIGHTS[:, :0]}, "ids has shape [9, 0]"),
        ({"weights": WEIGHTS.astype(float)}, "weights is float64, but these experts take float32"),
        ({"weights": WEIGHTS.T}, "weights has shape [3, 9]: pass an array of shape [9, 3], like"),
        ({"weights": None}, "weights is a NoneType"),
        ({"out": X.astype(np.float32)}, "out is float32, but these experts take float16"),
        ({"out": X[1:].copy()}, "out has shape [8, 160]: pass an array of shape [9, 160], like x"),
        ({"out": X}, "out overlaps x"),
        ({"expert_map": np.arange(E)}, "expert_map is int64, but these experts take int32"),
        ({"expert_map": np.zeros((1, E), np.int32)}, "expert_map has shape [1, 5]"),
        ({"expert_map": np.zeros(0, np.int32)}, "expert_map has shape [0]"),
    ],
)
def test_a_bad_call(changes, message):
    with pytest.raises(InputError) as raised:
        precast.moe(**{"x": X, "experts": prepared(), "ids": IDS, "weights": WEIGHTS} | changes)
    assert str(raised.value).startswith(message)


def test_the_programs_of_its_page_but_the_one_for_graphs():
    pytest.importorskip("torch").manual_seed(0)
    blocks = [block for block in python_blocks("experts.md") if "torch.cuda" not in block]
    exec("\n".join(blocks).replace('"cuda:0"', '"cpu"'), names := {})
    assert names["result"].isfinite().all()
