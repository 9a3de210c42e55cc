import pytest
import torch

from tests.examples import ROOT, blocks_of
from tests.support import run_python


@pytest.fixture
def recipe(tmp_path):
    """A directory that holds the accelerator that the manual gives."""
    (block,) = [each for each in blocks_of(ROOT / "docs" / "libraries.md") if each.file == "hpu_lightning.py"]
    (tmp_path / block.file).write_text(block.code)
    return str(tmp_path)


@pytest.mark.parametrize(("precision", "dtype"), [("32", "torch.float32"), ("bf16-mixed", "torch.bfloat16")])
def test_fit_on_one_device_matches_cpu(job, recipe, precision, dtype):
    (cpu,), (fake,) = (job("fit", device, "1", precision, PYTHONPATH=recipe) for device in ("cpu", "hpu"))
    assert fake["seen"] == ("hpu:0", dtype)
    torch.testing.assert_close(fake["values"], cpu["values"])


@pytest.mark.parametrize("ranks", [None, "in process"], ids=["its own launcher", "in process"])
def test_fit_with_ddp_matches_cpu(job, recipe, ranks):
    expected = job("fit", "cpu", "2", "32")
    actual = job("fit", "hpu", "2", "32", ranks=ranks, PYTHONPATH=recipe)
    assert [each["seen"][0] for each in actual] == ["hpu:0", "hpu:1"]
    assert [each["reported"] for each in actual] == [True, False]
    torch.testing.assert_close([each["values"] for each in actual], [each["values"] for each in expected])


@pytest.mark.parametrize("ranks", [None, "in process"], ids=["its own launcher", "in process"])
def test_ddp_on_gpus_needs_no_recipe(job, ranks):
    expected, actual = job("fit", "cpu", "2", "32"), job("fit", "cuda", "2", "32", ranks=ranks)
    assert [each["seen"][0] for each in actual] == ["cuda:0", "cuda:1"]
    torch.testing.assert_close([each["values"] for each in actual], [each["values"] for each in expected])


def test_ddp_on_gpus_in_16_bits_matches_cpu(job):
    expected = job("fit", "cpu", "2", "16-mixed")
    actual = job("fit", "cuda", "2", "16-mixed", ranks="in process")
    assert [each["seen"] for each in actual] == [("cuda:0", "torch.float16"), ("cuda:1", "torch.float16")]
    torch.testing.assert_close(actual[0]["values"], expected[0]["values"])


@pytest.mark.parametrize("first", ["import lightning", ""], ids=["imported before", "imported by a rank"])
def test_each_rank_knows_its_number_and_the_caller_stays_rank_zero(first):
    source = f"""
        import fakeaccel
        fakeaccel.install()
        {first}

        def number(rank=None):
            from lightning.pytorch.utilities import rank_zero_only
            return rank_zero_only.rank

        print(fakeaccel.spawn(number, nprocs=3, seed=1), number())
    """
    assert run_python(source).stdout == "[0, 1, 2] 0\n"


def test_the_manuals_examples(run_examples):
    run_examples("lightning")
