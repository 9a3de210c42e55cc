import pytest
import torch

import fakeaccel


@pytest.mark.parametrize(
    ("profile", "gigabytes"), [("t4", 320), ("a100", 2039), ("rtx4090", 1008), ("h100", 3350)]
)
def test_the_memory_has_the_bandwidth_of_the_data_sheet(profile, gigabytes):
    """transformers computes it like this, to choose how to run a mixture of experts."""
    with fakeaccel.configure(profile=profile):
        gpu = torch.cuda.get_device_properties()
    bandwidth = 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8
    assert bandwidth == pytest.approx(gigabytes * 1e9, rel=0.001)
