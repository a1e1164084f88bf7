"""A layer's attention over vLLM's cache, on the CPU and without vLLM."""

import gc
import itertools
import weakref

import pytest
import torch

from precast.integrations.vllm._attention.layer import may_take_one_launch
from precast.integrations.vllm._attention.tables import table_of
from precast_build.operators.attention.script import only_decodes
from precast_build.spec.expression import evaluate
from support.vllm_attention_cases import *  # noqa: F403


@pytest.fixture
def device():
    return "cpu"


def test_a_table_is_made_once_and_goes_with_its_model():
    angles = torch.rand(100, 16).half()
    table = weakref.ref(table_of(angles, 1.0, 40))
    assert table() is table_of(angles, 1.0, 40)
    assert torch.equal(table(), angles[:40].float())
    del angles
    gc.collect()
    assert table() is None


def test_every_call_that_the_kernels_serve_with_one_launch_is_foreseen():
    rule, outcomes = str(only_decodes()), set()
    fixed = {"batch": 1, "wide_edges": 0, "batch_invariant": 0, "width": 8, "wide_width": 1}
    cases = itertools.product((2, 3, 64), (1, 8), (1, 5), (20, 132, 512), range(1, 2100, 7))
    for sequences, kv_heads, group, processors, queries in cases:
        sizes = {"tokens": queries + sequences - 1, "edges": sequences + 1, "page_size": 16}
        sizes |= {"heads": group * kv_heads, "kv_heads": kv_heads, "max_queries": queries}
        takes_one = evaluate(rule, fixed | sizes | {"processors": processors})
        outcomes.add((takes_one, may_take_one_launch(queries, sequences, sizes["heads"], kv_heads)))
    assert outcomes == {(1, True), (0, True), (0, False)}
