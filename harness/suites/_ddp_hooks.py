"""DDP's communication hooks on a device that is not CUDA (pytorch#114730).

This module has no `from __future__ import annotations`: DDP checks a hook's annotations as objects.
"""

import importlib
import unittest
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from harness._testing.compare import check_metadata, check_values
from harness._testing.suite import cases, expect, on_ranks
from harness._vendor.tolerances import Tolerance
from harness.suites._cuda_trap import cuda_trapped
from harness.suites._data_parallel import (
    LEARNING_RATE,
    STEPS,
    _DataParallel,
    gradients_of,
    mean_gradients,
    new_model,
    trained_on_cpu,
)

# Those that only stand in for the averaging, with their own error as a share of the largest gradient.
_AVERAGING = {
    "allreduce": 0.0,
    "user": 0.0,
    "builtin_allreduce": 0.0,
    "fp16_compress": 2**-8,
    "fp16_wrapper": 2**-8,
    "bf16_compress": 2**-5,
    "bf16_wrapper": 2**-5,
    "renamed_bf16_compress": 2**-5,
    "renamed_bf16_wrapper": 2**-5,
    "quantize_per_tensor": 2**-6,
    "quantize_per_channel": 2**-6,
}
_OPTIMIZING = ("optimizer_overlap", "optimizer_in_backward", "zero_step", "zero_step_interleaved")
_HOOKS = (*_AVERAGING, "powerSGD", "batched_powerSGD", "post_localSGD", "noop", *_OPTIMIZING)


def _hooks(module: str) -> ModuleType:
    return importlib.import_module(f"torch.distributed.algorithms.ddp_comm_hooks.{module}")


