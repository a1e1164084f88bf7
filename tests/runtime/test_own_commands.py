"""`precast measure`, `check` and `bench` on users' operators, whose kernels are imitated."""

import json
import re
import sys
from pathlib import Path

import pytest

from precast._packs.pack import Pack
from precast_build.commands.cli import main
from precast_build.packing.build import build_candidates, build_pack
from precast_build.packing.catalog import load_catalog
from support.machine import AMPERE, HOPPER, Machine
from support.own_kernels import SM_90A, write_project
from support.pack_files import install
from support.routine_packs import with_operators
from support.tuning import read_lines

SHIFT = {
    "catalog.toml": """\
version = 1
architectures = ["sm_90a"]

[[operator]]
kind = "custom"
name = "shift"
dtype = "float32"
cuda = "shift.cu"
reference = "reference.py:shift"
knobs = { threads = [128, 256] }
scratch = "4 * rows"
dynamic = ["rows"]
cases = [{ rows = 8, width = 64 }]

[operator.operands]
x = { shape = ["rows", "width"], strided = true }
bias = { shape = ["width"], optional = true }
counts = { shape = ["rows"], dtype = "int32", role = "updated", range = [0, 9] }
y = { shape = ["rows", "width"], role = "output" }

[[operator.launches]]
kernel = "shift"
grid = "rows"
block = "threads"
arguments = ["x", "x.stride(0)", "x.stride(1)", "bias", "counts", "y", "scratch", "rows", "width"]
""",
    "shift.cu": """\
extern "C" __global__ void shift(const float*, int, int, const float*, int*, float*, void*, int,
                                 int) {}
""",
    "reference.py": """\
import numpy as np


def shift(x, counts, bias=0):
    return counts + 1, x + bias


def inputs(rows, random):
    return {"counts": np.full(rows, 7)}
""",
}
WITH_INPUTS = ("catalog.toml", "knobs", 'make_inputs = "reference.py:inputs"\nknobs')
WORKS = f"Precast works on {HOPPER.name}."


class Imitating(Machine):
    def environment(self, mistake=None, **settings):
        return super().environment(**settings) | ({"MISTAKE": mistake} if mistake else {})


@pytest.fixture
def machine(fake_driver, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("import support.imitations\n")
    machine = Imitating(Path(sys.executable), fake_driver, tmp_path)
    machine.imports.append(site)
    return machine


def candidates(*edits):
    catalog = load_catalog(write_project(".", *edits, files=SHIFT))
    Path("candidates.pack").write_bytes(build_candidates(catalog, SM_90A, None))
    return "candidates.pack"


def shipped(*edits, **files):
    Path("own.pack").write_bytes(build_pack(load_catalog(write_project(".", *edits, **files)), []))
    return "own.pack"


def measure(machine, *edits, **settings):
    done = machine.precast("measure", candidates(*edits), "-o", "results.jsonl", **settings)
    return done, read_lines(Path("results.jsonl"))


def test_measure_names_each_mistake_and_times_the_rest(machine):
    done, lines = measure(machine, ("catalog.toml", "64", str(list(range(100, 112)))))
    assert done.returncode == 0, done.stderr
    assert [line["microseconds"] for line in lines if line["variant"] == "threads128"] == [11] * 12
    errors = {line["case"]["width"]: line["error"] for line in lines if "error" in line}
    foreign = "1 are unwritten, or come from memory that is not its own"
    expected = {
        101: r"1 of the 808 elements of y are wrong, in \[1:2, 2:3\]; the worst is \S+, not \S+",
        103: rf"1 of the 824 elements of y are wrong, in \[7:8, 102:103\]; {foreign}",
        104: "it wrote beyond the end of y",
        105: "it wrote before the start of y",
        106: rf"1 of the 848 elements of y are wrong, in \[7:8, 105:106\]; {foreign}",
        107: 'it changed x, which is an input and not "updated"',
        108: "it wrote beyond the end of its 32 bytes of scratch",
        109: rf"1 of the 872 elements of y are wrong, in \[0:1, 0:1\]; {foreign}",
        110: "1 elements of y differ between two runs: .*`repeatable = false`",
        111: r"1 of the 8 elements of counts are wrong, in \[0:1\]; the worst is \d+, not \d",
    }
    assert errors.keys() == expected.keys()
    for width, pattern in expected.items():
        assert re.fullmatch(pattern, errors[width])
    assert "shift dtype=float32 threads256: 10, the first at rows=8 width=101" in done.stdout
    again = machine.precast("measure", "candidates.pack", "-o", "results.jsonl")
    assert again.stdout == f"0 candidates to measure on {HOPPER.name}\n"


def test_a_catalog_may_allow_results_to_differ(machine):
    edit = ("catalog.toml", "knobs", "repeatable = false\nknobs")
    _, lines = measure(machine, edit, mistake="unstable")
    assert [line.get("error") for line in lines] == [None, None]


def test_timed_calls_have_their_own_weights_and_restored_indices(machine):
    _, lines = measure(machine, WITH_INPUTS)
    assert [line["microseconds"] for line in lines] == [11, 11]
    calls, names = machine.calls(), ["cuStreamBeginCapture_v2", "cuStreamEndCapture"]
    begin, end = ([i for i, c in enumerate(calls) if c["call"] == name][-1] for name in names)
    copy, *launches = (call["arguments"] for call in calls[begin:end] if "arguments" in call)
    x, _, _, bias, counts, y, *_ = map(set, zip(*launches, strict=True))
    assert (len(x), len(y)) == (1, 1)
    assert len(bias) == len(counts) == len(launches) > 50
    target, _, size, _ = copy
    assert all(target <= address <= target + size - 4 * 8 for address in counts)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("x + bias", "x + bais", "5: {}, shift raised NameError (name 'bais' is not defined)"),
        ("np\n", "np\nraise SystemExit\n", "2: {}, inputs raised SystemExit ()"),
        ("counts + 1, ", "", "4: {}, shift returned one ndarray: return counts, y in a tuple or"),
        ("x + bias", "x[0]", "4: {}, shift returned the shape [64] for y: return [8, 64]"),
        ("x + bias", "None", "4: {}, shift returned a NoneType for y"),
        ('"counts"', '"y"', "8: {}, inputs returned a dict of y: return a dict with any of x,"),
        ("(rows, 7)", "(rows, 7)[99]", "9: {}, inputs raised IndexError"),
    ],
)
def test_a_mistake_in_python_is_one_message_and_fails_no_kernel(machine, old, new, message):
    done, lines = measure(machine, WITH_INPUTS, ("reference.py", old, new))
    assert (done.returncode, lines, len(done.stderr.splitlines())) == (1, [], 1)
    occasion = "for shift dtype=float32 at rows=8 width=64"
    assert done.stderr.startswith(f"precast: reference.py:{message.format(occasion)}")


