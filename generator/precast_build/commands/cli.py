"""The `precast-build` command."""

from __future__ import annotations

import argparse
import functools
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from precast_build import __version__
from precast_build.commands import emitting, exported, formats_page, new_project
from precast_build.commands.cluster import tuning as cluster_tuning
from precast_build.commands.cluster.connection import connect
from precast_build.commands.compiling.command import Job, compile_model
from precast_build.commands.models import DEFAULT_ARCHITECTURES, catalog_for_model
from precast_build.commands.report import page
from precast_build.commands.tune import steps
from precast_build.core import cache, own_records, workers
from precast_build.core.database import DEFAULT_DATABASE, all_files, database_files, read_rejected
from precast_build.core.errors import BuildError
from precast_build.core.outputs import check_output_file, check_output_folder
from precast_build.core.program import Hardware
from precast_build.core.toml_values import unique
from precast_build.operators.fixed.kinds import FixedOperator
from precast_build.packing import pack_wheel
from precast_build.packing.build import build_candidates, build_pack, build_winners
from precast_build.packing.cards import (
    architectures_on,
    for_cards,
    for_cpu,
    read_cards,
    what_is_kept,
)
from precast_build.packing.catalog import (
    DEFAULT_CATALOG,
    Catalog,
    load_catalog,
    placing_cases_in,
    render_catalog,
)
from precast_build.packing.notices import write_notices
from precast_build.packing.operator_table import OPERATORS
from precast_build.packing.pack_origins import Origin, write_own_wheel
from precast_build.packing.wheel_facts import WheelFacts, read_distribution, read_version
from precast_build.spec import cpu
from precast_build.spec.errors import PrecastError
from precast_build.spec.files import write_atomically
from precast_build.targets.cpu.architectures import HOST, INSTRUCTION_SETS, instruction_sets_named
from precast_build.targets.cuda.architectures import ARCHITECTURES, Architecture

_MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".pt", ".pth")

_TUNED_GROUPS = unique(
    item.group for item in OPERATORS.values() if item.group != FixedOperator.group
)


def _model_files(model: str) -> list[Path]:
    """The file that was named, and the settings and tensors that lie with a config."""
    path = Path(model).expanduser()
    if not path.exists():  # a Hugging Face id, or a mistake that its reader will name
        return []
    folder = path if path.is_dir() else path.parent
    return [path, *(item for item in folder.iterdir() if item.suffix in _MODEL_SUFFIXES)]


def _record_files(*folders: Path) -> list[Path]:
    return [path for folder in (*folders, DEFAULT_DATABASE) for path in all_files(folder)]


def _narrowed(catalog: Catalog, arguments: argparse.Namespace) -> Catalog:
    """The catalog's part for the cards of --architecture, or else of PRECAST_ARCHITECTURES."""
    if arguments.cards:
        option, texts = "--architecture", arguments.cards
    elif listed := os.environ.get("PRECAST_ARCHITECTURES"):
        option, texts = "PRECAST_ARCHITECTURES", [listed]
    else:
        return catalog
    names = [name for text in texts for name in text.split(",")]
    gpus = [name for name in names if name.strip().lower() != HOST]
    cards = read_cards(gpus, option)
    try:
        on_cpu = for_cpu(catalog) if len(gpus) < len(names) else catalog
        part = for_cards(catalog, cards) if cards else on_cpu  # Cards keep the CPU's too.
    except BuildError as error:
        raise BuildError(f"{arguments.catalog}: {option}: {error}") from None
    print(f"precast-build: {option}: {what_is_kept(catalog, part)}", file=sys.stderr)
    return part


