"""What the benchmark of experts does without a GPU: its check, its processes and its tables."""

import functools
import importlib
import math
import os
from collections import deque
from contextlib import closing

import pytest

from support import ROOT


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.mark.parametrize("is_oss", [False, True])
@pytest.mark.parametrize("format", ["w4a16", "mxfp4", "fp8_block", "bf16"])
def test_the_check_passes_the_reference_and_refuses_other_experts(load, format, is_oss):
    cases = load("experts.cases")
    size, tokens = 192 if is_oss else 128, cases.Load(20, "skewed")
    shape = cases.Shape(size, size, 4, 2, is_oss)
    problem = load("experts.problems").Problem(format, shape, [tokens], "cpu")
    ours = load("experts.precast_layer").ours(problem)
    (calls,) = problem.checked_ways(ours, tokens)
    assert calls[0]().shape == (20, size)
    with pytest.raises(load("operands").WrongResultError):
        problem.checked_ways(lambda x, ids, weights: ours(x, (ids + 1) % 4, weights), tokens)


def test_a_job_that_ends_its_process_loses_no_other(load):
    pools = load("pool")
    with closing(pools.Pool()) as pool:
        messages = list(pool.run(functools.partial(map, os._exit), deque([[3], []]), 1, 600))
    assert messages == [pools.Ended([3], "its process crashed"), pools.Ended([])]


@pytest.mark.parametrize(
    ("within", "tokens", "routing", "peers"),
    [
        (0, 4096, "uniform", {"deepgemm"}),
        (30, 4096, "uniform", {"deepgemm", "humming_grouped"}),
        (15, 1, "uniform", {"humming", "triton"}),
        (0, 256, "skewed", {"humming", "humming_grouped"}),  # The second wins without the skew.
        (math.inf, 1, "uniform", {"humming", "humming_grouped", "triton", "deepgemm"}),
    ],
)
def test_a_peer_skips_the_cells_where_it_was_far_behind(load, within, tokens, routing, peers):
    cases = load("experts.cases")
    (heat,) = cases.heats(cases.USUAL_CONTENDERS, ["fp8_block"], ["mixtral"], within)
    entered = {case.peer for case in heat if (case.tokens, case.routing) == (tokens, routing)}
    assert entered == {"precast", *peers}


def test_a_lead_is_shown_only_where_the_surveyed_winner_has_a_time(load, tmp_path, capsys):
    rows = ["peer,format,layer,tokens,routing,microseconds,card"]
    for layer, best in zip(load("experts.cases").LAYERS, (10, 20, 20, 40), strict=True):
        for tokens in (1, 16):
            times = {"precast": 10, "floor": 4, "humming": best, "marlin": 50}
            if (layer, tokens) == ("mixtral", 16):
                times["humming"] = "failed: it crashed"
            rows += [f"{name},w4a16,{layer},{tokens},uniform,{t},c" for name, t in times.items()]
    (tmp_path / "c-experts.csv").write_text("\n".join(rows))
    load("experts.report").report(tmp_path / "c")
    printed = capsys.readouterr().out
    assert "| `w4a16` | 2.00 | - |" in printed
    assert "| `w4a16` | 1.00 | - | - | - | - | - | - | qwen3 at 1 |" in printed
    assert "| `w4a16` | 2.50 | 2.50 | - |" in printed
    assert "FAILED: humming, w4a16, 1 cases from mixtral at 16 tokens" in printed
