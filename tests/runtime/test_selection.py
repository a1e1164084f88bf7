"""Which kernel runs, and whether the choice is honest about where it came from."""

import random

import pytest

from precast import UnsupportedError
from precast_build.core import compiler
from precast_build.operators.matmul import programs, space
from precast_build.operators.matmul.model import modelled_nanoseconds
from precast_build.operators.matmul.resources import arithmetic
from precast_build.packing.build import build_pack
from precast_build.targets.cuda.architectures import ARCHITECTURES
from support import tuning
from support.machine import ADA, AMPERE, BLACKWELL, HOPPER, UNKNOWN
from support.tuning import FORMAT, SCHEDULES, K, N, record


@pytest.fixture
def pack_of(tmp_path):
    def pack_of(*records):
        batches = sorted({1} | {tuning.fields_of(item)["m"] for item in records})
        (path := tmp_path / "tuned.pack").write_bytes(build_pack(tuning.catalog(batches), records))
        return path

    return pack_of


def shared_bytes(kernel):
    return compiler.emit(programs.parse(kernel)).launches[0].shared_bytes


def random_size(generator, most):
    return round(most ** generator.random())


@pytest.mark.parametrize(
    ("changes", "origin"),
    [
        ({}, "measured"),
        ({"source": "0" * 16}, "inherited"),
        ({"compiler": "12.9.0"}, "inherited"),
        ({"device": "Another Hopper"}, "inherited"),
        ({"device": "Smaller Hopper", "processors": 114}, "modelled"),
        ({"processors": 60}, "modelled"),  # a slice of the same card
        ({"architecture": "sm_100"}, "modelled"),
        ({"format": "uint4_g128_bfloat16"}, "modelled"),
        ({"format": "from_a_later_release"}, "modelled"),
        ({"n": N + 16}, "modelled"),
        ({"k": K + 128}, "modelled"),
        ({"schedule": "from_a_later_release"}, "modelled"),
        ({"split": 0}, "modelled"),
        ({"split": 99}, "modelled"),
    ],
    ids=str,
)
def test_only_this_card_source_and_compiler_count_as_measured(process, pack_of, changes, origin):
    (modelled,) = process.choices(pack_of(), N, K, [1])
    unexpected = next(schedule for schedule in SCHEDULES if schedule.name != modelled.schedule)
    winner = record(unexpected, **changes)
    (choice,) = process.choices(pack_of(winner), N, K, [1])
    assert choice.origin == origin
    if origin == "modelled":
        assert choice == modelled
    else:
        assert (choice.schedule, choice.split) == (unexpected.name, 1)
        assert (choice.tuned_gpu, choice.tuned_m) == (winner.device, 1)


def test_each_card_prefers_its_own_record_from_this_compiler(machine, pack_of):
    other = HOPPER._replace(name="Zeta")
    pack = pack_of(
        record(SCHEDULES[0]),
        record(SCHEDULES[1], compiler="99.0"),
        record(SCHEDULES[1], device="Alpha"),
        record(SCHEDULES[-1], device=other.name),
    )
    process = machine.start(gpus=[HOPPER, other])
    for device, schedule in enumerate((SCHEDULES[0], SCHEDULES[-1])):
        (choice,) = process.choices(pack, N, K, [1], device=device)
        assert (choice.schedule, choice.origin) == (schedule.name, "measured")


def test_a_record_says_nothing_of_other_shapes(process, pack_of):
    pack = pack_of(record())
    for n, k in ((N + 1, K), (N, K - 1), (K, N)):
        assert [choice.origin for choice in process.choices(pack, n, k, [1])] == ["modelled"]


def test_the_description_counts_the_origins(process, pack_of):
    pack = pack_of(record(m=8), record(m=16), record(m=32, source="0" * 16))
    counts = process.description(pack)["choices"]
    assert counts == {"sm_90a": {"measured": 2, "inherited": 1, "modelled": 1}}


@pytest.mark.parametrize("seed", range(5))
def test_every_tuned_m_gets_its_winner_and_no_choice_claims_another(process, pack_of, seed):
    generator, winners = random.Random(seed), {}
    for m in {random_size(generator, 8192) for _ in range(12)}:
        schedule = generator.choice(SCHEDULES)
        winners[m] = record(schedule, m=m, split=generator.randint(1, schedule.max_split))
    batches = [*winners, *(m + 1 for m in winners), *range(1, 300), 2**31 - 1]
    choices = process.choices(pack_of(*winners.values()), N, K, batches)
    tokens = {schedule.name: schedule.tokens for schedule in SCHEDULES}
    for m, choice in zip(batches, choices, strict=True):
        if m in winners:
            assert (choice.origin, choice.tuned_m) == ("measured", m)
        if choice.origin == "modelled":
            assert (choice.tuned_gpu, choice.tuned_m) == (None, None)
            continue
        winner = winners[choice.tuned_m]
        assert f"{choice.schedule}_split{choice.split}" == winner.variant
        size = tokens[choice.schedule]
        assert (m - 1) // size == (choice.tuned_m - 1) // size, (
            "a timing holds only for the same grid"
        )


