"""The `precast` command. Only those that need `_bench` import it, so the others start sooner."""

from __future__ import annotations

import argparse
import difflib
import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from precast import _driver, _native
from precast._inventory import contents_of, operator_facts, pack_facts, print_pack, tuning_facts
from precast._operators.routines.operands import case_text
from precast._packs import cpu
from precast._packs.installed import installed_packs, known_packs, loadable_packs, named_pack
from precast._packs.operators import all_operators, operators_for
from precast._packs.pack import BUILT_IN, Pack, built_in_pack
from precast._spec.cpu import NORM
from precast._spec.dtypes import HALF_TYPES
from precast._spec.errors import DriverError, InputError, PrecastError
from precast._survey import lower_file, survey_file
from precast.llm._command import add_generate

# The layer that `precast bench` times, unless it is told of another.
_FORMAT, _SHAPE, _BATCHES = "int4_g128_bfloat16", [4096, 4096], [1, 16, 64, 256, 1024, 4096]
_CPU_BATCHES = [1, 16, 256]
_LONGEST_TIMEOUT = 2_000_000  # seconds, whose milliseconds `poll` can still take


def _gpus() -> dict[str, Any]:
    try:
        devices = [_driver.device(ordinal) for ordinal in range(_driver.device_count())]
        driver = _driver.cuda_version()
    except DriverError as error:
        return {"driver": None, "driver_error": str(error), "gpus": []}
    gpus = [
        {"device": f"cuda:{gpu.ordinal}", "name": gpu.name, "architecture": f"sm_{gpu.capability}"}
        | {"uuid": gpu.uuid}
        for gpu in devices
    ]
    return {"driver": driver, "driver_error": None, "gpus": gpus}


def _info(arguments: argparse.Namespace) -> int:
    if arguments.cmake_dir:
        print(Path(_native.__file__).parent / "lib" / "cmake" / "precast")
        return 0
    gpus = _gpus()
    packs, refusals = loadable_packs() if gpus["driver"] else installed_packs()
    built_in, *installed = map(pack_facts, (built_in_pack(), *packs))
    refused = [{"name": p.stem, "path": str(p), "error": why} for p, why in refusals.items()]
    info: dict[str, Any] = {"version": _native.version, **contents_of(built_in_pack())}
    info["operators"] = [
        item for pack in (built_in_pack(), *packs) for item in operator_facts(pack)
    ]
    info |= {"packs": [built_in, *installed, *refused], **gpus}
    info["tuned"] = tuning_facts((built_in_pack(), *packs), len(gpus["gpus"]))
    supported = cpu.supported_instruction_sets()
    info["cpu"] = {"instruction_sets": supported, "threads": cpu.thread_count()}
    info["cpu"]["name"] = cpu.processor_name()
    if arguments.json:
        print(json.dumps(info, indent=2))
        return 0
    print_pack(f"precast {info['version']}", built_in_pack())
    for pack in packs:
        print_pack(f"pack {pack.name} ({pack.path})", pack, indent="  ")
    for reason in refusals.values():
        print(f"REFUSED: {reason}")
    print(f"cpu: {', '.join(supported) or 'only the reference'}; threads: {cpu.thread_count()}")
    print(f"driver: {info['driver_error'] or 'for CUDA ' + info['driver']}")
    for gpu in info["gpus"]:
        print("{device}: {name} ({architecture})".format(**gpu))
    for facts in info["tuned"]:
        failed = map("FAILED, and not used: {format} {kernel}: {error}".format_map, facts["failed"])
        _show("tuned: {choices} choices for {gpu}, in {path}".format(**facts), *failed)
    return 0


def _gpu_instead_of_cpu(ordinal: int) -> _driver.Device:
    """For a command that could run on either."""
    try:
        return _driver.device(ordinal)
    except DriverError as error:
        raise DriverError(f"{error}. To run on the CPU, pass --device cpu") from None


