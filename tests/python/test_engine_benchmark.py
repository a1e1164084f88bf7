"""The benchmark of whole engines, with a stand-in for vLLM."""

import importlib
import json

import pytest
import torch

from support import ROOT


@pytest.fixture
def supervisor(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    module, fake = map(importlib.import_module, ("engines.supervisor", "support.fake_engine"))
    monkeypatch.setattr(module, "WORKER", fake.__name__)
    monkeypatch.setitem(module.SHAPES, "30b", fake.TINY)
    monkeypatch.setattr("engines.figures._FEWEST_FIRST_CHOICES", 0)  # The stand-in does not choose.
    return module


def test_an_engines_failure_loses_nothing_else(supervisor, tmp_path):
    path, log = tmp_path / "engines.json", tmp_path / "log"
    path.write_text(json.dumps({"engines": {"earlier": {"error": 0.5}}}))
    assert supervisor.measure(["experts"], path, "a card", log=log) == 2
    engines = json.loads(path.read_text())["engines"]
    right, cut_short, wrong, unloaded = (engines[job] for job in supervisor.GROUPS["experts"])
    assert engines["earlier"] == {"error": 0.5}
    assert (right["layers"], right["rounds"], right["error"]) == (1, 3, 0)
    assert right["tokens_per_second"] == {"1": 1, "16": 16, "64": 64}
    assert right["layers_ms"] == {"1": 0.25, "16": 0.25, "64": 0.25}
    assert right["host_us"]["16"] == {"model": 7}
    assert "failure" not in right | cut_short
    assert cut_short["rounds"] == 1
    assert wrong["failure"] == "its log-probabilities are wrong by 1.00"
    assert unloaded["failure"] == "the engine gave no answers"
    assert "this engine cannot load" in log.read_text()


@pytest.mark.parametrize("name", ["30b", "7b:gptq:vllm", "30b-0:gptq:vllm", "8b:gptq:marlin"])
def test_an_unknown_engine_is_refused_before_any_starts(supervisor, name):
    with pytest.raises(
        ValueError, match="is no engine: use dense or experts or decoder or features"
    ):
        supervisor.jobs_of(["dense", name])


@pytest.mark.parametrize(
    ("kernels", "signs", "is_likeliest", "failure"),
    [
        ("prefixes", {"cached_tokens": 32}, True, None),
        ("prefixes", {}, True, "it had no cached tokens, so that feature was not checked"),
        ("drafts", {"accepted_drafts": 3}, False, None),
        ("drafts", {}, False, "it had no accepted drafts, so that feature was not checked"),
        ("whole", {}, False, "most of its tokens are not the likeliest"),
    ],
)
def test_right_scores_are_not_enough(
    supervisor, monkeypatch, kernels, signs, is_likeliest, failure
):
    figures = importlib.import_module("engines.figures")
    monkeypatch.setattr(figures, "_FEWEST_FIRST_CHOICES", 0.5)
    exact = torch.zeros(1, 1), torch.tensor([[is_likeliest]])
    monkeypatch.setattr(figures, "reference", lambda *_: exact)
    found = {"tokens": [[3]], "logprobs": [[0.0]]} | signs
    verdict = figures._verdict(supervisor.Job("small", "gptq", kernels), found)
    assert verdict.get("failure") == failure


def test_a_steps_kernels_are_charged_from_end_to_end(supervisor):
    kernels = [("norm", 1, 12), ("product", 0, 10), ("copy", 15, 16), ("product", 17, 30)]
    assert importlib.import_module("engines.steps").describe_step(kernels) == [
        "24 us, 2 launches, 0 early: product",
        "2 us, 1 launches, 1 early: norm",
        "4 us, 1 launches, 0 early: copy",
    ]
