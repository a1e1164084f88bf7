"""What a layer of experts asks of the driver. No test names a schedule."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest

import precast
from precast import InputError, QuantizedWeight, UnsupportedError
from precast._operators.moe.gpu import MOST_SCRATCH_BYTES
from precast_build.operators.matmul.resources import arithmetic
from precast_build.operators.moe.catalog import Layer
from precast_build.packing.build import build_pack
from precast_build.packing.catalog import load_catalog
from support import EXPERTS_CATALOG
from support.expert_launches import experts_launches
from support.fake_cupy import CPU, Device, ndarray
from support.machine import AMPERE, HOPPER
from support.pack_files import install

E, H, INNER, TOP_K = 4, 256, 128, 2  # the pack's catalog lists these
X, IDS, WEIGHTS, MAP, OUT = (number * 2**40 for number in range(1, 6))
TOKEN_COUNTS = (1, 7, 64, 300, 5000)
CHUNKED = 1_000_003  # tokens


def layer(hidden=H, inner=INNER, dtype="int4", group_size=128):
    shapes = (E, 2 * inner, hidden), (E, hidden, inner)
    return [precast.quantize(np.ones(shape, np.float32), dtype, group_size) for shape in shapes]


def in_act_order(weight):
    arguments = weight.to_codes()
    arguments["group_index"] = np.arange(weight.shape[-1]) % arguments["scales"].shape[-1]
    return QuantizedWeight.from_codes(**arguments)


def arrays(tokens, hidden=H, top_k=TOP_K):
    return {
        "x": ndarray(X, (tokens, hidden)),
        "ids": ndarray(IDS, (tokens, top_k), dtype="int64"),
        "weights": ndarray(WEIGHTS, (tokens, top_k), dtype="float32"),
    }


@pytest.fixture
def gpu(machine, experts_pack):
    process = machine.start(gpus=[HOPPER, HOPPER, AMPERE])
    process.use_pack(experts_pack)
    return process


@pytest.fixture
def launches_of(machine, gpu):
    def call(experts, **arguments):
        machine.calls()
        gpu.moe(experts=experts, **arguments)
        return experts_launches(machine.calls())

    return call


def with_role(role, launches):
    return [launch for launch in launches if launch.role == role]


def scratch_of(gpu):
    return [array for array in gpu.allocated() if array.dtype == "uint8"]


def test_a_call_only_launches_and_does_so_on_the_callers_stream(machine, gpu):
    experts = gpu.prepare_experts(*layer())
    for tokens in TOKEN_COUNTS:
        machine.calls()
        y = gpu.moe(experts=experts, stream=77, **arrays(tokens))
        calls = machine.calls()
        assert not [call for call in calls if call["call"].startswith(("cuMem", "cuStream"))]
        *_, add = launches = experts_launches(calls)
        first, second = with_role("product", launches)
        assert {launch.stream for launch in launches} == {77}
        assert (first.x, first.weight, first.N, second.N) == (X, experts.address, INNER, H)
        assert (second.x, add.results, add.y) == (first.y, second.y, y.address)
        assert (add.ids, add.wide_ids, add.weights, add.map) == (IDS, 1, WEIGHTS, 0)
        assert (y.shape, y.dtype) == ((tokens, H), "bfloat16")


def test_no_tokens_launch_nothing(machine, gpu):
    y = gpu.moe(experts=gpu.prepare_experts(*layer()), **arrays(0))
    assert (y.shape, experts_launches(machine.calls())) == ((0, H), [])


def test_every_option_reaches_its_kernels(gpu, launches_of):
    biases = {"gate_up_bias": np.arange(E * 2.0 * INNER), "down_bias": -np.arange(E * 1.0 * H)}
    biases = {name: bias.reshape(E, -1) for name, bias in biases.items()}
    options = {"function": "situ", "limit": 7, "slope": 2, "offset": -1, "interleaved": True}
    experts = gpu.prepare_experts(*layer(), "cuda:1", **biases, **options)
    given = {
        "x": ndarray(X, (9, H)),
        "ids": ndarray(IDS, (9, 3), dtype="int32"),
        "weights": ndarray(WEIGHTS, (9, 3)),
        "expert_map": ndarray(MAP, (12,), dtype="int32"),
        "out": ndarray(OUT, (9, H)),
    }
    given = {name: replace(array, device=Device(1)) for name, array in given.items()}
    *_, add = launches = launches_of(experts, **given)
    first, second = with_role("product", launches)
    assert {launch.device for launch in launches} == {1}
    assert (add.wide_ids, add.weights, add.narrow_weights, add.top_k) == (0, 0, WEIGHTS, 3)
    assert (add.map, add.routed, add.experts, add.y) == (MAP, 12, E, OUT)
    assert (first.function, second.function) == (7, 0)
    scalars = np.int32([first.limit, first.slope, first.offset]).view(np.float32)
    assert scalars.tolist() == [7, 2, -1]
    halves = gpu.read(first.bias, (E, 2, INNER), "float32")
    np.testing.assert_array_equal(halves.swapaxes(1, 2).reshape(E, -1), biases["gate_up_bias"])
    np.testing.assert_array_equal(gpu.read(second.bias, (E, H), "float32"), biases["down_bias"])


def cut_inside_a_group():
    gate_up, down = layer(inner=384)
    return (gate_up.shard(1, 1, 8), gate_up.shard(1, 5, 8)), down.shard(2, 1, 4)


# For each: the layer, its options, changes to x, and which products read a gathered copy.
GATHERS = {
    "plain": (layer(), {}, {}, []),
    "padded rows": (layer(), {}, {"strides": (H + 8, 1)}, []),
    "unaligned x": (layer(), {}, {"address": X + 2}, [0]),
    "transposed x": (layer(), {}, {"strides": (1, 8192)}, [0]),
    "odd sizes": (layer(75, 33), {}, {}, [0]),
    "weights on the input": (layer(), {"weights_on_input": True}, {}, [0]),
    "a cut inside a group": (cut_inside_a_group(), {}, {}, [1]),
    "act-order": (list(map(in_act_order, layer(inner=256))), {}, {}, [0, 1]),
}


def written_by(launch, pairs):
    """The address and the least size of each array that it writes to scratch."""
    if launch.role == "sort":
        lists = [(address, 4 * pairs) for address in (launch.pairs, launch.tokens)]
        return [(launch.routes, 16 * launch.token_tiles), *lists]
    if launch.role == "gather":
        return [(launch.y, launch.grid[0] * launch.width * 2)]
    return [(launch.y, pairs * launch.y_stride)] if launch.role == "product" else []


def test_rows_are_gathered_only_where_they_must_be_and_all_fits_the_scratch(gpu, launches_of):
    for name, (weights, options, changes, gathering) in GATHERS.items():
        experts = gpu.prepare_experts(*weights, **options)
        for tokens in TOKEN_COUNTS:
            given = arrays(tokens, weights[1].shape[1])
            launches = launches_of(experts, **given | {"x": replace(given["x"], **changes)})
            products = with_role("product", launches)
            copies = [launch.y for launch in with_role("gather", launches)]
            assert copies == [products[number].x for number in gathering], name

            (scratch,) = scratch_of(gpu)
            regions = sorted(r for launch in launches for r in written_by(launch, tokens * TOP_K))
            edges = [(scratch.address, 0), *regions, (scratch.address + scratch.shape[0], 0)]
            for (start, size), (following, _) in itertools.pairwise(edges):
                assert start + size <= following, (name, tokens)


@pytest.mark.parametrize("name", ["plain", "odd sizes", "weights on the input", "act-order"])
def test_many_tokens_go_in_chunks_whose_scratch_is_bounded(gpu, launches_of, name):
    weights, options, *_ = GATHERS[name]
    tokens, hidden, top_k = CHUNKED, weights[1].shape[1], 8
    launches = launches_of(
        gpu.prepare_experts(*weights, **options), **arrays(tokens, hidden, top_k)
    )
    sizes = [array.shape[0] for array in scratch_of(gpu)]
    assert MOST_SCRATCH_BYTES / 8 < max(sizes) <= MOST_SCRATCH_BYTES
    y, first = gpu.allocated()[0], 0
    for add in with_role("add", launches):
        assert (add.ids, add.y) == (IDS + first * top_k * 8, y.address + first * hidden * 2)
        first += add.grid[0]
    assert (first, y.shape) == (tokens, (tokens, hidden))


def test_chunks_are_written_straight_into_out(gpu, launches_of):
    tokens, given = CHUNKED, arrays(CHUNKED)
    out = ndarray(X + tokens * H * 2, (tokens, H))  # which begins just where x ends
    first, *_, last = with_role("add", launches_of(gpu.prepare_experts(*layer()), out=out, **given))
    assert (first.y, last.y) == (out.address, out.address + (tokens - last.grid[0]) * H * 2)
    assert gpu.allocated() == scratch_of(gpu)


def test_batch_invariance_keeps_to_one_arithmetic(gpu, launches_of):
    def arithmetics(**options):
        experts = gpu.prepare_experts(*layer(), **options)
        calls = (launches_of(experts, **arrays(tokens)) for tokens in TOKEN_COUNTS)
        products = [launch.program for call in calls for launch in with_role("product", call)]
        return {arithmetic(program.format, program.schedule) for program in products}

    assert len(arithmetics(batch_invariant=True)) == 1 < len(arithmetics())


def test_explain_names_what_a_call_runs(gpu, launches_of):
    experts = gpu.prepare_experts(*layer())
    for tokens in TOKEN_COUNTS:
        choice = gpu.explain(experts, tokens, TOP_K)
        assert (choice.origin, choice.architecture, choice.pack) == (
            "modelled",
            "sm_90a",
            "experts",
        )
        for product in with_role("product", launches_of(experts, **arrays(tokens))):
            assert product.program.schedule.name in choice.schedule


def test_preparing_leaves_only_the_stacks_allocated(machine, gpu):
    weights = layer(2048, 768)  # as in Qwen3-30B-A3B
    experts = gpu.prepare_experts(*weights)
    names = [call["call"] for call in machine.calls()]
    assert names.count("cuMemAlloc_v2") - names.count("cuMemFree_v2") == 2
    assert 1 <= experts.nbytes / sum(weight.nbytes for weight in weights) < 1.03
    gpu.forget(experts)
    assert [call["call"] for call in machine.calls()].count("cuMemFree_v2") == 2


@pytest.mark.parametrize("tokens", [5, CHUNKED])
def test_bad_arrays_are_refused_under_their_own_names(machine, gpu, tokens):
    experts, given = gpu.prepare_experts(*layer()), arrays(tokens)
    out = ndarray(OUT, (tokens, H))
    on_host = {name: replace(array, device_type=CPU) for name, array in given.items()}
    for changes, message in (
        ({"x": np.broadcast_to(1.0, (tokens, H))}, "x is a ndarray, but the experts are on a GPU"),
        ({"x": replace(given["x"], dtype="float16")}, "x is float16, but these experts take bf"),
        ({"ids": on_host["ids"]}, "ids is not on a GPU"),
        ({"ids": np.zeros((tokens, TOP_K), int)}, "ids is a ndarray"),
        ({"weights": replace(on_host["weights"], dtype="bfloat16")}, "weights is not on a GPU"),
        ({"out": given["x"]}, "out overlaps x"),
        ({"out": replace(out, address=X + tokens * H * 2 - 2)}, "out overlaps x"),
        ({"out": replace(out, address=IDS - tokens * H * 2 + 2)}, "out overlaps ids"),
        ({"out": replace(out, address=WEIGHTS + tokens * TOP_K * 4 - 2)}, "out overlaps weights"),
        ({"out": replace(out, strides=(H + 8, 1))}, "out has the strides"),
        ({"out": replace(out, device_type=CPU)}, "out is not on a GPU"),
        ({"out": replace(out, device=Device(1))}, "out is on cuda:1"),
        ({n: replace(a, device=Device(1)) for n, a in given.items()}, "gate_up is on cuda:0"),
    ):
        with pytest.raises(InputError) as raised:
            gpu.moe(experts=experts, **given | changes)
        assert str(raised.value).startswith(message)
    assert experts_launches(machine.calls()) == []


def test_a_layer_without_kernels_is_refused_before_any_memory_is_taken(machine, gpu):
    mixed = layer()[0], layer(dtype="int8")[1]
    for weights, options, cause in (
        (layer(dtype="uint4"), {}, "uint4_g128 with bfloat16 .* are int4_g128_bfloat16: "),
        (layer(group_size=64), {}, "int4_g64 with bfloat16"),
        (layer(), {"activation": "float16"}, "int4_g128 with float16"),
        (layer(), {"device": "cuda:2"}, f"{AMPERE.name}, where the formats of experts are none"),
    ):
        with pytest.raises(UnsupportedError, match=f'{cause}.*`kind = "moe"`'):
            gpu.prepare_experts(*weights, **options)
    with pytest.raises(UnsupportedError, match=r"int4_g128 and int8_g128.*: quantise them alike"):
        gpu.prepare_experts(*mixed)
    assert "cuMemAlloc_v2" not in [call["call"] for call in machine.calls()]


def test_an_installed_pack_serves_the_layers_that_it_lists(machine, experts_pack):
    catalog = load_catalog(EXPERTS_CATALOG)
    table = replace(catalog.tables[0], layers=(Layer(H, 64, E, TOP_K),))
    other = build_pack(replace(catalog, tables=(table,)), [])
    machine.imports.append(install(machine.folder / "site", a=other, b=experts_pack.read_bytes()))

    def servers(process):
        prepared = [process.prepare_experts(*layer(inner=inner)) for inner in (64, INNER, 32)]
        return [process.explain(experts, 1, TOP_K).pack for experts in prepared]

    assert servers(machine.start()) == ["a", "b", "a"]
    process = machine.start()
    process.use_pack(experts_pack)
    assert servers(process) == ["a", "b", "experts"]

    info = json.loads(machine.precast("info", "--json").stdout)
    assert [pack["experts"] for pack in info["packs"]] == [[], *[["int4_g128_bfloat16"]] * 2]
    assert machine.precast("info").stdout.count("\n  experts: int4_g128_bfloat16\n") == 2
    timed = machine.precast("bench", "--operator=moe", "--size", "tokens=3")
    assert (timed.stderr, timed.stdout.count(" us ")) == ("", 2)
    with pytest.raises(InputError, match="the packs a and b each have an operator moe"):
        process.call_operator("moe", {}, ndarray(X, (1, H)), function=1, limit=1, slope=1, offset=0)
