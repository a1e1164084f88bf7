"""The table of formats and architectures, and what follows from it."""

from dataclasses import replace

import pytest

from precast_build.commands.formats_page import support_table, weights_table
from precast_build.core.errors import BuildError
from precast_build.operators.matmul import support
from precast_build.operators.matmul.problem import FORMATS
from precast_build.operators.matmul.variants import unsplit_variants
from precast_build.packing.catalog import DEFAULT_CATALOG, load_catalog
from precast_build.packing.planner import units_of
from precast_build.targets.cuda.architectures import ARCHITECTURES
from support import ROOT
from support.planning import formats_of, lineups_of

RELEASE_CATALOG = DEFAULT_CATALOG.with_name("release.toml")


def write_catalog(folder, architectures, formats, activation):
    path = folder / "catalog.toml"
    path.write_text(
        f"version = 1\narchitectures = {architectures}\n[[operator]]\nkind = 'matmul'\n"
        f"formats = {formats!r}\nactivations = '{activation}'\nshapes = [64, 64]\nm = 1\n"
    )
    return path


def test_every_architecture_has_an_instruction_for_each_template_it_does_not_refuse():
    assert support.TABLE.keys() == ARCHITECTURES.keys()
    for name, row in support.TABLE.items():
        needed = {"wgmma" if item == "wgmma" else "mma" for item in ARCHITECTURES[name].templates}
        for cell in row:
            assert (needed <= set(cell.instructions)) == (cell.status != "refused")


@pytest.mark.parametrize("table", [support_table, weights_table])
def test_the_docs_show_the_table(table):
    assert table() in (ROOT / "docs" / "formats.md").read_text()


@pytest.mark.parametrize(
    ("formats", "activation", "built_for"),
    [("int8_channel", "int8", ["sm_80"]), ("fp8_e4m3_channel", "fp8", ["sm_89"])],
)
def test_sm_89_gets_only_what_sm_80_refuses(tmp_path, formats, activation, built_for):
    catalog = load_catalog(write_catalog(tmp_path, ["sm_80", "sm_89"], formats, activation))
    assert [lineup.architecture.name for lineup in lineups_of(catalog)] == built_for


@pytest.mark.parametrize(
    ("formats", "activation", "message"),
    [
        ("fp8_e4m3_channel", "fp8", "none of them runs fp8_e4m3 activations; add one of sm_89"),
        ("nf4_g64", "int8", "no kernels for nf4_g64 with int8 activations; use it with float16"),
    ],
)
def test_a_catalog_that_cannot_be_built_is_refused(tmp_path, formats, activation, message):
    with pytest.raises(BuildError, match=message):
        load_catalog(write_catalog(tmp_path, ["sm_80"], formats, activation))


def test_the_release_catalog_holds_every_format_within_its_budget():
    catalog = load_catalog(RELEASE_CATALOG)
    assert formats_of(catalog) == sorted(FORMATS.values())
    # As if every specialist won somewhere, which holds for any shapes and spares ranking them.
    matmuls = [item for item in catalog.tables if item.operator == "matmul"]
    experts = [item for item in catalog.tables if item.operator == "moe"]
    tables = [replace(item, shapes=item.shapes[:1], m=(1,)) for item in matmuls]
    tables += [replace(item, layers=item.layers[:1], tokens=(1,)) for item in experts]
    lineups = lineups_of(replace(catalog, tables=tuple(tables)))
    for lineup in lineups:
        if lineup.request.operator == "moe":
            lineup.add(lineup.search.offered(lineup.cases[0]))
        elif "full" in lineup.request.searches.values():
            lineup.add(unsplit_variants(lineup.request.format, lineup.architecture, "full"))
    assert len(set(units_of(lineups))) <= 3500