def _catalog(arguments: argparse.Namespace) -> None:
    check_output_file(arguments.output, _model_files(arguments.model))
    cards = read_cards(arguments.cards, "--architecture")
    if arguments.model.lower().endswith(exported.SUFFIX):
        if arguments.format or arguments.activation or arguments.tp != [1]:
            raise BuildError("--format, --activation and --tp are for a config: leave them out")
        if arguments.decoder:
            raise BuildError("--decoder is for a config: leave it out")
        usual = [ARCHITECTURES[name] for name in DEFAULT_ARCHITECTURES]
        names = [architecture.name for architecture in architectures_on(cards, usual)]
        text, account = exported.catalog_for_program(Path(arguments.model), arguments.sizes, names)
        write_atomically(arguments.output, text.encode())
        print(account)
        return
    if arguments.sizes:
        raise BuildError(f"--sizes is for a {exported.SUFFIX} program: leave it out")
    formats, activations = (
        [name.strip() for names in option for name in names.split(",")]
        for option in (arguments.format, arguments.activation)
    )
    catalog = catalog_for_model(
        arguments.model, formats, arguments.tp, activations, cards, arguments.decoder
    )
    write_atomically(arguments.output, render_catalog(catalog).encode())


def _compile(arguments: argparse.Namespace) -> None:
    if arguments.device is not None and not arguments.tune:
        raise BuildError("--device is the GPU of --tune: add that, or leave it out")
    if arguments.tune:
        check_output_folder(arguments.database, "--database")
    job = Job(
        source=arguments.model,
        output=arguments.output,
        database=arguments.database,
        architectures=arguments.architectures,
        sizes=arguments.sizes,
        cuts=arguments.split,
        devices=[name.strip().lower() for name in arguments.devices.split(",") if name.strip()],
        keep=arguments.keep,
        tuning_device=(arguments.device or 0) if arguments.tune else None,
    )
    compile_model(job)


def _new(arguments: argparse.Namespace) -> None:
    print(new_project.write_project(arguments.folder))


def _formats(arguments: argparse.Namespace) -> None:
    print(formats_page.support_table(), formats_page.weights_table(), sep="\n\n")


def _build(arguments: argparse.Namespace) -> None:
    check_output_file(arguments.output, [arguments.catalog, *_record_files(arguments.database)])
    if arguments.notices:
        check_output_folder(arguments.notices, "--notices")
    catalog = _narrowed(load_catalog(arguments.catalog), arguments)
    check_output_file(arguments.output, catalog.files)
    records = own_records.read_records(arguments.database)
    if not records and not arguments.database.is_dir():  # `tune` may be about to create it
        notice = f"there is no database at {arguments.database}, so every choice is modelled"
        print(f"precast-build: {notice}", file=sys.stderr)
    pack = build_pack(catalog, records, read_rejected(arguments.database))
    write_atomically(arguments.output, pack)
    if arguments.notices:
        write_notices(pack, arguments.notices)


def _wheel_facts(catalog: Catalog, arguments: argparse.Namespace) -> WheelFacts:
    """The catalog's [wheel], with the command line's name and version in the place of its own."""
    facts = catalog.wheel
    if arguments.name:
        facts = replace(facts, name=None)
    if arguments.distribution is not None:
        facts = replace(facts, name=read_distribution(arguments.distribution, "--distribution"))
    if facts.license is None and not catalog.has_own_kernels:
        facts = replace(facts, license="Apache-2.0")  # of Precast's own kernels
    return replace(facts, version=arguments.version or facts.version)


def _pack(arguments: argparse.Namespace) -> None:
    if arguments.name:
        pack_wheel.pack_name(arguments.name)
    check_output_folder(arguments.output, "-o")
    catalog, folder = _narrowed(load_catalog(arguments.catalog), arguments), arguments.database
    facts = _wheel_facts(catalog, arguments)
    origin = Origin.of(arguments.catalog, arguments.name or arguments.distribution, facts)
    pack_wheel.pack_name(origin.title)  # which refuses a useless name before anything is compiled
    if not database_files(folder) and folder != own_records.user_database():
        workers.report(f"there is no database at {folder}, so only the shipped records count")
    pack = build_pack(catalog, own_records.on_top_of_shipped(folder), read_rejected(folder))
    print(write_own_wheel(pack, origin, facts, arguments.output))


def _emit(arguments: argparse.Namespace) -> None:
    if arguments.list is None:
        print(*emitting.show(arguments.kernel, arguments.catalog), sep="\n")
        return
    catalog = load_catalog(arguments.catalog if arguments.list is True else arguments.list)
    print(*emitting.program_names(catalog, own_records.read_records(arguments.database)), sep="\n")


