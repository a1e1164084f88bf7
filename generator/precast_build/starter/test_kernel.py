"""Run `pytest` once the wheel is installed. Calling the kernel needs a GPU and torch."""

import pytest
import reference

import precast

PACK = "my_kernels"  # which is named after the wheel


def test_the_wheel_is_installed() -> None:
    assert precast.operator("add_rms_norm", pack=PACK).name == "add_rms_norm"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("rows", "width"), [(1, 4096), (65, 4096), (3, 1001)])
def test_the_kernel_matches_its_reference(dtype: str, rows: int, width: int) -> None:
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    torch.manual_seed(0)
    shapes = [(rows, width), (rows, width), (width,)]
    operands = [torch.randn(shape, dtype=getattr(torch, dtype), device="cuda") for shape in shapes]
    right = reference.add_rms_norm(*(item.double().cpu().numpy() for item in operands), eps=1e-5)

    x, residual, weight = operands
    add_rms_norm = precast.operator("add_rms_norm", pack=PACK)
    y = add_rms_norm(x, residual, weight, eps=1e-5)

    torch.testing.assert_close(y, torch.from_numpy(right["y"]).to(y))
    torch.testing.assert_close(residual, torch.from_numpy(right["residual"]).to(residual))
