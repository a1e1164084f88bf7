"""Has TVM's importer write a `function` for each operator of a model that Precast has no rule for.

Each becomes an ordinary table of the kind `custom`, so it gets that kind's default schedules.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from precast_build.commands.importing import comparing, translating
from precast_build.commands.importing.use import Use
from precast_build.core.compiler import emit
from precast_build.core.errors import BuildError
from precast_build.operators.custom.operator import CustomOperator
from precast_build.operators.custom.tvm import DefinitionError
from precast_build.operators.custom.tvm.function import define
from precast_build.operators.custom.tvm_kernels import UnscheduledKernel
from precast_build.spec.catalog_text import catalog_text
from precast_build.spec.model_graph import CATALOG_FILE, CPU, CUDA
from precast_build.targets.cpu.architectures import INSTRUCTION_SETS


def write_functions(calls: Sequence[Any], folder: Path) -> list[dict[str, Any]]:
    """Adds them to the folder and to any catalog there. Gives those that TVM does not take."""
    tables, refused = [], []
    for name in dict.fromkeys(call["table"]["name"] for call in calls):
        own = [call for call in calls if call["table"]["name"] == name]
        use = Use(**own[0]["table"])
        try:
            script = translating.script_of(translating.function_of(use))
            (folder / use.file).write_text(script, encoding="utf-8")
            _require_kernels(use, {call["target"] for call in own}, folder)
            tables.append(use.table())
        except BuildError as error:
            nodes = list(dict.fromkeys(node for call in own for node in call["nodes"]))
            refused.append({"operator": use.function, "nodes": nodes, "reason": str(error)})
    with (folder / CATALOG_FILE).open("a", encoding="utf-8") as file:
        file.write("\n" + catalog_text([], tables).partition("\n\n")[2])
    return refused


def _require_kernels(use: Use, targets: set[str], folder: Path) -> None:
    (request,) = CustomOperator(folder).read_table(use.table(), "operator").requests()
    kernel = request.kernel
    assert isinstance(kernel, UnscheduledKernel)
    try:
        comparing.require_torchs_results(use, define(kernel.definition, {}, {}).function)
        if CUDA in targets:
            emit(kernel.plain().programs[0])
        if CPU in targets:
            emit(kernel.for_cpu(INSTRUCTION_SETS["avx2"])[0].programs[0])
    except DefinitionError as error:
        raise BuildError(f"TVM's function for it gives no kernel ({error})") from None
