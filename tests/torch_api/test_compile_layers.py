"""torch's own attention layers, which Dynamo records whole."""

import pytest
import torch
from torch import nn

from precast._spec.catalog_text import catalog_text, tables_of
from precast.torch import coverage
from precast.torch._graph.exported import survey
from support.compiling import assert_same, check, check_call, compile_anew, error, left

X = torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(0))
PADDING = torch.arange(5) >= torch.tensor([[5], [3]])
FUTURE = torch.ones(5, 5, dtype=torch.bool).triu(1)


pytestmark = pytest.mark.usefixtures("no_gradients")


def encoder(**options):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, **options).eval()
    for parameter in layer.parameters():  # so that no two can be swapped unnoticed
        parameter.add_(torch.randn_like(parameter) / 8)
    return layer


def linear_layers(report):
    return sum(row.calls for row in report.rows if row.variant and row.flops)


@pytest.mark.parametrize(
    ("options", "masks"),
    [
        ({}, ()),
        ({"norm_first": True}, (None, PADDING)),
        ({"activation": "gelu"}, (FUTURE, PADDING)),
    ],
)
def test_an_encoder_layer_has_the_catalog_of_its_program(options, masks, tmp_path):
    layer = encoder(**options)
    report = check(layer, X, *masks)
    assert linear_layers(report) == 4
    report.write_catalog(tmp_path / "ran.toml", ["sm_90a"])
    problems = survey(torch.export.export(layer, (X, *masks)), {}).problems
    if masks and masks[0] is FUTURE:  # To merge two masks, only the unfused layer copies one.
        identities = [row.identity for row in report.rows]
        (copy,) = (item for item in problems if item.identity not in identities)
        assert copy.identity["kind"] == "formula"
        problems.remove(copy)
    assert (tmp_path / "ran.toml").read_text() == catalog_text(["sm_90a"], tables_of(problems))


@pytest.mark.skipif(
    torch.__version__ < "2.12", reason="Dynamo cannot trace the fused layer with dynamic sizes"
)
def test_an_encoder_layer_at_any_size_in_inference_mode():
    layer = encoder()
    compiled = compile_anew(layer, dynamic=True)
    with torch.inference_mode():
        for x in (X, torch.randn(3, 7, 16)):
            check_call(compiled, layer, x)
    assert linear_layers(coverage(compiled)) == 8


def test_attention_over_other_keys_gives_its_weights_too():
    layer, keys = nn.MultiheadAttention(16, 2).eval(), torch.randn(3, 5, 16)
    compiled = compile_anew(layer)
    assert_same(compiled(X, keys, keys), layer(X, keys, keys))
    assert linear_layers(coverage(compiled)) == 5  # three layers, and two batched products


def test_attention_that_needs_a_gradient_stays_whole():
    layer = nn.MultiheadAttention(16, 2)
    compiled = compile_anew(layer)
    with torch.enable_grad():
        compiled(X, X, X)[0].sum().backward()
    assert layer.in_proj_weight.grad is not None
    assert set(left(coverage(compiled))) == {"multi_head_attention_forward"}


def test_a_decoder_layer_under_autocast():
    layer = nn.TransformerDecoderLayer(16, 2, 32, batch_first=True).eval()
    compiled, exact = compile_anew(layer), layer(X, -X, FUTURE, tgt_is_causal=True)
    with torch.autocast("cpu", torch.bfloat16):
        got, eager = (call(X, -X, FUTURE, tgt_is_causal=True) for call in (compiled, layer))
    assert got.dtype == eager.dtype
    assert error(got, exact) <= 2 * error(eager, exact)
    assert linear_layers(coverage(compiled)) == 7
