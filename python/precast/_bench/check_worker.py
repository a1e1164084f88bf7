"""The process that runs one operator's kernels for `precast check`."""

from __future__ import annotations

import json
from contextlib import ExitStack

from precast._bench.operators import checker_from
from precast._bench.supervisor import Channel, serve
from precast._spec.errors import UnsupportedError


def main(channel: Channel, operator: str, pack_path: str, ordinal: str, job_text: str) -> None:
    """Starts at the job's `first` subject, from which it leaves out the job's `left_out`."""
    checker, job = checker_from(operator, pack_path, ordinal), json.loads(job_text)
    with ExitStack() as stack:
        try:
            stack.enter_context(checker.on_gpu())
        except UnsupportedError as error:
            channel.report({"skipped": str(error)})
            return
        left_out = job["left_out"]
        for _, subject in checker.subjects(job["formats"])[job["first"] :]:
            if reason := checker.why_unverifiable(subject, job["may_run_python"]):
                channel.report({"passed_over": reason})
            else:
                checker.check(subject, left_out, channel)
                channel.report({"finished": True})
            left_out = []


if __name__ == "__main__":
    serve(main)
