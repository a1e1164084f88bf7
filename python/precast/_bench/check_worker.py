"""The process that runs one operator's kernels for `precast check`."""

from __future__ import annotations

import json
from contextlib import ExitStack

from precast._bench.operators import examiner_from
from precast._bench.supervisor import Channel, serve
from precast._spec.errors import UnsupportedError


def main(channel: Channel, operator: str, pack_path: str, ordinal: str, job_text: str) -> None:
    """Starts at the job's `first` subject, from which it leaves out the job's `left_out`."""
    examiner, job = examiner_from(operator, pack_path, ordinal), json.loads(job_text)
    with ExitStack() as stack:
        try:
            stack.enter_context(examiner.on_gpu())
        except UnsupportedError as error:
            channel.report({"skipped": str(error)})
            return
        left_out = job["left_out"]
        for _, subject in examiner.subjects(job["formats"])[job["first"] :]:
            if reason := examiner.why_unverifiable(subject, job["may_run_python"]):
                channel.report({"passed_over": reason})
            else:
                examiner.check(subject, left_out, channel)
                channel.report({"finished": True})
            left_out = []


if __name__ == "__main__":
    serve(main)
