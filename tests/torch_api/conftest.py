import pytest
import torch

from precast._operators.routines.reference import reference
from precast.torch import _routines


class StandInKernels:
    """Takes the place of `find`, and checks operands as a kernel's `Call` does."""

    def __init__(self):
        self.layout = None  # for products; a laid-out weight is reversed, and holds the bias
        self.fits = lambda identity, case: True
        self.weights = []  # those that the calls were given
        self.laid_out = 0

    def find(self, identity, device, precision=None, *, keeps_copies=True):
        return _Routine(self, identity)


class _Routine:
    def __init__(self, kernels, identity):
        self.kernels, self.identity = kernels, identity

    def bind(self, case):
        is_fit = self.kernels.fits(self.identity, case)
        return _Call(self.kernels, self.identity, case) if is_fit else None


class _Call:
    variant, source, origin, pack = "stand_in", "cutlass", "measured", "built-in"
    copier = None

    def __init__(self, kernels, identity, case):
        self.kernels, self.identity, self.case = kernels, identity, case
        self.layout = None if identity["kind"] == "chain" else kernels.layout

    def lay_out(self, weight, into=None, *, bias=None):
        assert weight.is_contiguous()
        self.kernels.laid_out += 1
        return torch.cat([t.flatten().float() for t in (weight, bias) if t is not None]).flip(0)

    def __call__(self, y, **operands):
        for tensor in (y, *operands.values()):
            assert tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % 16 == 0)
        bias = operands.get("bias")
        assert bias is None or bias.dtype == torch.float32
        self.kernels.weights.append(operands.get("weight"))
        if self.layout is not None:
            stored = operands["weight"].flip(0)
            count = len(stored) - (0 if bias is None else len(bias))
            operands |= {"weight": stored[:count], "bias": None if bias is None else stored[count:]}
        y.copy_(reference(self.identity, self.case, **operands).view(y.shape))


@pytest.fixture
def kernels(monkeypatch):
    stand_in = StandInKernels()
    monkeypatch.setattr(_routines, "find", stand_in.find)
    return stand_in


@pytest.fixture
def device():
    """With the next two, it is for the cases in support/ that a GPU runs too."""
    return "cpu"


@pytest.fixture
def backend():
    return "aot_eager"


@pytest.fixture
def preamble():
    return ""
