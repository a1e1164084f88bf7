"""The steps of `precast-build compile`, and the checks of its options."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from precast_build.commands import exported
from precast_build.commands.compiling.assembly import assemble
from precast_build.commands.models import DEFAULT_ARCHITECTURES
from precast_build.commands.tune import steps
from precast_build.core import cache, own_records
from precast_build.core.database import read_rejected
from precast_build.core.errors import BuildError
from precast_build.core.outputs import check_output_file
from precast_build.core.toml_values import unique
from precast_build.packing.build import build_pack
from precast_build.packing.cards import architectures_on, read_cards
from precast_build.packing.catalog import Catalog, load_catalog
from precast_build.spec import model_graph
from precast_build.spec.cpu import CAPABILITIES
from precast_build.spec.model_file import Index
from precast_build.spec.model_graph import CPU, CUDA
from precast_build.targets.cuda.architectures import ARCHITECTURES

_FILES = (model_graph.GRAPH_FILE, model_graph.CONSTANTS_FILE, model_graph.CATALOG_FILE)
_CPUS = (CPU, *CAPABILITIES)


@dataclass(frozen=True)
class Job:
    """What the command line asks for."""

    source: Path  # an exported program, or a folder that `keep` filled
    output: Path
    database: Path
    architectures: Sequence[str] = ()
    sizes: Sequence[str] = ()
    cuts: Sequence[str] = ()
    devices: Sequence[str] = ()
    keep: Path | None = None
    tuning_device: int | None = None  # None not to tune


def compile_model(job: Job) -> None:
    check_output_file(job.output, [job.source, *(job.source / name for name in _FILES)])
    _check_kept(job)
    _check_stages(job)
    with _lowered(job) as folder:
        catalog = load_catalog(folder / model_graph.CATALOG_FILE)
        if job.tuning_device is not None:
            _tune(catalog, job.tuning_device, job.database)
        records = own_records.on_top_of_shipped(job.database)
        pack = build_pack(catalog, records, read_rejected(job.database))
        targets = [CPU] * bool(catalog.cpus) + [CUDA] * bool(catalog.architectures)
        stages = [[device] for device in job.devices] or [targets]
        index = assemble(folder, pack, job.cuts, stages, job.output)
    print(_summary(job.output, index))


def _check_kept(job: Job) -> None:
    """The folder and its files do not exist yet, so only their paths can be compared."""
    kept = [job.keep, *(job.keep / name for name in _FILES)] if job.keep else []
    if os.path.realpath(job.output) in map(os.path.realpath, kept):
        raise BuildError(f"--keep writes {job.output} too: give another -o")


def _check_stages(job: Job) -> None:
    for device in job.devices:
        if device not in (CPU, CUDA):
            raise BuildError(f"--devices has {device!r}: give {CPU} or {CUDA} for each stage")
    if job.devices and not job.cuts:
        raise BuildError("--devices is for stages: add --split, or use --architecture alone")
    if job.cuts and len(job.devices) != len(job.cuts) + 1:
        raise BuildError(
            f"--split makes {len(job.cuts) + 1} stages, and --devices names {len(job.devices)}: "
            f"name one for each, as in --devices {CPU},{CUDA}"
        )


def _architectures(job: Job) -> list[str]:
    """As a catalog lists them."""
    names = [name.strip() for text in job.architectures for name in text.split(",")]
    cpus = list(unique(name.lower() for name in names if name.lower() in _CPUS))
    cards = read_cards([name for name in names if name.lower() not in _CPUS], "--architecture")
    if not cards and (CUDA in job.devices or not (cpus or job.devices)):
        raise BuildError(
            "name the devices that will run it: add --architecture sm_90a, cpu or both"
        )
    for target, named in ((CPU, cpus), (CUDA, [card.name for card in cards])):
        if job.devices and named and target not in job.devices:
            raise BuildError(f"no stage runs on {named[0]}: leave out that --architecture")
    usual = [ARCHITECTURES[name] for name in DEFAULT_ARCHITECTURES]
    gpus = [item.name for item in architectures_on(cards, usual)] if cards else []
    return gpus + (cpus or [CPU] * (CPU in job.devices))


@contextmanager
def _lowered(job: Job) -> Iterator[Path]:
    """A folder with the model's graph, constants and catalog."""
    if job.source.is_dir():
        if not all((job.source / name).is_file() for name in _FILES):
            raise BuildError(
                f"{job.source} is no folder that --keep filled: give a {exported.SUFFIX} file, "
                "which torch.export.save writes"
            )
        if job.architectures or job.sizes or job.keep:
            raise BuildError(
                f"--architecture, --sizes and --keep are for a {exported.SUFFIX} file: "
                "leave them out, since the folder's catalog has settled those"
            )
        yield job.source
        return
    architectures = _architectures(job)
    if job.keep and job.keep.exists() and (not job.keep.is_dir() or any(job.keep.iterdir())):
        raise BuildError(
            f"{job.keep} is in use: give --keep a new or empty folder, or compile that folder"
        )
    with tempfile.TemporaryDirectory(prefix="precast-") as passing:
        folder = job.keep or Path(passing)
        folder.mkdir(parents=True, exist_ok=True)
        print(
            exported.lower_program(
                job.source, job.sizes, architectures, folder, job.cuts, job.devices
            )
        )
        yield folder


def _tune(catalog: Catalog, device: int, database: Path) -> None:
    tables = [table for table in catalog.tables if any(item.cases for item in table.requests())]
    if not tables or not catalog.architectures:
        raise BuildError("the model has no GPU kernels to tune: leave out --tune")
    folder = cache.cache_folder() / "tuning" / f"device-{device}"
    steps.tune(replace(catalog, tables=tuple(tables)), None, device, database, folder)


def _summary(path: Path, index: Index) -> str:
    weights = sum(section.size for section in index.constants)
    calls = ", then ".join(
        " or ".join(f"{len(program.calls)} on {program.target}" for program in stage.programs)
        for stage in index.stages
    )
    return (
        f"{path} has {weights / 1e6:.1f} MB of weights and {index.pack.size / 1e6:.1f} MB of "
        f"kernels. Calls: {calls}."
    )