def _known_format(packs: Sequence[Pack], name: str) -> str:
    if name not in (formats := sorted({f for pack in packs for f in pack.description["formats"]})):
        if not formats:
            raise InputError(
                f"there is no format {name!r}, nor any other for a GPU: build a wheel or a pack "
                "with a matmul for your card"
            )
        nearest = sorted(difflib.get_close_matches(name, formats, n=5, cutoff=0))
        raise InputError(
            f"there is no format {name!r}: use {', '.join(nearest)}, "
            "or another that `precast info` lists"
        )
    return name


def _check_cpu(arguments: argparse.Namespace) -> int:
    if arguments.format:
        raise InputError("--device cpu checks every format: leave out --format")
    named = arguments.pack and named_pack(arguments.pack)
    installed, refusals = ((), {}) if named else installed_packs()
    verdicts = [] if named and named.path else _check_built_in_on_cpu()
    for pack in (named or built_in_pack(), *installed):
        verdicts += _check_pack_on_cpu(pack, arguments.timeout, pack not in installed)
    for reason in refusals.values():
        print(f"REFUSED: {reason}")
    if not verdicts:
        raise InputError(
            f"the pack {named.name} has nothing that can be checked on this CPU: give it a "
            'function with a `reference`, and "cpu" in its `architectures`'
        )
    caveat = ", without the refused packs" if refusals else ""
    print(f"Precast {'works' if all(verdicts) else 'gives WRONG results'} on this CPU{caveat}.")
    return int(not all(verdicts) or bool(refusals))


def _check_built_in_on_cpu() -> list[bool]:
    from precast._bench.cpu.calls import faults_of

    cpu.find_operator(NORM)  # which says why, if there is nothing to check
    return [_show_outcomes(name, dict(faults_of(name))) for name in cpu.built_instruction_sets()]


def _check_pack_on_cpu(pack: Pack, timeout: float, may_run_python: bool) -> list[bool]:
    from precast._bench.check import check_operator
    from precast._bench.model_kernels.checker import KINDS, NO_REFERENCE
    from precast._bench.operators import examiners_of
    from precast._operators.named.cpu import is_for_cpu

    verdicts = []

    def report(name: str, kernels: int, faults: list[str]) -> None:
        _show(f"{name}: {kernels} kernels {'FAILED' if faults else 'ok'}", *faults)
        verdicts.append(not faults)

    for examiner in examiners_of(pack, None):
        for omission in check_operator(examiner, (), timeout, report, may_run_python):
            _show(omission)
    kinds = {item.signature.kind for item in all_operators(pack) if is_for_cpu(item)}
    for kind in sorted(kinds.intersection(KINDS)):
        _show(f"{kind} was not checked: {NO_REFERENCE}")
    return verdicts


def _show_outcomes(title: str, outcomes: dict[str, str | None]) -> bool:
    """Whether every case was right."""
    faults = [f"{case}: {fault}" for case, fault in outcomes.items() if fault]
    _show(f"{title}: {len(outcomes)} cases {'FAILED' if faults else 'ok'}", *faults)
    return not faults


def _check(arguments: argparse.Namespace) -> int:
    if arguments.device == "cpu":
        return _check_cpu(arguments)
    named = arguments.pack and named_pack(arguments.pack)
    device = _gpu_instead_of_cpu(arguments.device)
    installed, refusals = ((), {}) if named else loadable_packs()
    packs = [named or built_in_pack(), *installed]
    formats = [_known_format(packs, name) for name in arguments.format or ()]
    for name in formats:
        holders = [pack for pack in packs if name in pack.description["formats"]]
        if not any(_served(pack, device, [name]) for pack in holders):
            holders[0].family(holders[0].kind(name, 1, 1), device.ordinal)  # which says why not
    # With no pack for this GPU, checking the first says why.
    able = [pack for pack in packs if _has_work(pack, device, formats)] or packs[:1]
    if not able[0].description["architectures"]:
        raise InputError(
            f"{able[0].label} has no GPU's kernels: pass --device cpu, or build it for your card"
        )
    failed = False
    for pack in packs:
        if installed or refusals:
            print(f"pack {pack.name}:{'' if pack in able else ' nothing to check on this GPU'}")
        if pack in able:
            served, is_trusted = _served(pack, device, formats), pack not in installed
            failed |= _has_faults(pack, device, served, arguments.timeout, is_trusted)
    for reason in refusals.values():
        print(f"REFUSED: {reason}")
    caveat = ", without the refused packs" if refusals else ""
    print(f"Precast {'gives WRONG results' if failed else 'works'} on {device.name}{caveat}.")
    return int(failed or bool(refusals))