def test_candidates_for_another_gpu_are_refused(machine):
    done = machine.precast("measure", candidates(), "-o", "results.jsonl", gpus=[AMPERE])
    assert "the candidates are for sm_90a, and Fake Ampere is sm_80" in done.stderr


@pytest.mark.parametrize(
    ("mistake", "fault"),
    [
        ("drops_the_tail", r"rows=39 width=63 \(and \d+ more cases\): 1 of the 2457 elements of y"),
        ("ignores_strides", r"rows=39 width=63, with padded rows \(and 1 more cases\): "),
        ("needs_bias", r"rows=39 width=63, without bias: .*\(700\)"),
        ("needs_alignment", r"rows=39 width=63, at the least alignment: .*\(700\)"),
    ],
)
def test_check_finds_what_the_catalogs_cases_hide(machine, mistake, fault):
    done = machine.precast("check", "--pack", candidates(), mistake=mistake)
    title, line, verdict = done.stdout.splitlines()
    assert title == "shift dtype=float32: 2 kernels FAILED"
    assert re.match(f"  threads256, {fault}", line)
    assert (done.returncode, verdict) == (1, f"Precast gives WRONG results on {HOPPER.name}.")


@pytest.mark.parametrize("bias", ["bias", "bias=0"])
def test_check_keeps_to_the_sizes_that_a_kernel_requires(machine, bias):
    requires = ("catalog.toml", "knobs", 'requires = ["width % 8 == 0"]\nknobs')
    pack = candidates(requires, ("reference.py", "bias=0", bias))
    done = machine.precast("check", "--pack", pack, mistake="drops_the_tail")
    assert done.stdout.splitlines() == ["shift dtype=float32: 2 kernels ok", WORKS], done.stderr
    launches = [launch.arguments for launch in machine.launches()]
    assert {(8, 64), (1, 64), (39, 64), (40, 56)} <= {tuple(item[-2:]) for item in launches}
    assert any(item[3] == 0 for item in launches)


def test_check_overwrites_an_input_that_may_be_the_output(machine):
    pack = shipped(("catalog.toml", '["n"] }', '["n"], may_be = "y" }'))
    assert machine.precast("check", "--pack", pack).returncode == 0
    done = machine.precast("check", "--pack", pack, mistake="clears_first")
    assert re.search(r"threads128, n=\d+, in place: ", done.stdout)


def test_only_a_named_pack_has_its_python_run(machine):
    ran = Path("ran").absolute()
    pack = Path(shipped(("reference.py", "def", f"open({str(ran)!r}, 'w')\ndef")))
    machine.imports.append(install(machine.folder / "installed", own=pack.read_bytes()))
    assert "scale(x" in machine.precast("info").stdout
    done = machine.precast("check")
    assert (
        "scale dtype=float32 was not checked: that would run the pack's reference.py. "
        "If you trust the pack, name it: `precast check --pack own`"
    ) in done.stdout.splitlines()
    assert not ran.exists()
    done = machine.precast("check", "--pack", "own")
    assert done.stdout.splitlines() == ["scale dtype=float32: 1 kernels ok", WORKS]
    assert ran.exists()