def _users_hook(state: int, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:  # type: ignore[name-defined]
    work: Any = dist.all_reduce(bucket.buffer(), async_op=True)
    return work.get_future().then(lambda done: done.value()[0] / state)  # type: ignore[no-any-return]


def _averaging_hook(name: str) -> Callable[..., torch.futures.Future[torch.Tensor]]:
    default = _hooks("default_hooks")
    if name.startswith("renamed_"):  # DDP refuses these by their names alone, so the arithmetic can be tested
        hook = _averaging_hook(name.removeprefix("renamed_"))
        return lambda state, bucket: hook(state, bucket)
    if name.startswith("quantize"):
        return getattr(_hooks("quantization_hooks"), f"quantization_per{name.rpartition('_')[2]}_hook")  # type: ignore[no-any-return]
    if name.endswith("_wrapper"):
        return getattr(default, name.replace("_", "_compress_"))(default.allreduce_hook)  # type: ignore[no-any-return]
    return getattr(default, f"{name}_hook")  # type: ignore[no-any-return]


class DDPHooks(_DataParallel):
    """Each hook gives the gradients that arithmetic does, and gets to them without `torch.cuda`."""

    name = "ddp_hooks"

    @on_ranks(2, 4, quick=[2])
    @cases(hook=_HOOKS)
    def test_gradients(self, hook: str) -> None:
        """Each hook gives the gradients or parameters that CPU computes, within the hook's own error."""
        self._run(hook)

    @on_ranks(2, 4, quick=[2])
    @cases(hook=_HOOKS)
    def test_without_cuda(self, hook: str) -> None:
        """On a machine that also has a GPU, a hook must still reach streams through the device's module."""
        if self.device.type == "cuda":
            raise unittest.SkipTest("the device is CUDA")
        with cuda_trapped() as calls:
            self._run(hook)
        expect(not calls, f"the hook called {', '.join(sorted(calls))}")

    def _run(self, hook: str) -> None:
        self.require(
            *[dtype for word, dtype in [("fp16", torch.float16), ("bf16", torch.bfloat16)] if word in hook]
        )
        if hook in _AVERAGING:
            self._averaging(hook)
        elif hook in _OPTIMIZING:
            self.require("optimizer_overlap")
            self._zero(hook) if hook.startswith("zero") else self._optimizer_overlap(hook)
        elif hook.endswith("powerSGD"):
            self._power_sgd(hook)
        elif hook == "post_localSGD":
            self._post_local_sgd()
        else:
            model = self._ddp()
            model.register_comm_hook(None, _hooks("debugging_hooks").noop_hook)
            self.assert_close(self._backward(model, 0), gradients_of(new_model(), self.rank, 0), slack=4)

    def _check_mean(self, actual: list[torch.Tensor], step: int, error: float = 0.0) -> None:
        ranks = range(self.world_size)
        largest = max(
            float(each.abs().max()) for rank in ranks for each in gradients_of(new_model(), rank, step)
        )
        tolerance = (
            self._support.tolerances.of(torch.float32).times(4).or_looser(Tolerance(0, error * largest))
        )
        for got, wanted in zip(actual, mean_gradients(new_model(), ranks, step), strict=True):
            check_metadata(got, wanted, "a gradient")
            check_values(got.cpu(), wanted, tolerance, f"a gradient of step {step}")

    def _averaging(self, hook: str) -> None:
        # The small cap makes two buckets, once DDP has seen the order of the gradients. The quantization
        # hooks get one: they start a collective from a callback, so two buckets' can cross and hang.
        model = self._ddp(bucket_cap_mb=25 if hook.startswith("quantize") else 5e-4)
        if hook == "builtin_allreduce":
            model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)  # type: ignore[attr-defined]
        elif hook == "user":
            model.register_comm_hook(self.world_size, _users_hook)
        else:
            model.register_comm_hook(dist.group.WORLD, _averaging_hook(hook))
        for step in range(STEPS):
            self._check_mean(self._backward(model, step), step, _AVERAGING[hook])

    def _power_sgd(self, hook: str) -> None:
        """At a rank as high as the matrices', compressing them loses nothing but rounding."""
        module, model = _hooks("powerSGD_hook"), self._ddp()
        rank = 19  # the batched hook makes one square matrix of all 361 gradients
        state = module.PowerSGDState(None, rank, start_powerSGD_iter=2, min_compression_rate=0)
        model.register_comm_hook(state, getattr(module, f"{hook}_hook"))
        for step in range(4):
            self._check_mean(self._backward(model, step), step, 2**-7 if step >= 2 else 0)
        expect(state.p_memory_dict, "PowerSGD compressed nothing")

    def _post_local_sgd(self) -> None:
        from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

        module, model, half = _hooks("post_localSGD_hook"), self._ddp(), self.world_size // 2
        subgroup, _ = dist.new_subgroups_by_enumeration([list(range(half)), list(range(half, 2 * half))])
        model.register_comm_hook(module.PostLocalSGDState(None, subgroup, 1), module.post_localSGD_hook)
        self._check_mean(self._backward(model, 0), 0)
        first = self.rank // half * half
        gradients = self._backward(model, 1)
        self.assert_close(gradients, mean_gradients(new_model(), range(first, first + half), 1), slack=4)

        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.data -= LEARNING_RATE * gradient
        PeriodicModelAverager(period=1).average_parameters(model.parameters())
        self.assert_close(list(model.parameters()), trained_on_cpu(self.world_size, [1]), slack=4)

    def _optimizer_overlap(self, hook: str) -> None:
        options: dict[str, Any] = {"lr": LEARNING_RATE, "momentum": 0.5}
        if hook == "optimizer_overlap":
            model = self._ddp()
            model._register_fused_optim(torch.optim.SGD, **options)
        else:
            from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward

            plain = new_model().to(self.device)
            _apply_optimizer_in_backward(torch.optim.SGD, plain.parameters(), options, register_hook=False)
            model = self._ddp(plain)
        self._train(model, lambda: None)
        self._check_trained(model.parameters())

    def _zero(self, hook: str) -> None:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model = self._ddp()
        zero = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.SGD, overlap_with_ddp=True, lr=LEARNING_RATE, momentum=0.5
        )
        with_step = getattr(_hooks("ddp_zero_hook"), f"hook_with_{hook}")
        model.register_comm_hook(None, with_step(_averaging_hook("allreduce"), model, zero))
        self._train(model, lambda: None, range(5))
        self._check_trained(model.parameters(), range(2, 5))  # it spends two steps learning DDP's buckets
