import gc

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

import fakeaccel


@pytest.fixture
def x(device):
    return torch.ones(4, device=device)


def outcomes(action, error, times=4):
    """Whether each of several attempts went well."""
    results = []
    for _ in range(times):
        try:
            action()
            results.append(True)
        except error:
            results.append(False)
    return results


@pytest.mark.parametrize("op", [None, "add"])
def test_out_of_memory_strikes_the_nth_allocation_once(x, op):
    gc.collect()  # or what an earlier test has left may be freed in between
    before = torch.hpu.memory_allocated()
    with fakeaccel.inject("out_of_memory", op=op, after=2):
        assert outcomes(lambda: x + x, torch.OutOfMemoryError) == [True, True, False, True]
    assert torch.hpu.memory_allocated() == before


def test_an_injected_out_of_memory_reads_like_a_real_one(x):
    with fakeaccel.inject("out_of_memory"), pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        x.new_empty(0)  # no allocation
        x.new_empty(1)


def test_a_kernel_that_fails_writes_nothing(x):
    with fakeaccel.inject("kernel_error", op="aten::add_", after=1):
        x.mul_(1)
        assert outcomes(lambda: x.add_(1), torch.AcceleratorError) == [True, False, True, True]
    assert x.tolist() == [4] * 4


def test_nan_comes_from_the_named_op_once(x):
    with fakeaccel.inject("nan", op="mul", after=1):
        x.long() * 2  # cannot hold one, so it does not count
        assert [(x * 2).isnan().all().item() for _ in range(3)] == [False, True, False]
    assert x.tolist() == [1] * 4


def test_an_op_is_known_without_its_leading_underscore(x):
    with fakeaccel.inject("nan", op="softmax"):
        assert x.softmax(0).isnan().all()


def test_a_gradient_scaler_skips_the_step_that_got_nan(device):
    model = nn.Linear(2, 1, bias=False).to(device)
    nn.init.zeros_(model.weight)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1), torch.amp.GradScaler(device)
    with fakeaccel.inject("nan", op="mm", after=3):  # the second backward
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(1, 2, device=device)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert model.weight.tolist() == [[-2, -2]]
    assert scaler.get_scale() == 2**15


def test_a_lost_device_stays_lost_until_the_block_ends(x):
    with fakeaccel.inject("device_lost", after=1):
        x.add_(1)
        for action in (lambda: x.add_(1), x.cpu, torch.hpu.synchronize, lambda: x.new_empty(1)):
            with pytest.raises(torch.AcceleratorError, match="hpu:0 is lost"):
                action()
        assert torch.ones(1, device="hpu:1").item() == 1
    assert x.tolist() == [2] * 4


def test_a_fault_that_never_strikes_is_an_error(x, message):
    with pytest.raises(fakeaccel.FakeAccelError) as caught, fakeaccel.inject("nan", op="matmul"):
        x.softmax(0) @ x
    assert_expected_inline(
        message(caught),
        """inject('nan', op='matmul') never struck: 0 matching activities ran. These ran in the block: _softmax, dot""",
    )
    with pytest.raises(fakeaccel.FakeAccelError) as caught, fakeaccel.inject("kernel_error", after=5):
        x.sum()
    assert_expected_inline(
        message(caught), """inject('kernel_error', after=5) never struck: 1 matching activity ran."""
    )


@pytest.mark.parametrize(("fault", "options"), [("dead_rank", {"op": "sum"}), ("kernel_error", {"rank": 1})])
def test_a_fault_of_a_rank_never_strikes_without_ranks(x, fault, options):
    with pytest.raises(fakeaccel.FakeAccelError, match="never struck"), fakeaccel.inject(fault, **options):
        x.sum()


def test_another_error_is_not_hidden():
    with pytest.raises(KeyError), fakeaccel.inject("nan"):
        raise KeyError


@pytest.mark.parametrize(
    ("fault", "options", "words"),
    [
        ("oom", {}, "choose from out_of_memory, kernel_error"),
        ("nan", {"after": -1}, "after must be a whole number"),
        ("nan", {"rank": "0"}, "rank must be a whole number"),
        ("nan", {"op": 3}, "given by its name"),
    ],
)
def test_a_wrong_argument_is_refused(fault, options, words):
    with pytest.raises(ValueError, match=words), fakeaccel.inject(fault, **options):
        pass