@pytest.mark.parametrize("tuned_m", [4096, 16384, 65536])
def test_a_large_tuned_m_does_not_vouch_for_distant_ones(process, pack_of, tuned_m):
    pack = pack_of(record(SCHEDULES[-1], m=tuned_m))
    choices = process.choices(pack, N, K, [tuned_m // 2, tuned_m, tuned_m * 2])
    assert [choice.origin for choice in choices] == ["modelled", "measured", "modelled"]


@pytest.mark.parametrize("gpu", [HOPPER, AMPERE, ADA, BLACKWELL, UNKNOWN], ids=lambda g: g.name)
def test_any_problem_gets_a_legal_choice_that_repeats(machine, gpu):
    generator = random.Random(gpu.capability)
    gpu = gpu._replace(processors=generator.randrange(1, 200, 2))
    first, second = machine.start(gpus=[gpu]), machine.start(gpus=[gpu])
    families = {
        (family["architecture"], name): family
        for family in first.description()["families"]
        for name in family["serves"]
    }
    formats = sorted(first.description()["formats"])
    for _ in range(15):
        n, k, format = *(random_size(generator, 2**19) for _ in "nk"), generator.choice(formats)
        batches = [random_size(generator, 2**31 - 1) for _ in range(10)]
        choices = first.choices(None, n, k, batches, format)
        assert choices == second.choices(None, n, k, batches[::-1], format)[::-1]
        for choice in choices:
            assert ARCHITECTURES[choice.architecture].runs_on(gpu.capability)
            most = families[choice.architecture, format]["schedules"][choice.schedule]["max_split"]
            assert 1 <= choice.split <= min(most, gpu.processors)
            assert shared_bytes(choice.kernel) <= gpu.shared_bytes


def test_the_dispatcher_and_the_generator_read_the_model_alike(machine):
    generator, process = random.Random(0), machine.start(gpus=[AMPERE])
    for _ in range(40):
        n, k = random_size(generator, 2**16), 128 * random_size(generator, 256)
        m = generator.choice([8, 16, 64, 128, 1024, 4096])
        ampere = ARCHITECTURES["sm_80"]
        times = {
            schedule.name: modelled_nanoseconds(
                FORMAT, schedule, ampere, m, n, k, 1, AMPERE.processors
            )
            for schedule in space.schedules(FORMAT, ampere, "basic")
        }
        choice, above = process.choices(None, n, k, [m, m + 1])
        # The choice for the next larger M stands unless the model promises over 2%.
        keeps = times[above.schedule] <= min(times.values()) * 1.02
        assert times[choice.schedule] == (times[above.schedule] if keeps else min(times.values()))


@pytest.mark.parametrize("gpu", [HOPPER, AMPERE], ids=lambda gpu: gpu.name)
def test_a_batch_invariant_weight_sums_in_one_way_at_every_m(machine, gpu):
    process = machine.start(gpus=[gpu])
    for n, k in ((512, 8192), (1000, 1056)):
        weight = process.prepare(n, k, batch_invariant=True)
        choices = [process.explain(weight, m) for m in (1, 7, 64, 1000, 2**20)]
        assert (
            len({(arithmetic(*programs.parse(c.kernel).parameters), c.split) for c in choices}) == 1
        )


def test_a_pinned_schedule_that_the_pack_lacks_is_named(process):
    with pytest.raises(UnsupportedError, match="the pack lacks the schedule mma_m3 for this"):
        process.pin("mma_m3", N, K)


def test_a_winner_that_does_not_fit_the_card_is_passed_over(machine, pack_of):
    needs = {s: shared_bytes(programs.matmul(FORMAT, s).name) for s in SCHEDULES}
    largest = max(needs, key=needs.get)
    pack = pack_of(record(largest))
    process = machine.start(gpus=[HOPPER._replace(shared_bytes=needs[largest] - i) for i in (0, 1)])
    assert process.choices(pack, N, K, [1])[0].schedule == largest.name
    for choice in process.choices(pack, N, K, [1, 64, 4096], device=1):
        assert choice.origin == "modelled"
        assert shared_bytes(choice.kernel) < needs[largest]
