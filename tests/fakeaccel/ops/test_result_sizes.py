"""A result that cannot fit is refused before it is computed."""

import pytest
import torch
from torch.nn import functional as F

import fakeaccel

SIDE = 2**13  # its square in float32 is 256 MiB

TOO_LARGE = {
    "broadcast": lambda column: column - column.T,
    "comparison": lambda column: column < column.T,
    "out": lambda column: torch.add(column, column.T, out=column.new_empty(0)),
    "contiguous": lambda column: column.expand(SIDE, SIDE).contiguous(),
    "cast": lambda column: column.expand(SIDE, SIDE).half(),
    "upload": lambda column: torch.ones(1).expand(SIDE, SIDE).to(column.device),
    "softmax": lambda column: column.expand(SIDE, SIDE).softmax(0),
    "mm": lambda column: column @ column.T,
    "bmm": lambda column: column[None] @ column.T[None],
    "linear": lambda column: F.linear(column, column, column[:, 0]),
    "cdist": lambda column: torch.cdist(column, column, p=1),
    "embedding": lambda column: F.embedding(column.new_zeros(SIDE, dtype=torch.long), column.T),
    "index": lambda column: column.T[column.new_zeros(SIDE, dtype=torch.long)],
    "interpolate": lambda column: F.interpolate(column[None, None], size=(SIDE, SIDE)),
    "pad": lambda column: F.pad(column[None], (0, SIDE), mode="replicate"),
    "convolution": lambda column: F.conv1d(column.T, column[..., None]),
    "arange": lambda column: torch.arange(SIDE**2, device=column.device),
    "cat": lambda column: torch.cat([column] * SIDE),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_the_host_never_holds_it(device, name):
    column = torch.ones(SIDE, 1, device=device)
    with (
        torch.autograd.profiler.profile(profile_memory=True) as record,
        fakeaccel.configure(memory=2**22),
        pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"),
    ):
        TOO_LARGE[name](column)
    sizes = [each.nbytes() for each in record.kineto_results.events() if each.name() == "[memory]"]
    assert max(sizes, default=0) < SIDE**2


def test_what_just_fits_is_computed(device):
    column = torch.ones(2**11, 1, device=device)
    free, total = torch.hpu.mem_get_info()  # which counts what earlier tests' ranks have left
    with fakeaccel.configure(memory=total - free + 2**24 + 64):
        for square in (torch.sub, torch.mm):
            assert square(column, column.T).shape == (2**11, 2**11)
        out = column.new_empty(2**11, 2**11)
        assert torch.mm(column, column.T, out=out)[5, 5].item() == 1
        assert column.expand(2**11, 2**13).sum().item() == 2**24


def test_a_wrong_call_gets_its_own_error(device):
    column = torch.ones(SIDE, 2, device=device)
    with fakeaccel.configure(memory=2**22):
        for call in (
            lambda: column + column.T,
            lambda: column @ column,
            lambda: torch.cdist(column, column.T),
        ):
            with pytest.raises(RuntimeError) as caught:
                call()
            assert not isinstance(caught.value, torch.OutOfMemoryError)