def _catalog_to_tune(arguments: argparse.Namespace, is_for_cpu: bool, option: str) -> Catalog:
    """`option` is the command's way to name the CPU."""
    catalog = load_catalog(arguments.catalog)
    tables = [item for item in catalog.tables if OPERATORS[item.operator].group in _TUNED_GROUPS]
    if not tables:
        raise BuildError(f"{arguments.catalog} has nothing to tune: build it as it is")
    if is_for_cpu:
        tables = [item for item in tables if any(r.runs_on_cpu for r in item.requests())]
        if not (tables and catalog.cpus):
            raise BuildError(
                f'{arguments.catalog} has no kernels for the CPU: add "{HOST}" to its '
                f'`architectures`, with a table of `kind = "{cpu.KIND}"` or a `function` of yours'
            )
    else:
        tables = [item for item in tables if item.operator != cpu.KIND]
        if not (tables and catalog.architectures) or arguments.only == cpu.KIND:
            raise BuildError(f"that part of {arguments.catalog} is for the CPU: add {option}")
    if arguments.only is not None:
        tables = [item for item in tables if OPERATORS[item.operator].group == arguments.only]
    if not tables:
        raise BuildError(f"{arguments.catalog} has no {arguments.only}: leave out --only")
    return replace(catalog, tables=tuple(tables))


def _candidates(arguments: argparse.Namespace) -> None:
    check_output_file(arguments.output, [arguments.catalog, *_record_files(arguments.database)])
    name = arguments.architecture
    catalog = _catalog_to_tune(arguments, name not in ARCHITECTURES, f"--architecture {HOST}")
    check_output_file(arguments.output, catalog.files)
    architecture = ARCHITECTURES.get(name) or _instructions_named(name, catalog, arguments.catalog)
    if arguments.winners:
        pack = build_winners(catalog, architecture, own_records.read_records(arguments.database))
        write_atomically(arguments.output, pack)
        return
    if isinstance(architecture, Architecture):
        _check_served(catalog, architecture, arguments.catalog)
    write_atomically(arguments.output, build_candidates(catalog, architecture, arguments.top))


def _instructions_named(name: str, catalog: Catalog, path: Path) -> Hardware:
    """For "cpu", the best of those that the catalog has."""
    named = instruction_sets_named(name)
    if found := [item for item in named if item in catalog.targets]:
        return found[0]
    raise BuildError(f'{path} has no kernels for {name}: add "{name}" to its `architectures`')


def _check_served(catalog: Catalog, architecture: Architecture, path: Path) -> None:
    advice = "give another --architecture"
    if earlier := [a for a in catalog.stand_ins(architecture) if catalog.has_kernels_for(a)]:
        advice = f"its GPUs run {earlier[0].name}'s kernels, so make candidates for that"
    if not catalog.has_kernels_for(architecture):
        raise BuildError(f"{path} has no kernels for {architecture.name}: {advice}")
    if earlier:
        workers.report(f"{architecture.name} gets only part of the catalog: {advice} too")


def _merge(arguments: argparse.Namespace) -> None:
    check_output_folder(arguments.database, "--database")
    stored = database_files(arguments.database)
    for path in arguments.results:
        if any(map(path.samefile, stored)):
            raise BuildError(
                f"{path} is a file of the database {arguments.database}, which the merge rewrites: "
                "move the results out of it, or give another --database"
            )
    steps.merge(arguments.results, arguments.database)


def _tune(arguments: argparse.Namespace) -> None:
    check_output_folder(arguments.database, "--database")
    is_for_cpu = arguments.device == HOST
    catalog = _catalog_to_tune(arguments, is_for_cpu, f"--device {HOST}")
    if not is_for_cpu:
        catalog = _narrowed(catalog, arguments)
    elif arguments.cards:
        raise BuildError(f"--architecture names GPUs: leave it out with --device {HOST}")
    folder, top, database = cache.cache_folder() / "tuning", arguments.top, arguments.database
    if arguments.client is None or is_for_cpu:  # for which a cluster only compiles
        device = arguments.device or 0
        steps.tune(catalog, top, device, database, folder / f"device-{device}")
    elif arguments.device is not None:
        raise BuildError("--device is for one machine: set CUDA_VISIBLE_DEVICES on the workers")
    else:
        cluster_tuning.tune(arguments.client, catalog, top, database, folder / "cluster")


