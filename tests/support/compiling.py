"""Compiles with the precast backend and compares the result with eager PyTorch's."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.utils import _pytree as pytree

from precast._operators.routines.binding import Bound
from precast._operators.routines.operands import operand_names
from precast._packs.operators import Decision
from precast._spec.routines import signature_of
from precast.torch import coverage


def compile_anew(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="precast", **options)


def assert_same(got, expected):
    """Values, types and strides. Sums may be taken in another order."""
    for a, b in zip(pytree.tree_leaves(got), pytree.tree_leaves(expected), strict=True):
        torch.testing.assert_close(a, b, rtol=2e-5, atol=2e-5, check_stride=True, equal_nan=True)


def check(function, *inputs, **options):
    """Compares the results, and the inputs afterwards. Returns the coverage."""
    compiled = compile_anew(function, **options)
    check_call(compiled, function, *inputs)
    return coverage(compiled)


def check_call(compiled, function, *inputs):
    outcomes = []
    for contender in (compiled, function):
        own = pytree.tree_map_only(torch.Tensor, _copy, inputs)
        torch.manual_seed(0)
        outcomes.append((contender(*own), own))
    assert_same(*outcomes)


def _copy(tensor):
    """With its strides and its offset."""
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def taken(report):
    return [row.operators for row in report.rows if row.variant]


def left(report):
    return {row.operators: row.reason for row in report.rows if not row.variant}


def conv_norm(channels=3, filters=8, kernel=3, **options):
    """With statistics that make the norm matter."""
    norm = nn.BatchNorm2d(filters)
    for tensor in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
        nn.init.uniform_(tensor, 0.5, 2)
    return nn.Sequential(nn.Conv2d(channels, filters, kernel, **options), norm).eval()


def error(got, exact):
    return ((got.float() - exact).norm() / exact.norm()).item()


def made_up_bound(identity, case, run, scratch_bytes=0, **parts):
    """A routine's case whose launches are the function `run`, in place of the dispatcher's."""
    packed = SimpleNamespace(pack=SimpleNamespace(name="built-in"))
    variant = SimpleNamespace(name="made_up", source="cutlass")
    decision = Decision(variant, "modelled", None, scratch_bytes)
    names = tuple(operand_names(signature_of(identity), case))
    return Bound(SimpleNamespace(operator=packed, run=run), decision, names, **parts)
