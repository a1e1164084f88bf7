"""What docs/gguf.md says of the kernels for each type, and of `precast-build catalog`."""

import gguf
import pytest

from precast import load_checkpoint, prepare
from precast._operators.matmul.kernel_weight import _kernel_type
from precast._packs.cpu import supported_instruction_sets
from precast_build.commands.models import catalog_for_model
from precast_build.core.errors import BuildError
from precast_build.operators.matmul.catalog import MatmulTable
from precast_build.operators.matmul.problem import FORMATS
from precast_build.packing.catalog import load_catalog
from precast_build.spec.dtypes import HALF_TYPES
from support import ROOT
from support.gguf_files import TYPES, documented_types, random_tensor, write

CATALOGS = ROOT / "generator" / "precast_build" / "catalogs"
GROUPINGS = ("g16", "g32", "g64", "g128", "block", "channel")


@pytest.fixture(scope="module")
def formats():
    """The names of the matmul's formats in each catalog."""
    tables = {
        name: load_catalog(CATALOGS / f"{name}.toml").tables for name in ("default", "release")
    }
    return {
        name: {f.name for table in found if isinstance(table, MatmulTable) for f in table.formats}
        for name, found in tables.items()
    }


def prepared_bits(format):
    """From the page of formats, whose table another test holds."""
    weight, _, grouping = format.rpartition("_")
    lines = (ROOT / "docs" / "formats.md").read_text().splitlines()
    (line,) = [line for line in lines if line.startswith("| 16-bit") and f"`{weight}`" in line]
    return line.split("|")[3 + GROUPINGS.index(grouping)].strip()


@pytest.mark.parametrize("type_name", documented_types())
def test_the_table_of_types(tmp_path, formats, type_name):
    _, format, kernels, stored, prepared, _, default, _ = documented_types()[type_name]
    tensors = {"layer.weight": (type_name, random_tensor(type_name, (1, 256)))}
    weight = load_checkpoint(write(tmp_path / "model.gguf", tensors))["layer"]
    grouping = f"g{min(weight.group_size, 128)}" if weight.group_size else "channel"
    assert format == f"{_kernel_type(weight._parts)}_{grouping}"
    assert kernels == FORMATS[f"{format}_bfloat16"].kernel_format.weight_name
    columns, block_bytes = gguf.GGML_QUANT_SIZES[TYPES[type_name]]
    assert float(stored) == round(8 * block_bytes / columns, 2)
    assert prepared == prepared_bits(format)
    assert {f"{format}_{half}" for half in HALF_TYPES} <= formats["release"]
    served = {half for half in HALF_TYPES if f"{format}_{half}" in formats["default"]}
    assert served == {"yes": set(HALF_TYPES), "no": set()}.get(default, {default})


@pytest.mark.skipif(not supported_instruction_sets(), reason="no kernels run here")
@pytest.mark.parametrize("type_name", documented_types())
def test_the_bits_on_the_cpu(tmp_path, type_name):
    """They are those of 64 further rows, which leaves out what a weight has only once."""
    tensors = {f"{n}.weight": (type_name, random_tensor(type_name, (n, 4096))) for n in (64, 128)}
    layers = load_checkpoint(write(tmp_path / "model.gguf", tensors))
    small, large = (prepare(layers[name], "cpu").nbytes for name in ("64", "128"))
    *_, documented, _, _ = documented_types()[type_name]
    assert float(documented) == round(8 * (large - small) / (64 * 4096), 2)


def test_no_catalog_is_made_from_a_gguf_file(tmp_path):
    tensors = {"layer.weight": ("Q4_0", random_tensor("Q4_0", (1, 256)))}
    for place in (write(tmp_path / "model.gguf", tensors), tmp_path):
        with pytest.raises(BuildError, match=r"model's tensors|cannot read the model's config"):
            catalog_for_model(str(place), [], [1])
