import os

import pytest

from harness._ranks.pool import RankPool
from harness._ranks.server import in_rank
from tests.harness.command import VENDORS, outcomes, results_in, run


def prepare():
    os.environ["PREPARED"] = "yes"


def reset(rank):
    if os.environ.get("BROKEN"):
        raise RuntimeError("cannot be reset")


def describe(rank):
    return os.environ["PREPARED"], os.environ["RANK"], in_rank()


def pid(rank):
    return os.getpid()


def fail(rank, broken):
    os.environ["BROKEN"] = broken
    raise ValueError("on purpose")


@pytest.fixture
def pool():
    pool = RankPool(prepare, reset)
    yield pool
    pool.stop()


def test_ranks_are_prepared_and_answer_in_order(pool):
    assert pool.spawn(describe, (), 2) == [("yes", "0", True), ("yes", "1", True)]
    assert not in_rank()


@pytest.mark.parametrize(("broken", "kept"), [("", True), ("yes", False)])
def test_after_a_failure_a_rank_is_kept_only_if_it_can_be_reset(pool, broken, kept):
    before = pool.spawn(pid, (), 1)
    with pytest.raises(ValueError, match="on purpose"):
        pool.spawn(fail, (broken,), 1)
    assert (pool.spawn(pid, (), 1) == before) is kept


def test_ranks_are_processes_that_are_reused_and_whose_death_costs_one_test(tmp_path):
    arguments = f"{VENDORS}:Plain", "--id", "ranks/*", "--timeout", "3", "--json", tmp_path / "out.json"
    run(*arguments, env={"NOTES": str(tmp_path)})
    results = results_in(tmp_path / "out.json")

    assert list(outcomes(results).values()) == ["failed", "passed", "crashed", "timed_out"]
    assert "in test_fails" in results["ranks/fails/2_ranks"]["details"]
    assert results["ranks/crashes/2_ranks"]["message"] == "RankCrashed: rank 1 died with exit code -6"
    assert "in test_crashes" in results["ranks/crashes/2_ranks"]["details"]
    assert "in test_hangs" in results["ranks/hangs/1_ranks"]["details"]
    first, second = (
        [(tmp_path / f"{name}.{rank}").read_text() for rank in (0, 1)] for name in ("first", "second")
    )
    assert first == second
    assert first[0] != first[1]
    assert first[0].endswith(" 127.0.0.1")
