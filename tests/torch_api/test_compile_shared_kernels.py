"""What the backend takes from model files: pooling, embeddings, groups, attention and copies."""

import functools
import gc

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from precast._bench.model_kernels.attention import attention_trials
from precast._bench.model_kernels.formulas import can_work_out, formula_trials
from precast._spec.catalog_text import catalog_text, tables_of
from precast.torch import _model_kernels, coverage
from precast.torch._graph import partition
from precast.torch._graph.exported import survey
from precast.torch._graph.layouts import span_of
from precast.torch._graph.tally import tallies_of
from precast.torch._graph.tasks import Unfit
from precast_build.packing.catalog import load_catalog
from precast_build.targets.cuda.architectures import ARCHITECTURES
from support.compiling import check, check_call, compile_anew, left, taken
from support.shared_kernel_cases import CASES, compiled_and_right, in_type
from support.simulator.dlight import Simulator

pytestmark = pytest.mark.usefixtures("no_gradients")

IMAGE = torch.randn(2, 32, 9, 9, generator=torch.Generator().manual_seed(0))


def identities(report):
    return {str(row.identity) for row in report.rows if row.identity}


@pytest.mark.parametrize("name", CASES)
def test_a_program_has_the_same_catalog_and_its_kernels_serve_other_batches(name, tmp_path):
    report = coverage(compiled_and_right(name, 2))
    assert set(taken(report)) >= CASES[name].operators
    assert identities(coverage(compiled_and_right(name, 5))) == identities(report)
    model = CASES[name]()
    check(model, *model.inputs(2))  # which compares the strides too
    model.half()
    program = torch.export.export(model, tuple(in_type(model.inputs(2), torch.float16)))
    report.write_catalog(path := tmp_path / "ran.toml", "sm_90a")
    assert path.read_text() == catalog_text(["sm_90a"], tables_of(survey(program, {}).problems))
    assert len(load_catalog(path).requests) == len(identities(report))


@pytest.mark.parametrize("name", CASES)
def test_without_a_kernel_pytorch_gives_its_own_bits(name, monkeypatch):
    def refuse(*_):
        raise Unfit("there is no kernel")

    monkeypatch.setattr(_model_kernels, "bind", refuse)
    model = CASES[name]().half()
    compiled, inputs = compile_anew(model), in_type(model.inputs(2), torch.float16)
    torch.testing.assert_close(compiled(*inputs), model(*inputs), rtol=0, atol=0, check_stride=True)
    assert not taken(coverage(compiled))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: F.conv2d(x, x[:, :16, :3, :3], groups=2), "faster for groups of over 4"),
        (lambda x: F.adaptive_avg_pool2d(x, 1), "faster for a window of over 64"),
        (lambda x: F.max_pool2d(x, 2, return_indices=True), "no kernel for it"),
        (lambda x: F.embedding(x.long().clamp(0, 1), x[0, 0].T), "table is not contiguous"),
        (lambda x: F.embedding(x.long().clamp(0, 1), x[0, 0]), '{"unchecked_ids": True}'),
        (lambda x: x[..., 1:].contiguous(), "not aligned"),
        (lambda x: F.scaled_dot_product_attention(x, x, x), "only 16-bit"),
        (lambda x: F.scaled_dot_product_attention(*[x.bfloat16()] * 3), "no multiple of 8"),
        (
            lambda x: F.scaled_dot_product_attention(*[x.bfloat16().view(1, 1, -1, 8)] * 3),
            "faster for over 128 keys",
        ),
    ],
)
def test_what_stays_in_pytorch_says_why(function, reason):
    report = check(function, IMAGE)
    assert reason in " ".join(left(report).values())


def test_a_copy_takes_ever_new_sizes():
    def function(x):
        return x.transpose(0, 1).reshape(x.shape[1], x.shape[0] * 8)

    compiled = compile_anew(function, dynamic=True)
    for rows in range(2, 22):
        check_call(compiled, function, torch.randn(rows, 23, 8))
    report = coverage(compiled)
    assert (left(report), len(identities(report))) == ({}, 1)


