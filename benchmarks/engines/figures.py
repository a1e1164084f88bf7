"""Checks what the engines generated, and keeps the file of their figures up to date."""

from __future__ import annotations

import json
import traceback
from pathlib import Path
from typing import Any

import torch

from engines.jobs import Folder, Job
from engines.random_models import reference

# The mean error of a right engine's log-probabilities is under half of these. Wrong weights give 5.
_LARGEST_ERROR, _LARGEST_ERROR_WITH_8_BIT_INPUTS = 0.15, 0.5
_FORMS_WITH_8_BIT_INPUTS = ("int8", "fp8", "fp8block")
_FEWEST_FIRST_CHOICES = 0.5  # A right engine has over 0.7, and wrong sampling gives none.
_SIGNS_OF_USE = {"prefixes": "cached_tokens", "drafts": "accepted_drafts"}  # by kernels


class Figures:
    """An engine counts as failed until its answers have been checked. Other engines' rows stay."""

    def __init__(self, folders: dict[Job, Folder], path: Path, card: str) -> None:
        self._folders, self._path, self._card = folders, path, card
        self._earlier = json.loads(path.read_text())["engines"] if path.exists() else {}
        self._verdicts: dict[Job, dict[str, Any]] = {}
        self._written = ""

    @property
    def failures(self) -> int:
        return sum("failure" in self._of(job) for job in self._folders)

    def write(self) -> None:
        results = {str(job): self._of(job) for job in self._folders}
        rounded = json.loads(json.dumps(results), parse_float=lambda text: round(float(text), 3))
        text = json.dumps({"card": self._card, "engines": self._earlier | rounded}, indent=2)
        if text != self._written:
            (partial := self._path.with_suffix(".partial")).write_text(text + "\n")
            partial.replace(self._path)
            self._written = text

    def check(self, job: Job) -> None:
        """Once the engine has ended."""
        try:
            self._verdicts[job] = _verdict(job, self._folders[job].findings())
        except Exception as error:  # The other engines are still to be checked.
            traceback.print_exc()
            self._verdicts[job] = {"failure": f"checking it raised {error!r:.200}"}
        self.write()

    def _of(self, job: Job) -> dict[str, Any]:
        found = self._folders[job].findings()
        kept = found.keys() - {"tokens", "logprobs"} if job.is_timed else _SIGNS_OF_USE.values()
        figures = {name: value for name, value in found.items() if name in kept}
        sizes = {"layers": job.shape.layers} if job.is_timed else {}
        return sizes | figures | self._verdicts.get(job, {"failure": "it has not been checked"})


def _verdict(job: Job, found: dict[str, Any]) -> dict[str, Any]:
    if "tokens" not in found:
        return {"failure": "the engine gave no answers"}
    exact, is_likeliest = reference(job.shape, job.form, job.checked_prompts, found["tokens"])
    error = float((torch.tensor(found["logprobs"]) - exact).abs().mean())
    verdict: dict[str, Any] = {"error": error, "first_choices": float(is_likeliest.float().mean())}
    has_narrow_inputs = job.form in _FORMS_WITH_8_BIT_INPUTS
    if not error < (_LARGEST_ERROR_WITH_8_BIT_INPUTS if has_narrow_inputs else _LARGEST_ERROR):
        verdict["failure"] = f"its log-probabilities are wrong by {error:.2f}"
    elif job.allowed_tokens is None and verdict["first_choices"] < _FEWEST_FIRST_CHOICES:
        verdict["failure"] = "most of its tokens are not the likeliest"
    elif (sign := _SIGNS_OF_USE.get(job.kernels)) and not found.get(sign):
        verdict["failure"] = f"it had no {sign.replace('_', ' ')}, so that feature was not checked"
    elif job.is_timed and "rounds" not in found:
        verdict["failure"] = "the engine ended before it was timed"
    return verdict