def _has_work(pack: Pack, device: _driver.Device, formats: Sequence[str]) -> bool:
    has_operators = not formats and bool(operators_for(pack, device))
    return has_operators or bool(_served(pack, device, formats or pack.description["formats"]))


def _served(pack: Pack, device: _driver.Device, formats: Iterable[str]) -> list[str]:
    known = (name for name in formats if name in pack.description["formats"])
    return [name for name in known if pack.serves(pack.kind(name, 1, 1), device.ordinal)]


def _show(*lines: str) -> None:
    """Prints lines that quote a pack, whose text must not steer a terminal."""
    print(*("".join(filter(str.isprintable, line)) for line in lines), sep="\n  ", flush=True)


def _has_faults(
    pack: Pack, device: _driver.Device, formats: list[str], timeout: float, may_run_python: bool
) -> bool:
    from precast._bench.check import check_operator
    from precast._bench.operators import checkers_of

    failed = []

    def report(name: str, kernels: int, faults: list[str]) -> None:
        count = f"{kernels} kernels " if kernels else ""
        _show(f"{name}: {count}{'FAILED' if faults else 'ok'}", *faults)
        failed.extend(faults)

    pack.native.verify()
    for checker in checkers_of(pack, device):
        for omission in check_operator(checker, formats, timeout, report, may_run_python):
            _show(omission)
    return bool(failed)


def _bench(arguments: argparse.Namespace) -> int:
    from precast._bench.cpu import calls as on_cpu
    from precast._bench.matmul.examiner import time_layer

    if arguments.operator is not None:
        return _bench_operator(arguments)
    if arguments.size:
        raise InputError("--size is for an operator: add --operator NAME, or use --shape and --m")
    pack = named_pack(arguments.pack or BUILT_IN)
    format = _FORMAT if arguments.format is None else arguments.format
    shape = arguments.shape or _SHAPE
    if arguments.device == "cpu":
        kind = on_cpu.kind_named(format, *shape)
        print(f"{format}, N = {kind.n}, K = {kind.k}, on the CPU; threads: {cpu.thread_count()}")
        for m, microseconds, used in on_cpu.time_layer(kind, arguments.m or _CPU_BATCHES):
            print(f"M = {m:<6} {microseconds:9.2f} us   {used.kernel}")
        return 0
    device = _gpu_instead_of_cpu(arguments.device)
    kind = pack.kind(_known_format([pack], format), *shape)
    print(f"{format}, N = {kind.n}, K = {kind.k}, on {device.name}")
    for m, microseconds, choice in time_layer(pack, device, kind, arguments.m or _BATCHES):
        chosen = "{schedule}, split {split} ({origin})".format(**choice)
        print(f"M = {m:<6} {microseconds:9.2f} us   {chosen}")
    return 0


