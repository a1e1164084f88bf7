"""From a graph, its constants and a pack of its operators to a model file."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from precast_build.commands.compiling import writer
from precast_build.commands.compiling.constants import Constants
from precast_build.commands.compiling.stages import cut_into_stages
from precast_build.core.errors import BuildError
from precast_build.spec import model_graph
from precast_build.spec.model_file import Index
from precast_build.spec.pack_index import read_index


def assemble(
    folder: Path, pack: bytes, cuts: Sequence[str], targets: Sequence[Sequence[str]], output: Path
) -> Index:
    """Writes the file of a folder's graph and constants. `targets` has those of each stage."""
    path = folder / model_graph.GRAPH_FILE
    operators = read_index(pack).operators
    with (folder / model_graph.CONSTANTS_FILE).open("rb") as source:
        constants = Constants(source)
        try:
            graph = model_graph.read_graph(path.read_bytes())
            stages = cut_into_stages(graph, operators, cuts, targets)
            index = writer.index_of(graph, stages, pack, constants)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise BuildError(
                f"{path} is damaged ({error!r}): compile the exported program again"
            ) from None
        writer.write_model(output, index, pack, constants)
    return index
