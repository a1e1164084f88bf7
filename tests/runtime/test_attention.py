"""What `attention` and `rope` ask of the driver, and what they refuse."""

import math
import re
import struct
from dataclasses import replace

import pytest

import precast
from precast import InputError, UnsupportedError
from precast._bench.decoder.attention import attention_trials
from precast._bench.decoder.trial import REPEATS
from precast._operators.attention.gpu import HEAD_SIZES
from precast_build.operators.attention import signature, tiling
from precast_build.packing.build import build_pack
from precast_build.packing.catalog import load_catalog
from support import ATTENTION_CATALOG, ROOT
from support.attention_launches import attention_launches
from support.fake_cupy import CPU, Device, ndarray
from support.machine import ADA, AMPERE, HOPPER
from support.pack_files import install

HEADS, KV_HEADS, SIZE, PAGES = 8, 2, 64, 100
FUSED, CACHE, TABLE, LENGTHS, STARTS, ANGLES, OUT, OTHER = (n * 2**40 for n in range(1, 9))
ROTARY = precast.Rotary(ndarray(ANGLES, (999, SIZE), dtype="float32"))


def heads(tokens, first, count, size=SIZE):
    """Some heads of a fused projection."""
    strides = ((HEADS + 2 * KV_HEADS) * size, size, 1)
    return ndarray(FUSED + 2 * first * size, (tokens, count, size), strides)


def cache(half, size=SIZE, dtype="bfloat16"):
    """In vLLM's layout, where each key lies before its value."""
    strides = (16 * KV_HEADS * 2 * size, KV_HEADS * 2 * size, 2 * size, 1)
    return ndarray(CACHE + 2 * half * size, (PAGES, 16, KV_HEADS, size), strides, dtype)


def batch(tokens=4, sequences=4, size=SIZE, index="int32"):
    return {
        "q": heads(tokens, 0, HEADS, size),
        "k": cache(0, size),
        "v": cache(1, size),
        "page_table": ndarray(TABLE, (sequences, 50), dtype=index),
        "lengths": ndarray(LENGTHS, (sequences,), dtype=index),
        "query_starts": ndarray(STARTS, (sequences + 1,), dtype=index),
    }


def appending(tokens=4, **sizes):
    new = {
        "new_k": heads(tokens, HEADS, KV_HEADS),
        "new_v": heads(tokens, HEADS + KV_HEADS, KV_HEADS),
    }
    return batch(tokens, **sizes) | new | {"rotary": ROTARY}


def turning(tokens=4):
    call = appending(tokens)
    indices = [ndarray(address, (tokens,), dtype="int64") for address in (LENGTHS, STARTS)]
    arrays = call["q"], call["new_k"], call["new_v"], call["k"], call["v"], *indices, ROTARY
    names = "q", "k", "v", "k_cache", "v_cache", "positions", "slots", "rotary"
    return dict(zip(names, arrays, strict=True))


def bits_of(number):
    return struct.unpack("i", struct.pack("f", number))[0]


@pytest.fixture
def gpu(machine, attention_pack):
    process = machine.start(gpus=[HOPPER, HOPPER, AMPERE])
    process.use_pack(attention_pack)
    return process


@pytest.fixture
def launches_of(machine, gpu):
    def call(name, arguments):
        machine.calls()
        gpu.call(name, **arguments)
        return attention_launches(machine.calls())

    return call


