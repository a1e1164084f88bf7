"""Names, legality and the search space."""

import random
from dataclasses import replace

import pytest

from precast_build.core.errors import BuildError
from precast_build.operators.gated.operator import GatedMatmulRequest
from precast_build.operators.matmul import programs, space
from precast_build.operators.matmul.layout import Layout
from precast_build.operators.matmul.model import modelled_nanoseconds
from precast_build.operators.matmul.problem import FORMATS, Problem
from precast_build.operators.matmul.request import SEARCHES
from precast_build.operators.matmul.resources import SharedMemory, why_illegal
from precast_build.operators.matmul.schedule import Schedule
from precast_build.operators.matmul.support import matmul_format
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda.architectures import ARCHITECTURES, SMALLEST_SHARED_MEMORY
from support.tuning import ARCHITECTURE, FORMAT

each_architecture = pytest.mark.parametrize(
    "architecture", ARCHITECTURES.values(), ids=ARCHITECTURES
)


def some(template):
    found = (s for a in ARCHITECTURES.values() for s in space.schedules(FORMAT, a, "full"))
    return next(s for s in found if s.template == template and not s.persistent)


@each_architecture
def test_a_kernels_name_spells_it_out(architecture):
    members = set()
    for format in FORMATS.values():
        multiplied = matmul_format(format, architecture)
        members.update(programs.Helpers.of(format, multiplied).programs())
        members.update(
            programs.matmul(multiplied, s) for s in space.schedules(format, architecture, "basic")
        )
    assert all(programs.parse(kernel.name) == kernel for kernel in members)
    assert all(kernel.name.isidentifier() for kernel in members)


def test_any_schedules_name_reads_back():
    generator = random.Random(0)
    for _ in range(200):
        knobs = ("tokens", "warp_tiles", "row_warps", "k_slices", "stages", "resident_blocks")
        sizes = {knob: generator.choice([1, 2, 3, 16, 256]) for knob in knobs}
        schedule = replace(some(generator.choice(ARCHITECTURE.templates)), **sizes)
        options = ("persistent", "staged", "halved", "lookup")
        schedule = replace(schedule, **{option: generator.random() < 0.5 for option in options})
        if schedule.row_warps % 4 == 0:
            schedule = replace(schedule, trimmed_tiles=generator.randrange(4))
        assert Schedule.parse(schedule.name) == schedule


@pytest.mark.parametrize("name", ["", "mma", some("mma").name + "_more", " " + some("mma").name])
def test_another_name_is_refused_with_an_example(name):
    with pytest.raises(BuildError, match="is not a schedule; one looks like") as raised:
        Schedule.parse(name)
    Schedule.parse(str(raised.value).split()[-1])


@pytest.mark.parametrize(
    ("template", "changes", "reason"),
    [
        ("mma", {"tokens": 0}, "at least 1"),
        ("mma", {"row_warps": 0}, "at least 1"),
        ("mma", {"stages": 1}, "at least 2 stages"),
        ("mma", {"tokens": 12}, "multiple of 8"),
        ("wgmma", {"tokens": 264}, "up to 256"),
        ("wgmma", {"row_warps": 6}, "whole warpgroups"),
        ("mma", {"persistent": True}, "persistent"),
        ("wgmma", {"staged": True}, "only a persistent"),
        ("wgmma", {"halved": True, "persistent": True}, "32 rows"),
        ("wgmma", {"trimmed_tiles": 1}, "multiple of 16"),
        ("mma", {"lookup": True}, "only a table"),
        ("mma", {"row_warps": 33, "k_slices": 1}, "1024 threads"),
        ("mma", {"tokens": 256, "warp_tiles": 4}, "spill"),
        ("decode", {"stages": 500}, "shared memory"),
    ],
    ids=str,
)
def test_why_a_schedule_is_illegal(template, changes, reason):
    assert why_illegal(FORMAT, some(template), ARCHITECTURE) is None
    assert reason in why_illegal(FORMAT, replace(some(template), **changes), ARCHITECTURE)


def test_every_gated_twin_has_the_name_of_one_of_the_matmuls_schedules():
    for format in {item.kernel_format for item in FORMATS.values() if item.has_wide_activations}:
        twins = [Schedule.parse(v.name) for v in GatedMatmulRequest(format).variants(ARCHITECTURE)]
        assert set(twins) <= set(space.schedules(format, ARCHITECTURE, "full"))
        tiles = [8, 16, 32, 64] if format.weight == "table4" else [8, 16, 32, 64, 128]
        assert [twin.tokens for twin in twins] == tiles


def test_staged_results_take_only_the_room_that_the_stages_leave():
    name = "wgmma_m128_n32x8_slices1_stages{}_persistent_staged"
    memories = [SharedMemory(FORMAT, Schedule.parse(name.format(stages))) for stages in (3, 4)]
    assert [memory.staged_tokens for memory in memories] == [128, 64]
    assert max(memory.total for memory in memories) <= ARCHITECTURE.shared_memory


@pytest.mark.parametrize(("n", "gains"), [(10240, True), (8192, False)])
def test_the_model_expects_a_gain_of_halving_only_a_short_last_wave(n, gains):
    whole = Schedule.parse("wgmma_m128_n32x8_slices1_stages3_persistent_staged")
    times = [
        modelled_nanoseconds(FORMAT, schedule, ARCHITECTURE, 1024, n, 8192, 1, 132)
        for schedule in (replace(whole, halved=True), whole)
    ]
    assert (times[0] < times[1]) == gains


@pytest.mark.parametrize("template", ["decode", "wgmma"])
@pytest.mark.parametrize("name", ["sm_80", "sm_90", "sm_100", "sm_120"])
def test_hoppers_templates_are_illegal_elsewhere(name, template):
    assert "has only the templates" in why_illegal(FORMAT, some(template), ARCHITECTURES[name])


@each_architecture
def test_every_format_has_legal_schedules_and_the_portable_ones_fit_99_kib(architecture):
    for format in {matmul_format(format, architecture) for format in FORMATS.values()}:
        minimal, basic, full = (space.schedules(format, architecture, name) for name in SEARCHES)
        assert set(basic) <= set(full)
        assert {why_illegal(format, s, architecture) for s in minimal + full} == {None}
        for shipped in (minimal, basic):
            assert min(s.tokens for s in shipped) <= 16 and max(s.tokens for s in shipped) >= 64
        needs = [SharedMemory(format, schedule).total for schedule in minimal + full]
        assert architecture.exact or max(needs) <= SMALLEST_SHARED_MEMORY == 99 * 1024


@each_architecture
def test_any_problem_has_distinct_candidates_that_can_run(architecture):
    generator = random.Random(0)
    for _ in range(50):
        format = generator.choice(list(FORMATS.values()))
        problem = Problem(format, *(round(2 ** generator.uniform(0, 18)) for _ in "nkm"))
        candidates = space.ranked(problem, architecture, "full")
        assert len(set(candidates)) == len(candidates) > 0
        steps = ceil_div(problem.k, Layout(matmul_format(format, architecture)).step_columns)
        for schedule, split in candidates:
            assert schedule in space.schedules(format, architecture, "full")
            assert 1 <= split <= min(schedule.max_split, steps)
