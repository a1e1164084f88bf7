"""The backend's depthwise convolutions: their reference, and their formulas as CPU kernels."""

import pytest
import torch

from precast._packs.cpu import supported_instruction_sets
from precast._packs.operators import Binding, all_operators
from precast._packs.pack import Pack
from precast.torch import _formulas
from precast_build.packing.build import build_pack
from precast_build.packing.catalog import load_catalog
from support.compiling import check, taken
from support.depthwise_cases import OPERATORS, Layers, images

pytestmark = pytest.mark.usefixtures("no_gradients")


def test_the_norm_and_the_epilogue_are_taken_and_one_kernel_serves_every_batch():
    model = Layers()
    one, three = (check(model, images(batch)) for batch in (1, 3))
    assert taken(three) == OPERATORS and three.share == 0
    assert [row.identity for row in one.rows] == [row.identity for row in three.rows]


@pytest.mark.slow
def test_the_catalog_that_coverage_writes_gives_right_kernels(tmp_path, monkeypatch):
    model, catalog, path = Layers(), tmp_path / "rest.toml", tmp_path / "rest.pack"
    check(model, images(2)).write_catalog(catalog, supported_instruction_sets()[0])
    path.write_bytes(build_pack(load_catalog(catalog), []))
    operators = {item.signature.name: item for item in all_operators(Pack(path))}

    def bind(name, sizes, device):
        def call(y, **inputs):
            arrays = [item.detach().numpy().reshape(-1) for item in (*inputs.values(), y)]
            Binding(operators[name], None, sizes).run_on_cpu(arrays, 0)

        vars(call).update(variant="formula", source="template", origin="modelled", pack="rest")
        return call

    monkeypatch.setattr(_formulas, "bind", bind)
    for x in (images(1), images(5).to(memory_format=torch.channels_last)):
        assert check(model, x).share == 1