@pytest.mark.parametrize("index", ["int32", "int64"])
def test_a_call_only_launches_and_does_so_on_the_callers_stream(machine, gpu, index):
    y = gpu.call("attention", **appending(index=index), scale=0.3, soft_cap=7, stream=77)
    calls = machine.calls()
    assert not [call for call in calls if call["call"].startswith(("cuMem", "cuStream"))]
    (launch,) = attention_launches(calls)
    assert (launch.stream, launch.overlaps) == (77, 1)
    assert (y.shape, y.dtype) == ((4, HEADS, SIZE), "bfloat16")
    passed = FUSED, CACHE, cache(1).address, TABLE, LENGTHS, STARTS, ANGLES, y.address
    assert {*passed, bits_of(0.3), bits_of(7)} <= {*launch.arguments}
    assert [array.dtype for array in gpu.allocated()] == ["bfloat16", "uint8"]

    out = ndarray(OUT, y.shape)
    assert gpu.call("attention", **batch(index=index), out=out, dependent_launch=False) == out
    (launch,) = attention_launches(machine.calls())
    assert (OUT in launch.arguments, launch.overlaps) == (True, 0)


@pytest.mark.parametrize(
    ("arguments", "roles"),
    [
        (batch(), "decoding"),
        (appending(), "decoding"),
        (batch(400, 100) | {"max_queries": 4}, "decoding"),
        (batch(400, 100) | {"max_queries": 2**40}, "prompts decoding"),
        (appending(400, sequences=100), "appending prompts decoding"),
        (batch(400, 1), "prompts"),
        (batch() | {"batch_invariant": True}, "prompts"),
        (batch() | {"q": ndarray(FUSED, (4, 500, HEADS, SIZE)), "query_starts": None}, "prompts"),
        (batch(0), ""),
    ],
)
def test_which_kernels_a_call_launches(launches_of, arguments, roles):
    assert [launch.role for launch in launches_of("attention", arguments)] == roles.split()


@pytest.mark.slow
@pytest.mark.parametrize("processors", [1, 10, 47])
def test_a_small_card_without_dependent_launch(machine, tmp_path, processors):
    catalog, pack = tmp_path / "portable.toml", tmp_path / "portable.pack"
    catalog.write_text(ATTENTION_CATALOG.read_text().replace("sm_90a", "sm_80"))
    pack.write_bytes(build_pack(load_catalog(catalog), []))
    card = ADA._replace(processors=processors)
    process = machine.start(gpus=[card])
    process.use_pack(pack)
    part_bytes = tiling.part_bytes(signature.Format("bfloat16", "bfloat16", SIZE))
    for tokens, sequences in ((1, 1), (4, 4), (300, 300), (400, 100), (400, 1)):
        machine.calls()
        process.call("attention", **appending(tokens, sequences=sequences), read_ahead=True)
        launches = attention_launches(machine.calls())
        assert {"decoding", "prompts"} & {launch.role for launch in launches}
        for launch in launches:
            assert not launch.overlaps
            assert launch.shared_bytes <= card.shared_bytes
            if launch.role == "decoding":  # Each block has a part of the scratch.
                scratch = process.allocated()[-1]
                assert 0 < math.prod(launch.grid) * part_bytes <= scratch.shape[0]


def test_rope_is_one_launch_that_allocates_nothing(gpu, launches_of):
    (launch,) = launches_of("rope", call := turning() | {"stream": 5})
    assert {call[name].address for name in call.keys() - {"rotary", "stream"}} <= {
        *launch.arguments
    }
    assert (launch.role, launch.stream, gpu.allocated()) == ("rope", 5, [])
    assert launches_of("rope", turning(0)) == []


def test_an_operand_may_be_empty(launches_of):
    no_keys = {name: ndarray(CACHE, (PAGES, 0, KV_HEADS, SIZE)) for name in "kv"}
    assert launches_of("attention", batch() | no_keys)
    call = {name: turning()[name] for name in ("q", "k", "positions", "rotary")}
    for name in "qk":
        assert launches_of("rope", call | {name: heads(4, 0, 0)})


def test_a_scale_may_have_no_axes(launches_of):
    caches = {f"{name}_cache": cache(half, dtype="float8_e5m2") for half, name in enumerate("kv")}
    caches["v_cache"] = replace(caches["v_cache"], address=OUT)
    scale = ndarray(OTHER, (), dtype="float32")
    (launch,) = launches_of("rope", turning() | caches | {"k_scale": scale})
    assert OTHER in launch.arguments


