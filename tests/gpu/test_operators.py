"""Operators by name: the example kernels, and the routines of whatever packs are at hand."""

import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import precast
from precast import InputError, UnsupportedError, _driver, _native
from precast._operators.routines.finding import routines_for
from precast._operators.routines.operands import case_text
from precast._packs.installed import loadable_packs
from precast._packs.operators import operators_for
from precast._spec.routines import KINDS
from support.gpu import assert_same, pack_under_test, random_x, torch

# isort: split
# These need torch, and so follow the import that skips without it.
import precast.torch
from precast._bench.routines.trial import RoutineTrial, bench_on

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

EXAMPLES = ("rms_norm", "rotate", "greedy_token")
HEADS, HEAD_SIZE, CONTEXT = 32, 128, 8192  # which the example `rotate` has built in
TOLERANCES = {torch.float16: 2**-9, torch.bfloat16: 2**-6, torch.float32: 1e-4}
ROUTINES_OF_EACH_KIND, CASES_OF_EACH_ROUTINE = 3, 2


@pytest.fixture(scope="module")
def examples():
    for pack in loadable_packs().packs:
        names = {item.signature.name for item in operators_for(pack, _driver.device(0))}
        if names.issuperset(EXAMPLES):
            return pack
    pytest.skip("the pack of examples/kernels/catalog.toml is not installed for this GPU")


@pytest.fixture
def unused_pack(examples, tmp_path):
    """A copy of the examples' pack, from which nothing has been loaded or looked up."""
    return shutil.copy(examples.path, tmp_path)


@pytest.fixture(params=[precast.operator, precast.torch.operator], ids=["plain", "torch"])
def lookup(request):
    return request.param


@pytest.fixture
def get(lookup, examples):
    return lambda name: lookup(name, pack=examples.name)


def rms_norm_of(x, weight, eps=1e-6):
    wide = x.double()
    return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight.double()


def rotated(query, positions, cos_sin):
    cos, sin = cos_sin.double()[positions.long(), None].chunk(2, -1)
    first, second = query.double().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def greedy_token_of(logits, bias=None, temperature=1.0, banned=-1):
    scores = (logits.float() if bias is None else logits.float() + bias).double()
    if banned >= 0:
        scores[:, banned] = -torch.inf
    return scores.argmax(1).int(), (scores / temperature).log_softmax(1).amax(1)


def norm_operands(rows=37, width=4096, dtype=torch.float16, seed=0):
    return random_x(rows, width, dtype=dtype, seed=seed), random_x(width, dtype=dtype, seed=99)


def rotate_operands(tokens=7):
    query = random_x(tokens, HEADS, HEAD_SIZE, dtype=torch.float16)
    positions = (torch.arange(tokens, device="cuda") * 1237 % CONTEXT).int()
    return query, positions, random_x(CONTEXT, HEAD_SIZE, dtype=torch.float32, seed=1).sin()


def token_operands(rows=5, vocabulary=1001, seed=0):
    logits = random_x(rows, vocabulary, dtype=torch.float16, seed=seed)
    return logits, random_x(vocabulary, dtype=torch.float32, seed=99)


def assert_near(y, exact, dtype=torch.float16):
    """By the bound that docs/kernels.md gives for an operand of this type."""
    assert y.dtype == dtype
    typical = exact.square().mean().sqrt().item() if exact.numel() else 0.0
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(y.double(), exact, rtol=tolerance, atol=tolerance * typical)


def assert_tokens(results, *arguments, **keywords):
    token, log_probability = greedy_token_of(*arguments, **keywords)
    assert_same(results[0], token)
    assert_near(results[1], log_probability, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [4096, 1000, 4099, 1])
def test_a_function_at_ragged_and_empty_sizes(get, dtype, width):
    for rows in (1, 0, 3, 64, 257, 4097):
        x, weight = norm_operands(rows, width, dtype)
        assert_near(get("rms_norm")(x, weight), rms_norm_of(x, weight), dtype)
        assert_near(get("rms_norm")(x, weight, eps=0.5), rms_norm_of(x, weight, 0.5), dtype)


@pytest.mark.parametrize("tokens", [0, 1, 7, 64, 1025])
def test_a_template_updates_its_operand(get, tokens):
    query, *others = rotate_operands(tokens)
    expected, version = rotated(query, *others), query._version
    assert get("rotate")(query, *others) is None
    assert_near(query, expected)
    assert query._version > version


@pytest.mark.parametrize(("rows", "vocabulary"), [(0, 1001), (1, 128256), (65, 1001), (3, 5)])
def test_a_cuda_file_with_options_strides_and_two_outputs(get, rows, vocabulary):
    logits, bias = token_operands(rows, vocabulary)
    assert_tokens(get("greedy_token")(logits), logits)
    by_columns = logits.T.contiguous().T
    results = get("greedy_token")(by_columns, bias, 0.7, banned=1)
    assert_tokens(results, logits, bias, 0.7, banned=1)


