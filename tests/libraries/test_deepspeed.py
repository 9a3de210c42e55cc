import pytest
import torch


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("ranks", ["torchrun", "in process"])
@pytest.mark.parametrize("device", ["hpu", "cuda"])
def test_zero_on_two_ranks_matches_cpu(job, device, ranks, stage):
    (expected,) = job("zero", "cpu")
    first, second = job("zero", device, ranks=ranks, gaudi=True)
    torch.testing.assert_close([first[stage], second[stage]], [expected, expected])


def test_the_manuals_examples(run_examples):
    run_examples("deepspeed")
