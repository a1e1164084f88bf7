"""Gives `precast check` the results that the fake driver's launches do not compute.

They are right, but for the mistake that FAKE_CUDA_MISTAKE names, which the variant `mixed` makes.
"""

import itertools
import os

from precast._bench.decoder.trial import Trial

_launch, _calls = Trial._results, itertools.count()


def _results(trial, *arguments):
    results = _launch(trial, *arguments)
    results |= {
        name: right.values.astype(results[name].dtype) for name, right in trial.right.items()
    }
    match trial.kernel == "mixed" and os.environ.get("FAKE_CUDA_MISTAKE"):
        case "wrong":
            results["out"][3] *= -1
        case "unwritten":
            results["out"][-1] = trial.arrays["out"][-1]
        case "changes_input":
            results["lengths"] += 1
        case "unstable" if next(_calls) % 2:
            results["out"].view("uint16")[0, 0, 0] ^= 1
    return results


Trial._results = _results
