"""Whole engines with the attention backend, on the runner that vLLM has for GPUs."""

import json
import subprocess
import sys
from unittest import mock

import pytest

from support import ROOT

FEATURES = [
    "small:gptq:prefixes",
    "small:awq:fp8cache",
    "window:actorder:whole",
    "mistral:w4a16:drafts",
]
# The steps that kept their inputs, those that Precast sampled, and those that built metadata.
SHORTCUTS = {
    "one": [3, 4, 1],
    "requests that end and start": [2, 7, 2],
    "log-probabilities": [2, 3, 1],
    "a draw": [4, 3, 1],
    "a bias": [2, 0, 1],
    "a prompt in chunks": [2, 4, 2],
    "penalties": [2, 2, 1],
    "a least length": [1, 0, 1],
    "allowed tokens": [1, 0, 1],
    "named log-probabilities": [1, 2, 1],
}


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    program = [sys.executable, "-m", "support.vllm_engine_runs", folder, "shortcuts", *FEATURES]
    subprocess.run(program, cwd=ROOT / "tests", check=True)
    return {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}


@pytest.mark.parametrize("batch", SHORTCUTS)
def test_the_shortcuts_change_no_token_or_score(findings, batch):
    found = findings["shortcuts"][batch]
    assert found["ours"] == found["theirs"]
    assert found["calls"] == SHORTCUTS[batch]


def test_inputs_that_a_dummy_batch_overwrote_are_not_kept(findings):
    found = findings["shortcuts"]["dummy batches"]
    assert found["ours"] == found["theirs"]


def test_kept_inputs_are_vllms_own_while_requests_are_aborted_and_preempted(findings):
    found = findings["shortcuts"]["interruptions"]
    assert found["ours"] == found["theirs"]
    assert found["fields that differ"] == []
    assert found["calls"] == [8, 12, 3]


def test_an_engine_without_kernels_for_sampling_keeps_vllms_steps(findings):
    assert findings["shortcuts"]["obstacles"] == {
        "usual": [],
        "no kernels": ['no pack built with `kind = "sample"` for this GPU'],
    }


@pytest.mark.parametrize(
    ("version", "is_known"),
    [("0.35.0+cu129", True), ("0.35.1rc1.dev9+g1a2b3c4", False), ("0.36.0", False)],
)
def test_the_runner_of_another_release_is_not_even_imported(monkeypatch, log, version, is_known):
    from precast.integrations.vllm._steps import release

    hook = mock.Mock() if is_known else None  # None makes the import fail.
    monkeypatch.setitem(sys.modules, "precast.integrations.vllm._steps.hook", hook)
    monkeypatch.setattr("vllm.__version__", version)
    release.shorten_decoding_steps.__wrapped__()
    if is_known:
        hook.install_shortcuts.assert_called_once()
    else:
        (warning,) = log()
        assert "only in vLLM 0.35.0" in warning


@pytest.mark.parametrize("job", FEATURES)
def test_a_feature_passes_the_benchmarks_check(findings, job):
    assert "failure" not in findings[job]
    assert findings[job]["error"] < 0.05
