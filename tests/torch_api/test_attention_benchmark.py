"""What the benchmark of attention does without a GPU: its checks, its floors and its tables."""

import importlib

import pytest

from support import ROOT


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.mark.parametrize("format", ["bf16", "fp8"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_check_passes_the_reference_and_refuses_another_mask(load, format, is_packed):
    workload = load("attention.cases").Workload(3, (20, 35))
    problem = load("attention.problems").Problem(format, workload, "cpu")
    ours = load("attention.precast_calls").attention(problem, is_packed=is_packed)
    ((call,),) = problem.checked_ways(ours)
    assert call().numel() == problem.q.numel()
    with pytest.raises(load("operands").WrongResultError):
        problem.checked_ways(ours._replace(ways=[lambda k, v: ours.ways[0](k, v, causal=False)]))


def test_rope_is_checked(load, monkeypatch):
    problem = load("attention.problems").Problem(
        "bf16", load("attention.cases").ROPES["rope 64"], "cpu"
    )
    checked_rope = load("attention.precast_calls").checked_rope
    assert len(checked_rope(problem, dependent_launch=False)) == 1
    monkeypatch.setattr("precast.rope", lambda *arguments, **options: None)
    with pytest.raises(load("operands").WrongResultError):
        checked_rope(problem, dependent_launch=False)


@pytest.mark.parametrize(
    ("format", "workload", "microseconds"),
    [
        ("bf16", "ragged", 129),
        ("fp8", "16x8192", 84),
        ("bf16", "prompt 8192", 690),
        ("bf16", "rope 4096", 32),
    ],
)
def test_floors(load, format, workload, microseconds):
    assert round(load("attention.cases").floor_microseconds(format, workload)) == microseconds


def test_a_lead_is_shown_only_where_every_paged_peer_has_a_time(load, tmp_path, capsys):
    cases, rows = load("attention.cases"), ["peer,format,workload,microseconds,card"]
    times = {"precast": 10, "xqa": 20, "cudnn": 5}
    for heat in cases.heats(cases.CONTENDERS, cases.WORKLOADS):
        rows += [f"{','.join(case)},{times.get(case.peer, 30)},c" for case in heat]
        rows.append(f"floor,{heat[0].format},{heat[0].workload},4,c")
    rows += ["triton,bf16,1x1024,failed: it crashed,c", "fa3,fp8,ragged,9,c"]
    (tmp_path / "c-attention.csv").write_text("\n".join(rows))
    load("attention.report").report(tmp_path / "c")
    printed = capsys.readouterr().out
    assert "/ Precast** | 2.00 | - | 2.00 |" in printed
    assert printed.count("geometric mean") == 2
    assert "The geometric mean is 1.86. The least is 0.90, at ragged." in printed
    assert "FAILED: triton, bf16, 1 cases from 1x1024: it crashed" in printed