def _bench_operator(arguments: argparse.Namespace) -> int:
    from precast._bench.named import time_operator

    if arguments.format or arguments.shape or arguments.m:
        raise InputError("--format, --shape and --m are for the matmul: use --size with --operator")
    names = [name for name, _ in arguments.size]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"--size gives {repeated[0]} twice: give it once")
    packs = (named_pack(arguments.pack),) if arguments.pack else known_packs()
    device = None if arguments.device == "cpu" else _gpu_instead_of_cpu(arguments.device)
    for title, timings in time_operator(arguments.operator, packs, device, dict(arguments.size)):
        _show(f"{title}, on {device.name if device else 'the CPU'}")
        for case, microseconds, decision in timings:
            chosen = f"{decision.variant.name} ({decision.origin})"
            _show(f"{case_text(case):<32} {microseconds:9.2f} us   {chosen}")
    return 0


def _measure(arguments: argparse.Namespace) -> int:
    from precast._bench.measure import measure

    ordinal = None if arguments.device == "cpu" else arguments.device
    measure(arguments.pack, arguments.output, ordinal, arguments.timeout)
    return 0


def _tune(arguments: argparse.Namespace) -> int:
    from precast._bench.tuning import command, layers

    if arguments.clear:
        given = (arguments.model, arguments.device, arguments.format, arguments.dtype, arguments.m)
        if any(item is not None for item in given) or arguments.shape or arguments.tp:
            raise InputError("--clear forgets every model and GPU: give it no other argument")
        command.clear()
        return 0
    if arguments.device == "cpu":
        raise InputError(
            "this command tunes a GPU: for the CPU, run `precast-build tune --device cpu`"
        )
    formats = [_known_format(known_packs(), name) for name in arguments.format or ()]
    wanted = layers.wanted_layers(
        arguments.model,
        revision=arguments.revision,
        shapes=[(n, k) for n, k in arguments.shape],
        formats=formats,
        dtype=arguments.dtype,
        worlds=arguments.tp or [1],
    )
    device = _driver.device(arguments.device or 0)
    passed = command.tune(wanted, arguments.m, device, arguments.timeout, arguments.again)
    return int(not passed)


def _chosen_sizes(arguments: argparse.Namespace) -> dict[str, list[int]]:
    sizes: dict[str, list[int]] = {}
    for axis, values in arguments.sizes:
        sizes.setdefault(axis, []).extend(values)
    return sizes


def _survey(arguments: argparse.Namespace) -> int:
    found = survey_file(arguments.program, _chosen_sizes(arguments))
    print(json.dumps(found) if arguments.json else found["account"])
    return 0


def _lower(arguments: argparse.Namespace) -> int:
    where = (arguments.architecture, arguments.folder, arguments.cut, arguments.device)
    print(json.dumps(lower_file(arguments.program, _chosen_sizes(arguments), *where)))
    return 0


def _axis_sizes(text: str) -> tuple[str, list[int]]:
    axis, _, listed = (part.strip() for part in text.partition("="))
    sizes = [size.strip() for size in listed.split(",")]
    if not axis or not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not an input's axis and its sizes: write input_ids.0=1,8,32"
        )
    return axis, [int(size) for size in sizes]


def _setting(text: str) -> tuple[str, Any]:
    """A value is a number, `true`, `false`, a word, or a pair such as `3,3`."""
    name, _, value = (part.strip() for part in text.partition("="))
    if not name or not value:
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and a value: write rows=64")
    try:
        return name, json.loads(f"[{value}]" if "," in value and value[0] != "[" else value)
    except ValueError:
        return name, value


