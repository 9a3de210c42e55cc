"""What each release stored, in a folder of its version, still opens whole."""

import json
import struct
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.parametrize(
    "release", sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda folder: folder.name
)


def test_a_checkpoint_keeps_its_values_devices_and_shared_storage(release):
    saved = torch.load(release / "checkpoint.pt")
    weight, row = saved["weight"], saved["row"]
    assert isinstance(weight, torch.nn.Parameter) and weight.device == torch.device("hpu:1")
    assert (weight.tolist(), row.tolist()) == ([[0, 1, 2], [3, 4, 5]], [3, 4, 5])
    assert row.data_ptr() == weight[1].data_ptr()
    assert (saved["half"].dtype, saved["half"].tolist()) == (torch.bfloat16, [1.5, -2])
    assert saved["sparse"].is_hpu and saved["sparse"].to_dense().tolist() == [[1, 0], [0, 1]]


def test_a_generator_goes_on_where_it_stopped(release):
    saved = json.loads((release / "generator.json").read_text())
    generator = torch.Generator("hpu").set_state(torch.tensor(saved["state"], dtype=torch.uint8))
    assert (
        (generator.initial_seed(), generator.get_offset())
        == struct.unpack("<QQ", bytes(saved["state"]))
        == (7, 4)
    )
    assert torch.randint(1000, (4,), device="hpu", generator=generator).tolist() == saved["next"]