def test_attention_over_a_growing_cache_keeps_little_for_each_length(monkeypatch):
    def alive():
        return [item for item in gc.get_objects() if type(item) is partition.Partition]

    monkeypatch.setattr(partition, "_MOST_REFUSALS", 4)
    earlier, function = alive(), lambda q, k: F.scaled_dot_product_attention(q, k, k)
    compiled, q = compile_anew(function, dynamic=True), torch.randn(2, 3, 1, 8).half()
    for keys in range(130, 150):
        check_call(compiled, function, q, torch.randn(2, 3, keys, 8).half())
    (own,) = set(alive()) - set(earlier)
    (tally,) = tallies_of(compiled)
    assert len(own._outcomes) == 4 and [calls for _, calls in tally.counts()] == [20]


def test_a_copy_that_the_caller_sees_is_never_a_view():
    conv = nn.Conv2d(32, 8, 3)

    def function(x):
        h = conv(x)
        return [h.contiguous(memory_format=torch.channels_last) for _ in range(2)]

    first, second = compile_anew(function)(IMAGE)
    assert first.data_ptr() != second.data_ptr()


class SimulatedPack:
    """Runs the CUDA source of a catalog's kernels on the CPU."""

    def __init__(self, catalog, folder):
        self.requests = {item.signature().name: item for item in load_catalog(catalog).requests}
        self._modules = {
            name: request.variants(ARCHITECTURES["sm_90a"])[0].programs[0].emit()
            for name, request in self.requests.items()
        }
        self._simulator = Simulator(list(self._modules.values()), folder)

    def run(self, name, sizes, y, **given):
        values, arrays = {**sizes, **given}, {}
        for operand in self.requests[name].signature().operands:
            x = y if operand.name == "y" else given.get(operand.name)
            for axis in range(4 * operand.is_strided):
                values[f"{operand.name}.stride.{axis}"] = 0 if x is None else x.stride(axis)
            if x is not None:
                shape = torch.Size(operand.shape_at(sizes))
                assert x.shape == shape if operand.is_strided else x.is_contiguous()
                assert (x.numel(), x.dtype) == (shape.numel(), getattr(torch, operand.dtype))
                x = span_of(x).view(torch.uint8).numpy()
            arrays[operand.name] = x
        arrays["y"][:] = self._simulator.run_on(self._modules[name], values, arrays)["y"]

    def bind(self, wanted, sizes, device):
        assert self.requests[wanted.name].signature().attribute_values() == wanted.attributes
        call = functools.partial(self.run, wanted.name, sizes)
        vars(call).update(variant="simulated", source="template", origin="modelled", pack="rest")
        return call


def assert_check_tells_right_from_wrong(pack, request):
    signature = request.signature()
    if request.operator == "formula":
        assert can_work_out(request.checks())
        trials = formula_trials(signature, request.checks())
    else:
        trials = attention_trials(**signature.attribute_values())
    for trial in trials:
        arrays = {name: torch.from_numpy(array) for name, array in trial.arrays.items()}
        shapes = (zip(o.shape, arrays[o.name].shape, strict=True) for o in signature.operands[:2])
        sizes = trial.sizes or dict(pair for pairs in shapes for pair in pairs)
        pack.run(signature.name, sizes, y := arrays.pop("out"), **arrays, **trial.scalars)
        values, slack = trial.right["out"]
        assert (abs(y.numpy() - values) <= slack).all()
        assert not (abs(y.numpy() * 1.01 - values) <= slack).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_catalog_that_coverage_writes_gives_right_kernels(name, tmp_path, monkeypatch):
    coverage(compiled_and_right(name, 2)).write_catalog(catalog := tmp_path / "rest.toml", "sm_90a")
    pack = SimulatedPack(catalog, tmp_path)
    monkeypatch.setattr(_model_kernels, "bind", pack.bind)
    for options in ({}, {"freeze": True}):
        report = coverage(compiled_and_right(name, 3, options=options))
        assert {row.pack for row in report.rows if row.identity} == {"rest"}
    for request in pack.requests.values():
        assert_check_tells_right_from_wrong(pack, request)
