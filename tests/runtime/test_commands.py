"""`precast info`, `check` and `bench`."""

import importlib.metadata
import json
import re

import pytest

import precast
from precast._bench.matmul.trial import REPEATS
from precast_build.core import compiler
from precast_build.core.database import DEFAULT_DATABASE, read_database
from precast_build.operators.decoder.programs import LlmKernels, NormKernels, SamplingKernels
from precast_build.packing.build import build_pack
from precast_build.packing.cards import for_cpu
from precast_build.packing.catalog import load_catalog
from precast_build.packing.planner import for_shipping, plan, units_of
from precast_build.targets.cpu.architectures import HOST, instruction_sets_named
from precast_build.targets.cuda import toolchain
from support import SMALL_CATALOG
from support.machine import ADA, HOPPER, UNKNOWN, Gpu
from support.planning import lineups_of, schedules_of
from support.tuning import FORMAT, SCHEDULES

CATALOG = load_catalog(SMALL_CATALOG)
LINEUPS = lineups_of(CATALOG, read_database(DEFAULT_DATABASE))
MATMULS = [request for request in CATALOG.requests if request.operator == "matmul"]
FORMATS = sorted({f.name for item in MATMULS for f in (item.format, *item.guests)})
SMALL_KERNELS = {
    launch.symbol
    for kernels in (NormKernels, SamplingKernels, LlmKernels)
    for launch in compiler.emit(kernels()).launches
}
KERNELS = len(set(units_of([lineup for lineup in LINEUPS if lineup.request in MATMULS])))
KERNELS += len(SMALL_KERNELS) * len(CATALOG.architectures)
KERNELS += len(set(units_of(plan(CATALOG, for_shipping([]), instruction_sets_named(HOST)))))


def test_info_as_json(machine):
    info = json.loads(machine.precast("info", "--json", gpus=[HOPPER, ADA]).stdout)
    (pack,) = info.pop("packs")
    assert len({gpu.pop("uuid") for gpu in info["gpus"]}) == 2
    del info["routines"], info["operators"]  # test_operators.py has those
    del info["cpu"], info["instruction_sets"]  # and test_cpu_commands.py these
    assert info == {
        "version": importlib.metadata.version("precast"),
        "cuda": toolchain.compiler_version(),
        "architectures": [architecture.name for architecture in CATALOG.architectures],
        "formats": FORMATS,
        "experts": [],
        "kernels": KERNELS,
        "tuned": [],
        "driver": "13.0",
        "driver_error": None,
        "gpus": [
            {"device": "cuda:0", "name": HOPPER.name, "architecture": "sm_90"},
            {"device": "cuda:1", "name": ADA.name, "architecture": "sm_89"},
        ],
    }
    assert (pack["name"], pack["kernels"]) == ("built-in", KERNELS)
    totals = {name: sum(counts.values()) for name, counts in pack["choices"].items()}
    assert totals == {
        target.name: sum(len(item.cases) for item in CATALOG.requests_for(target))
        for target in CATALOG.architectures
    }
    assert "cuDevicePrimaryCtxRetain" not in {call["call"] for call in machine.calls()}


def test_info_as_text(machine):
    lines = machine.precast("info").stdout.splitlines()
    assert f": {KERNELS} kernels, built with CUDA " in lines[0]
    assert lines[1] == f"formats: {', '.join(FORMATS)}"
    assert lines[-2:] == ["driver: for CUDA 13.0", "cuda:0: Fake Hopper (sm_90)"]


def test_a_pack_for_the_cpu_alone_does_not_pass_for_a_gpus(machine, process, tmp_path):
    (pack := tmp_path / "cpu.pack").write_bytes(
        build_pack(for_cpu(load_catalog(SMALL_CATALOG)), [])
    )
    for command, cause in (("check", "has no GPU's kernels"), ("bench", "nor any other for a GPU")):
        result = machine.precast(command, "--pack", pack)
        assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
    process.use_pack(pack)
    with pytest.raises(precast.UnsupportedError, match="has no matmul for any GPU: build"):
        process.prepare_weight(precast.quantize([[1.0] * 32], "int4"))


def test_info_needs_no_driver(machine, no_driver):
    machine.driver = no_driver
    result = machine.precast("info", "--json")
    info = json.loads(result.stdout)
    assert (result.returncode, info["kernels"], info["gpus"]) == (0, KERNELS, [])
    assert info["driver_error"].startswith("no NVIDIA driver was found")
    assert "driver: no NVIDIA driver was found" in machine.precast("info").stdout