@pytest.mark.parametrize(
    "changes",
    [
        {"q": ndarray(OTHER + 2, (4, HEADS, SIZE))},
        {"new_k": ndarray(OTHER, (4, KV_HEADS, SIZE), (1, 4, 8))},
        {"new_v": ndarray(OTHER, (4, KV_HEADS, SIZE), (-128, 64, 1))},
        {"lengths": ndarray(OTHER, (4,), (2,), "int32")},
        {"rotary": replace(ROTARY, q_norm=ndarray(OTHER + 2, (SIZE,)))},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_small_input_that_does_not_suit_is_copied_and_nothing_is_read_ahead(
    gpu, launches_of, changes
):
    (launch,) = launches_of("attention", appending() | changes)
    copy, *others = gpu.allocated()
    assert len(others) == 2
    assert copy.address in launch.arguments
    assert not {OTHER, OTHER + 2} & {*launch.arguments}
    assert launches_of("attention", appending() | changes | {"read_ahead": True}) == [launch]


def test_only_a_call_that_appends_reads_ahead(launches_of):
    for call, reads_ahead in ((appending(), True), (batch(), False)):
        usual, asked = (launches_of("attention", call | {"read_ahead": x}) for x in (False, True))
        assert (asked != usual) == reads_ahead


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("attention", {"k": replace(cache(0), address=OTHER + 8)}, "k starts 8 bytes past an"),
        ("attention", {"v": ndarray(OTHER, cache(0).shape, (2080, 130, 65, 1))}, "of 260 bytes"),
        (
            "attention",
            {"out": ndarray(OUT, (4, HEADS, SIZE), (1, 4, 32))},
            "out has a stride of 32 el",
        ),
        ("attention", {"out": heads(4, 0, HEADS)}, "^out overlaps q"),
        ("attention", {"v": cache(0)}, "^k overlaps v"),
        ("attention", {"lengths": None}, "page_table is given without lengths"),
        ("attention", {"page_table": ndarray(TABLE, (4, 0), dtype="int32")}, "has no columns"),
        ("attention", {"soft_cap": 1e-60}, r"pass a number from 2\*\*-100"),
        ("attention", {"max_queries": -1}, "max_queries is -1"),
        ("attention", {"k": replace(cache(0), device=Device(1))}, "^k is on cuda:1"),
        ("attention", {"k": replace(cache(0), device_type=CPU)}, "^k is not on a GPU"),
        ("rope", {"q": ndarray(OTHER + 2, (4, HEADS, SIZE))}, "^q starts 2 bytes past an aligned"),
        ("rope", {"k": heads(4, 1, KV_HEADS)}, "^q overlaps k"),
        ("rope", {"slots": None}, "without slots"),
        (
            "rope",
            {"rotary": precast.Rotary(replace(ROTARY.table, strides=(128, 1)))},
            "table is not contiguous",
        ),
    ],
)
def test_a_refused_call_launches_nothing(machine, gpu, name, changes, message):
    with pytest.raises(InputError, match=message):
        gpu.call(name, **(turning() if name == "rope" else appending()) | changes)
    assert attention_launches(machine.calls()) == []


def test_what_no_pack_has_is_refused_with_the_way_out(gpu):
    assert HEAD_SIZES == signature.HEAD_SIZES
    fp8 = {name: cache(half, 96, "float8_e5m2") for half, name in enumerate("kv")}
    narrow = precast.Rotary(replace(ROTARY.table, shape=(9, 24)))
    wide = {name: ndarray(FUSED * n, (4, 1, 512)) for n, name in enumerate("qk", 1)}
    for name, arguments, message in (
        ("attention", batch(size=96) | fp8, r'`head_sizes = \[96\]`, `caches = \["fp8_e5m2"\]`'),
        ("attention", batch(size=80), "takes 64, 96, 128, 256: pad smaller heads"),
        ("attention", {n: replace(a, device=Device(2)) for n, a in batch().items()}, "sm_80"),
        ("attention", appending() | {"rotary": narrow}, "turn multiples of 16"),
        ("rope", turning() | {"rotary": narrow}, "turn multiples of 16"),
        ("rope", wide | {"positions": turning()["positions"], "rotary": ROTARY}, "up to 256"),
    ):
        with pytest.raises(UnsupportedError, match=message):
            gpu.call(name, **arguments)


