"""From results to winners."""

import random

import pytest

from precast_build.errors import BuildError
from precast_build.tune import steps
from precast_build.tune.database import read_database
from precast_build.tune.merge import TIE, pick_winners
from support.tuning import line, record


def timed(name, microseconds, **changes):
    return record(schedule=name, source=name, microseconds=microseconds, **changes)


@pytest.fixture
def merge(tmp_path):
    def merge(*texts):
        paths = [tmp_path / f"{number}.jsonl" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        steps.merge(paths, tmp_path / "database")
        return read_database(tmp_path / "database")

    return merge


def test_the_fastest_wins_on_each_card_and_problem():
    winners = [timed("b", 5), timed("a", 7, m=2), timed("a", 50, gpu="Other")]
    losers = [timed("a", 6), timed("b", 9, m=2), timed("b", 5.5, split=2)]
    assert pick_winners(losers + winners) == sorted(winners)


def test_a_kernel_that_is_needed_anyway_wins_a_tie_and_no_more():
    needed, fastest = timed("a", 1, m=2), timed("b", 100)
    close, beyond = timed("a", 100 * TIE - 0.01), timed("a", 100 * TIE + 0.01)
    assert pick_winners([needed, fastest, close]) == [close, needed]
    assert pick_winners([needed, fastest, beyond]) == [fastest, needed]


@pytest.mark.parametrize("seed", range(5))
def test_winners_are_near_the_best_in_any_order(seed):
    generator = random.Random(seed)
    results = [
        timed(name, generator.choice([100, 100, 100.5, 101, 103, 150]), m=m, split=split)
        for m in range(1, 13)
        for name in generator.sample("abcdefgh", 4)
        for split in (1, 2)
    ]
    winners = pick_winners(results)
    assert [winner.m for winner in winners] == list(range(1, 13))
    for winner in winners:
        assert winner in results
        assert winner.microseconds <= TIE * min(r.microseconds for r in results if r.m == winner.m)
    for _ in range(5):
        assert pick_winners(generator.sample(results, len(results))) == winners


def test_a_candidate_that_failed_once_never_wins(merge):
    good, failed = line(timed("a", 1)) + line(timed("b", 9)), line(timed("a", 0), error="wrong")
    assert merge(good, failed) == merge(failed, good) == [timed("b", 9)]


def test_a_line_that_was_cut_short_is_left_out(merge):
    assert merge(line(timed("b", 9)) + line(timed("a", 1))[:-9]) == [timed("b", 9)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"no timed candidate \(0 were rejected\)"),
        (line(timed("a", 1), error="wrong"), r"no timed candidate \(1 were rejected\)"),
        ("version = 1\n", "0.jsonl, line 1: .*pass files from `precast measure`"),
        (line(timed("a", 1, format="../x")), "0.jsonl, line 1: the format '../x' is unknown"),
    ],
    ids=["empty", "all rejected", "not results", "unknown format"],
)
def test_useless_results_write_nothing(merge, tmp_path, text, message):
    with pytest.raises(BuildError, match=message):
        merge(text)
    assert not (tmp_path / "database").exists()