def test_a_call_waits_for_the_slow_producer_on_its_stream(get):
    (source, weight), (logits, _) = norm_operands(), token_operands(37, 4096)
    x, stream = torch.zeros_like(source), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # Loading a kernel or allocating memory might wait for the GPU, and hide a wrong stream.
        get("rms_norm")(x, weight), get("greedy_token")(x)
        torch.cuda._sleep(200_000_000)
        y = get("rms_norm")(x.copy_(source), weight)
        results = get("greedy_token")(x.copy_(logits))
    torch.cuda.synchronize()
    assert_near(y, rms_norm_of(source, weight))
    assert_tokens(results, logits)


def test_the_first_call_can_be_captured(lookup, unused_pack):
    rms_norm, rotate, greedy_token = (lookup(name, pack=unused_pack) for name in EXAMPLES)
    (x, weight), (query, *others) = norm_operands(), rotate_operands()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = rms_norm(x, weight)
        results = greedy_token(y)
        rotate(query, *others)
    for seed in (1, 2):
        x.copy_(norm_operands(seed=seed)[0])
        expected = rotated(query, *others)
        graph.replay()
        assert_near(y, rms_norm_of(x, weight))
        assert_tokens(results, y)
        assert_near(query, expected)


def test_out_is_written_and_nothing_around_it(examples):
    (x, weight), (logits, bias) = norm_operands(), token_operands()
    around = x.new_full((len(x) + 2, x.shape[1]), torch.nan)
    out = around[1:-1]
    assert precast.operator("rms_norm", pack=examples.name)(x, weight, out=out) is out
    assert_near(out, rms_norm_of(x, weight))
    assert around[[0, -1]].isnan().all()
    token = torch.full((len(logits),), -1, dtype=torch.int32, device="cuda")
    results = precast.operator("greedy_token", pack=examples.name)(logits, bias, out=(token, None))
    assert results[0] is token
    assert_tokens(results, logits, bias)


def test_threads_and_streams_share_an_operator(get):
    greedy_token = get("greedy_token")
    inputs = [token_operands(1 + index, 2000 + index % 3, seed=index) for index in range(8)]
    torch.cuda.synchronize()

    def run(operands):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [greedy_token(*operands) for _ in range(50)]

    with ThreadPoolExecutor(len(inputs)) as pool:
        runs = list(pool.map(run, inputs))
    torch.cuda.synchronize()
    for operands, results in zip(inputs, runs, strict=True):
        assert_tokens(results[0], *operands)
        for repeats in map(torch.stack, zip(*results, strict=True)):
            assert (repeats == repeats[0]).all()


def from_library(array):
    return torch.tensor(array, device="cuda")


def test_cupy(examples):
    cupy = pytest.importorskip("cupy")
    rms_norm, rotate, greedy_token = (precast.operator(n, pack=examples.name) for n in EXAMPLES)
    given = norm_operands(), rotate_operands(), token_operands()
    with cupy.cuda.Stream(non_blocking=True):
        norm, rotation, token = ([cupy.asarray(t.cpu().numpy()) for t in row] for row in given)
        y, out = rms_norm(*norm), cupy.empty_like(norm[0])
        assert isinstance(y, cupy.ndarray)
        assert rms_norm(*norm, out=out) is out
        rotate(*rotation)
        arrays = (y, out, rotation[0], *greedy_token(*token))
        y, out, query, *results = (from_library(array.get()) for array in arrays)
    assert_near(y, rms_norm_of(*given[0]))
    assert_same(out, y)
    assert_near(query, rotated(*given[1]))
    assert_tokens(results, *given[2])


def test_jax(examples):
    jax = pytest.importorskip("jax")
    rms_norm, rotate, greedy_token = (precast.operator(n, pack=examples.name) for n in EXAMPLES)
    given = norm_operands(), rotate_operands(), token_operands()
    norm, rotation, token = ([jax.numpy.asarray(t.cpu().numpy()) for t in row] for row in given)
    y = rms_norm(*norm)
    assert isinstance(y, jax.Array)
    assert_near(from_library(jax.device_get(y)), rms_norm_of(*given[0]))
    assert_tokens([from_library(jax.device_get(a)) for a in greedy_token(*token)], *given[2])
    with pytest.raises(InputError, match="JAX arrays are immutable"):
        rotate(*rotation)


def test_torch_without_the_exchange_api(unused_pack, monkeypatch):
    monkeypatch.setattr(_native, "has_exchange_api", lambda kind: False)
    rms_norm, rotate, greedy_token = (precast.operator(n, pack=unused_pack) for n in EXAMPLES)
    (x, weight), (query, *others) = norm_operands(), rotate_operands()
    assert_near(rms_norm(x, torch.nn.Parameter(weight)), rms_norm_of(x, weight))
    assert_tokens(greedy_token(x), x)
    expected = rotated(query, *others)
    rotate(query, *others)
    assert_near(query, expected)


