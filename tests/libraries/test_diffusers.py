import pytest
import torch

RESTS = {"whole": "cuda", "model": "cpu", "sequential": "meta", "groups": "cpu", "streamed groups": "cpu"}


@pytest.mark.parametrize("offloading", RESTS)
def test_a_pipeline_paints_cpus_image(job, offloading):
    cpu, fake = job("diffusion", "cpu")[0]["whole"], job("diffusion", "cuda")[0][offloading]
    assert (fake["ran on"], fake["rests on"]) == (["cuda"], RESTS[offloading])
    torch.testing.assert_close(fake["image"], cpu["image"])
