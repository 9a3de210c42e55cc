"""Whole models, trained."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import nn

from harness._testing.suite import Suite, cases, expect


class _Sequence(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.embed, self.layer, self.head = nn.Embedding(12, 16), layer, nn.Linear(16, 3)

    def forward(self, tokens: torch.Tensor) -> object:
        hidden = self.layer(self.embed(tokens))
        return self.head((hidden[0] if isinstance(hidden, tuple) else hidden).mean(1))


def _convnet() -> nn.Module:
    features = nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(32, 3))


# A model, with inputs whose labels it can learn by heart.
_JOBS: dict[str, Callable[[], tuple[nn.Module, torch.Tensor]]] = {
    "mlp": lambda: (nn.Sequential(nn.Linear(16, 33), nn.Tanh(), nn.Linear(33, 3)), torch.randn(12, 16)),
    "convnet": lambda: (_convnet(), torch.randn(12, 2, 4, 4)),
    "lstm": lambda: (_Sequence(nn.LSTM(16, 16, batch_first=True)), torch.randperm(36).view(12, 3) % 12),
    "transformer": lambda: (
        _Sequence(nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)),
        torch.randperm(36).view(12, 3) % 12,
    ),
}


class Training(Suite):
    """Models follow CPU's first steps, and go on to converge."""

    requires = ("autograd",)
    _replayable = True

    def _train(
        self,
        job: str,
        device: torch.device,
        optimizer_of: Callable[[Iterator[nn.Parameter]], torch.optim.Optimizer],
        steps: int,
        autocast: torch.dtype | None = None,
    ) -> tuple[nn.Module, list[torch.Tensor]]:
        model, inputs = _JOBS[job]()
        inputs, labels = inputs.to(device), (torch.arange(12) % 3).to(device)
        optimizer, losses = optimizer_of(model.to(device).parameters()), []
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast(device.type, dtype=autocast, enabled=autocast is not None):
                loss = F.cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return model, losses

    @cases(job=_JOBS)
    def test_first_steps_match_cpu(self, job: str) -> None:
        """Three steps of SGD give CPU's losses and parameters."""

        def program(device: torch.device) -> object:
            model, losses = self._train(
                job, device, lambda each: torch.optim.SGD(each, 0.05, momentum=0.9), 3
            )
            return losses, model.state_dict()

        self._like_cpu(program, slack=20)

    @cases(
        job=_JOBS,
        dtype=[torch.float32, torch.bfloat16],
        quick=lambda job, dtype: job == "mlp" or dtype is torch.float32,
    )
    def test_converges(self, job: str, dtype: torch.dtype) -> None:
        """Forty steps of Adam cut the loss tenfold, in float32 and under autocast."""
        autocast = None if dtype is torch.float32 else dtype
        losses = self._train(job, self.device, lambda each: torch.optim.Adam(each, 0.03), 40, autocast)[1]
        first, last = losses[0].item(), min(loss.item() for loss in losses[-5:])
        expect(last < first / 10, f"the loss went only from {first:.3f} to {last:.3f}")

    def test_gradients_accumulate(self) -> None:
        """Gradients add up over several backward passes as on CPU."""

        def program(device: torch.device) -> object:
            model, inputs = _JOBS["mlp"]()
            for batch in inputs.to(device).split(5):
                model.to(device)(batch).square().sum().backward()
            return [parameter.grad for parameter in model.parameters()]

        self._like_cpu(program, slack=10)

    def test_gradient_penalty(self) -> None:
        """The gradient of a gradient's norm, which needs double backward, is CPU's."""

        def program(device: torch.device) -> object:
            model, inputs = _JOBS["mlp"]()
            inputs = inputs.to(device).requires_grad_()
            (slope,) = torch.autograd.grad(model.to(device)(inputs).square().sum(), inputs, create_graph=True)
            return torch.autograd.grad(slope.square().sum(), list(model.parameters()))

        self._like_cpu(program, slack=20)