def test_a_wrong_call_is_refused(get):
    rms_norm, (x, weight) = get("rms_norm"), norm_operands()
    rms_norm(x, weight)  # so that its binding is there to be misused
    wrong = {
        r"weight has shape \[4088\]": (x, weight[:4088]),
        r"x has shape \[1, 37, 4096\]": (x[None], weight),
        "x is float32": (x.float(), weight),
        "weight is bfloat16": (x, weight.bfloat16()),
        "x is not on a GPU": (x.cpu(), weight),
        "weight is not on a GPU": (x, weight.cpu()),
        "weight is missing": (x,),
    }
    for message, operands in wrong.items():
        with pytest.raises(InputError, match=message):
            rms_norm(*operands)
    assert_near(rms_norm(x, weight), rms_norm_of(x, weight))


def test_only_the_torch_operator_copies_what_the_kernels_refuse(examples):
    rms_norm, rotate, _ = (precast.torch.operator(n, pack=examples.name) for n in EXAMPLES)
    (x, weight), (query, *others) = norm_operands(), rotate_operands()
    by_columns, misaligned = x.T.contiguous().T, x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    with pytest.raises(InputError, match="must be contiguous"):
        precast.operator("rms_norm", pack=examples.name)(by_columns, weight)
    assert_near(rms_norm(by_columns, weight), rms_norm_of(x, weight))
    assert_near(rms_norm(misaligned, weight), rms_norm_of(x, weight))
    pair = torch.stack([query, query], 1)
    rotate(pair[:, 0], *others)
    assert_near(pair[:, 0], rotated(query, *others))
    assert_same(pair[:, 1], query)


def test_inference_mode_and_gradients(examples):
    rms_norm, (x, weight) = precast.torch.operator("rms_norm", pack=examples.name), norm_operands()
    with torch.inference_mode():
        expected = rms_norm(x.clone(), weight)
    with torch.enable_grad():
        y = rms_norm(x, torch.nn.Parameter(weight))
        assert_same(y.detach(), expected)
        with pytest.raises(UnsupportedError, match="a gradient was asked"):
            y.sum().backward()


@pytest.mark.parametrize("name", EXAMPLES)
def test_opcheck(examples, name):
    arguments = {
        "rms_norm": (*norm_operands(), 1e-5),
        "rotate": rotate_operands(),
        "greedy_token": (*token_operands(), 0.7, 1),
    }
    report = torch.library.opcheck(
        precast.torch.operator(name, pack=examples.name), arguments[name]
    )
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["inductor", "precast"])
def test_one_compiled_graph_gives_the_eager_results(examples, backend):
    rms_norm, rotate, greedy_token = (
        precast.torch.operator(name, pack=examples.name) for name in EXAMPLES
    )

    def model(x, weight, positions, cos_sin):
        y = rms_norm(x, weight, eps=1e-5)
        rotate(y.view(-1, HEADS, HEAD_SIZE), positions, cos_sin)
        return y, *greedy_token(y[:, 1:], banned=x.shape[0])

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for rows in (5, 9, 70):
        operands = (*norm_operands(rows), *rotate_operands(rows)[1:])
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same(compiled(*operands), model(*operands))


def routines_of(kind):
    packs = (pack_under_test(), *loadable_packs().packs)
    routines = (item for pack in packs for item in routines_for(pack, _driver.device(0)))
    of_kind = (item for item in routines if item.signature.kind == kind and item.row.cases)
    return list(itertools.islice(of_kind, ROUTINES_OF_EACH_KIND))


def routine_by_name(lookup, routine, case):
    """It is given only the sizes that no operand shows."""
    settings = routine.signature.attribute_values()
    settings |= {
        k: v for k, v in case.items() if k in ("stride", "padding", "dilation", "epilogue")
    }
    return lookup(routine.signature.name, pack=routine.pack.path or routine.pack.name, **settings)


@pytest.mark.parametrize("kind", KINDS)
def test_routines_by_name_agree_with_torch(lookup, kind):
    if not (routines := routines_of(kind)):
        pytest.skip(f"no pack has a {kind} for this GPU")
    with bench_on(_driver.device(0)) as bench:
        for routine in routines:
            for case in map(routine.signature.case_of, routine.row.cases[:CASES_OF_EACH_ROUTINE]):
                trial = RoutineTrial(bench, routine, case)
                operands = dict(trial.inputs)
                if "operand" in operands:
                    operands[case["operand"]] = operands.pop("operand")
                call = routine_by_name(lookup, routine, case)
                y = call(**operands)
                assert not trial.wrong_outputs(y), case_text(case)
                if kind in ("linear", "conv2d"):
                    batched = operands.keys() & {"x", "residual", "gate"}
                    empty = call(**operands | {name: operands[name][:0] for name in batched})
                    assert empty.shape == (0, *y.shape[1:])
