import json

import pytest
import torch

from fakeaccel import Profile
from fakeaccel._profiles import profile as profiles

SMALL = profiles.encode(Profile("small", memory=9 * 2**19))


@pytest.mark.parametrize("ranks", [None, "torchrun", "in process"])
def test_training_saving_and_gathering_match_cpu(job, ranks):
    expected = job("accelerator", "cpu", ranks=ranks and "torchrun")
    actual = job("accelerator", "hpu", ranks=ranks, gaudi=True)
    assert len(actual) == len(expected) == (2 if ranks else 1)
    for fake, cpu in zip(actual, expected, strict=True):
        assert (fake["device"], fake["ranks"]) == ("hpu", len(actual))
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


def test_the_manuals_examples(run_examples):
    run_examples("accelerate")
