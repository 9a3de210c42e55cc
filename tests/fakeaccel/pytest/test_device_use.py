TESTS = """
import pytest, torch

def test_on_the_cpu():
    assert torch.ones(1).item() == 1

def test_on_the_device(device):
    assert torch.ones(1, device=device).item() == 1

def test_skipped(device):
    pytest.skip("so it has not run")
"""


def test_the_count_reaches_the_summary_from_workers(pytester):
    pytester.makepyfile(TESTS)
    result = pytester.runpytest_subprocess("--fakeaccel", "--fakeaccel-require-use", "-n", "1")
    result.stdout.fnmatch_lines(["fakeaccel: 1 of 2 tests used the device"])
    assert result.ret == 0


def test_a_run_that_never_used_the_device_warns_or_fails(pytester):
    pytester.makepyfile(TESTS)
    for options, level, status in (((), "warning", 0), (("--fakeaccel-require-use",), "error", 1)):
        result = pytester.runpytest_subprocess("--fakeaccel", *options, "-k", "on_the_cpu")
        result.stdout.fnmatch_lines([f"fakeaccel: {level}: 0 of 1 test used the device*"])
        assert result.ret == status
