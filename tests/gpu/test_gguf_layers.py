"""A layer of each GGUF type, on the GPU."""

import numpy as np
import pytest

import precast
from support.gpu import on_gpu, skipping_unlisted, torch

gguf = pytest.importorskip("gguf")

from support.gguf_files import TYPES, documented_types, random_tensor, values_of, write  # noqa: E402

ROWS, COLUMNS, BLOCK = 40, 768, 256
ROUNDING = 2.0**-8  # of bfloat16
# A scale, an offset, a weight and the result are rounded. The first two may be twice a block's
# largest value.
SLACK = 2 * 4 * ROUNDING


def tensor_of(type_name):
    """The package cannot quantise to the K and IQ types, so those are random bytes."""
    if type_name.endswith("_K") or type_name.startswith("IQ"):
        return random_tensor(type_name, (ROWS, COLUMNS))
    values = np.random.default_rng(0).standard_normal((ROWS, COLUMNS), np.float32)
    return gguf.quantize(values, TYPES[type_name])


@pytest.mark.parametrize("type_name", [name for name in documented_types() if "F16" not in name])
def test_every_weight_is_the_packages_own_within_rounding(tmp_path, type_name):
    data = tensor_of(type_name)
    path = write(tmp_path / "layer.gguf", {"blk.0.ffn_up.weight": (type_name, data)})
    (weight,) = precast.load_checkpoint(path).values()
    with skipping_unlisted(weight):
        ready = precast.prepare(weight, "cuda:0", "bfloat16")
    identity = torch.eye(COLUMNS, device="cuda", dtype=torch.bfloat16)
    right = on_gpu(values_of(data, type_name)).double().view(ROWS, -1, BLOCK)
    slack = SLACK * right.abs().amax(dim=2, keepdim=True)
    for tokens in (8, COLUMNS):
        found = torch.cat([precast.matmul(x, ready) for x in identity.split(tokens)])
        assert ((found.T.double().reshape(right.shape) - right).abs() <= slack).all()