def _device(text: str) -> int | str:
    """A GPU may also be spelled as in Python."""
    if text.lower() == "cuda":
        return 0
    try:
        return "cpu" if text.lower() == "cpu" else int(text.lower().removeprefix("cuda:"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a GPU's number nor cpu") from None


def _size(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 2**31 - 1")
    return int(text)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= _LONGEST_TIMEOUT:
            return float(text)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a number of seconds above 0 and up to {_LONGEST_TIMEOUT}"
    )


def _sizes(text: str) -> list[int]:
    return [_size(part.strip()) for part in text.split(",")]


def _add_tune(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", help="a model's folder, config.json, name on the Hub, or a GGUF file")
    add("--tp", type=_sizes, help="the GPUs that share it, such as 4 or 2,4 (1)")
    add("--format", nargs="+", help="in place of the model's own, such as int4_g128_bfloat16")
    add("--dtype", choices=HALF_TYPES, help="the model's float type, in place of its config's")
    add(
        "--shape",
        type=_size,
        nargs=2,
        action="append",
        default=[],
        metavar=("N", "K"),
        help="a further layer, with or without a model; may be repeated",
    )
    add("--m", type=_size, nargs="+", help="numbers of tokens, in place of those from 1 to 4096")
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--again", action="store_true", help="also time what is tuned already")
    add("--clear", action="store_true", help="forget all that was tuned, and all failures")
    parser.set_defaults(run=_tune)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="precast", description="Inspect, check and tune kernels, and run a model."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {_native.version}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    info = commands.add_parser("info", help="show what the packs hold, and the GPUs seen")
    form = info.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="as JSON, with more detail")
    form.add_argument(
        "--cmake-dir", action="store_true", help="print only precast_DIR, for CMake's find_package"
    )
    check = commands.add_parser("check", help="run every kernel for a device against the reference")
    bench = commands.add_parser("bench", help="time one layer, or an operator")
    bench.add_argument("--format", help=f"as `precast info` lists it ({_FORMAT})")
    bench.add_argument("--shape", type=_size, nargs=2, metavar=("N", "K"), help="of the weight")
    bench.add_argument("--m", type=_size, nargs="+", help="numbers of tokens")
    bench.add_argument("--operator", metavar="NAME", help="in place of the matmul")
    bench.add_argument(
        "--size",
        type=_setting,
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=VALUE",
        help="an operator's size, in place of its catalog's, or one of its attributes",
    )
    tune = commands.add_parser("tune", help="find the fastest kernels for a model on this GPU")
    _add_tune(tune)
    timing = commands.add_parser("measure", help="check and time a pack of candidates")
    timing.add_argument("pack", type=Path, help="from `precast-build candidates`")
    timing.add_argument(
        "-o", "--output", type=Path, required=True, help="results; resumed if present"
    )
    survey = commands.add_parser("survey", help="show what Precast takes of an exported program")
    lower = commands.add_parser("lower", help="list a program's calls, for `precast-build compile`")
    for command in (survey, lower):
        command.add_argument("program", type=Path, help="a .pt2 file from torch.export.save")
        command.add_argument(
            "--sizes",
            type=_axis_sizes,
            action="append",
            default=[],
            help="of a dynamic axis, such as input_ids.0=1,8,32",
        )
    lower.add_argument("folder", type=Path, help="an empty one, which gets the result")
    lower.add_argument("--architecture", action="append", required=True, help="as in a catalog")
    lower.add_argument("--cut", action="append", default=[], help="the last node of a stage")
    lower.add_argument(
        "--device", action="append", default=[], choices=("cpu", "cuda"), help="of each stage"
    )
    lower.set_defaults(run=_lower)
    survey.add_argument("--json", action="store_true", help="as JSON, with each problem")
    survey.set_defaults(run=_survey)
    add_generate(commands.add_parser("generate", help="answer prompts with a model"))
    check.add_argument("--format", nargs="+", help="only matmuls and experts of these formats")
    for command in (check, tune, timing):
        command.add_argument(
            "--timeout", type=_seconds, default=20, help="seconds until a kernel counts as hung"
        )
    for command in (check, bench):
        command.add_argument("--pack", help="only this pack: an installed one's name, or a file")
        command.add_argument("--device", type=_device, default=0, help="a GPU's number, or cpu")
    timing.add_argument("--device", type=_device, default=0, help="a GPU's number, or cpu")
    tune.add_argument("--device", type=_device, help="the GPU's number (0)")
    for command, run in ((info, _info), (check, _check), (bench, _bench), (timing, _measure)):
        command.set_defaults(run=run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (PrecastError, OSError) as error:
        print(f"precast: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
