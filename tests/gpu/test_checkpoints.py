"""4-bit layers, as their makers' own packages wrote them, on the GPU."""

from pathlib import Path

import pytest

import precast
from support.gpu import assert_product, random_x, torch

GOLDEN = Path(__file__).resolve().parents[2].parent / "shared" / "checkpoints"


@pytest.mark.parametrize("folder", ["awq", "gptq_int4", "gptq_v2_int4", "ct_w4a16"])
def test_a_loaded_layer_runs(folder):
    if not GOLDEN.is_dir():
        pytest.skip("the golden checkpoints are not beside this checkout")
    (weight,) = precast.load_checkpoint(GOLDEN / folder).values()
    ready = precast.prepare(weight, activation="float16")
    for m in (1, 70):
        x = random_x(m, weight.shape[1], dtype=torch.float16)
        assert_product(precast.matmul(x, ready), x, weight)
