"""What particular ops count as reading and writing."""

import concurrent.futures
import contextlib

import pytest
import torch
from torch import nn

from fakeaccel import StreamRaceError


def races(expected):
    return pytest.raises(StreamRaceError) if expected else contextlib.nullcontext()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("op", [torch.native_batch_norm, torch._native_batch_norm_legit])
def test_batch_norm_writes_its_statistics_only_in_training(ready, side, op, training):
    arguments = ready(2, 3), None, None, ready(3), ready(3), training, 0.1, 1e-5
    op(*arguments)
    with races(training), side:
        op(*arguments)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
def test_a_fused_optimizer_writes_gradients_only_to_unscale_them(ready, side, kind, scaled):
    weight = ready(3).requires_grad_()
    weight.grad, optimizer = ready(3), kind([weight], fused=True)
    if scaled:
        optimizer.grad_scale, optimizer.found_inf = ready(), ready() - 1
    optimizer.step()
    with races(scaled), side:
        weight.grad.norm()
    with races(True), side:
        weight.norm()


@pytest.mark.parametrize("first", ["write", "read"])
def test_an_index_op_does_not_hide_the_access_before_it(ready, side, first):
    table, index = ready(8), ready(1, dtype=torch.int64)
    if first == "write":
        table.fill_(2)
        table[index] = 3
    else:
        table.sum()
        table[index]
    with races(True), side:
        table[4:].zero_()


def test_backward_may_follow_a_forward_that_another_thread_ran_on_a_side_stream(device, ready, main, side):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)).to(device)
    batch = ready(2, 4)

    def forward():
        with side:
            return model(batch).sum()

    losses = []
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for _ in range(3):
            losses.append(pool.submit(forward).result())
            losses[-1].backward()
    assert model[2].bias.grad.item() == 6


def test_a_thread_that_only_uploads_excuses_no_backward_pass(ready, side):
    def upload():
        with side:
            return ready(3) * 2

    weight = ready(3).requires_grad_()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        batch = pool.submit(upload).result()
    weight.sum().backward()
    with races(True):
        batch.sum()
