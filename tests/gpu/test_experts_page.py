"""The programs of docs/experts.md, which hold their own comparisons."""

from support.experts import USUAL, require_experts
from support.gpu import torch
from support.pages import python_blocks


def test_they_run_one_after_another():
    for format in (USUAL, "mxfp4_g32_bfloat16", "fp8_e4m3_g128_fp8_e4m3_g128"):
        require_experts(format)
    torch.manual_seed(0)
    exec("\n".join(python_blocks("experts.md")), names := {})
    assert names["result"].isfinite().all()
