"""Whatever a test raises costs that test alone."""

import pytest

from tests.harness.command import VENDORS, outcomes, results_in, run


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    path = tmp_path_factory.mktemp("strange") / "out.json"
    done = run(f"{VENDORS}:Strange", "--id", "odd/*", "--max-crashes", "0", "--json", path)
    assert len(done.stdout) < 20_000
    return results_in(path)


def test_each_is_recorded_and_the_run_goes_on(results):
    found = outcomes(results)
    assert (found.pop("known_exit"), found.pop("last")) == ("known_gap", "passed")
    assert set(found.values()) == {"failed"}


def test_a_long_message_is_cut_and_the_stack_kept(results):
    assert len(results["odd/long"]["message"]) < 2000
    assert "in test_long" in results["odd/long"]["details"]


def test_addresses_do_not_split_a_cause(results):
    assert results["odd/address/0x7f5aeb874ad0"]["cause"] == results["odd/address/0x7f11cd003be0"]["cause"]


def test_a_failure_stands_if_the_search_for_its_cause_dies(results):
    assert results["odd/dies_when_replayed"]["message"] == "AssertionError: the real symptom"


def test_a_fault_on_cpu_is_not_blamed_on_the_device(results):
    assert results["odd/reference"]["cause"].startswith("computing the reference on CPU failed")


def test_a_load_that_raises_shows_where():
    done = run(f"{VENDORS}:RaisesLoading")
    assert (done.returncode, done.stderr.count("Traceback")) == (2, 1)
    assert "in register_kernels" in done.stderr
