"""Whole engines with the attention backend, on the runner that vLLM has for GPUs."""

import json
import subprocess
import sys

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


@pytest.mark.parametrize("job", FEATURES)
def test_a_feature_passes_the_benchmarks_check(findings, job):
    assert "failure" not in findings[job]
    assert findings[job]["error"] < 0.05
