"""The `precast` command."""

from __future__ import annotations

import argparse
import difflib
import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from precast import _driver, _native
from precast._bench import health
from precast._bench.measure import measure
from precast._errors import DriverError, InputError, PrecastError
from precast._plans import Pack, built_in_pack
from precast._routines.choice import key_of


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


def _routine_counts(description: dict[str, Any]) -> dict[str, int]:
    """By kind. A routine counts once, however many architectures it was built for."""
    kinds = {key_of(e["identity"]): e["identity"]["kind"] for e in description.get("routines", ())}
    return dict(sorted(Counter(kinds.values()).items()))


def _info(arguments: argparse.Namespace) -> int:
    if arguments.cmake_dir:
        print(Path(_native.__file__).parent / "lib" / "cmake" / "precast")
        return 0
    description = built_in_pack().description
    facts: dict[str, Any] = {"version": _native.version}
    facts |= {key: description[key] for key in ("cuda", "architectures", "formats", "kernels")}
    facts["formats"] = sorted(description["formats"])
    facts["routines"] = _routine_counts(description)
    pack = {
        "name": "built-in",
        "kernels": description["kernels"],
        "choices": description["choices"],
    }
    info: dict[str, Any] = {**facts, "packs": [pack], **_gpus()}
    if arguments.json:
        print(json.dumps(info, indent=2))
        return 0
    print(f"precast {info['version']}: {info['kernels']} kernels, built with CUDA {info['cuda']}")
    print(f"formats: {', '.join(info['formats'])}")
    if routines := [f"{count} {kind}" for kind, count in info["routines"].items()]:
        print(f"routines: {', '.join(routines)}")
    print("architectures, and where the choices for the catalog's problems came from:")
    for architecture, counts in pack["choices"].items():
        print(f"  {architecture}: {', '.join(f'{n} {origin}' for origin, n in counts.items())}")
    print(f"driver: {info['driver_error'] or 'for CUDA ' + info['driver']}")
    for gpu in info["gpus"]:
        print("{device}: {name} ({architecture})".format(**gpu))
    return 0


def _pack(arguments: argparse.Namespace) -> Pack:
    return Pack(arguments.pack) if arguments.pack else built_in_pack()


def _known_format(pack: Pack, name: str) -> str:
    if name not in (formats := sorted(pack.description["formats"])):
        nearest = sorted(difflib.get_close_matches(name, formats, n=5, cutoff=0))
        raise InputError(
            f"there is no format {name!r}: use {', '.join(nearest)}, "
            "or another that `precast info` lists"
        )
    return name


def _check(arguments: argparse.Namespace) -> int:
    pack, device, failed = _pack(arguments), _driver.device(arguments.device), []

    def report(name: str, kernels: int, faults: list[str]) -> None:
        count = f"{kernels} kernels " if kernels else ""
        print(f"{name}: {count}{'FAILED' if faults else 'ok'}", *faults, sep="\n  ", flush=True)
        failed.extend(faults)

    formats = [_known_format(pack, name) for name in arguments.format or ()]
    health.check(pack, device, formats, arguments.timeout, report)
    if not formats and (reason := health.check_routines(pack, device, arguments.timeout, report)):
        print(f"routines were not checked: {reason}")
    print(f"Precast {'gives WRONG results' if failed else 'works'} on {device.name}.")
    return int(bool(failed))


def _bench(arguments: argparse.Namespace) -> int:
    pack, device = _pack(arguments), _driver.device(arguments.device)
    kind = pack.kind(_known_format(pack, arguments.format), *arguments.shape)
    print(f"{arguments.format}, N = {kind.n}, K = {kind.k}, on {device.name}")
    for m, microseconds, choice in health.bench(pack, device, kind, arguments.m):
        chosen = "{schedule}, split {split} ({origin})".format(**choice)
        print(f"M = {m:<6} {microseconds:9.2f} us   {chosen}")
    return 0


def _measure(arguments: argparse.Namespace) -> int:
    measure(arguments.pack, arguments.output, arguments.device, arguments.timeout)
    return 0


def _size(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 2**31 - 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="precast", description="Inspect, check and time kernels.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    info = commands.add_parser("info", help="show what the wheel holds, and the GPUs seen")
    form = info.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true")
    form.add_argument(
        "--cmake-dir", action="store_true", help="print only precast_DIR, for CMake's find_package"
    )
    check = commands.add_parser("check", help="run every kernel for a GPU against the reference")
    bench = commands.add_parser("bench", help="time one layer")
    bench.add_argument("--format", default="int4_g128_bfloat16")
    bench.add_argument("--shape", type=_size, nargs=2, default=[4096, 4096], metavar=("N", "K"))
    bench.add_argument("--m", type=_size, nargs="+", default=[1, 16, 64, 256, 1024, 4096])
    timing = commands.add_parser("measure", help="check and time a pack of candidates")
    timing.add_argument("pack", type=Path, help="from `precast-build candidates`")
    timing.add_argument(
        "-o", "--output", type=Path, required=True, help="results; resumed if present"
    )
    check.add_argument("--format", nargs="+", help="only these formats, and no routines")
    for command in (check, timing):
        command.add_argument(
            "--timeout", type=float, default=20, help="seconds until a kernel counts as hung"
        )
    for command in (check, bench):
        command.add_argument("--pack", type=Path, help="a pack file instead of the built-in one")
    for command in (check, bench, timing):
        command.add_argument("--device", type=int, default=0, help="the GPU's number")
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