def test_info_lists_the_formats(machine, attention_pack):
    machine.imports.append(install(machine.folder / "site", heads=attention_pack.read_bytes()))
    lines = machine.precast("info").stdout.splitlines()
    assert {"  attention: d64_bfloat16", "  a decoder's other steps: rms_norm, rope, sample"} <= {
        *lines
    }
    assert not [line for line in lines if "precast.rope" in line]


def test_check_runs_every_variant(machine, attention_pack):
    machine.imitate_decoders()
    assert machine.precast("check", "--pack", attention_pack).stdout.splitlines() == [
        "attention d64_bfloat16: 3 kernels ok",
        "rms_norm: 2 kernels ok",
        "rope: 1 kernels ok",
        "sample: 1 kernels ok",
        f"Precast works on {HOPPER.name}.",
    ]
    reading = ["decoding", "prompts decoding", "prompts"]
    storing = ["decoding", "appending prompts decoding", "appending prompts"]
    roles = [role for call in (*reading, *storing) for role in call.split() * REPEATS]
    launched = [launch.role for launch in attention_launches(machine.calls())]
    assert sorted(launched) == sorted(roles + ["rope"] * 6 * REPEATS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mistake": "wrong"}, r"\d+ of the 48000 elements of out are wrong"),
        ({"mistake": "unwritten"}, "640 of the 48000 elements of out are wrong"),
        ({"mistake": "changes_input"}, "it changes lengths"),
        ({"mistake": "unstable"}, "its results differ between repeats"),
        ({"crash": "prompts"}, "it crashed"),
    ],
)
def test_check_names_a_bad_kernel_and_goes_on(machine, attention_pack, settings, message):
    machine.imitate_decoders()
    done = machine.precast("check", "--pack", attention_pack, **settings)
    assert re.search(rf"^attention .* FAILED\n  mixed, .*{message}", done.stdout, re.MULTILINE)
    assert (done.returncode, "rope: 1 kernels ok" in done.stdout) == (1, True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_check_would_pass_a_result_that_is_rounded_only_once(dtype):
    for trial in attention_trials(True, dtype, dtype, 64):
        exact, slack = trial.right["out"]
        assert (abs(exact.astype(dtype).astype(float) - exact) <= slack).all()


def test_the_page_for_c_has_every_name_in_its_order():
    page = (ROOT / "docs" / "c.md").read_text()
    fullest = {}  # Its attributes give an operator all that any of its kind has.
    for request in load_catalog(ATTENTION_CATALOG).requests:
        item = request.signature()
        if item.attribute_values().get("scaling", "token") == "token":
            fullest[item.name] = max(fullest.get(item.name, item), item, key=_parameter_count)
    assert len(fullest) == 4
    for name, item in fullest.items():
        section = page.partition(f"### `{name}`")[2].partition("\n#")[0]
        first_cells = " ".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE))
        parts = (*item.attributes, *item.sizes, *item.operands, *item.scalars)
        documented = [
            word for word in re.findall(r"`(\w+)`", first_cells) if word != "static_scale"
        ]
        assert documented == [part.name for part in parts]


def _parameter_count(item):
    return len(item.operands) + len(item.sizes)


def test_bench_says_that_there_is_nothing_to_time(machine, attention_pack):
    done = machine.precast("bench", "--operator=precast.rope", "--pack", attention_pack)
    assert (done.returncode, "has nothing to tune" in done.stderr) == (1, True)
