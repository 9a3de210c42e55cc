import dataclasses
import os

import pytest
import torch

import fakeaccel
from fakeaccel import Profile
from tests.support import run_python

UNINITIALISED = {
    "empty": lambda dtype: torch.empty(4, dtype=dtype, device="hpu"),
    "empty_like": lambda dtype: torch.empty_like(torch.zeros(4, dtype=dtype, device="hpu")),
    "empty_strided": lambda dtype: torch.empty_strided((2, 2), (1, 3), dtype=dtype, device="hpu:1"),
    "new_empty": lambda dtype: torch.zeros(1, dtype=dtype, device="hpu").new_empty(4),
    "resize": lambda dtype: torch.zeros(1, dtype=dtype, device="hpu").resize_(4)[1:],
    "to_empty": lambda dtype: torch.nn.ParameterList(
        [torch.nn.Parameter(torch.zeros(2, dtype=dtype), False)]
    ).to_empty(device="hpu")[0],
}


@pytest.mark.parametrize("make", UNINITIALISED.values(), ids=UNINITIALISED)
def test_uninitialised_memory_holds_poison(make):
    for dtype in (torch.float32, torch.bfloat16, torch.complex64):
        assert make(dtype).isnan().all()
    assert (make(torch.int32) == 0x5A5A5A5A).all()
    assert make(torch.bool).all()


def test_poison_can_be_switched_off(monkeypatch, device):
    poisoned = []
    monkeypatch.setattr("fakeaccel._machine.storages.poison", lambda *arguments: poisoned.append(arguments))
    with fakeaccel.configure(poison=False):
        torch.empty(4, device=device)
    assert not poisoned
    torch.empty(4, device=device)
    assert poisoned


def capacity():
    return torch.hpu.mem_get_info()[1]


def test_an_inner_block_keeps_what_it_leaves_out():
    original = capacity()
    with fakeaccel.configure(memory=2**30):
        with fakeaccel.configure(profile="mps"):
            assert capacity() == 2**30
        torch.ones(1, dtype=torch.float64, device="hpu")
    assert capacity() == original


def test_blocks_may_end_in_any_order():
    original, exported = capacity(), os.environ["FAKEACCEL"]
    first, second = fakeaccel.configure(memory=2**30), fakeaccel.configure(memory=2**31)
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert capacity() == 2**31
    second.__exit__(None, None, None)
    assert (capacity(), os.environ["FAKEACCEL"]) == (original, exported)


def test_an_error_ends_the_block():
    original = capacity()
    with pytest.raises(KeyError), fakeaccel.configure(memory=2**30):
        raise KeyError
    assert capacity() == original


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"memory": "1G"}, "whole number of bytes"),
        ({"memory": 0}, "whole number of bytes"),
        ({"memory": True}, "whole number of bytes"),
        ({"races": "no"}, "races must be True or False"),
        ({"poison": 0}, "poison must be True or False"),
        ({"profile": "tpu"}, "choose from generic, cuda, gaudi2, mps"),
        ({"profile": "custom1:xyz"}, "damaged"),
    ],
)
def test_a_wrong_value_is_refused(options, words):
    with pytest.raises(fakeaccel.FakeAccelError, match=words), fakeaccel.configure(**options):
        pass


def test_a_child_process_has_the_same_configuration():
    profile = dataclasses.replace(Profile.named("gaudi2"), name="acme, rev=2", missing_ops={"cumsum"})
    with fakeaccel.configure(profile=profile, memory=2**20, races=False):
        exported = os.environ["FAKEACCEL"]
    program = """
        import pytest, torch
        x = torch.ones(2, device="hpu")
        assert torch.hpu.mem_get_info()[1] == 2**20
        assert x.to("cpu", non_blocking=True).tolist() == [1, 1]
        assert (x.double() + 1e-12).tolist() == [1, 1]
        with pytest.raises(RuntimeError, match="no `cumsum` under the 'acme, rev=2' profile"):
            x.cumsum(0)
    """
    run_python(program, env={"FAKEACCEL": exported})


@pytest.mark.parametrize(
    "block",
    [fakeaccel.configure, fakeaccel.trace, fakeaccel.forbid_sync, fakeaccel.forbid_leaks],
    ids=lambda block: block.__name__,
)
def test_a_block_needs_the_device(monkeypatch, block):
    monkeypatch.setattr("fakeaccel._machine.state.machine.installed", False)
    with pytest.raises(fakeaccel.FakeAccelError, match=r"call fakeaccel.install\(\) first"), block():
        pass


def test_a_block_that_is_never_entered_warns():
    with pytest.warns(RuntimeWarning, match="configure.* does nothing outside a `with`") as caught:
        fakeaccel.configure(memory=2**30)
    assert caught[0].filename == __file__


def test_a_block_is_also_a_decorator():
    decorated = fakeaccel.configure(memory=2**30)(capacity)
    assert decorated() == decorated() == 2**30 != capacity()
