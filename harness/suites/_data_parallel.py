"""One small training job, with its expected results computed in one CPU process."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from harness._inputs.operands import CPU
from harness.suites._ranks import _OnRanks

STEPS = 3
LEARNING_RATE = 0.1


def new_model() -> nn.Module:
    """The same on every rank, without the default generator, which ranks that are threads may share."""
    generator = torch.Generator().manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 9))
    for parameter in model.parameters():
        parameter.data.uniform_(-0.4, 0.4, generator=generator)
    return model


def batch(rank: int, step: int) -> torch.Tensor:
    return torch.randn(4, 12, generator=torch.Generator().manual_seed(100 * step + rank + 1))


def loss_of(model: nn.Module, rank: int, step: int, device: torch.device = CPU) -> torch.Tensor:
    output: torch.Tensor = model(batch(rank, step).to(device))
    return output.square().mean()


def sgd(parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=LEARNING_RATE, momentum=0.5)


def gradients_of(model: nn.Module, rank: int, step: int) -> list[torch.Tensor]:
    return list(torch.autograd.grad(loss_of(model, rank, step), list(model.parameters())))


def mean_gradients(model: nn.Module, ranks: Iterable[int], step: int) -> list[torch.Tensor]:
    each_rank = [gradients_of(model, rank, step) for rank in ranks]
    return [torch.stack(gradients).mean(0) for gradients in zip(*each_rank, strict=True)]


def trained_on_cpu(world_size: int, steps: Sequence[int] = range(STEPS)) -> list[torch.Tensor]:
    model = new_model()
    optimizer = sgd(model.parameters())
    for step in steps:
        for parameter, gradient in zip(
            model.parameters(), mean_gradients(model, range(world_size), step), strict=True
        ):
            parameter.grad = gradient
        optimizer.step()
    return list(model.parameters())


class _DataParallel(_OnRanks):
    requires = ("distributed", "autograd")

    def _ddp(self, model: nn.Module | None = None, **options: Any) -> DistributedDataParallel:
        return DistributedDataParallel((model or new_model()).to(self.device), **options)

    def _backward(self, model: nn.Module, step: int) -> list[Any]:
        model.zero_grad()
        loss_of(model, self.rank, step, self.device).backward()
        return [parameter.grad for parameter in model.parameters()]

    def _train(
        self, model: nn.Module, update: Callable[[], object], steps: Sequence[int] = range(STEPS)
    ) -> None:
        for step in steps:
            self._backward(model, step)
            update()

    def _check_trained(self, parameters: Iterable[torch.Tensor], steps: Sequence[int] = range(STEPS)) -> None:
        self.assert_close(list(parameters), trained_on_cpu(self.world_size, steps), slack=4)
