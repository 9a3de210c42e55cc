import pytest
import torch

from harness._inputs.opinfo import OPS, subject_of

DROPOUT = "nn.functional.dropout"


@pytest.mark.parametrize("in_place", [False, True])
def test_a_random_op_draws_from_the_callers_seed(in_place):
    subject = subject_of(DROPOUT, torch.float32, in_place=in_place)
    torch.manual_seed(1)
    expected = torch.nn.functional.dropout(torch.ones(64))
    torch.manual_seed(1)
    assert torch.equal(subject.fn(torch.ones(64)), expected)


def test_so_does_one_that_seeds_itself_through_another_function(monkeypatch):
    seeded = OPS[DROPOUT].op
    monkeypatch.setattr(OPS[DROPOUT], "op", lambda x: seeded(x))
    subject = subject_of(DROPOUT, torch.float32)
    torch.manual_seed(1)
    assert not torch.equal(subject.fn(torch.ones(64)), subject.fn(torch.ones(64)))


def test_torchs_own_use_of_the_op_stays_seeded_after_a_call_that_raises():
    with pytest.raises(ValueError, match="dropout probability"):
        subject_of(DROPOUT, torch.float32).fn(torch.ones(64), p=2)
    assert torch.equal(OPS[DROPOUT](torch.ones(64)), OPS[DROPOUT](torch.ones(64)))
