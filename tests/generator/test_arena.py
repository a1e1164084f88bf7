"""The arena's plan keeps live buffers apart at every size, and is tight at the usual ones."""

import itertools
import random

import pytest

from precast_build.commands.compiling.arena import Lifetime, plan_arena


def spans_of(plan, sizes):
    """As the dispatcher places them."""
    spans = {}
    for name, below in plan.items():
        start = -(-max((spans[other][1] for other in below), default=0) // 256) * 256
        spans[name] = start, start + sizes[name]
    return spans


def random_lifetimes(generator, count):
    lengths = [generator.choice([1, 1, 1, 2, 3, 9]) for _ in range(count)]
    return {
        f"v{first}": Lifetime(first, first + length, 256 * generator.choice([0, 1, 16, 64, 64]))
        for first, length in enumerate(lengths)
    }


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_are_alive_together_never_overlap(seed):
    generator = random.Random(seed)
    lifetimes = random_lifetimes(generator, 60)
    plan = plan_arena(lifetimes)
    spans = spans_of(plan, {name: generator.randrange(1, 10**6) for name in lifetimes})
    for one, other in itertools.combinations(lifetimes, 2):
        if lifetimes[other].first <= lifetimes[one].last:
            assert spans[one][1] <= spans[other][0] or spans[other][1] <= spans[one][0]


@pytest.mark.parametrize("seed", range(20))
def test_it_needs_little_more_than_is_ever_alive(seed):
    lifetimes = random_lifetimes(random.Random(seed), 60)
    spans = spans_of(plan_arena(lifetimes), {name: item.size for name, item in lifetimes.items()})
    alive = max(
        sum(size for first, last, size in lifetimes.values() if first <= moment <= last)
        for moment in range(70)
    )
    assert alive <= max(end for _, end in spans.values()) <= 1.35 * alive


def test_a_long_models_plan_grows_with_its_length():
    plan = plan_arena(random_lifetimes(random.Random(0), 20_000))
    assert sum(map(len, plan.values())) < 4 * len(plan)
