"""The engine benchmark's worker with a stand-in for vLLM, which goes wrong by its kernels' name."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

from engines.jobs import FOLDER_VARIABLE, Folder, Job
from engines.shapes import SHAPES

TINY = SHAPES["30b"]._replace(
    layers=1, hidden=128, intermediate=128, heads=1, key_heads=1, vocabulary=8192, experts=8
)


class LLM:
    def __init__(self, checkpoint, **options):
        self._job, self._folder = Job.parse(sys.argv[1]), Folder(Path(os.environ[FOLDER_VARIABLE]))
        assert (Path(checkpoint) / "config.json").exists()
        with self._folder.alone("loading"):
            if self._job.kernels == "triton":
                raise RuntimeError("this engine cannot load")
            self._folder.record(loading_seconds=1.0)

    def collective_rpc(self, method):
        return [{"model": 7}] if method == "end_timing_host" else [[0.5, 0.25, 0.25]]

    def generate(self, requests, parameters, use_tqdm):
        if self._job.kernels == "vllm" and self._folder.has("before round 1"):
            os._exit(1)
        if not hasattr(parameters, "logprobs"):
            return []
        from engines.random_models import reference

        prompts = [request["prompt_token_ids"] for request in requests]
        answer = list(range(parameters.max_tokens))
        logprobs, _ = reference(TINY, self._job.form, prompts, [answer] * len(prompts))
        logprobs += self._job.kernels == "humming"
        replies = []
        for row in logprobs.tolist():
            steps = [{token: SimpleNamespace(logprob=row[token])} for token in answer]
            reply = SimpleNamespace(token_ids=answer, logprobs=steps)
            replies.append(SimpleNamespace(outputs=[reply], num_cached_tokens=0))
        return replies


if __name__ == "__main__":
    sys.modules["vllm"] = SimpleNamespace(LLM=LLM, SamplingParams=SimpleNamespace)
    from engines import worker

    worker.Engine.tokens_per_second = lambda engine, batch: batch
    worker.main()
