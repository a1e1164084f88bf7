"""Whole engines for real_vllm/test_engine.py: python -m support.vllm_engine_runs FOLDER RUN...

They need a process of their own, since vLLM must be imported with Triton's interpreter.
"""

from support.vllm_engine import start_engine  # isort: skip

import contextlib
import dataclasses
import json
import os
import sys
from pathlib import Path
from unittest import mock

from vllm import SamplingParams

from precast import UnsupportedError
from support import ROOT

sys.path.append(str(ROOT / "benchmarks"))

from engines import figures, jobs, worker
from engines.jobs import KERNELS, Job, random_prompts
from engines.random_models import write_checkpoint
from engines.shapes import SHAPES

NARROW = {"layers": 2, "hidden": 256, "intermediate": 256, "heads": 2, "key_heads": 1}
VOCABULARY = 512
GREEDY = {"temperature": 0}
# Each request has a prompt's length, a count of new tokens, and its settings.
BATCHES = {
    "one": [(14, 5, GREEDY)],
    "requests that end and start": [(13 + n, (6, 3, 9)[n % 3], GREEDY) for n in range(5)],
    "log-probabilities": [(9, 4, GREEDY | {"logprobs": 2}), (30, 4, GREEDY)],
    "a draw": [(9, 4, {"temperature": 2.0, "seed": 1}), (20, 7, GREEDY)],
    "a bias": [(9, 4, GREEDY | {"logit_bias": {7: 100}}), (20, 4, GREEDY)],
    "a prompt in chunks": [(5, 6, GREEDY), (64, 3, GREEDY)],
    "penalties": [(9, 3, GREEDY | {"repetition_penalty": 0.1}), (5, 5, GREEDY)],
    "a least length": [(9, 3, GREEDY | {"min_tokens": 2, "stop_token_ids": [7]})],
    "allowed tokens": [(9, 3, GREEDY | {"allowed_token_ids": [3, 4]})],
    "named log-probabilities": [(9, 3, GREEDY | {"logprob_token_ids": [7, 8]}), (5, 3, GREEDY)],
}


def checkpoint_of(job, folder):
    if not (path := job.checkpoint(folder)).exists():
        write_checkpoint(path, job.shape, job.form)
    return path


def generate(llm, requests):
    prompts = [{"prompt_token_ids": p} for p in random_prompts([length for length, *_ in requests])]
    settings = [SamplingParams(max_tokens=n, ignore_eos=True, **more) for _, n, more in requests]
    outputs = [reply.outputs[0] for reply in llm.generate(prompts, settings, use_tqdm=False)]
    return [(output.token_ids, repr(output.logprobs)) for output in outputs]


def generate_with_interruptions(llm):
    """A third request takes the place of an aborted one, and later all are preempted."""
    engine, tokens = llm.llm_engine, {}
    prompts = dict(zip("abc", random_prompts([14, 9, 1]), strict=True))

    def add(name):
        settings = SamplingParams(max_tokens=10, ignore_eos=True, **GREEDY)
        engine.add_request(name, {"prompt_token_ids": prompts[name]}, settings)

    def run(steps):
        for _ in range(steps):
            tokens.update({r.request_id: list(r.outputs[0].token_ids) for r in engine.step()})

    add("a")
    add("b")
    run(4)
    engine.abort_request(["b"])
    add("c")
    run(4)
    engine.reset_prefix_cache(reset_running_requests=True)
    while engine.has_unfinished_requests():
        run(1)
    return tokens


@contextlib.contextmanager
def counting_calls():
    """After the block, the list has the three counts that test_engine.py calls SHORTCUTS."""
    from vllm.v1.worker.gpu.model_states import default

    from precast.integrations.vllm._steps import greedy, inputs

    watched, calls = {"_advanced": inputs, "sample": greedy, "build_attn_metadata": default}, []
    with contextlib.ExitStack() as patches:
        spies = [
            patches.enter_context(mock.patch.object(module, name, wraps=getattr(module, name)))
            for name, module in watched.items()
        ]
        yield calls
    calls += [spy.call_count for spy in spies]


