"""DistributedDataParallel."""

from __future__ import annotations

import copy
import pickle
from typing import Any

import torch
from torch import nn

from harness._testing.suite import cases, on_ranks
from harness.suites._data_parallel import _DataParallel, batch, loss_of, mean_gradients, new_model, sgd

_OPTIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "small_buckets": {"bucket_cap_mb": 1e-4},
    "bucket_views": {"gradient_as_bucket_view": True},
    "static_graph": {"static_graph": True},
}


class _Branching(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.used, self.unused = new_model(), new_model()

    def forward(self, inputs: torch.Tensor) -> object:
        return self.used(inputs)


class DDP(_DataParallel):
    """DDP trains as one CPU process does on all the ranks' batches."""

    @on_ranks(2, 4, quick=[2])
    @cases(options=_OPTIONS)
    def test_trains(self, options: str) -> None:
        """Training gives CPU's parameters, with each kind of bucket and with a static graph."""
        model = self._ddp(**_OPTIONS[options])
        self._train(model, sgd(model.parameters()).step)
        self._check_trained(model.parameters())

    @on_ranks(2)
    def test_starts_from_rank_zero(self) -> None:
        """Wrapping a model gives every rank the parameters and buffers of rank 0."""
        model = new_model()
        model.register_buffer("count", torch.tensor([self.rank + 2**40 + 1]))
        for parameter in model.parameters():
            parameter.data += self.rank
        self._ddp(model)
        self.assert_equal(
            (list(model.parameters()), model.count), (list(new_model().parameters()), [2**40 + 1])
        )

    @on_ranks(2)
    def test_unused_parameters(self) -> None:
        """With `find_unused_parameters`, used parameters are averaged and the others get no gradient."""
        model = self._ddp(_Branching(), find_unused_parameters=True)
        for step in range(2):
            expected = mean_gradients(new_model(), range(self.world_size), step)
            self.assert_close(self._backward(model, step), [*expected, None, None, None, None], slack=4)

    @on_ranks(2)
    def test_no_sync(self) -> None:
        """Gradients accumulate under `no_sync`, and are averaged by the next backward pass."""
        model = self._ddp()
        with model.no_sync():
            self._backward(model, 0)
        loss_of(model, self.rank, 1, self.device).backward()
        steps = [mean_gradients(new_model(), range(self.world_size), step) for step in range(2)]
        expected = [first + second for first, second in zip(*steps, strict=True)]
        self.assert_close([parameter.grad for parameter in model.parameters()], expected, slack=4)

    @on_ranks(2, 4, quick=[2])
    @cases(way=["pickle", "deepcopy"], hook=["none", "allreduce"])
    def test_copy_trains_on(self, way: str, hook: str) -> None:
        """A pickled or deep-copied model goes on training, and leaves the original unchanged."""
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        model = self._ddp()
        if hook != "none":
            model.register_comm_hook(None, allreduce_hook)
        optimizer = sgd(model.parameters())
        self._train(model, optimizer.step, [0])
        twin = pickle.loads(pickle.dumps(model)) if way == "pickle" else copy.deepcopy(model)
        resumed = sgd(twin.parameters())
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        self._train(twin, resumed.step, [1, 2])
        self._check_trained(twin.parameters())
        self._check_trained(model.parameters(), [0])

    @on_ranks(2)
    def test_sync_batch_norm(self) -> None:
        """`SyncBatchNorm` gives the outputs, gradients and statistics of one norm over all the batches."""
        self.require("sync_batch_norm")
        plain, synced = nn.BatchNorm1d(12), nn.SyncBatchNorm(12).to(self.device)
        everything = torch.cat([batch(rank, 0) for rank in range(self.world_size)]).requires_grad_()
        mine = batch(self.rank, 0).to(self.device).requires_grad_()
        expected, actual = plain(everything), synced(mine)
        for output in (expected, actual):
            output.pow(3).sum().backward()
        assert everything.grad is not None
        self.assert_close(
            (actual, mine.grad, synced.state_dict()),
            (expected.split(4)[self.rank], everything.grad.split(4)[self.rank], plain.state_dict()),
            slack=20,
        )