def test_check_says_what_only_a_later_release_can_verify(machine):
    (row,) = Pack(Path(shipped())).operators
    later = row._replace(checks=json.dumps(json.loads(row.checks) | {"version": 2}))
    content = Path("own.pack").read_bytes()
    Path("own.pack").write_bytes(with_operators(content, later, in_place_of=[row]))
    message = "its checks have version 2: upgrade precast"
    done = machine.precast("check", "--pack", "own.pack")
    assert done.stdout.splitlines() == [f"scale dtype=float32 was not checked: {message}", WORKS]
    assert message in machine.precast("bench", "--operator=scale", "--pack=own.pack").stderr


def test_bench_times_the_catalogs_cases_or_the_given_sizes(machine):
    command = ["bench", "--operator", "scale", "--pack", shipped()]

    def rows(*sizes):
        title, *lines = machine.precast(*command, *sizes).stdout.splitlines()
        assert title == f"scale dtype=float32, from own, on {HOPPER.name}"
        return [" ".join(line.split()) for line in lines]

    assert rows() == [f"n={n} 11.00 us threads128 (modelled)" for n in (1000, 4096)]
    assert rows("--size", "n=7", "dtype=float32") == ["n=7 11.00 us threads128 (modelled)"]


def test_bench_times_no_wrong_kernel(machine):
    pack = shipped(("catalog.toml", "128, 256", "256"), files=SHIFT)
    done = machine.precast("bench", "--operator=shift", "--pack", pack, mistake="writes_after")
    assert (done.returncode, " us " in done.stdout) == (1, False)
    assert "threads256 failed its check at rows=8 width=64, so it was not timed" in done.stderr


def test_bench_explains_bad_input(machine):
    pack = shipped(("catalog.toml", "knobs", 'requires = ["n % 2 == 0"]\nknobs'))
    for words, message in {
        "--operator scal": "no pack has an operator 'scal', and the nearest are scale",
        "--operator scale --size m=3": "scale has no attribute or size m: it has dtype, n",
        "--operator scale --size n=0": "n is 0: pass a whole number of 1 or more",
        "--operator scale --size n=many": "n is 'many': pass a whole number",
        "--operator scale --size n": "'n' is not a name and a value",
        "--operator scale --size n=2 n=4": "--size gives n twice",
        "--operator scale --size n=3": "it must meet `n % 2 == 0`",
        "--operator scale --size n=4000000000": "x would span more than its limit",
        "--operator scale --size dtype=int8": "only (dtype='float32')",
        "--operator scale --m 1": "are for the matmul",
        "--size n=2": "--size is for an operator",
    }.items():
        done = machine.precast("bench", "--pack", pack, *words.split())
        assert done.returncode and message in done.stderr, (words, done.stderr)
        assert "Traceback" not in done.stderr


@pytest.mark.parametrize("reference", ["reference", pytest.param("# none", marks=pytest.mark.slow)])
def test_a_new_project_is_tuned_packed_and_then_measured(machine, monkeypatch, capfd, reference):
    assert main(["new", "norm"]) == 0
    monkeypatch.chdir("norm")
    text = Path("catalog.toml").read_text().replace("\nreference", f"\n{reference}")
    text = re.sub("architectures = .*", 'architectures = ["sm_90a"]', text)
    text = text.replace(', "bfloat16"', "").replace("[1, 64, 4096], width = 4096", "3, width = 256")
    Path("catalog.toml").write_text(text)
    with monkeypatch.context() as patch:
        for name, value in machine.environment().items():
            if name not in ("PATH", "HOME"):  # The builder needs its compiler and its cache.
                patch.setenv(name, value)
        assert main(["tune", "catalog.toml", "--database", "tuning"]) == 0
    assert re.search(r"1 winners of \d+ timed \(0 rejected\)", capfd.readouterr().out)
    assert main(["build", "catalog.toml", "--database", "tuning", "-o", "../norm.pack"]) == 0

    (record,) = read_lines(*Path("tuning").glob("*/routines.jsonl"))
    done = machine.precast("bench", "--operator=add_rms_norm", "--pack=norm.pack")
    expected = "rows=3 width=256 {microseconds:.2f} us {variant} (measured)".format(**record)
    assert done.stdout.splitlines()[1].split() == expected.split()
    done = machine.precast("check", "--pack=norm.pack")
    assert re.fullmatch(rf"add_rms_norm dtype=float16: \d+ kernels ok\n{WORKS}\n", done.stdout), (
        done
    )
