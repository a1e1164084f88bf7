"""The tuner's three steps. The middle one is `precast measure`, which needs no TVM."""

from __future__ import annotations

import hashlib
import json
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from precast_build.commands.tune.merge import pick_winners, read_results
from precast_build.core.database import update_database, update_rejected, withdraw_shipped
from precast_build.core.errors import BuildError
from precast_build.core.program import Hardware
from precast_build.packing.build import build_candidates
from precast_build.packing.catalog import Catalog
from precast_build.packing.operator_table import OPERATORS
from precast_build.spec.files import write_atomically
from precast_build.spec.processes import ending_with_this_process, module_command
from precast_build.targets.cuda.architectures import ARCHITECTURES, Architecture


class NothingTimedError(BuildError):
    """The results hold no candidate that could win."""


def merge(results: Sequence[Path], database: Path) -> None:
    timed, rejected = read_results(results)
    winners = pick_winners(timed)
    removed = update_database(database, winners, rejected)
    withdrawn = withdraw_shipped(database, rejected)
    users = {name for name, operator in OPERATORS.items() if operator.is_defined_by_catalogs}
    update_rejected(database, [record for record in rejected if record.operator in users], timed)
    if not (timed or removed or withdrawn):
        raise NothingTimedError(
            f"the results hold no timed candidate ({len(rejected)} were rejected): "
            "see the messages of `precast measure`"
        )
    counts = f"{len(winners)} winners of {len(timed)} timed ({len(rejected)} rejected)"
    print(f"{counts} are in {database}")
    if removed or withdrawn:
        print(f"{removed} stored winners and {withdrawn} shipped ones failed, and no longer count")


def tune(
    catalog: Catalog, top: int | None, device: int | str, database: Path, folder: Path
) -> None:
    """All three on this machine. The results in `folder` let an interrupted run resume.

    `device` is a GPU's number, or "cpu".
    """
    candidates, results = folder / "candidates.pack", []
    targets: Sequence[Hardware]
    if isinstance(device, int):
        targets = architectures_for(_gpu(device), catalog)
    else:
        targets = [instructions_here(catalog)]
    for architecture in targets:
        write_atomically(candidates, build_candidates(catalog, architecture, top))
        path = folder / f"{hashlib.sha256(candidates.read_bytes()).hexdigest()[:16]}.jsonl"
        _runtime("measure", str(candidates), "-o", str(path), "--device", str(device))
        results.append(path)
    merge_and_discard(results, database)


def merge_and_discard(results: Sequence[Path], database: Path) -> None:
    """A later run measures afresh, and does not resume from the same rejections."""

    def discard() -> None:
        for path in results:
            path.unlink()

    try:
        merge(results, database)
    except NothingTimedError:
        discard()
        raise
    discard()


def _runtime(*arguments: str, capture: bool = False) -> str:
    command = [*module_command("precast"), *arguments]
    result = subprocess.run(
        command,
        stdout=subprocess.PIPE if capture else None,
        text=True,
        preexec_fn=ending_with_this_process(),
    )
    if result.returncode:
        raise BuildError(
            f"`precast {arguments[0]}` failed, as shown above: tuning needs the device, and the "
            "precast wheel in this environment (`ci/build-wheel --tune` installs it)"
        )
    return result.stdout


def _gpu(device: int) -> dict[str, str]:
    info = json.loads(_runtime("info", "--json", capture=True))
    if not 0 <= device < len(info["gpus"]):
        cause = info["driver_error"] or f"there is no cuda:{device}"
        raise BuildError(
            f"tuning needs a GPU ({cause}); without one, build from the committed database, or "
            "run `precast-build candidates` here and `precast measure` where there is one"
        )
    return dict(info["gpus"][device])


def instructions_here(catalog: Catalog) -> Hardware:
    """The best of the catalog's instruction sets that this processor runs, as a call takes it."""
    supported = json.loads(_runtime("info", "--json", capture=True))["cpu"]["instruction_sets"]
    listed = {target.name: target for target in catalog.targets}
    if usable := [listed[name] for name in supported if name in listed]:
        return usable[0]
    raise BuildError(
        f"this processor runs {', '.join(supported) or 'no kernels'}, which the catalog lacks: "
        'add "cpu" to its `architectures`, or tune on another machine'
    )


def architectures_for(gpu: Mapping[str, str], catalog: Catalog) -> list[Architecture]:
    """Those whose kernels it would run. `gpu` is as `precast info --json` lists it."""
    capability = int(gpu["architecture"].removeprefix("sm_"))
    usable = [item for item in catalog.architectures if item.runs_on(capability)]
    name = f"{gpu['name']} ({gpu['architecture']})"
    if not any(item.runs_on(capability) for item in ARCHITECTURES.values()):
        raise BuildError(f"Precast has no kernels for {name}: tune on another GPU")
    if not usable:
        raise BuildError(
            f"none of the catalog's architectures runs on {name}: add one to `architectures`, "
            "and include this GPU if you name cards with --architecture"
        )
    exact = [item for item in usable if item.exact]  # which the dispatcher prefers
    if found := list(filter(catalog.has_kernels_for, exact or usable)):
        return found
    raise BuildError(f"none of the catalog's formats runs on {name}: tune on another GPU")
