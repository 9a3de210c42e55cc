import json
import subprocess
import sys

import pytest
import torch

from fakeaccel import Profile
from fakeaccel._profiles import profile as profiles
from tests.libraries.conftest import LAUNCHERS

SMALL = profiles.encode(Profile("small", memory=9 * 2**19))


@pytest.mark.parametrize("ranks", [None, "torchrun", "in process"])
@pytest.mark.parametrize("device", ["hpu", "cuda"])
def test_training_saving_and_gathering_match_cpu(job, device, ranks):
    expected = job("accelerated", "cpu", ranks=ranks and "torchrun")
    actual = job("accelerated", device, ranks=ranks, gaudi=True)
    assert len(actual) == len(expected) == (2 if ranks else 1)
    for fake, cpu in zip(actual, expected, strict=True):
        assert (fake["device"], fake["ranks"]) == (device, len(actual))
        torch.testing.assert_close(fake["values"], cpu["values"])


@pytest.mark.parametrize(
    ("name", "device_map"),
    [
        # accelerate takes every bare index on a Gaudi for the current device, so there each is named in full.
        ("hpu", {str(layer): f"hpu:{layer // 3}" for layer in range(6)}),
        ("acme", "auto"),
    ],
    ids=["given", "auto"],
)
def test_a_model_too_large_for_one_device_runs_on_two(job, name, device_map):
    (cpu,) = job("device_map", "cpu", json.dumps({"": "cpu"}))
    variable = f"name={name},device_count=2,profile={SMALL}"
    (fake,) = job("device_map", name, json.dumps(device_map), gaudi=name == "hpu", FAKEACCEL=variable)
    assert not fake["fits on one"]
    assert fake["places"] == [f"{name}:0", f"{name}:1"]
    torch.testing.assert_close(fake["output"], cpu["output"])


@pytest.mark.parametrize(
    ("script", "ranks"),
    [
        ("test_script", "torchrun"),
        *((f"test_{each}", "in process") for each in ("script", "ops", "sync", "distributed_data_loop")),
    ],
)
def test_its_own_multi_gpu_scripts_pass(script, ranks, tmp_path):
    runner = [sys.executable, "-m", "fakeaccel", "run", "--cuda", "--device-count=2", *LAUNCHERS[ranks]]
    command = [*runner, "-m", f"accelerate.test_utils.scripts.{script}"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_manuals_examples(run_examples):
    run_examples("accelerate")
