"""Sharding optimizer states, parameters and tensors across ranks."""

from __future__ import annotations

import unittest
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from harness._testing.suite import cases, on_ranks
from harness.suites._data_parallel import LEARNING_RATE, _DataParallel, batch, gradients_of, new_model, sgd
from harness.suites._ranks import contribution, reduced

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Sharding(_DataParallel):
    """ZeRO, FSDP and DTensor against one CPU process."""

    def _mesh(self, *shape: int) -> DeviceMesh:
        from torch.distributed.device_mesh import init_device_mesh

        names = ("outer", "inner") if shape else None
        return init_device_mesh(self.device.type, shape or (self.world_size,), mesh_dim_names=names)

    @on_ranks(2, 3, quick=[2])
    @cases(bucket_views=[False, True])
    def test_zero(self, bucket_views: bool) -> None:
        """`ZeroRedundancyOptimizer` trains to CPU's parameters."""
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model = self._ddp()
        options: Any = {"parameters_as_bucket_view": bucket_views, "lr": LEARNING_RATE, "momentum": 0.5}
        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **options)
        self._train(model, zero.step)
        self._check_trained(model.parameters())

    @on_ranks(2)
    def test_zero_consolidates(self) -> None:
        """Rank 0 collects the optimizer's state, which each rank sends as a saved file (pytorch#74738)."""
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model = self._ddp()
        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=LEARNING_RATE, momentum=0.5)
        gradients = [gradient.cpu().clone() for gradient in self._backward(model, 0)]
        zero.step()
        zero.consolidate_state_dict(to=0)
        if self.rank == 0:
            state = zero.state_dict()["state"]
            self.assert_close(
                [state[index]["momentum_buffer"].to(self.device) for index in range(4)], gradients
            )

    @on_ranks(2, 3, quick=[2])
    def test_fsdp(self) -> None:
        """`FullyShardedDataParallel` trains to CPU's parameters."""
        from torch.distributed.fsdp import FullyShardedDataParallel

        model = FullyShardedDataParallel(
            new_model().to(self.device), device_id=self.device, use_orig_params=True
        )
        self._train(model, sgd(model.parameters()).step)
        with FullyShardedDataParallel.summon_full_params(model, writeback=False):
            self._check_trained(parameter.clone() for parameter in model.parameters())

    def _require_mean(self) -> None:
        """Older gloo takes `ReduceOp.AVG` for a sum here, and says nothing."""
        if dist.get_backend() == "gloo":
            mean, ones = torch.empty(1), torch.ones(self.world_size)
            dist.reduce_scatter_tensor(mean, ones, op=dist.ReduceOp.AVG)
            if mean.item() != 1:
                raise unittest.SkipTest("a fault of torch: this gloo's reduce_scatter_tensor cannot average")

    def _fully_sharded(self, mesh: DeviceMesh) -> None:
        from torch.distributed.fsdp import fully_shard

        self._require_mean()
        model: Any = new_model().to(self.device)
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=mesh)
        self._train(model, sgd(model.parameters()).step)
        self._check_trained(parameter.full_tensor() for parameter in model.parameters())

    @on_ranks(2, 3, quick=[2])
    def test_fully_shard(self) -> None:
        """`fully_shard` trains to CPU's parameters."""
        self._fully_sharded(self._mesh())

    @on_ranks(4, quick=[])
    def test_hybrid_shard(self) -> None:
        """`fully_shard` on a 2 by 2 mesh, replicated and sharded, trains to CPU's parameters."""
        self._fully_sharded(self._mesh(2, 2))

    @on_ranks(2, 3, quick=[2])
    def test_dtensor_redistributes(self) -> None:
        """A DTensor keeps its values between sharded, replicated and partial placements."""
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

        mesh, whole = self._mesh(), contribution(0, (7, 5))
        rows = distribute_tensor(self._own_input((7, 5)), mesh, [Shard(0)])  # rank 0's values
        columns = rows.redistribute(mesh, [Shard(1)])
        parts = [rows.to_local(), columns.to_local(), columns.redistribute(mesh, [Replicate()]).to_local()]
        expected = [whole.chunk(self.world_size, dim)[self.rank] for dim in (0, 1)]
        self.assert_equal([part + 0 for part in parts], [*expected, whole])

        pending = DTensor.from_local(self._own_input((7, 5)), mesh, [Partial()])
        self.assert_equal(
            pending.redistribute(mesh, [Shard(0)]).full_tensor(), reduced("sum", self._all_inputs((7, 5)))
        )

    @on_ranks(2, 4, quick=[2])
    def test_tensor_parallel(self) -> None:
        """A model split by columns and rows gives CPU's output and gradients."""
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        model = parallelize_module(new_model().to(self.device), self._mesh(), plan)
        output = model(batch(0, 0).to(self.device))
        output.square().mean().backward()
        gradients = [parameter.grad.full_tensor() for parameter in model.parameters()]  # type: ignore[union-attr]
        self.assert_close(
            (output + 0, gradients), (new_model()(batch(0, 0)), gradients_of(new_model(), 0, 0)), slack=4
        )