@pytest.mark.parametrize(("gpu", "architecture"), [(HOPPER, "sm_90a"), (UNKNOWN, "sm_120")])
def test_check_runs_every_kernel_for_the_card(machine, gpu, architecture):
    machine.imitate_decoders()
    result = machine.precast("check", "--device", 1, gpus=[ADA, gpu])
    lineups = [lineup for lineup in LINEUPS if lineup.architecture.name == architecture]
    lineups = [lineup for lineup in lineups if lineup.request in MATMULS]
    hosts = {lineup.request.format: lineup for lineup in lineups}
    lines, guests = [], []
    for host in sorted(hosts):
        lines.append(f"{host.name}: {len(schedules_of(hosts[host]))} kernels ok")
        guests += sorted(set(hosts[host].request.guests) - {host})
    lines += [f"{guest.name}: ok" for guest in guests]
    others = ["llm: 4 kernels ok", "rms_norm: 2 kernels ok", "sample: 1 kernels ok"]
    assert result.stdout.splitlines() == [*lines, *others, f"Precast works on {gpu.name}."]
    assert result.returncode == 0
    shipped = {program.name for program, _ in units_of(lineups)}
    launches = machine.launches()
    assert {launch.kernel for launch in launches} >= SMALL_KERNELS
    launches = [launch for launch in launches if launch.kernel not in SMALL_KERNELS]
    assert {launch.name for launch in launches} == shipped
    assert {launch.device for launch in launches} == {1}
    products = [item for item in launches if item.role == "matmul"]
    fused = [item for item in products if all(item.values("epilogue", "operand"))]
    assert len(fused) == REPEATS * len(lines)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("wrong", r"1 of \d+ outputs are wrong"), ("unstable", "its results differ between repeats")],
)
def test_check_names_a_bad_kernel(machine, fault, message):
    machine.imitate_decoders()
    bad = SCHEDULES[-1].name
    result = machine.precast("check", **{fault: f"{FORMAT.name}_{bad}_kernel"})
    assert result.returncode == 1
    assert re.search(rf"^{FORMAT.name}: \d+ kernels FAILED$", result.stdout, re.M)
    assert set(re.findall(rf"^  (\w+), split \d, M = \d+: {message}$", result.stdout, re.M)) == {
        bad
    }
    assert re.search(r"^uint4_g32_float16: \d+ kernels ok$", result.stdout, re.M)
    assert result.stdout.endswith("Precast gives WRONG results on Fake Hopper.\n")


def test_check_runs_every_format_and_the_quantising_kernels(machine, process, wide_packs):
    description = process.description(wide_packs["sm_90a"])
    result = machine.precast("check", "--pack", wide_packs["sm_90a"])
    assert result.returncode == 0
    assert sorted(re.findall(r"^(\w+): .*ok$", result.stdout, re.M)) == sorted(
        description["formats"]
    )
    assert len({launch.name for launch in machine.launches()}) == description["kernels"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [("crash", "it crashed with status -6"), ("hang", "it hung"), ("fault", r".*\(700\).*")],
)
def test_check_goes_on_after_a_kernel_that_stops_it(machine, fault, message):
    bad = SCHEDULES[-1].name
    formats = ("--format", FORMAT.name, "uint4_g32_float16")
    settings = {fault: f"{FORMAT.name}_{bad}_kernel"}
    result = machine.precast("check", *formats, "--timeout", 5, **settings)
    expected = (
        rf"{FORMAT.name}: \d+ kernels FAILED\n  {bad}, split 1, M = 1: {message}\n"
        r"uint4_g32_float16: \d+ kernels ok\nPrecast gives WRONG results on Fake Hopper.\n"
    )
    assert re.fullmatch(expected, result.stdout)
    assert result.returncode == 1


def test_bench_prints_the_drivers_time_and_the_choice(machine, process):
    result = machine.precast("bench", "--shape", 300, 512, "--m", 1, 200)
    title, *rows = result.stdout.splitlines()
    assert title == "int4_g128_bfloat16, N = 300, K = 512, on Fake Hopper"
    assert [" ".join(row.split()) for row in rows] == [
        f"M = {m} {10 + c.split}.00 us {c.schedule}, split {c.split} (modelled)"
        for m, c in zip((1, 200), process.choices(None, 300, 512, [1, 200]), strict=True)
    ]


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ("check", {"version": 12080}, "driver is too old"),
        ("check", {"gpus": []}, "no GPU is visible"),
        ("check", {"gpus": [Gpu("T4", 75, 40, 65536)]}, "use a GPU of sm_80"),
        ("check --device 1", {}, "there is no device cuda:1"),
        ("check --device cuda:1", {}, "there is no device cuda:1"),
        ("bench --device cuda", {"gpus": []}, "To run on the CPU, pass --device cpu"),
        ("check --pack absent", {}, "no pack is named 'absent': use built-in"),
        ("check --pack absent.pack", {}, "cannot read the kernel pack absent.pack"),
        ("bench --format int3", {}, "there is no format 'int3': use int4_"),
        ("check --format int3", {}, "there is no format 'int3': use int4_"),
        (
            "bench --shape 64 128 --m 1",
            {"wrong": "matmul"},
            "outputs are wrong: run `precast check`",
        ),
    ],
)
def test_a_failure_is_one_line(machine, arguments, settings, message):
    result = machine.precast(*arguments.split(), **settings)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith("precast: ") and message in line
