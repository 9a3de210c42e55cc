import pytest
import torch

import harness


def test_a_suite_is_named_for_its_first_public_class():
    class _Base(harness.Suite):
        pass

    class DmaEngine(_Base):
        pass

    class Ours(DmaEngine):
        pass

    assert [each.name for each in (harness.Suite, _Base, DmaEngine, Ours)] == [
        "",
        "",
        "dma_engine",
        "dma_engine",
    ]


def test_a_difference_is_named_by_its_place_in_the_result(fake):
    actual = {"grads": [torch.ones(1, device=fake.device), torch.zeros(1, device=fake.device)]}
    with pytest.raises(AssertionError, match=r"the result\['grads'\]\[1\] differs in 1 of 1 elements"):
        harness.Suite(fake).assert_close(actual, {"grads": [[1], [1]]})


def test_a_result_on_cpu_is_refused(fake):
    with pytest.raises(AssertionError, match="the result is on cpu, not on hpu:0"):
        harness.Suite(fake).assert_equal(torch.ones(1), [1])
