"""`function(gate) * up`, alone and in every kernel that fuses it into a matmul."""

import pytest

from support.gpu import (
    assert_same,
    bits_that_differ,
    on_gpu,
    outside,
    pack_under_test,
    random_weight,
    random_x,
    require,
    torch,
    type_name,
)

# isort: split
import precast
from precast import _driver
from precast._operators.gated import fused
from precast._operators.matmul.bounds import UNIT_ROUNDOFF
from precast._operators.matmul.epilogues import apply_function
from precast._packs.operators import operators_for
from precast._packs.pack import Site
from precast._spec.epilogues import FUNCTIONS
from support.layers import Layer
from support.torch_gated_cases import *  # noqa: F403

VIEWS = {
    "halves": lambda y: y.chunk(2, dim=1),
    "alternating": lambda y: (y[:, 0::2], y[:, 1::2]),
    "up first": lambda y: (y[:, 1::2], y[:, 0::2]),
    "misaligned": lambda y: (y[:, 1:-1:2], y[:, 2::2]),
    "transposed": lambda y: y.T.contiguous().T.chunk(2, dim=1),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("shape", [(1, 28672), (67, 2064), (3, 22)])
def test_the_activation_is_rounded_once(shape, view, dtype):
    gate, up = VIEWS[view](3 * random_x(*shape, dtype=dtype))
    for function in FUNCTIONS:
        frame = torch.full((len(gate) + 2, gate.shape[1] + 16), torch.nan, dtype=dtype).cuda()
        y = precast.gated_activation(gate, up, frame[1:-1, 8:-8], function=function)
        values = on_gpu(apply_function(function, gate.double().cpu().numpy()))
        exact = values * up.double()
        slack = UNIT_ROUNDOFF[type_name(y)] * exact.abs() + 2.0**-24
        slack += 2.0**-20 * (1 + values.abs()) * up.abs()
        assert int(outside(y, exact, slack)) == 0, function
        assert int(frame.isnan().sum()) == frame.numel() - y.numel()


def fused_formats():
    rows = operators_for(pack_under_test(), _driver.device(0))
    return [row.identity["format"] for row in rows if row.signature.kind == "gated_matmul"]


@pytest.mark.parametrize("format", fused_formats())
@pytest.mark.parametrize(("inner", "k"), [(1100, 1216), (7, 64), (20000, 256)])
def test_every_fused_kernel_has_the_bits_of_two_launches(format, inner, k):
    pack, ready = pack_under_test(), Layer.of_format(format, 2 * inner, k).ready
    kind, site = ready._kind, ready._site
    twins = fused._twins(site, kind)
    paired = sorted(twins.keys() & pack.family(kind, 0)["schedules"].keys())
    assert paired
    dtype = getattr(torch, kind.activation)
    bias, wrong = random_x(2 * inner, dtype=dtype, seed=1), {}
    for schedule in paired:
        operator = twins[schedule]
        ready._site = Site(pack.plan(kind, 0, schedule), 0, pack)
        for m, function in [(1, "silu"), (13, "gelu_tanh"), (64, "silu"), (267, "sigmoid")]:
            x = random_x(m, k + 8, dtype=dtype)[:, :k]
            arrays = {"x": x} | ({"bias": bias} if m > 1 else {})
            y = precast.matmul(x, ready, arrays.get("bias"))
            right = precast.gated_activation(y[:, 0::2], y[:, 1::2], function=function)
            frame = torch.full((m + 2, inner + 3), torch.nan, dtype=dtype, device="cuda")
            arrays["out"] = frame[1:-1, 1:-2]
            out = fused.run_fused(operator, site, kind, ready._address, arrays, function)
            strays = frame.numel() - out.numel() - int(frame.isnan().sum())
            wrong[schedule, m] = int(bits_that_differ(out, right)), strays
    assert {case: counts for case, counts in wrong.items() if any(counts)} == {}


def test_a_call_gives_the_same_with_one_launch_or_two():
    require("int4_g128_bfloat16")
    ready = precast.prepare(random_weight(28672, 4096), "cuda:0", dependent_launch=True)
    for m in (0, 1, 16, 40, 64, 300, 1024):
        wide = random_x(m, 4097)
        y = precast.matmul(wide[:, 1:], ready)
        right = precast.gated_activation(y[:, 0::2], y[:, 1::2])
        for x in (wide[:, 1:], wide[:, 1:].contiguous()):
            assert_same(precast.gated_matmul(x, ready), right)