@contextlib.contextmanager
def comparing_inputs():
    """The list gets the name of each field of a batch that vLLM would have filled otherwise."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    shortened, differing = GPUModelRunner.prepare_inputs, []

    def fields_of(batch):
        found = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
        return {n: v.tolist() if hasattr(v, "tolist") else v for n, v in found.items()}

    def call(*arguments):
        ours = fields_of(batch := shortened(*arguments))
        theirs = fields_of(shortened.__wrapped__(*arguments))
        differing.extend(name for name in ours if ours[name] != theirs[name])
        return batch

    with mock.patch.object(GPUModelRunner, "prepare_inputs", call):
        yield differing


def obstacles_with_and_without_kernels():
    from precast.integrations.vllm._steps import greedy, hook

    (runner,) = (served for served in hook._SERVED if hasattr(served, "sampler"))
    with mock.patch.object(greedy, "sample", side_effect=UnsupportedError("no pack has them")):
        lacking = hook._obstacles_in(runner)
    return {"usual": hook._obstacles_in(runner), "no kernels": lacking}


def with_and_without_shortcuts(folder):
    llm = start_engine(
        checkpoint_of(Job("small", "gptq", "whole"), folder),
        max_num_seqs=4,
        max_num_batched_tokens=64,
        enable_prefix_caching=False,
        **KERNELS["whole"],
    )
    from precast.integrations.vllm._steps import hook

    found = {"obstacles": obstacles_with_and_without_kernels()}
    for name, requests in BATCHES.items():
        with counting_calls() as calls:
            ours = generate(llm, requests)
        with mock.patch.object(hook, "_SERVED", ()):
            found[name] = {"ours": ours, "theirs": generate(llm, requests), "calls": calls}
    with counting_calls() as calls, comparing_inputs() as differing:
        ours = generate_with_interruptions(llm)
    found["interruptions"] = {"ours": ours, "calls": calls, "fields that differ": differing}
    with mock.patch.object(hook, "_SERVED", ()):
        found["interruptions"]["theirs"] = generate_with_interruptions(llm)
    with dummy_batches_between_steps():
        ours = generate(llm, BATCHES["one"])
    found["dummy batches"] = found["one"] | {"ours": ours}
    llm.llm_engine.engine_core.shutdown()
    return found


def dummy_batches_between_steps():
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    sample_tokens = GPUModelRunner.sample_tokens

    def call(runner, grammar):
        output = sample_tokens(runner, grammar)
        InputBatch.make_dummy(2, 7, runner.input_buffers)
        return output

    return mock.patch.object(GPUModelRunner, "sample_tokens", call)


def as_in_the_benchmark(folder, job):
    """With fewer prompts and tokens."""

    def start(checkpoint, gpu_memory_utilization, kv_cache_memory_bytes, **options):
        return start_engine(checkpoint, **options | {"max_num_seqs": 4})

    with (
        mock.patch.multiple(worker, LLM=start, CHECKED_TOKENS=5),
        mock.patch.object(Job, "checked_prompts", job.checked_prompts[2:6]),
    ):
        engine = worker.Engine(job, checkpoint_of(job, folder), "")
        answers = engine.answers()
        engine.llm.llm_engine.engine_core.shutdown()
        return answers | figures._verdict(job, answers)


def main():
    folder = Path(sys.argv[1])
    os.environ["VLLM_CACHE_ROOT"] = str(folder / "cache")
    jobs._COMMON_VOCABULARY = range(3, VOCABULARY)
    for size, shape in SHAPES.items():
        SHAPES[size] = shape._replace(**NARROW, vocabulary=VOCABULARY)
    for run in sys.argv[2:]:
        if run == "shortcuts":
            found = with_and_without_shortcuts(folder)
        else:
            found = as_in_the_benchmark(folder, Job.parse(run))
        (folder / f"{run}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