def _report(arguments: argparse.Namespace) -> None:
    subject = arguments.subject or arguments.database
    check_output_file(arguments.output, [subject, *_record_files(subject, arguments.database)])
    is_own = subject == own_records.user_database()  # until it exists, the shipped records
    if not is_own and not subject.exists():
        raise BuildError(f"there is nothing at {subject}: give a wheel, a pack or a database")
    if subject.is_dir() and any(subject.iterdir()) and not (is_own or database_files(subject)):
        raise BuildError(
            f"{subject} holds no GPU/FORMAT.jsonl: give a database's top folder, a wheel or a pack"
        )
    if is_own or subject.is_dir():
        text = page.for_database(subject, own_records.read_records(subject))
    else:  # as `pack` reads them
        text = page.for_build(subject, own_records.on_top_of_shipped(arguments.database))
    write_atomically(arguments.output, text.encode(errors="replace"))


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _device(text: str) -> int | str:
    """A GPU may also be spelled as in Python."""
    if text.lower() == "cuda":
        return 0
    try:
        return HOST if text.lower() == HOST else int(text.lower().removeprefix("cuda:"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a GPU's number nor cpu") from None


def _version(text: str) -> str:
    try:
        return read_version(text, "--version")
    except BuildError:
        message = f"{text!r} is not a version: write one such as 1.2"
        raise argparse.ArgumentTypeError(message) from None


def _positives(text: str) -> list[int]:
    return [_positive(item) for item in text.split(",")]


def _add_compile_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a .pt2, or a folder that --keep filled")
    parser.add_argument(
        "--architecture",
        dest="architectures",
        action="append",
        default=[],
        metavar="NAME",
        help="of a device that will run it, such as sm_90a or cpu; may be repeated",
    )
    parser.add_argument("--tune", action="store_true", help="measure its kernels on this GPU first")
    parser.add_argument("--device", type=int, help="the number of the GPU for --tune (0)")
    parser.add_argument(
        "--split",
        action="append",
        default=[],
        metavar="NODE",
        help="end a stage with this node of the graph; may be repeated",
    )
    parser.add_argument("--devices", default="", help="one for each stage, such as cpu,cuda")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="for its catalog, its calls and its weights"
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="precast-build", description="Generate and tune kernels.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], None], text: str) -> argparse.ArgumentParser:
        added = commands.add_parser(run.__name__.lstrip("_"), help=text, description=text)
        added.set_defaults(run=run)
        return added

    default_catalog = Path(os.environ.get("PRECAST_CATALOG") or DEFAULT_CATALOG)
    default_database = Path(os.environ.get("PRECAST_DATABASE") or own_records.default_database())

    catalog = command(_catalog, "write a catalog for a model")
    catalog.add_argument("model", help="a Hugging Face folder, id or config.json, or a .pt2")
    compile = command(_compile, "compile an exported model into one file that runs without PyTorch")
    _add_compile_options(compile)
    for item in (catalog, compile):
        item.add_argument(
            "--sizes",
            action="append",
            default=[],
            help="of a program's dynamic axis, such as input_ids.0=1,8,32",
        )
    catalog.add_argument("--format", action="append", default=[], help="such as int4_g128")
    catalog.add_argument("--activation", action="append", default=[], help="such as int8")
    catalog.add_argument("--tp", type=_positives, default=[1], help="such as 1,2,4,8")
    catalog.add_argument(
        "--decoder", action="store_true", help="add the kernels of attention, norms and sampling"
    )
    new = command(_new, "write a small project for a kernel of your own")
    new.add_argument("folder", type=Path)
    command(_formats, "show what each architecture runs, and the bits that each format takes")
    build = command(_build, "compile a catalog's kernels into a pack file")
    build.add_argument("--notices", type=Path, help="a folder for the licences that the pack needs")
    pack = command(_pack, "compile a catalog's kernels into a wheel that adds them to precast")
    pack.add_argument("catalog", type=Path)
    pack.add_argument("-o", "--output", type=Path, required=True, help="a folder")
    naming = pack.add_mutually_exclusive_group()
    naming.add_argument("--name", help="NAME in precast-pack-NAME; by default the catalog's")
    naming.add_argument("--distribution", help="the wheel's whole name, such as my-kernels")
    pack.add_argument("--version", type=_version, help="such as 1.2")
    emit = command(_emit, "show a kernel's launch facts and CUDA source")
    what = emit.add_mutually_exclusive_group(required=True)
    what.add_argument("kernel", nargs="?", help="a name from --list or from precast.explain")
    what.add_argument(
        "--list",
        nargs="?",
        type=Path,
        const=True,
        metavar="CATALOG",
        help="list the kernels of CATALOG, or else of --catalog",
    )
    emit.add_argument("--catalog", type=Path, default=default_catalog, help="that has the kernel")
    candidates = command(_candidates, "compile a pack of candidates for `precast measure`")
    targets = [*ARCHITECTURES, HOST, *INSTRUCTION_SETS]
    candidates.add_argument("--architecture", choices=targets, default="sm_90a")
    candidates.add_argument(
        "--winners", action="store_true", help="only the database's winners, to measure them again"
    )
    merge = command(_merge, "put the winners of `precast measure` into the database")
    merge.add_argument("results", type=Path, nargs="+")
    tune = command(_tune, "propose, measure and merge on this machine, or on a cluster's GPUs")
    tune.add_argument("--device", type=_device, help="a GPU's number (0), or cpu")
    report = command(_report, "write an HTML page about a build or a database")
    report.add_argument("subject", type=Path, nargs="?", help="a wheel, a pack or a database")
    report.add_argument("-o", "--output", type=Path, default=Path("report.html"))
    for item in (build, candidates, tune):
        item.add_argument(
            "catalog",
            type=Path,
            nargs="?",
            default=default_catalog,
            help="by default PRECAST_CATALOG, or the default catalog",
        )
    for item in (catalog, compile, build, candidates):
        item.add_argument("-o", "--output", type=Path, required=True)
    for item in (catalog, build, pack, tune):
        item.add_argument(
            "--architecture",
            dest="cards",
            action="append",
            default=[],
            metavar="NAME",
            help="keep only the kernels that such cards run, as in sm_90a; may be repeated",
        )
    for item in (candidates, tune):
        item.add_argument(
            "--top",
            type=_positive,
            help="candidates per problem and source; by default 6, more for experts, "
            "and all of your own kernel's",
        )
        item.add_argument("--only", choices=_TUNED_GROUPS, help="of the catalog")
    for item in (compile, build, pack, candidates, emit, merge, tune, report):
        item.add_argument(
            "--database", type=Path, default=default_database, help="the folder of tuning records"
        )
    parser.set_defaults(scheduler=None, jobs=None)
    for item in (compile, build, pack, candidates, tune, report):
        item.add_argument(
            "-j",
            "--jobs",
            type=_positive,
            help="kernels to compile at a time; by default PRECAST_JOBS, or one for each core",
        )
    for item in (build, pack, candidates, tune):
        item.add_argument("--scheduler", metavar="ADDRESS", help="of a Dask cluster to work on")
    return parser


def _jobs_from_environment() -> int | None:
    if not (text := os.environ.get("PRECAST_JOBS")):
        return None
    try:
        return _positive(text)
    except argparse.ArgumentTypeError as error:
        raise BuildError(f"PRECAST_JOBS: {error}: correct or unset it") from None


def _run(arguments: argparse.Namespace) -> None:
    listed = getattr(arguments, "list", None)
    catalog = listed if isinstance(listed, Path) else getattr(arguments, "catalog", None)
    with placing_cases_in(catalog) if catalog else nullcontext():
        arguments.run(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        cluster = nullcontext() if arguments.scheduler is None else connect(arguments.scheduler)
        jobs = arguments.jobs or _jobs_from_environment()
        here = functools.partial(workers.in_processes, most=jobs)
        with workers.running_jobs_with(here), cluster as arguments.client:
            _run(arguments)
    except (PrecastError, OSError) as error:
        print(f"precast-build: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
